"""The steps of one `reshard`: unite the trees, agree on what each rank wants, then move it."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from fmesh._binding.backend import Backend
from fmesh._binding.bound import bound_mesh
from fmesh._binding.calls import bind_meshes, kept_by, own_mesh
from fmesh._binding.claims import Binds
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._job.messages import digest, message
from fmesh._job.session import Session
from fmesh._job.timing import Stopwatch, milliseconds_since
from fmesh._job.verdicts import Vote
from fmesh._outline.scan import PerRankLeaf, Scan, States, ValueLeaf, scan_tree
from fmesh._plan.like import LIKE, Template, likes_in, read_like
from fmesh._plan.match import plan_as_saved, plan_like, plan_nothing, saved_paths
from fmesh._plan.placement import Options
from fmesh._plan.plan import Bound, JobRank, Plan, allocate, build
from fmesh._restore import agreement
from fmesh._restore.agreement import Planned
from fmesh._restore.donations import take_donations
from fmesh._sharding.boxes import Region, as_region, whole
from fmesh._sharding.holders import region_of
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._tensors.history import history_refused, paths_with_history
from fmesh._transfer.live_outline import LiveOutline
from fmesh._transfer.mover import Mover, Tensors
from fmesh._transfer.old_overlaps import Use, check_apart
from fmesh._transfer.old_recent import Recent
from fmesh._transfer.old_uniting import Union
from fmesh._transfer.routes import Traffic, WantedShards, plan_traffic
from fmesh._transfer.schedule import Limits, Schedule, schedule_for
from fmesh._tree.selection import Selection
from fmesh._union.copies import CURES, DRIFT, Finding, MismatchPolicy

LIMITS = Limits()


@attrs.frozen
class Order:
    """The arguments of a call, checked."""

    tree: object
    states: States
    like: object
    skips: Selection
    options: Options
    partial: bool
    policy: MismatchPolicy


@message
@attrs.frozen
class Wanting:
    """From each rank, once it has matched its `like`."""

    planned: Planned
    wanted_shards: WantedShards
    known: Sequence[str]


@message
@attrs.frozen
class Routed:
    """From the leader."""

    token: str
    traffic: Traffic | None
    """Left out if every rank knows the token."""
    binds: bool


@attrs.define
class _Memory:
    """What a Backend keeps between calls. It holds none of the user's tensors."""

    unions: Recent[Union] = attrs.Factory(Recent)
    schedules: Recent[Schedule] = attrs.Factory(Recent)
    mover: Mover | None = None
    """Made along with the group."""
    was_cut_short: bool = False


def _is_empty(tree: object) -> bool:
    return isinstance(tree, dict) and not tree


def _may_have_history(scan: Scan) -> bool:
    """This spares most calls a second walk of their tree."""
    return any(
        _may_have_history(leaf.inner) if isinstance(leaf, PerRankLeaf) else leaf.node.form.requires_grad
        for leaf in scan.leaves
        if not isinstance(leaf, ValueLeaf)
    )


def _mismatch(found: Finding) -> CheckpointError:
    text = f"ranks that pass one path must pass the same values, but {found}. {DRIFT} {CURES}"
    return CheckpointError(text, path=found.paths[0], ranks=found.ranks)


