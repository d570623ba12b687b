"""torch's placements for a tensor that is split over a mesh, from plain numbers.

This is the one module of `_torch` that `_sharding` may import. It is plain Python, for `torch.compile` to trace.
"""

import math
import operator
from collections.abc import Sequence

from torch.distributed.tensor import Placement as Placement
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard


def placements_for(
    axis_sizes: Sequence[int], splits: Sequence[Sequence[int]], packing: Sequence[int]
) -> tuple[Placement, ...]:
    """Returns one placement for each axis of the mesh.

    Args:
        splits: for each tensor dim, the numbers of the axes that split it, major first.
        packing: the packing factor of each of those dims, or nothing if none is packed.
    """
    placements: list[Placement] = [Replicate()] * len(axis_sizes)
    for dim, axes in enumerate(splits):
        for count, axis in enumerate(axes):
            # torch cuts in mesh order. A split factor stands for the cuts that come first here, but later there.
            factor = math.prod([axis_sizes[major] for major in axes[:count] if major > axis])
            factor *= operator.index(packing[dim]) if packing else 1  # A placement takes no symbolic int.
            placements[axis] = Shard(dim) if factor == 1 else _StridedShard(dim, split_factor=factor)
    return tuple(placements)
