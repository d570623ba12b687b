"""The one driver behind `load`, `restore`, `restore_into`, `reshard` and `reshard_into`.

Every rank plans, and the leader checks the plans together. Then the ranks compare what will share memory, bind, fill
and build. Nothing of the caller's changes before the comparisons have passed on all ranks.
"""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from fmesh._binding.calls import Team, bind_meshes
from fmesh._binding.claims import Binds, check_within
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointDamaged, CheckpointError, CheckpointNotFound
from fmesh._job import sample_orders
from fmesh._job.failures import Failure
from fmesh._job.session import Session
from fmesh._job.timing import LoggedCall, Stopwatch, milliseconds_since
from fmesh._job.verdicts import Vote
from fmesh._mesh.queries import mesh_text
from fmesh._objects import meta
from fmesh._outline.nodes import Outline
from fmesh._plan.like import Template
from fmesh._plan.match import make_plan
from fmesh._plan.plan import Built, FillOptions, Plan, Wanted, allocate, build, reader_of
from fmesh._restore import agreement
from fmesh._restore.agreement import FoundNothing, Look, MustFetch, StepsNeeded, Unreadable
from fmesh._restore.donations import Comparison, check_donations, comparisons_for, overwriting_donations
from fmesh._restore.shards import PassedShards, check_listings
from fmesh._restore.supplier import Delivery, NotFetched, Supplier
from fmesh._restore.target import Target, check_none_stays_on_meta
from fmesh._storage.interface import MaybeStale
from fmesh._tensors.views import laid_over

_PAUSE = 0.5
"""The seconds between two looks at what may be stale."""


class Driver:
    """One rank's part in one public call. Its methods are collective over the team."""

    def __init__(self, team: Team, verb: str, supplier: Supplier, options: FillOptions) -> None:
        self._team, self._verb, self._supplier, self._options = team, verb, supplier, options
        self._stopwatch = Stopwatch()
        self._reports: list[Vote[Sequence[int]]] = []
        """The bytes and the milliseconds of each rank's filling. Only the leader has them."""
        self.has_begun_to_fill = False
        """Whether anything of the caller's may have changed. It is the same on all ranks."""
        self.wanted: Sequence[Wanted] = ()
        """The boxes of this rank's latest plan."""
        self._marked: list[meta.Marked] = []
        self._half_filled: Sequence[torch.Tensor] = ()
        """The caller's tensors, from when a filling begins until it has succeeded on all ranks."""

    def wipe(self) -> None:
        """Overwrites what a failed filling has left in the caller's tensors, so that none of it passes for a value."""
        for tensor in self._half_filled:
            meta.wipe(tensor)
        self._half_filled = ()

    def switch_to(self, supplier: Supplier) -> None:
        """Lets `fill_target` try again on the same target, with what it knows of the tensors that it has allocated."""
        self._supplier = supplier

    def new_tree(self, template: Template) -> Any:
        return self._run(template).built.tree

    def fill_target(self, tree: object) -> None:
        """The objects' own code runs between the collective calls, since it may make such calls itself.

        If any rank has tensors on the meta device, the first run only checks, so that a call which is refused allocates
        nothing. Allocating replaces the tensors that the template refers to, so the target is then read and run again.
        """
        team, verb, marked = self._team, self._verb, self._marked
        target = team.before(verb, lambda: Target(tree, reader_of(team), self._options.skips))
        filling = self._run(target.template, has_meta=bool(target.on_meta))
        if filling.needs.allocates:
            self.has_begun_to_fill = True
            team.together(verb, lambda: marked.extend(meta.allocate(target.on_meta, team.device)))
            self._stopwatch.lap("allocate")
            target = team.before(verb, lambda: Target(tree, reader_of(team), self._options.skips, is_allocated=True))
            filling = self._run(target.template)
        team.together(verb, lambda: target.load(filling.built, marked))
        self._stopwatch.lap("load")

    def log(self, call: LoggedCall, location: str | None = None) -> None:
        if self._reports:
            size = sum(len(ranks) * report[0] for ranks, report in self._reports)
            times = [(ranks, report[1]) for ranks, report in self._reports]
            self._stopwatch.log(call, location, size, times)

    def _run(self, template: Template, *, has_meta: bool = False) -> "_Filling":
        """Makes one collective call. It stops before filling if some rank has to allocate first."""
        session = self._team.begin(self._verb)
        filling = _Filling(self._team, session, self._supplier, template, self._options, has_meta=has_meta)

        def steps() -> None:
            filling.plan_and_check()
            self.wanted = filling.wanted
            self._stopwatch.lap("plan")
            if not filling.needs.allocates:
                self._half_filled, self.has_begun_to_fill = filling.donated(), True
                filling.fill(self._reports.extend)
                self._half_filled = ()
                self._team.note_meshes(template.shard_meshes)
                if filling.has_loader:
                    self._team.note_running()
                if self._verb == "resume" or not self._options.partial:  # The rest only take a part from some run.
                    sample_orders.note_restored(filling.sample_orders)
                self._stopwatch.lap(self._supplier.phase)

        session.carry_out(steps)
        return filling