class Resharding:
    """One rank's part in one call."""

    plan: Plan
    _outline: LiveOutline
    _result: Any

    def __init__(self, backend: Backend, session: Session, order: Order, stopwatch: Stopwatch) -> None:
        self._backend, self._session, self._order, self._stopwatch = backend, session, order, stopwatch
        self._memory = kept_by(backend, _Memory)
        self._numbers: list[int] = []
        """The array of each wanted box."""
        self._allocated: dict[int, torch.Tensor] = {}

    def run(self) -> Any:
        session, memory = self._session, self._memory
        try:
            scan = without_collector(self._scan)
        except Exception as error:
            session.fail(error)
        self._outline = LiveOutline(session, scan, memory.unions, self._order.policy)
        if self._outline.has_copies:
            # In a step of their own, since the digests would make every rank send its wishes in full.
            self._outline.copies.check(session, self._backend.device, _mismatch, lambda: None, lambda votes: None)
        routed = session.step(lambda: without_collector(self._want), self._route)
        if routed.binds or routed.traffic is not None:
            own = [own_mesh(self._backend)] if session.world_size > 1 else []
            bind_meshes(self._backend, session, lambda: map(Binds, [*self.plan.meshes, *own]))
        mover = memory.mover = memory.mover or Mover(self._backend.device)
        if (traffic := routed.traffic) is not None:
            session.run(lambda: self._prepare(routed.token, traffic, mover))
        self._stopwatch.lap("plan")
        session.step(lambda: self._move(memory.schedules.get(routed.token), mover), self._log)
        return self._result

    def _scan(self) -> Scan | None:
        session, tree = self._session, self._order.tree
        if session.peers.is_one_process and session.world_size > 1:
            raise CheckpointError("reshard needs every rank's shards, but the fake backend runs only one rank.")
        if self._memory.was_cut_short:
            raise CheckpointError(
                "an earlier reshard failed while data was on its way, so its messages could pass for this one's. "
                "Make a new Backend on every rank."
            )
        if tree is None or _is_empty(tree):
            return None
        scan = scan_tree(tree, session.rank, session.world_size, session.ranks, self._order.states)
        if _may_have_history(scan) and (path := next(paths_with_history(tree, self._order.states), None)) is not None:
            raise CheckpointError(history_refused("reshard", path), path=path)
        return scan

    def _match(self, template: Template) -> Plan:
        order, outline = self._order, self._outline
        if order.like is None:
            return plan_as_saved(outline, template.reader, outline.root, order.skips)
        if _is_empty(order.like):
            return plan_nothing(outline, template, order.skips)
        return plan_like(outline, template, order.skips, order.options)

    def _want(self) -> Wanting:
        """All that can fail on this rank comes here, before any data moves."""
        order, outline, session = self._order, self._outline, self._session
        template = read_like(order.like, JobRank(session.rank, session.world_size, self._backend.device, session.ranks))
        plan = self.plan = self._match(template)
        if plan.uncovered_inside and not order.partial:
            raise agreement.uncovered_error(LIKE, plan.uncovered_inside)
        self._numbers = [outline.number_of(each.array) for each in plan.wanted]
        if plan.donations:
            self._check_donations()
        donated = {donation.wanted for donation in plan.donations}
        self._allocated = {index: allocate(each) for index, each in enumerate(plan.wanted) if index not in donated}
        paths = itertools.chain(
            (path for path, _ in likes_in(template.root)), saved_paths(outline, outline.root, order.skips, session.rank)
        )
        uncovered = () if order.partial else plan.uncovered
        planned = agreement.planned(outline, paths, uncovered, order.skips, binds=bool(plan.meshes), allocates=False)
        return Wanting(planned, self._wanted_shards(), self._memory.schedules.tokens())

    def _check_donations(self) -> None:
        wanted, rank = self.plan.wanted, self._session.rank
        uses = [
            Use(local, wanted[index].path, True, (self._numbers[index], wanted[index].region))
            for index, local, _ in self.plan.donations
        ]
        regions: dict[int, Region] = {}
        for number, (tensor, leaf) in self._outline.own.items():
            form = leaf.node.form
            if id(form) not in regions:
                regions[id(form)] = (
                    region_of(form.sharding, form.shape, rank) if form.sharding else as_region(whole(form.shape))
                )
            uses.append(Use(tensor, leaf.path, False, (number, regions[id(form)])))
        check_apart(uses)

    def _wanted_shards(self) -> WantedShards:
        wanted = self.plan.wanted
        shardings: dict[NamedSharding | None, int] = {}
        # Hashing a mesh for each tensor would be slow.
        distinct = {id(each.sharding): each.sharding for each in wanted}
        places = {key: shardings.setdefault(sharding, len(shardings)) for key, sharding in distinct.items()}
        dtypes = [DTYPE_NAMES[each.cast_to or each.array.form.read_as] for each in wanted]
        return WantedShards(self._numbers, dtypes, [places[id(each.sharding)] for each in wanted], list(shardings))

    def _route(self, votes: Sequence[Vote[Wanting]]) -> Routed:
        """On the leader."""
        agreement.check_plans([Vote(ranks, sent.planned) for ranks, sent in votes], self._outline.root, LIKE)
        wanted_shards = [Vote(list(ranks), sent.wanted_shards) for ranks, sent in votes]
        token, binds = digest([self._outline.identity, wanted_shards]), any(sent.planned.binds for _, sent in votes)
        if all(token in sent.known for _, sent in votes):
            return Routed(token, None, binds)
        return Routed(token, without_collector(plan_traffic, self._outline.supplies(), wanted_shards), binds)

    def _prepare(self, token: str, traffic: Traffic, mover: Mover) -> None:
        schedule = without_collector(schedule_for, traffic, self._session.rank, LIMITS)
        mover.make_room(schedule)
        self._memory.schedules.add(token, schedule)

    def _move(self, schedule: Schedule, mover: Mover) -> Sequence[int]:
        """Reports the bytes that arrived, and the milliseconds."""
        backend, memory, start = self._backend, self._memory, time.monotonic()
        memory.was_cut_short = True
        tensors = self._allocated | take_donations(self.plan)
        data = [tensors[index] for index in range(len(tensors))]
        targets: dict[int, list[torch.Tensor]] = {}
        for number, tensor in zip(self._numbers, data, strict=True):
            targets.setdefault(number, []).append(tensor)
        sources = {number: tensor for number, (tensor, _) in self._outline.own.items()}
        group = bound_mesh(own_mesh(backend), backend).group() if backend.world_size > 1 else None
        mover.run(schedule, Tensors(sources, targets), group)
        memory.was_cut_short = False
        self._result = without_collector(build, self.plan, data, Bound(backend)).tree
        return sum([each.nbytes for work in schedule.rounds for each in work.receives]), milliseconds_since(start)

    def _log(self, reports: Sequence[Vote[Sequence[int]]]) -> None:
        self._stopwatch.lap("move")
        size = sum(len(ranks) * report[0] for ranks, report in reports)
        self._stopwatch.log("resharded", size, "moving", [(ranks, report[1]) for ranks, report in reports])
