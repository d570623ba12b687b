"""Checks, within one sum over all ranks, that each set of replicas holds the same values.

Each rank multiplies its values by weights that add up to zero over the set. Equal values then cancel in the sum, and
whatever is left over is a difference. So any number of sets can share a vector of fixed length.
"""

import functools
import random
from collections.abc import Sequence

import attrs
import torch
import xxhash

WIDTH = 128
"""How many floats are compared."""
MODULUS = 268_435_399
"""A prime so small that float64 adds the residues of the largest world exactly."""


@attrs.frozen(eq=False)
class Replicas:
    """A set of ranks, as one of them sees it."""

    count: int
    integer_weight: int
    float_weights: tuple[float, ...]

    def weigh_integer(self, value: int) -> int:
        """The results add up to a multiple of MODULUS if all the ranks pass the same value."""
        return value * self.integer_weight % MODULUS

    def weigh_floats(self, values: torch.Tensor) -> torch.Tensor:
        """The results add up to zeros if all the ranks pass the same WIDTH values."""
        return values * to_device(self.float_weights, values.device)


def to_device(values: Sequence[float], device: torch.device) -> torch.Tensor:
    """In float64, and without waiting for the device."""
    return torch.tensor(values, dtype=torch.float64, device="cpu").to(device, non_blocking=True)


@functools.lru_cache(maxsize=4096)
def code_of(*numbers: float) -> int:
    """Python's own hash of a tuple is nearly linear, so sums of those would hide swapped numbers."""
    return xxhash.xxh3_64_intdigest(repr(list(map(float, numbers))).encode())


def _draws(rank: int) -> list[int]:
    draw = random.Random(rank)
    return [draw.randrange(MODULUS) for _ in range(1 + WIDTH)]


@functools.lru_cache(maxsize=256)
def replicas_among(ranks: frozenset[int], rank: int) -> Replicas:
    """A rank's weights are its own random numbers less those of the next rank in a ring, so they cancel round it."""
    ring = sorted(ranks)
    # In rank order, two stages of many ranks each would meet at only two links, and their difference would be diluted.
    random.Random(0).shuffle(ring)
    following = ring[(ring.index(rank) + 1) % len(ring)]
    integer, *rest = [own - other for own, other in zip(_draws(rank), _draws(following), strict=True)]
    return Replicas(len(ring), integer, tuple([each / MODULUS for each in rest]))
