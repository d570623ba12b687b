"""The process groups of one Backend: made, adopted, looked up and destroyed."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from fmesh._binding.options import GroupOptions
from fmesh._binding.plan import GroupKey, Recipe, default_backend, everyone, partition_of, plan_calls
from fmesh._core.errors import BindError
from fmesh._job.launch import Job
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import axes_of, mesh_text, plain_names
from fmesh._torch import groups
from fmesh._torch.own_bridge import BoundAxis
from fmesh._version import __version__

OWN_AXIS = "fmesh:reshard"
"""The axis whose group carries fmesh's own transfers, and none of the user's collectives."""


def check_backend(axis: str, backend: str, device_type: str) -> None:
    named = groups.parse_backend(backend)
    usable = all(name != "mpi" and dist.is_backend_available(name) for name in named.values())
    if not usable or device_type not in named:
        raise BindError(
            f"the backend of axis {axis!r} must be one that this torch has for {device_type} tensors, other than "
            f"MPI, but got {backend!r}."
        )


class GroupPool:
    """The groups of one Backend. Here an `axis` is a one-axis mesh, and once it has a group it keeps that group."""

    def __init__(self, job: Job, options: Mapping[str, GroupOptions], timeout: timedelta) -> None:
        self._job, self._options, self._timeout = job, options, timeout
        device_type = job.device.type
        backend, default_serves = default_backend(device_type, job.backends)
        self._plain = Recipe(backend)
        self._recipes = {axis: self._recipe(axis) for axis in sorted(options)}
        self.settings = f"fmesh {__version__}'s Backend({device_type!r}) with {self._plain.backend} groups" + "".join(
            f", {axis}: {recipe}" for axis, recipe in self._recipes.items()
        )
        self._recipes[OWN_AXIS] = Recipe(backend, dedicated_to=OWN_AXIS)
        self._keys: dict[Mesh[Any], GroupKey] = {}
        # Every rank records the same keys, with None for groups that it is not in, so all skip the same splits.
        self._made: dict[GroupKey, ProcessGroup | None] = {}
        self._owned: list[ProcessGroup] = []
        self._counted: list[ProcessGroup] = []
        """An empty stand-in for each group made without this rank, which keeps torch's count equal on all ranks."""
        self._labels: dict[ProcessGroup, dict[str, None]] = {}
        """The names of the axes that share each group that we made."""
        self._adopted: dict[tuple[int, ...], ProcessGroup] = {}
        self._serving: dict[GroupKey, ProcessGroup] = {}
        if default_serves:
            self._made[GroupKey(everyone(job.world_size, job.world_size), self._plain)] = groups.default_group()

    def _recipe(self, axis: str) -> Recipe:
        given = self._options[axis]
        sharing = [name for name, other in self._options.items() if other.pg_options is given.pg_options]
        return Recipe(
            backend=(given.backend or self._plain.backend).lower(),
            seconds=None
            if given.timeout is None or given.timeout == self._job.timeout
            else given.timeout.total_seconds(),
            options_of="" if given.pg_options is None else min(sharing),
            dedicated_to=axis if given.dedicated else "",
        )

    def _key(self, axis: Mesh[Any]) -> GroupKey:
        if (key := self._keys.get(axis)) is None:
            recipe = self._recipes.get(axis.axis_names[0], self._plain)
            key = self._keys[axis] = GroupKey(partition_of(axis, self._job.world_size), recipe)
        return key

    def wants_nccl(self, axis: Mesh[Any]) -> bool:
        return "nccl" in self._key(axis).recipe.backend

    def is_like_ours(self, group: ProcessGroup) -> bool:
        """Returns whether a group has the backend that an axis without options would get."""
        kind = self._job.device.type
        return groups.backends_of(group).get(kind) == groups.parse_backend(self._plain.backend).get(kind)

    def adopt(self, group: ProcessGroup) -> None:
        self._adopted.setdefault(tuple(dist.get_process_group_ranks(group)), group)

    def adopted_for(self, axis: Mesh[Any]) -> ProcessGroup | None:
        """Returns the adopted group that would serve this axis, unless the axis already has a group."""
        if not self._adopted or (key := self._key(axis)) in self._serving or key.recipe != self._plain:
            return None
        return self._adopted.get(axis.ranks(self._job.rank))

    def lacks(self, axis: Mesh[Any]) -> bool:
        key = self._key(axis)
        return key not in self._serving and key not in self._made and self.adopted_for(axis) is None

    def make(self, meshes: Iterable[Mesh[Any]]) -> None:
        """Makes the groups of all axes of these meshes. Every rank must call it with the same meshes."""
        names = {self._key(axis): plain_names(axis)[0] for mesh in meshes for axis in axes_of(mesh)}
        device, own = groups.eager_device(), groups.device_to_name(self._job.device)
        with groups.gloo_connecting(lazily=self._job.has_lazy_gloo):
            for call in plan_calls(names, self._job.rank, prefix=self._job.prefix, eager=device is not None):
                recipe = call.key.recipe
                group = self._made[call.key] = groups.make_group(
                    call.ranks,
                    call.index,
                    name=call.name,
                    store=self._job.group_store,
                    backend=recipe.backend,
                    timeout=self._timeout_of(recipe),
                    options=self._options[recipe.options_of].pg_options if recipe.options_of else None,
                    device=device if call.splits else own if "nccl" in recipe.backend else None,
                    description=f"mesh_{names[call.key]}",
                )
                if group is not None:
                    self._owned.append(group)
                    self._labels[group] = {}
        for key in names:
            if self._made.setdefault(key, None) is None:
                self._counted.append(groups.count_as_made(f"{self._job.prefix}-{key.digest}-outside"))

    def _timeout_of(self, recipe: Recipe) -> timedelta:
        if recipe.seconds is not None:
            return timedelta(seconds=recipe.seconds)
        return self._timeout if recipe.dedicated_to == OWN_AXIS else self._job.timeout

    def settle(self, axis: Mesh[Any]) -> None:
        """Chooses, for good, the group of an axis that the ranks have agreed on."""
        key = self._key(axis)
        group = self.adopted_for(axis) or self._made.get(key)
        if group is not None:
            self._serving.setdefault(key, group)

    def offer(self, axis: Mesh[Any]) -> BoundAxis | None:
        """Returns this rank's group for an axis that any rank has bound, and adds the axis to the group's label.

        Groups are made on all their ranks, so the result is None only if other ranks adopted theirs.
        """
        key = self._key(axis)
        if (group := self._serving.get(key) or self._made.get(key)) is None:
            return None
        if (label := self._labels.get(group)) is not None:
            label[plain_names(axis)[0]] = None
            groups.set_label(group, f"mesh_{'+'.join(label)}")
        is_usual = key.recipe.backend == self._plain.backend or self.is_like_ours(group)
        return BoundAxis(axis, group, is_usual and not key.recipe.dedicated_to, has_options=key.recipe != self._plain)

    def serves(self, axis: Mesh[Any]) -> bool:
        return self._key(axis) in self._serving

    def group(self, axis: Mesh[Any]) -> ProcessGroup:
        group = self._serving.get(self._key(axis))
        if group is None:
            raise BindError(f"mesh {mesh_text(axis)} has no group in this Backend. Get it from fmesh.bind.")
        return group

    def close(self) -> None:
        self._made.clear()
        self._labels.clear()
        self._adopted.clear()
        self._serving.clear()
        while self._counted:
            groups.forget(self._counted.pop())
        # Every rank destroys the newest group first, so all go in the same order.
        while self._owned:
            groups.destroy_group(self._owned.pop())
