"""The supplier whose tree lies on the ranks of the job itself, and whose bytes travel over a process group."""

from collections.abc import Callable, Sequence

import attrs
import torch

from fmesh._binding.backend import Backend
from fmesh._binding.bound import bound_mesh
from fmesh._binding.calls import bind_meshes, kept_by, own_mesh
from fmesh._binding.claims import Binds
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._job.messages import digest, message
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._outline.nodes import SENT
from fmesh._outline.scan import PerRankLeaf, Scan, States, ValueLeaf, scan_tree
from fmesh._plan.like import is_empty
from fmesh._plan.plan import Wanted
from fmesh._restore.supplier import Delivery, Supplier
from fmesh._sharding.holders import region_of
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._tensors.history import history_refused, paths_with_history
from fmesh._tensors.memory import as_tensor
from fmesh._tensors.overlap import overlapping_pairs
from fmesh._transfer.live_outline import LiveOutline, LiveUnion, Recent
from fmesh._transfer.mover import Mover, Tensors
from fmesh._transfer.routes import Traffic, WantedShards, plan_traffic
from fmesh._transfer.schedule import Limits, Schedule, schedule_for
from fmesh._union.copies import MismatchPolicy

LIMITS = Limits()


@message
@attrs.frozen
class RouteRequest:
    """What each rank sends once it knows what it wants."""

    wanted: WantedShards
    known_tokens: Sequence[str]


@message
@attrs.frozen
class RouteReply:
    token: str
    traffic: Traffic | None
    """Who sends what to whom, unless every rank has a schedule for the token."""


@attrs.define
class _KeptBetweenCalls:
    """What a Backend keeps for the next reshard. It holds none of the user's tensors."""

    unions: Recent[LiveUnion] = attrs.Factory(Recent)
    schedules: Recent[Schedule] = attrs.Factory(Recent)
    mover: Mover | None = None
    was_cut_short: bool = False


def _may_have_history(scan: Scan) -> bool:
    """Looks only at the scan, which spares most calls a second walk of their tree."""
    return any(
        _may_have_history(leaf.inner) if isinstance(leaf, PerRankLeaf) else leaf.node.form.requires_grad
        for leaf in scan.leaves
        if not isinstance(leaf, ValueLeaf)
    )


class RanksSupplier(Supplier):
    location = LiveOutline.location
    phase = "move"
    _outline: LiveOutline

    def __init__(
        self, backend: Backend, verb: str, tree: object, states: Callable[[Session], States], policy: MismatchPolicy
    ) -> None:
        """`states` gives what `states_or_error` took of the tree's objects."""
        self._backend, self._verb, self._tree, self._states, self._policy = backend, verb, tree, states, policy
        self._kept = kept_by(backend, _KeptBetweenCalls)

    def open(self, session: Session) -> None:
        try:
            scan = without_collector(self._scan, session, self._states(session))
        except Exception as error:
            session.fail(error)
        self._outline = LiveOutline(session, scan, self._kept.unions, self._policy, self._backend.device)

    def _scan(self, session: Session, states: States) -> Scan | None:
        verb, tree = self._verb, self._tree
        if session.peers.is_one_process and session.world_size > 1:
            raise CheckpointError(f"{verb} needs every rank's shards, but the fake backend runs only one rank.")
        if self._kept.was_cut_short:
            raise CheckpointError(
                "an earlier reshard failed while data was on its way, so its messages could pass for this one's. "
                "Make a new Backend on every rank."
            )
        if tree is None or is_empty(tree):
            return None
        scan = scan_tree(tree, session.rank, session.world_size, session.ranks, states, SENT)
        if _may_have_history(scan) and (path := next(paths_with_history(tree, states), None)) is not None:
            raise CheckpointError(history_refused(verb, path), path=path)
        return scan

    def outline(self) -> LiveOutline:
        return self._outline

    def prepare(self, wanted: Sequence[Wanted]) -> Delivery:
        return _Transfer(self._backend, self._kept, self._outline, wanted)