@attrs.define(eq=False, repr=False)
class _Filling:
    """The steps of one collective call, with what each leaves for the next."""

    _team: Team
    _session: Session
    _supplier: Supplier
    _template: Template
    _options: FillOptions
    _has_meta: bool
    _patience_ends: float | None = None
    _shards: PassedShards | None = None
    _kinds: Sequence[Sequence[int]] = ()
    """The sets of ranks that reported the same plan. Only the leader has them."""
    _outline: Outline = attrs.field(init=False)
    _plan: Plan = attrs.field(init=False)
    _comparisons: Sequence[Comparison] = attrs.field(init=False)
    _delivery: Delivery = attrs.field(init=False)
    _for_comparisons: Sequence[Delivery] = attrs.field(init=False)
    _outs: Sequence[torch.Tensor] = attrs.field(init=False)
    needs: StepsNeeded = attrs.field(init=False)
    built: Built = attrs.field(init=False)

    @property
    def wanted(self) -> Sequence[Wanted]:
        return self._plan.wanted

    @property
    def has_loader(self) -> bool:
        return self._plan.has_loader

    @property
    def sample_orders(self) -> Sequence[str]:
        return self._outline.sample_orders

    def plan_and_check(self) -> None:
        session, backend = self._session, self._team.backend
        self._supplier.open(session)
        look = functools.partial(without_collector, self._look)
        while not isinstance(needs := session.step(look, self._judge), StepsNeeded):
            if needs is None:
                time.sleep(_PAUSE)
            else:
                self._supplier.fetch_missing(session)
        self.needs = needs
        if needs.listers:
            session.step(
                lambda: self._shards.listing() if self._shards and session.rank in needs.listers else [],
                lambda votes: check_listings(self._kinds, votes, self._template.subject),
            )
        for number in range(needs.comparisons):
            self._compare(number)
        if not needs.allocates:
            if needs.binds and backend is not None:
                bind_meshes(backend, session, lambda: map(Binds, self._plan.meshes))
            self._delivery.agree(session)

    def _look(self) -> Look:
        """Plans. All that can fail on one rank alone comes here, so that no rank is left waiting for its data."""
        try:
            outline = self._outline = self._supplier.outline()
            with self._supplier.watching():
                plan = self._plan = make_plan(outline, self._template, self._options)
                self._check_plan(plan)
                self._comparisons = list(comparisons_for(plan, self._template, outline.words))
                # The supplier comes first, so that no memory is allocated for a size that damaged files only claim.
                self._delivery = self._supplier.prepare(plan.wanted)
                self._for_comparisons = [self._supplier.prepare(each.wanted) for each in self._comparisons]
                self._outs = [] if self._has_meta else list(map(_out_for, plan.wanted))
                # A lazy tree's identity hashes its plain tensors. A single rank has nobody to compare that with.
                identity = outline.identity if self._team.size > 1 else ""
        except NotFetched:
            return MustFetch()
        except (CheckpointNotFound, CheckpointDamaged, MaybeStale) as error:
            if self._team.backend is None:  # No other rank can have seen something else.
                raise
            if isinstance(error, CheckpointNotFound):
                return FoundNothing(self._supplier.location, str(error))
            return Unreadable(Failure.of(error))
        needs = StepsNeeded(len(self._comparisons), self._has_meta, self._team.may_bind and bool(plan.meshes))
        if self._options.donate:
            self._shards = PassedShards(self._template, self._options.skips, self._session.rank)
        shards = self._shards.digests() if self._shards else ()
        return agreement.planned(outline, identity, self._template, plan, self._options.skips, needs, shards)

    def _check_plan(self, plan: Plan) -> None:
        team, session = self._team, self._session
        if self._options.donate:
            self._template.check_can_be_filled(self._options.skips)
        check_donations(plan, self._template, self._outline.words)
        check_none_stays_on_meta(self._template, plan, self._options.skips)
        if team.backend is None or team.may_bind:
            return
        for mesh in (*self._template.shard_meshes, *plan.meshes):
            check_within(mesh, session.rank, session.ranks)
        if unbound := [mesh for mesh in plan.meshes if not team.has_bound(mesh)]:
            raise CheckpointError(
                f"a call over a mesh makes no groups, but mesh {mesh_text(unbound[0])} is not bound. "
                "Call fmesh.bind for it first, on every rank of the job."
            )

    def _judge(self, votes: Sequence[Vote[Look]]) -> StepsNeeded | MustFetch | None:
        """Runs on the leader. None tells the ranks to look again after a pause."""
        if any(isinstance(sent, MustFetch) for _, sent in votes):
            return MustFetch()
        if agreement.may_be_stale(votes):
            self._patience_ends = self._patience_ends or time.monotonic() + self._supplier.patience
            if time.monotonic() < self._patience_ends:
                return None
        self._kinds = [ranks for ranks, _ in votes]
        return agreement.check_plans(agreement.check_all_found(votes), self._outline, self._template)

    def _compare(self, number: int) -> None:
        """A rank with nothing left to compare still takes part, since it may hold what the others fetch."""
        comparison = self._comparisons[number] if number < len(self._comparisons) else None
        delivery = self._supplier.prepare(()) if comparison is None else self._for_comparisons[number]
        values = list[torch.Tensor]()

        def fetch_and_check() -> None:
            with self._supplier.watching():
                delivery.fill(values)
            if comparison is not None:
                comparison.check(values)

        self._session.run(lambda: values.extend(map(allocate, comparison.wanted if comparison else ())))
        delivery.agree(self._session)
        delivery.begin_filling(self._session, values)
        self._session.run(fetch_and_check)

    def donated(self) -> list[torch.Tensor]:
        return [out for out, wanted in zip(self._outs, self._plan.wanted, strict=True) if wanted.into is not None]

    def fill(self, take_reports: Callable[[Sequence[Vote[Sequence[int]]]], None]) -> None:
        """The leader's `take_reports` gets the bytes that each rank fetched, and its milliseconds."""
        start, outs = time.monotonic(), self._outs

        def finish() -> Sequence[int]:
            with self._supplier.watching():
                size = self._delivery.fill(outs)
            self.built = build(self._plan, outs, self._template.reader, self._team.backend)
            return size, milliseconds_since(start)

        with overwriting_donations(self._plan):
            self._delivery.begin_filling(self._session, outs)
            self._session.step(functools.partial(without_collector, finish), take_reports)


def _out_for(wanted: Wanted) -> torch.Tensor:
    """Returns the memory for a box, as a tensor that any thread may write to, whatever its autograd mode."""
    if (into := wanted.into) is None:
        return allocate(wanted)
    if into.is_inference():
        with torch.inference_mode(False):
            return laid_over(into.untyped_storage(), into)
    return into.detach() if into.requires_grad else into
