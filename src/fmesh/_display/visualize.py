"""Draws meshes and shardings. The cost follows what is drawn, not the size of the mesh."""

import math
from collections.abc import Callable
from typing import Any, Self, final

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fmesh._binding.bound import BoundMesh
from fmesh._binding.unbind import unbind
from fmesh._core.inputs import Ints
from fmesh._core.text import printable
from fmesh._display import table
from fmesh._mesh import factors as algebra
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import copy_factors, flat_factors, layout_of, plain_names, ranks_of
from fmesh._sharding.boxes import Shape, as_shape
from fmesh._sharding.holders import check_ndim, cuts, region_of, split_factors
from fmesh._sharding.spec import NamedSharding, packing
from fmesh._tensors.info import TensorInfo
from fmesh._tensors.shard import LocalShard

_MOST_ROWS, _MOST_COLUMNS, _MOST_HOLDERS = 16, 8, 4
_HUE_STEP = 47


@final
class Picture(str):
    """What `visualize` returns: text to print, which a notebook shows as a coloured table. Local."""

    _html: str

    @classmethod
    def _of(cls, text: str, html: str) -> Self:
        picture = cls(text)
        picture._html = html
        return picture

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def _grid(
    title: str,
    counts: tuple[int, int],
    labels: tuple[Callable[[int], str], Callable[[int], str]],
    cell: Callable[[int, int], tuple[str, int | None]],
) -> Picture:
    """Draws a grid. `counts` and `labels` are for rows and columns, and `cell` returns a text and a colour's number."""
    columns = table.shown(counts[1], _MOST_COLUMNS)
    texts = [["", *(table.GAP if column is None else labels[1](column) for column in columns)]]
    hues: list[list[int | None]] = [[None] * len(texts[0])]
    for row in table.shown(counts[0], _MOST_ROWS):
        cells = [(table.GAP, None) if row is None or column is None else cell(row, column) for column in columns]
        texts.append([table.GAP if row is None else labels[0](row), *(text for text, _ in cells)])
        hues.append([None, *(None if colour is None else 200 + _HUE_STEP * colour for _, colour in cells)])
    text = table.as_text(texts, centred=True).lstrip("\n")
    return Picture._of(f"{printable(title)}\n{text}", table.as_html(title, texts, hues))


def _draw_mesh(mesh: Mesh[Any]) -> Picture:
    """Draws a mesh with its last axis across, and the other axes and the parallel copies down."""
    order, (*names, last), (*sizes, width) = ranks_of(mesh), plain_names(mesh), mesh.axis_sizes
    factors = copy_factors(mesh) + flat_factors(mesh.layout)
    down = [f"{name}=" for name in names]
    if mesh.num_copies > 1:
        down, sizes = ["copy ", *down], [mesh.num_copies, *sizes]

    def row_label(row: int) -> str:
        return " ".join(f"{name}{digit}" for name, digit in zip(down, algebra.digits(row, sizes), strict=True))

    return _grid(
        repr(mesh),
        (math.prod(sizes), width),
        (row_label, lambda column: f"{last}={column}"),
        lambda row, column: (str(order[algebra.offset_at(factors, row * width + column)]), row),
    )


def _draw_blocks(sharding: NamedSharding, shape: Shape) -> Picture:
    """Draws a tensor's blocks with the last split dim across, unless that is a matrix's rows, and the others down."""
    check_ndim(sharding, shape)
    order, factors = ranks_of(sharding.mesh), split_factors(sharding)
    shards = {dim: math.prod(cut) for dim, cut in enumerate(cuts(sharding))}
    parts = dict(enumerate(packing(sharding.spec)))
    counts = {dim: n for dim in range(len(shape)) if (n := shards.get(dim, 1) * parts.get(dim, 1)) > 1}
    down = list(counts)
    across = [down.pop()] if down and (down[-1] or len(shape) == 1) else []
    width = math.prod(counts[dim] for dim in across)
    alike = layout_of([factors]).complement(len(order))

    def locate(block: int) -> tuple[int, list[tuple[int, int]]]:
        """Returns the number of the shard that a block belongs to, and the block's box."""
        shard, part_of = 0, {}
        for dim, digit in zip(counts, algebra.digits(block, list(counts.values())), strict=True):
            part_of[dim], index = divmod(digit, shards.get(dim, 1))
            shard = shard * shards.get(dim, 1) + index
        region = region_of(sharding, shape, order[algebra.offset_at(factors, shard)])
        return shard, [runs[part_of.get(dim, 0)] for dim, runs in enumerate(region)]

    def label(block: int, dims: list[int]) -> str:
        spans = [f"{start}:{stop}" if dim in dims else ":" for dim, (start, stop) in enumerate(locate(block)[1])]
        return f"[{', '.join(spans)}]" if dims else ""

    def cell(row: int, column: int) -> tuple[str, int | None]:
        (shard, box), count = locate(row * width + column), math.prod(alike.sizes[0])
        first = algebra.offset_at(factors, shard)
        listed = range(count if count <= _MOST_HOLDERS else _MOST_HOLDERS - 2)
        ranks = ", ".join(str(order[first + algebra.offset_at(flat_factors(alike), each)]) for each in listed)
        text = f"rank{'s' if count > 1 else ''} {ranks}" + (f" +{count - len(listed)}" if count > len(listed) else "")
        is_empty = any(start == stop for start, stop in box)
        return (f"{text} (empty)", None) if is_empty else (text, shard)

    return _grid(
        f"{shape} as {sharding.spec} on {sharding.mesh}",
        (math.prod(counts[dim] for dim in down), width),
        (lambda row: label(row * width, down), lambda column: label(column, across)),
        cell,
    )


def visualize(
    value: Mesh[Any] | BoundMesh[Any] | DeviceMesh | DTensor | LocalShard | TensorInfo | NamedSharding,
    shape: Ints | None = None,
) -> Picture:
    """A mesh as a grid of ranks, or a sharded tensor as its blocks and who holds each. Local; large ones are elided.

    Args:
        shape: the tensor's shape, if `value` is a NamedSharding.

    >>> print(fmesh.visualize(fmesh.make_mesh((2, 3), ("dp", "tp"))))
    Mesh(dp=2, tp=3)
          tp=0  tp=1  tp=2
    dp=0   0     1     2
    dp=1   3     4     5
    """
    if isinstance(value, NamedSharding) != (shape is not None):
        raise TypeError("a NamedSharding is drawn with a shape, visualize(sharding, (8, 4)), and nothing else is.")
    if isinstance(value, NamedSharding):
        return _draw_blocks(value, as_shape(shape))
    plain = unbind(value) if isinstance(value, BoundMesh | DeviceMesh | DTensor) else value
    if isinstance(plain, Mesh):
        return _draw_mesh(plain)
    if isinstance(plain, LocalShard | TensorInfo) and plain.sharding is not None:
        return _draw_blocks(plain.sharding, plain.shape)
    raise TypeError(
        f"visualize draws a mesh or a sharded tensor, but got a {type(value).__name__}, which is neither. "
        "For a whole state dict, use fmesh.describe."
    )
