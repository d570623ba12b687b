"""The Backend, which owns the process groups of the meshes bound to it and is fmesh's one mutable object."""

import functools
import itertools
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Protocol, Self, TypeAlias, final

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from fmesh._binding import claims
from fmesh._binding.adopted import AdoptedMesh, groups_by_axis
from fmesh._binding.bridges import Bridges
from fmesh._binding.late_checks import LateChecks
from fmesh._binding.live import Live
from fmesh._binding.options import GroupOptions, UnusedOptions, check_timeout
from fmesh._binding.pool import OWN_AXIS, GroupPool, check_backend
from fmesh._core.errors import BindError, FmeshError
from fmesh._core.inputs import as_name, plain_str
from fmesh._core.text import brief
from fmesh._job.background import BackgroundQueue
from fmesh._job.device import check_device_type, select_device
from fmesh._job.launch import Job
from fmesh._job.sequence import CallSequence
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import axes_of, axis_texts, holds, sort_key
from fmesh._mesh.rank_order import RankOrder, first_ranks
from fmesh._mesh.universe import Universe
from fmesh._tensors.staging import KEPT_SETS, BufferPool
from fmesh._torch import cuda, groups
from fmesh._torch.bridge import root_of
from fmesh._torch.meshes import MeshReader
from fmesh._torch.version import check_version

# This counter tells apart the Backends of one process. `Job.serial` cannot, since it starts again with each job.
_process_serials = itertools.count()
_by_name: "weakref.WeakValueDictionary[str, Backend]" = weakref.WeakValueDictionary()
_CLOSED = "this Backend is closed, and its groups are gone. Bind the value to an open Backend."
_CLOSING_AFTER_ERROR = 5.0
IN_CALLBACK = (
    "this call waits for the Backend's background saves, so it cannot be made from the callback of one of them. "
    "Wait for `future.result()` and call it then."
)

Agree: TypeAlias = Callable[
    [Callable[[], claims.BindRequest], Callable[[Sequence[Vote[claims.BindRequest]]], claims.Needs]], claims.Needs
]
"""A function that takes the first step of a bind, as `Session.step` does. It may check more in that step."""


class Closes(Protocol):
    def close(self) -> None: ...


def _checked_options(options: object, device_type: str) -> dict[str, GroupOptions]:
    if options is None:
        return {}
    if not isinstance(options, Mapping) or not all(isinstance(each, GroupOptions) for each in options.values()):
        raise TypeError(f"options must map axis names to GroupOptions, but got {brief(options)}.")
    checked: dict[str, GroupOptions] = {plain_str(as_name(axis)): each for axis, each in options.items()}
    for axis, each in checked.items():
        if each.backend is not None:
            check_backend(axis, each.backend, device_type)
    return checked


