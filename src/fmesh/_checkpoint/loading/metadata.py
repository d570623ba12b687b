"""`metadata`: an outline as a plain tree."""

from typing import Any

from fmesh._checkpoint.formats.opening import SourceLike, open_source, unless_replaced
from fmesh._core.collector import without_collector
from fmesh._state import values
from fmesh._state.outline import ArrayNode, ContainerNode, Node, Outline, PerRankNode, PickleNode
from fmesh._state.shells import plain_shell
from fmesh._tensors.info import TensorInfo
from fmesh._tensors.per_rank import PerRank


def _as_tree(outline: Outline, node: Node) -> Any:
    match node:
        case ArrayNode(form):
            return TensorInfo(form.shape, form.live_dtype, form.sharding)
        case PerRankNode(form):
            return PerRank(None, form.over)
        case PickleNode():
            return _as_tree(outline, outline.unpickled(node))
        case ContainerNode(form):
            children = node.without_attributes()
            return plain_shell(form, children).fill([_as_tree(outline, child) for child in children.values()])
    value = values.decode(node.encoded)
    return value.mesh if isinstance(value, values.ToBind) else value


def metadata(path: SourceLike) -> Any:
    """The saved tree with a TensorInfo for each tensor, and `PerRank(None, over)` for each PerRank.

    Local. Plain values are there as they are. No tensor data is read.
    """
    source = open_source(path)
    with unless_replaced(source):
        return without_collector(_as_tree, source, source.root)
