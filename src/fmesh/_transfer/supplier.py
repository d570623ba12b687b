"""The supplier whose tree lies on the ranks of the job itself, and whose bytes travel over a process group."""

import functools
import itertools
from collections.abc import Sequence

import attrs
import torch

from fmesh._binding.backend import Backend, check_backend_argument
from fmesh._binding.bound import BoundMesh
from fmesh._binding.calls import Team, kept_by, team_of
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._job.failures import ranks_by
from fmesh._job.messages import digest, message
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._objects.capture import states_or_error
from fmesh._outline.nodes import SENT
from fmesh._outline.scan import PerRankLeaf, Scan, States, ValueLeaf, scan_tree
from fmesh._plan.like import is_empty
from fmesh._plan.plan import Wanted
from fmesh._restore.supplier import Delivery, Supplier
from fmesh._sharding.holders import region_of
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._tensors.history import history_refused, paths_with_history
from fmesh._tensors.overlap import overlapping_pairs
from fmesh._transfer.carrier import Carrier
from fmesh._transfer.fetch import Ask, Fetch, plan_fetch
from fmesh._transfer.live_outline import LiveOutline, LiveUnion, Recent
from fmesh._transfer.mover import Tensors
from fmesh._transfer.pull_routes import PullRouter
from fmesh._transfer.recipes import with_recipes
from fmesh._transfer.routes import Traffic, WantedShards, plan_traffic
from fmesh._transfer.schedule import Limits, Schedule, schedule_for
from fmesh._union.copies import as_policy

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
    fetches: Recent[Fetch] = attrs.Factory(Recent)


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
    _router: PullRouter

    def __init__(self, backend: Backend, verb: str, tree: object, on_mismatch: object) -> None:
        """Asks the tree's objects for their states, so make it between collective calls."""
        self._backend, self._verb, self._tree = backend, verb, with_recipes(tree)
        self._states, self._policy = states_or_error(self._tree), as_policy(on_mismatch)
        self._kept, self.carrier = kept_by(backend, _KeptBetweenCalls), kept_by(backend, Carrier)

    def open(self, session: Session) -> None:
        try:
            scan = without_collector(self._scan, session, self._states(session))
        except Exception as error:
            session.fail(error)
        self._outline = LiveOutline(session, scan, self._kept.unions, self._policy, self._backend.device)
        self._router = PullRouter(self._outline.held_arrays, session.rank)

    def _scan(self, session: Session, states: States) -> Scan | None:
        verb, tree = self._verb, self._tree
        if session.peers.is_one_process and session.world_size > 1:
            raise CheckpointError(f"{verb} needs every rank's shards, but the fake backend runs only one rank.")
        self.carrier.check_is_sound()
        if tree is None or is_empty(tree):
            return None
        scan = scan_tree(tree, session.rank, session.world_size, session.ranks, states, SENT)
        if _may_have_history(scan) and (path := next(paths_with_history(tree, states), None)) is not None:
            raise CheckpointError(history_refused(verb, path), path=path)
        return scan

    def outline(self) -> LiveOutline:
        return self._outline

    def prepare(self, wanted: Sequence[Wanted]) -> Delivery:
        backend, kept, outline = self._backend, self._kept, self._outline
        _check_no_source_is_overwritten(outline, wanted, backend.rank)
        if outline.union.expressions:
            return _WithDeferred(backend, kept, self, wanted)
        return _Transfer(backend, kept, self, wanted)

    def plan(self, votes: Sequence[Vote[Sequence[Ask]]]) -> Fetch:
        """Returns this rank's part in what all ask for, and makes room for it. It is local."""
        fetch = without_collector(plan_fetch, votes, self._outline.union.expression_of, self._router, LIMITS)
        for _, each in fetch.waves:
            self.carrier.make_room(self._backend, each.schedule)
        return fetch


