"""Which parts of which ranks' blocks make up a wanted block. Nothing here acts."""

from collections.abc import Iterator

import attrs

from fmesh._sharding import Box, NamedSharding, Shape, box_shape, overlap, whole


@attrs.frozen
class Piece:
    rank: int
    shape: Shape
    """The shape of the block that `rank` wrote."""
    source: Box
    """The part of that block to read."""
    target: Box
    """Where it goes in the wanted block."""


def relative(box: Box, within: Box) -> Box:
    return tuple([(start - origin, stop - origin) for (start, stop), (origin, _) in zip(box, within, strict=True)])


def plan_read(shape: Shape, saved: NamedSharding | None, anchor: int, wanted: Box) -> Iterator[Piece]:
    """The pieces tile `wanted` exactly. They come from the replica of `anchor`, which wrote the tensor."""
    for rank, held in [(anchor, whole(shape))] if saved is None else saved._holders(shape, wanted, anchor):
        if (part := overlap(held, wanted)) is not None:
            yield Piece(rank, box_shape(held), relative(part, held), relative(part, wanted))
