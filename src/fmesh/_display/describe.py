"""Lists the tensors of a live tree, and which part of each this rank holds."""

from collections.abc import Iterator, MappingView
from typing import Any, final

import attrs
import torch
from torch.distributed.tensor import DTensor

from fmesh._binding.unbind import Unbinder, map_state
from fmesh._core.text import dotted
from fmesh._display import table
from fmesh._mesh.queries import mesh_text
from fmesh._sharding.boxes import Shape, box_shape, boxes_in
from fmesh._sharding.holders import held_region
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.shard import LocalShard
from fmesh._torch import sharded_tensor
from fmesh._tree.traversal import Path


@final
@attrs.frozen
class TensorRow:
    """One block that this rank holds. `offset` and `local_shape` are None if it holds no part of the tensor. Local.

    `kind` is "DTensor", "LocalShard", "ShardedTensor" or "Tensor". Only the first two have a `sharding`.
    """

    path: tuple[Any, ...]
    kind: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    sharding: NamedSharding | None
    offset: tuple[int, ...] | None
    local_shape: tuple[int, ...] | None


def sharding_text(sharding: NamedSharding) -> str:
    return f"{sharding.spec} on {mesh_text(sharding.mesh)}"


@final
class Description(tuple[TensorRow, ...]):
    """What `describe` returns: a tuple of rows that prints as a table. Local."""

    def _cells(self) -> list[list[str]]:
        cells = [["path", "shape", "dtype", "sharding", "offset", "local shape"]]
        for row in self:
            split = sharding_text(row.sharding) if row.sharding else "whole" if row.kind == "Tensor" else row.kind
            block = ["-", "-"] if row.offset is None else [str(row.offset), str(row.local_shape)]
            cells.append([dotted(row.path), str(row.shape), str(row.dtype).removeprefix("torch."), split, *block])
        return cells

    def __repr__(self) -> str:
        return table.as_text(self._cells())

    def _repr_html_(self) -> str:
        return table.as_html("", self._cells())


def _blocks(leaf: Any, unbind: Unbinder) -> Iterator[tuple[Shape, Shape]]:
    """Yields the offset and the shape of each block on this rank. A ShardedTensor's pieces may be sharded again."""
    if sharded_tensor.is_sharded_tensor(leaf):
        for origin, piece in sharded_tensor.local_pieces(leaf):
            for offset, shape in _blocks(piece, unbind):
                yield tuple(map(sum, zip(origin, offset, strict=True))), shape
    elif not isinstance(leaf, DTensor | LocalShard):
        yield (0,) * leaf.ndim, tuple(leaf.shape)
    elif (region := held_region((shard := unbind((), leaf)).sharding, shard.shape, shard.rank)) is not None:
        for box, _ in boxes_in(region):
            yield tuple([start for start, _ in box]), box_shape(box)


def describe(tree: object) -> Description:
    """A row for each tensor in `tree`, or for each local piece of a packed or ShardedTensor. Local; no data is read.

    >>> fmesh.describe({"head": {"bias": torch.zeros(3)}, "step": 7})
    path       shape  dtype    sharding  offset  local shape
    head.bias  (3,)   float32  whole     (0,)    (3,)
    """
    rows: list[TensorRow] = []
    unbind = Unbinder()

    def visit(path: Path, leaf: Any) -> None:
        if sharded_tensor.is_sharded_tensor(leaf):
            kind, (shape, dtype), sharding = "ShardedTensor", sharded_tensor.global_info(leaf), None
        elif isinstance(leaf, DTensor | LocalShard):
            shard, kind = unbind(path, leaf), "DTensor" if isinstance(leaf, DTensor) else "LocalShard"
            shape, dtype, sharding = shard.shape, shard.data.dtype, shard.sharding
        elif isinstance(leaf, torch.Tensor):
            kind, shape, dtype, sharding = "Tensor", tuple(leaf.shape), leaf.dtype, None
        elif isinstance(leaf, torch.nn.Module | torch.optim.Optimizer | Iterator | MappingView):
            raise TypeError(f"describe takes a tree, but got a {type(leaf).__name__}. Pass a state_dict() or a dict.")
        else:
            return
        blocks: list[tuple[Shape | None, Shape | None]] = list(_blocks(leaf, unbind))
        rows.extend(TensorRow(path, kind, shape, dtype, sharding, *block) for block in blocks or [(None, None)])

    map_state(visit, tree)
    return Description(rows)