class _Transfer(Delivery):
    _schedule: Schedule
    _mover: Mover

    def __init__(
        self, backend: Backend, kept: _KeptBetweenCalls, outline: LiveOutline, wanted: Sequence[Wanted]
    ) -> None:
        self._backend, self._kept, self._outline, self._wanted = backend, kept, outline, wanted
        self._numbers = [outline.number_of(each.array) for each in wanted]
        self._sources = {number: as_tensor(each.data) for number, each in outline.own.items()}
        self._check_no_source_is_overwritten()

    def _check_no_source_is_overwritten(self) -> None:
        """A tensor may be both sent and filled only as the same shard of the same array, which stays as it is."""
        donated = [(each, each.into) for each in self._wanted if each.into is not None]
        numbers, sources = list(self._sources), list(self._sources.values())
        for first, second in overlapping_pairs([into for _, into in donated], sources) if donated else ():
            if second < len(donated):
                continue
            (wanted, into), number = donated[first], numbers[second - len(donated)]
            source, (_, form, _, path) = self._sources[number], self._outline.own[number]
            held = region_of(form.sharding, form.shape, self._backend.rank)
            is_same_shard = (self._outline.number_of(wanted.array), wanted.region) == (number, held)
            if not (is_same_shard and _view_of(into) == _view_of(source)):
                raise CheckpointError(
                    f"filling {name_path(wanted.path)} would spoil {name_path(path)} of the source, since they share "
                    "memory. Clone one of them.",
                    path=wanted.path,
                )

    def agree(self, session: Session) -> None:
        backend, kept = self._backend, self._kept
        reply = session.step(lambda: RouteRequest(self._wanted_shards(), kept.schedules.tokens()), self._route)
        self._mover = kept.mover = kept.mover or Mover(backend.device)
        if (traffic := reply.traffic) is not None:
            bind_meshes(backend, session, lambda: [Binds(own_mesh(backend))] if session.world_size > 1 else [])
            session.run(lambda: self._add_schedule(reply.token, traffic))
        self._schedule = kept.schedules.get(reply.token)

    def _wanted_shards(self) -> WantedShards:
        wanted = self._wanted
        shardings: dict[NamedSharding | None, int] = {}
        # Hashing a mesh for each tensor would be slow.
        distinct = {id(each.sharding): each.sharding for each in wanted}
        places = {key: shardings.setdefault(sharding, len(shardings)) for key, sharding in distinct.items()}
        dtypes = [DTYPE_NAMES[each.cast_to or each.array.form.read_as] for each in wanted]
        return WantedShards(self._numbers, dtypes, [places[id(each.sharding)] for each in wanted], list(shardings))

    def _route(self, votes: Sequence[Vote[RouteRequest]]) -> RouteReply:
        """Runs on the leader."""
        wanted = [Vote(list(ranks), sent.wanted) for ranks, sent in votes]
        token = digest([self._outline.identity, wanted])
        if all(token in sent.known_tokens for _, sent in votes):
            return RouteReply(token, None)
        return RouteReply(token, without_collector(plan_traffic, self._outline.held_arrays, wanted))

    def _add_schedule(self, token: str, traffic: Traffic) -> None:
        schedule = without_collector(schedule_for, traffic, self._backend.rank, LIMITS)
        self._mover.make_room(schedule)
        self._kept.schedules.add(token, schedule)

    def fill(self, outs: Sequence[torch.Tensor]) -> int:
        backend, targets = self._backend, dict[int, list[torch.Tensor]]()
        for number, tensor in zip(self._numbers, outs, strict=True):
            targets.setdefault(number, []).append(tensor)
        group = bound_mesh(own_mesh(backend), backend).group() if backend.world_size > 1 else None
        self._kept.was_cut_short = True
        self._mover.run(self._schedule, Tensors(self._sources, targets), group)
        self._kept.was_cut_short = False
        return sum([each.nbytes for work in self._schedule.rounds for each in work.receives])


def _view_of(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
