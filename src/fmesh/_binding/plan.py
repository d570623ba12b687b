"""Pure functions that decide which groups a set of axes needs, and which c10d calls each rank makes for them."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from fmesh._mesh import factors as algebra
from fmesh._mesh import rank_order
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import copy_factors, flat_factors, in_ranks, ranks_of
from fmesh._mesh.rank_order import RankOrder, Strided


@attrs.frozen
class Partition:
    """Disjoint ordered groups of `size` ranks, listed one after another, sorted by their first rank.

    The form is canonical, so axes of any meshes that make the same groups have equal partitions.
    """

    size: int
    order: RankOrder

    def group_of(self, rank: int) -> tuple[int, int] | None:
        """Returns the number of the group that holds `rank`, and the rank's place in that group."""
        position = self.order.position(rank)
        return None if position is None else divmod(position, self.size)

    def ranks(self, number: int) -> tuple[int, ...]:
        order, first = self.order, number * self.size
        within = algebra.compose(order.factors, [(self.size, 1)]) if isinstance(order, Strided) else None
        if within is None:
            return tuple(order.take(range(first, first + self.size)))
        return tuple(algebra.offsets(within, order[first]))


def everyone(world_size: int, group_size: int) -> Partition:
    return Partition(group_size, rank_order.first_ranks(world_size))


def partition_of(axis: Mesh[Any], world_size: int) -> Partition:
    """Returns the groups of a one-axis mesh. All axes of size 1 share one partition, whichever ranks they cover."""
    if axis.size == 1:
        return everyone(world_size, 1)
    order = ranks_of(axis)
    within = in_ranks(axis, flat_factors(axis.layout))
    across = in_ranks(axis, copy_factors(axis))
    if within is None or across is None:
        return Partition(axis.size, rank_order.listed(list(itertools.chain.from_iterable(sorted(axis.copies())))))
    start = order[0] + sum((size - 1) * stride for size, stride in across if stride < 0)
    ascending = sorted([(size, abs(stride)) for size, stride in across], key=lambda factor: -factor[1])
    return Partition(axis.size, rank_order.strided(start, [*ascending, *within]))


@attrs.frozen
class Recipe:
    """`GroupOptions` with the defaults filled in, in a form that is equal on every rank."""

    backend: str
    seconds: float | None = None
    """The groups' timeout, or None for the job's."""
    options_of: str = ""
    """The axis whose `pg_options` apply."""
    dedicated_to: str = ""


@attrs.frozen(cache_hash=True)
class GroupKey:
    """The identity of a set of groups. Axes with equal keys share their groups."""

    partition: Partition
    recipe: Recipe

    @property
    def digest(self) -> str:
        """A hash for the groups' names. The fields are of plain builtin types, so every rank has the same repr."""
        fields = self.partition.size, self.partition.order.state(), attrs.astuple(self.recipe, recurse=False)
        return hashlib.blake2b(repr(fields).encode(), digest_size=8).hexdigest()


@attrs.frozen
class GroupCall:
    """One call of torch's group helper."""

    key: GroupKey
    name: str
    ranks: tuple[int, ...]
    index: int | None
    """This rank's place in `ranks`, or None if it only takes part in an NCCL split."""
    splits: bool


def plan_calls(keys: Iterable[GroupKey], rank: int, *, prefix: str, eager: bool) -> list[GroupCall]:
    """Returns the calls that `rank` must make, given the groups that any rank lacks.

    Under eager NCCL a new group is a split of the world's communicator, which every rank must enter in the same order.
    A rank outside the group enters it by naming a group without itself. It must not do so for a gloo group: torch 2.11
    and 2.13 would split although no member does.
    """
    calls = []
    for digest, key in sorted({key.digest: key for key in keys}.items()):
        splits = eager and "nccl" in key.recipe.backend
        place = key.partition.group_of(rank)
        if place is not None or splits:
            number, index = place or (0, None)
            calls.append(GroupCall(key, f"{prefix}-{digest}-{number}", key.partition.ranks(number), index, splits))
    return calls


def default_backend(device_type: str, job: Mapping[str, str]) -> tuple[str, bool]:
    """Returns the backend for new groups, and whether the default group has it. `job` maps devices to backends."""
    if device_type == "cpu":
        return job.get("cpu", "gloo"), "cpu" in job
    if job.get("cuda", "gloo") == "gloo":
        return "nccl", False
    if len(set(job.values())) == 1:
        return job["cuda"], True
    return ",".join(f"{device}:{name}" for device, name in job.items()), True
