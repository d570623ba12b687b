"""`load` and `metadata`, which need no job."""

import contextlib
from typing import Any, SupportsIndex, final

import attrs
import numpy as np
import torch

from fmesh._checkpoint.formats.native.source import Source
from fmesh._checkpoint.formats.opening import open_checkpoint
from fmesh._core.collector import collector_paused
from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import as_int
from fmesh._core.public import Public
from fmesh._core.value import Leaf
from fmesh._sharding.spec import NamedSharding
from fmesh._state import values
from fmesh._state.build import Builder
from fmesh._state.like import LikeReader
from fmesh._state.match import Matcher, plain_shell
from fmesh._state.outline import ATTRIBUTES, Array, Container, Marked, Node, Simple
from fmesh._state.placement import Blocks
from fmesh._storage.locations import PathLike
from fmesh._tensors.dtypes import TORCH_DTYPES, numpy_dtype
from fmesh._tensors.per_rank import PerRank
from fmesh._tree.selection import Skips


@collector_paused()
def load(path: PathLike, *, like: object = None, rank: SupportsIndex | None = None) -> Any:
    """Reads a checkpoint in this process alone. Nothing in the result is bound.

    By default tensors come back whole on the CPU, and a PerRank as a tuple of all its values. The checkpoint may
    be fmesh's or torch's distributed checkpoint.

    Args:
        like: what to read, as in `restore`, except that it need not cover everything. Sharded leaves give
            LocalShards.
        rank: without `like`, give what this rank saved, as LocalShards. With it, the rank that shards are for.
    """
    chosen = None if rank is None else as_int(rank, "rank")
    with contextlib.closing(open_checkpoint(path)) as source:
        if chosen is not None and (chosen < 0 or (like is None and chosen >= (source.world_size or chosen + 1))):
            raise CheckpointError(
                f"there is no rank {chosen} in {source.directory}, saved by {source.world_size} ranks."
            )
        if like is None:
            return Matcher(source, Blocks(source, chosen, None, {}), None, Skips()).as_saved().build(Builder(None))
        wanted = LikeReader(like, chosen)
        matcher = Matcher(source, Blocks(source, wanted.shard_rank, None, wanted.homes), None, Skips())
        return matcher.match(wanted.root, source.root, ()).build(Builder(None))


@final
@attrs.frozen
class TensorInfo(Leaf, metaclass=Public):
    """A saved tensor, numpy array or bytes object without its data. `sharding` is None if it was not sharded."""

    shape: tuple[int, ...]
    dtype: torch.dtype | np.dtype[Any]
    sharding: NamedSharding | None


def info_of(form: Array) -> TensorInfo:
    return TensorInfo(
        form.shape, numpy_dtype(form.dtype) if form.kind == "ndarray" else TORCH_DTYPES[form.dtype], form.sharding
    )


def _outline(source: Source, node: Node) -> Any:
    if node.form is Simple.PICKLE:
        node = source.inside(node)
    form = node.form
    if isinstance(form, Array):
        return info_of(form)
    if isinstance(form, Marked):
        return PerRank(None, form.over)
    if isinstance(form, Container):
        children = {key: child for key, child in (node.children or {}).items() if key is not ATTRIBUTES}
        return plain_shell(form, children).fill([_outline(source, child) for child in children.values()])
    value = values.decode(node.value)
    return value.mesh if isinstance(value, values.ToBind) else value


@collector_paused()
def metadata(path: PathLike) -> Any:
    """The saved tree with a TensorInfo for each tensor, and `PerRank(None, over)` for each PerRank.

    Plain values are there as they are. No tensor data is read.
    """
    with contextlib.closing(open_checkpoint(path)) as source:
        return _outline(source, source.root)
