"""The error for a key that was not saved, with only the advice that is safe to follow."""

from collections.abc import Iterable
from typing import Any

from fmesh._core.errors import CheckpointError
from fmesh._core.text import did_you_mean, name_path, some
from fmesh._state.like import TARGET, Like, LikeInfo, LikeTensor
from fmesh._state.outline import ArrayNode, ContainerNode, Node, leaf_nodes
from fmesh._tree.traversal import Path

_RENAME = (
    'rename or convert that in a lazy tree, from fmesh.load(source, lazy=True): see "Lazy trees" in docs/pretrained.md'
)


def _may_fit(like: Like, node: Node) -> bool:
    """False if what was saved there is a tensor, or holds tensors, and none has the shape that `like` wants."""
    shapes = {each.form.shape for each in leaf_nodes(node) if isinstance(each, ArrayNode)}
    return not (isinstance(like, LikeTensor | LikeInfo) and shapes) or like.shape in shapes


def _is_of_same_layer(key: Any, other: Any) -> bool:
    """As "conv.weight_g" is for "conv.weight", and for "conv.parametrizations.weight.original0"."""
    return str(key).startswith(f"{layer}.") if (layer := str(other).rpartition(".")[0]) else "." not in str(key)


def not_saved(subject: str, like: Like, parent: ContainerNode, path: Path, like_keys: Iterable[Any]) -> CheckpointError:
    """`like` is what the target has at `path`, and `like_keys` are all its keys in `parent`."""
    saved, taken = parent.without_attributes(), set(like_keys)
    spare = {key: node for key, node in saved.items() if key not in taken}
    hint = did_you_mean(str(path[-1]), [key for key in spare if isinstance(key, str) and _may_fit(like, spare[key])])
    tensors = [key for key, node in spare.items() if isinstance(node, ArrayNode) and isinstance(like, LikeTensor)]
    # To skip a weight that is there under another name would leave it random.
    if related := [key for key in tensors if _is_of_same_layer(path[-1], key) or _may_fit(like, spare[key])]:
        related.sort(key=lambda key: not _is_of_same_layer(path[-1], key))
        hint += f" If it was saved as {some([repr(key) for key in related], 3, ' or ')}, {_RENAME}."
    else:
        hint += f" If it is made of other saved tensors, {_RENAME}." if tensors else ""
        hint += " If it is new, and should keep the value that it has, name it in `skip`." if subject == TARGET else ""
    return CheckpointError(
        f"{subject} has {name_path(path)}, which is not in the checkpoint: {name_path(path[:-1])} holds "
        f"{some([repr(key) for key in saved]) or 'nothing'}.{hint}",
        path=path,
    )