def _check_no_source_is_overwritten(outline: LiveOutline, all_wanted: Sequence[Wanted], rank: int) -> None:
    """A tensor may be both sent and filled only as the same shard of the same array, which stays as it is."""
    if not (donated := [(each, each.into) for each in all_wanted if each.into is not None]):
        return
    shards = outline.shards()
    numbers = list(shards)
    for first, second in overlapping_pairs([into for _, into in donated], list(shards.values())):
        if second < len(donated):
            continue
        (wanted, into), number = donated[first], numbers[second - len(donated)]
        _, form, _, path = outline.own[number]
        held = region_of(form.sharding, form.shape, rank)
        is_same_shard = (outline.number_of(wanted.array), wanted.region) == (number, held)
        if not (is_same_shard and _view_of(into) == _view_of(shards[number])):
            raise CheckpointError(
                f"filling {name_path(wanted.path)} would spoil {name_path(path)} of the source, since they share "
                "memory. Clone one of them.",
                path=wanted.path,
            )


class _Transfer(Delivery):
    """Delivers shards of the arrays that the ranks hold."""

    _schedule: Schedule

    def __init__(
        self, backend: Backend, kept: _KeptBetweenCalls, ranks: RanksSupplier, wanted: Sequence[Wanted]
    ) -> None:
        self._backend, self._kept, self._wanted = backend, kept, wanted
        self._carrier, self._outline = ranks.carrier, ranks.outline()
        self._numbers = [self._outline.number_of(each.array) for each in wanted]
        self.shards = self._outline.shards()

    def agree(self, session: Session) -> None:
        kept = self._kept
        reply = session.step(lambda: RouteRequest(self._wanted_shards(), kept.schedules.tokens()), self._route)
        if (traffic := reply.traffic) is not None:
            self._carrier.connect(self._backend, session)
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
        self._carrier.make_room(self._backend, schedule)
        self._kept.schedules.add(token, schedule)

    def fill(self, outs: Sequence[torch.Tensor]) -> int:
        targets: dict[int, list[torch.Tensor]] = {}
        for number, tensor in zip(self._numbers, outs, strict=True):
            targets.setdefault(number, []).append(tensor)
        return self._carrier.carry(self._backend, self._schedule, Tensors(self.shards, targets))


class _WithDeferred(Delivery):
    """Delivers from a tree in which some arrays are made by recipes. The others go as they would without those."""

    _fetch: Fetch

    def __init__(
        self, backend: Backend, kept: _KeptBetweenCalls, ranks: RanksSupplier, wanted: Sequence[Wanted]
    ) -> None:
        self._backend, self._fetches, self._ranks = backend, kept.fetches, ranks
        made = ranks.outline().union.expressions
        self._is_made = [each.array.name in made for each in wanted]
        self._made = list(itertools.compress(wanted, self._is_made))
        self._plain = _Transfer(backend, kept, ranks, [each for each in wanted if each.array.name not in made])

    def agree(self, session: Session) -> None:
        self._plain.agree(session)
        asks, fetches = list(map(Ask.of, self._made)), self._fetches
        token, is_known = session.step(lambda: (digest(asks), fetches.tokens()), self._token)
        if not is_known:
            asked = session.step(lambda: asks, lambda votes: [(list(ranks), sent) for ranks, sent in votes])
            session.run(lambda: fetches.add(token, self._ranks.plan([Vote(ranks, sent) for ranks, sent in asked])))
        self._fetch = fetches.get(token)

    def _token(self, votes: Sequence[Vote[tuple[str, list[str]]]]) -> tuple[str, bool]:
        """Runs on the leader. Returns a name for what the ranks ask for, and whether all have a plan for that."""
        askers = ranks_by((ranks, asks) for ranks, (asks, _) in votes)
        token = digest([self._ranks.outline().identity, *[(asks, sorted(ranks)) for asks, ranks in askers.items()]])
        return token, all(token in known for _, (_, known) in votes)

    def fill(self, outs: Sequence[torch.Tensor]) -> int:
        size = self._plain.fill([out for out, is_made in zip(outs, self._is_made, strict=True) if not is_made])
        carry = functools.partial(self._ranks.carrier.carry, self._backend)
        made = list(itertools.compress(outs, self._is_made))
        return size + self._fetch.run(self._plain.shards, self._made, made, self._backend.device, carry)


def whole_job(verb: str, backend: object) -> Team:
    """Returns the team of all ranks. A BoundMesh is refused on all of them, by a call that fails."""
    job = backend.backend if isinstance(backend, BoundMesh) else backend
    check_backend_argument(job)
    team = team_of(job)

    def check() -> None:
        if backend is not job:
            raise TypeError(f"{verb} is a call of the whole job, so it takes the Backend and not a BoundMesh.")

    team.before(verb, check)
    return team


def _view_of(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