@final
class Backend(Live):
    """Owns process groups. Every rank makes its Backends in the same order, with the same arguments.

    Making one is collective, and every rank closes it. The rest is local.

    It joins the running torch.distributed job, or starts it from torchrun's variables, or with neither runs a
    world of one. Closing it destroys only what it created.

    Args:
        device_type: "cpu" or "cuda". With "cuda" it selects the GPU: the user's choice, else LOCAL_RANK or
            SLURM_LOCALID.
        options: how to make the groups of an axis, by axis name.
        timeout: how long a collective fmesh call waits for the other ranks. By default the job's timeout.
            If this Backend starts the job, it is also the job's timeout.
    """

    def __init__(
        self,
        device_type: str,
        *,
        options: Mapping[Any, GroupOptions] | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        check_version()
        check_timeout(timeout)
        device_type = check_device_type(device_type)
        checked = _checked_options(options, device_type)
        self._job = Job(select_device(device_type), timeout)
        self._timeout = timeout or self._job.timeout
        self._pool = GroupPool(self._job, checked, self._timeout)
        self._name = str(next(_process_serials))
        self._adoptions: list[tuple[str, list[int]]] = []
        self._bridges = Bridges(self._pool, device_type, self.rank)
        self._unused_options = UnusedOptions(checked)
        self._adopted: dict[Universe, AdoptedMesh] = {}
        self._bound: set[Universe] = set()
        self._axes: frozenset[str] = frozenset()
        """The axes of the meshes that this rank has bound, adopted, saved from or restored onto."""
        self._first_axes: frozenset[str] | None = None
        """Those that it had when it first saved, or first restored a data loader."""
        self._gpus_checked: set[Mesh[Any]] = set()
        self._teams: dict[tuple[RankOrder, str], tuple[CallSequence, BackgroundQueue]] = {}
        self._sequence, self._background = self._team(first_ranks(self.world_size))
        self._buffers = BufferPool(KEPT_SETS)
        self._kept: dict[type, Any] = {}
        self._dependents: weakref.WeakSet[Closes] = weakref.WeakSet()
        """The channels and links that close with this Backend."""
        self._broken = self._closed = False
        _by_name[self._name] = self

    @property
    def rank(self) -> int:
        """This process's global rank."""
        return self._job.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the job."""
        return self._job.world_size

    @property
    def device(self) -> torch.device:
        """Where `bind` puts shards."""
        return self._job.device

    def adopt(self, *groups_or_device_meshes: ProcessGroup | DeviceMesh) -> None:
        """Lets later binds reuse groups that torch made. They are never destroyed.

        A group serves any axis without options whose copy has the same ranks in the same order. A DeviceMesh
        serves its universe, `unbind(device_mesh).universe`. The call is local; `bind` checks that the ranks
        of each group adopted alike.
        """
        self._check_open()
        for given in groups_or_device_meshes:
            if isinstance(given, DeviceMesh):
                self._adopt_mesh(given)
            elif isinstance(given, ProcessGroup):
                self._adopt_group(given, serves_any_axis=True)
            elif given != torch.distributed.GroupMember.NON_GROUP_MEMBER:
                raise TypeError(f"adopt takes process groups and DeviceMeshes, but got {brief(given)}.")

    def _adopt_group(self, group: ProcessGroup, *, serves_any_axis: bool) -> None:
        if not groups.is_alive(group):
            raise BindError("adopt takes live process groups, but this one has been destroyed.")
        if self.device.type not in groups.backends_of(group):
            raise BindError(
                f"an adopted group must serve {self.device.type} tensors, but this one has only "
                f"{groups.backends_of(group)}."
            )
        if serves_any_axis:
            if groups.backends_of(group)[self.device.type] == "fake" and not self._job.is_fake:
                raise BindError("a fake group moves no data, so it cannot serve a real job. Adopt its DeviceMesh.")
            self._pool.adopt(group)
        self._adoptions.append((group.group_name, torch.distributed.get_process_group_ranks(group)))

    def _adopt_mesh(self, device_mesh: DeviceMesh) -> None:
        found = groups_by_axis(device_mesh, self.device.type, self.rank)
        root, mesh = root_of(device_mesh), MeshReader().read(device_mesh)[0]
        earlier = self._adopted.get(universe := mesh.universe)
        if earlier.root is not root if earlier else universe in self._bound:
            raise BindError(
                f"a Backend serves each universe from one DeviceMesh, but {universe} is already "
                f"{'adopted from another' if earlier else 'bound'}. Adopt before the first bind, or use a second "
                "Backend."
            )
        adopted = earlier or self._adopted.setdefault(universe, AdoptedMesh(root, self.rank))
        for group in found.values():
            self._adopt_group(group, serves_any_axis=self._pool.is_like_ours(group))
        adopted.add(found)
        self._note_axes([mesh])

    def _note_axes(self, meshes: Iterable[Mesh[Any]]) -> None:
        own = [mesh for mesh in meshes if holds(mesh, self.rank) and OWN_AXIS not in mesh.axis_names]
        self._axes = self._axes.union(*map(axis_texts, own))

    def close(self) -> None:
        """Waits for `save_async`, then frees its buffers and the groups. Closing twice is harmless.

        Raises:
            CheckpointError: once all is closed, if a `save_async` has failed and nobody has seen that.
            BindError: likewise, if the last `clip_grad_norm_` or `shard_map` on a GPU was refused.
        """
        late: LateChecks = self._kept.get(LateChecks, LateChecks())
        if self._retire():
            self._destroy_groups()
            self._unused_options.warn_at_close()
            failed_saves = [failure for _, queue in self._teams.values() for failure in queue.take_unseen()]
            if unseen := [*failed_saves, *late.take_errors()]:
                for later in unseen[1:]:
                    unseen[0].add_note(f"Another call failed too: {later}")
                raise unseen[0]

    def _retire(self) -> bool:
        """Does the part of closing that never waits for a collective. Returns False if there is nothing to close."""
        if self._closed or self._is_inherited:
            return False
        if any(queue.is_own_thread for _, queue in self._teams.values()):
            raise BindError(IN_CALLBACK)
        for sequence, _ in self._teams.values():
            sequence.note_unwinding(sys.exception())
        for sequence, queue in self._teams.values():
            queue.stop()
            sequence.note_unwinding(None)  # The exception's traceback would keep the program's frames alive.
        self._closed = True
        self._buffers.free()
        for dependent in list(self._dependents):
            dependent.close()
        self._kept.clear()
        for sequence, _ in self._teams.values():
            sequence.peers.close()
        self._bridges.close()
        self._adopted.clear()
        return True

    def _destroy_groups(self) -> None:
        try:
            self._pool.close()
        finally:
            self._job.leave()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, kind: object = None, *details: object) -> None:
        if kind is None:
            self.close()
        elif self._retire():
            # Destroying a group waits for its collectives, which may never end now. The exception must get out.
            thread = threading.Thread(target=self._destroy_groups, name="fmesh-close", daemon=True)
            thread.start()
            thread.join(_CLOSING_AFTER_ERROR)

    def __repr__(self) -> str:
        state = ", closed" if self._closed else ""
        return f"Backend({str(self.device)!r}, rank {self.rank} of {self.world_size}{state})"

    def _check_open(self) -> None:
        if self._closed:
            raise BindError(_CLOSED)
        if not self._job.is_running:
            raise BindError(
                "this Backend's job has ended: its default process group was destroyed. Make a new Backend."
            )

    def _team(
        self, ranks: RankOrder, lane: str = "", timeout: timedelta | None = None
    ) -> tuple[CallSequence, BackgroundQueue]:
        """Returns the sequence of calls and the queue of background saves that belong to this set of ranks."""
        if (ranks, lane) not in self._teams:
            sequence = CallSequence(self._job.peers(ranks, timeout or self._timeout, lane))
            self._teams.setdefault((ranks, lane), (sequence, BackgroundQueue(sequence)))
        return self._teams[ranks, lane]

    def _check_may_call(self, verb: str, error: type[FmeshError]) -> None:
        self._check_open()
        if self._is_inherited:
            raise error(f"a forked child is not a rank, so it cannot call {verb} with its parent's Backend.")

    @property
    def _is_inherited(self) -> bool:
        return self._sequence.is_inherited and not self._sequence.peers.is_one_process

    def _bind(self, session: Session, collect: Callable[[], Iterable[claims.Claim]], agree: Agree) -> None:
        """Agrees with all ranks on the claims that `collect` returns, then makes the groups that any rank lacks."""
        meshes: list[Mesh[Any]] = []
        axes: dict[Mesh[Any], None] = {}

        def prepare() -> claims.BindRequest:
            if self._broken:
                raise BindError("this Backend failed to make a group, so ranks may differ. Make a new Backend.")
            made = set(collect())
            # Ranks that bind the same meshes must send the same text, so all that follows keeps this order.
            meshes.extend(sorted([each.mesh for each in made if isinstance(each, claims.Binds)], key=sort_key))
            for mesh in meshes:
                claims.check_fits(mesh, self.world_size)
                if self._is_adopted(mesh):
                    made.add(claims.Action(mesh, "adopted its DeviceMesh"))
                elif holds(mesh, self.rank):
                    axes.update(dict.fromkeys(axes_of(mesh)))
            for axis in axes:
                if (group := self._pool.adopted_for(axis)) is not None:
                    made.add(claims.Action(axis, f"adopted the group {group.group_name!r}"))
            if lacked := set(filter(self._pool.lacks, axes)):
                groups.check_route(wants_nccl=any(map(self._pool.wants_nccl, lacked)))
            lacking = claims.slices_with(lacked, meshes)
            new = [mesh for mesh in meshes if not self._is_adopted(mesh) and self._bridges.is_new(mesh)]
            return claims.BindRequest(self._pool.settings, claims.in_order(made), lacking, self._new_on_nccl(axes), new)

        needs = agree(prepare, claims.decide)
        if needs.on_nccl:
            check = functools.partial(claims.check_gpus_differ, needs.on_nccl)
            session.step(lambda: cuda.gpu_identity(self.device), check)
            self._gpus_checked.update(needs.on_nccl)
        if needs.groups:
            # A second step reports failures, and keeps a rank from closing a group that another is still joining.
            self._broken = True
            session.run(lambda: self._job.call(self._timeout, "making groups", lambda: self._pool.make(needs.groups)))
            self._broken = False
        for axis in axes:
            self._pool.settle(axis)
        self._bound.update(mesh.universe for mesh in meshes)
        self._note_axes(meshes)
        self._bridges.note(needs.new)
        self._unused_options.note(needs.new, list(filter(self._is_adopted, meshes)))

    def _new_on_nccl(self, axes: Iterable[Mesh[Any]]) -> list[Mesh[Any]]:
        """Returns the NCCL axes whose ranks are not yet known to have a GPU each. Ranks on gloo may share one."""
        if self.device.type != "cuda" or self._sequence.peers.is_one_process or cuda.may_share_gpus():
            return []
        new = [axis for axis in axes if axis.size > 1 and axis not in self._gpus_checked]
        return list(filter(self._pool.wants_nccl, new))

    def _is_adopted(self, mesh: Mesh[Any]) -> bool:
        adopted = self._adopted.get(mesh.universe)
        return adopted is not None and adopted.serves(mesh)

    def _has_bound(self, mesh: Mesh[Any]) -> bool:
        """Returns whether this rank has a group for every axis of the mesh, or is outside the mesh."""
        axes = axes_of(mesh) if holds(mesh, self.rank) else []
        return self._is_adopted(mesh) or all(map(self._pool.serves, axes))

    def _group(self, axis: Mesh[Any], adopted: bool) -> ProcessGroup:
        self._check_open()
        return self._adopted[axis.universe].groups[axis] if adopted else self._pool.group(axis)

    def _device_mesh(self, mesh: Mesh[Any], adopted: bool) -> DeviceMesh:
        self._check_open()
        bridge = self._adopted[mesh.universe].bridge if adopted else self._bridges.of(mesh.universe, self._owner)
        made = bridge.made(mesh)
        if made is not None:
            return made
        axes = axes_of(mesh) if holds(mesh, self.rank) else []
        return bridge.make(mesh, [self._group(axis, adopted) for axis in axes])

    def _owner(self) -> str:
        """Returns the string that sets this Backend's DeviceMeshes apart from all others.

        Inductor's disk cache is keyed on it and stores group names, so it covers all that those names depend on.
        """
        naming = zlib.crc32(repr((self._pool.settings, self._job.backends, self.world_size, self._adoptions)).encode())
        return f"{self._job.prefix}/{self._name}/{naming:08x}/rank-{self.rank}"


def open_backend(name: str) -> Backend:
    if (backend := _by_name.get(name)) is None:
        raise BindError(_CLOSED)
    backend._check_open()
    return backend


def check_backend_argument(backend: object) -> None:
    if not isinstance(backend, Backend):
        raise TypeError(f"expected an fmesh.Backend, such as fmesh.Backend('cuda'), but got {brief(backend)}.")
