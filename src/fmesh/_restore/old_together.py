"""The steps of a collective load: every rank plans, the ranks agree, then each reads its own boxes."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence

import attrs

from fmesh._binding.calls import Team, bind_meshes
from fmesh._binding.claims import Binds, check_within
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointDamaged, CheckpointError, CheckpointNotFound
from fmesh._formats.lazy.source import LazySource
from fmesh._formats.opening import Fetched, fetch, is_tree, note_familiar, open_source, open_storage, unless_replaced
from fmesh._formats.source import Source
from fmesh._job import background
from fmesh._job.failures import Failure
from fmesh._job.timing import Stopwatch, milliseconds_since
from fmesh._job.verdicts import Vote
from fmesh._mesh.queries import mesh_text
from fmesh._plan.like import Template, likes_in
from fmesh._plan.match import saved_paths
from fmesh._plan.plan import Bound, Built, JobRank, Plan, Unbound
from fmesh._restore import agreement
from fmesh._restore.agreement import Agreed, AwaitsManifest, Found, FoundNothing, LookAgain, Planned, Unreadable
from fmesh._restore.old_running import LocatedPlan
from fmesh._storage import locations
from fmesh._storage.interface import MaybeStale, Storage, cache_patience
from fmesh._tree.selection import Selection
from fmesh._tree.traversal import Path

_PAUSE = 0.5


@attrs.frozen
class Planning:
    """What a call has made of its arguments and a source."""

    template: Template
    plan: Plan
    renamed_paths: Iterable[Path] = ()
    """Saved paths under the names by which they were matched, where those differ."""
    allocates: bool = False


class Reading:
    """One rank's part in one call. Making it begins the call."""

    located: LocatedPlan
    built: Built
    has_read: bool

    def __init__(
        self,
        team: Team,
        verb: str,
        path: object,
        skips: Selection,
        make_plan: Callable[[Source, JobRank], Planning],
        stopwatch: Stopwatch,
        *,
        partial: bool,
    ) -> None:
        self._session = team.begin(verb)
        self._team, self._path, self._skips, self._make_plan = team, path, skips, make_plan
        self._stopwatch, self._partial = stopwatch, partial
        self._patience_ends: float | None = None
        self._storage: Storage | None = None
        self._fetched: Fetched | None = None
        self._source: Source | None = None
        self._reports: Sequence[Vote[Sequence[int]]] = ()

    def run(self) -> None:
        """It stops before reading if some rank has to allocate first."""
        try:
            self.has_read = self._session.carry_out(self._steps)
        except CheckpointDamaged:
            if self._source is not None:  # Another rank may have found the damage.
                note_familiar(self._source)
            raise
        if self.has_read:
            note_familiar(self.located.source)

    def log(self) -> None:
        """Only the leader has the ranks' reports."""
        if self._reports:
            size = sum(len(ranks) * report[0] for ranks, report in self._reports)
            times = [(ranks, report[1]) for ranks, report in self._reports]
            self._stopwatch.log(f"restored {self.located.source.location}", size, "reading", times)

    def _steps(self) -> bool:
        session, backend = self._session, self._team.backend
        self._team.wait_for_background(session)
        while not isinstance(agreed := session.step(self._open_and_plan, self._check), Agreed):
            if isinstance(agreed, Fetched):
                self._fetched = agreed
            else:
                time.sleep(_PAUSE)
        if agreed.binds and backend is not None and not agreed.allocates:
            bind_meshes(backend, session, lambda: map(Binds, self.located.plan.meshes))
        self._stopwatch.lap("plan")
        if not agreed.allocates:
            if agreed.compares:
                session.run(self._check_ties)
            session.step(self._read, self._keep_reports)
            self._stopwatch.lap("read")
        return not agreed.allocates

    def _open_and_plan(self) -> Found | AwaitsManifest:
        storage = self._storage = None if is_tree(self._path) else locations.storage_at(self._path, self._team.timeout)
        location = LazySource.location if storage is None else storage.location
        self._session.set_location(location)
        if storage is not None and storage.is_object_store and self._fetched is None and self._team.size > 1:
            return AwaitsManifest()
        try:
            source = open_source(self._path) if storage is None else open_storage(storage, self._fetched)
            self._source = source
            with unless_replaced(source):
                return without_collector(self._plan, source)
        except CheckpointNotFound as error:
            return FoundNothing(location, str(error))
        except (CheckpointDamaged, MaybeStale) as error:
            return Unreadable(Failure.of(error))

    def _plan(self, source: Source) -> Planned:
        session, team = self._session, self._team
        planning = self._make_plan(source, JobRank(session.rank, session.world_size, team.device, session.ranks))
        plan = planning.plan
        if plan.uncovered_inside and not self._partial:
            raise agreement.uncovered_error(plan.subject, plan.uncovered_inside)
        if team.backend is not None and not team.may_bind:
            self._check_meshes(planning)
        self.located = LocatedPlan(source, plan)
        paths = itertools.chain(
            (path for path, _ in likes_in(planning.template.root)),
            planning.renamed_paths,
            saved_paths(source, source.root, self._skips, session.rank),
        )
        uncovered, binds = () if self._partial else plan.uncovered, team.may_bind and bool(plan.meshes)
        sent = agreement.planned(source, paths, uncovered, self._skips, binds=binds, allocates=planning.allocates)
        return agreement.with_objects(sent, source.root, plan)

    def _check_meshes(self, planning: Planning) -> None:
        """For a call over a mesh."""
        for mesh in (*planning.template.shard_meshes, *planning.plan.meshes):
            check_within(mesh, self._session.rank, self._session.ranks)
        for mesh in planning.plan.meshes:
            if not self._team.has_bound(mesh):
                raise CheckpointError(
                    f"a call over a mesh makes no groups, but mesh {mesh_text(mesh)} is not bound. "
                    "Call fmesh.bind for it first, on every rank of the job."
                )

    def _check(self, sent: Sequence[Vote[Found | AwaitsManifest]]) -> Agreed | LookAgain | Fetched:
        """On the leader."""
        storage = self._storage
        votes = [Vote(ranks, found) for ranks, found in sent if not isinstance(found, AwaitsManifest)]
        if len(votes) < len(sent):
            if storage is None:
                return Fetched(LazySource.location)
            background.wait_for(storage.location)
            return fetch(storage)
        may_cache = storage is not None and not storage.is_object_store and self._team.backend is not None
        if may_cache and agreement.may_be_stale(votes):
            patience = cache_patience(self._session.peers.timeout)
            self._patience_ends = self._patience_ends or time.monotonic() + patience
            if time.monotonic() < self._patience_ends:
                return LookAgain()
        plans = agreement.check_all_found(votes)
        agreement.check_plans(plans, self.located.source.root, self.located.plan.subject)
        return Agreed(
            binds=any(plan.binds for _, plan in plans),
            allocates=any(plan.allocates for _, plan in plans),
            compares=any(plan.compares for _, plan in plans),
        )

    def _check_ties(self) -> None:
        with unless_replaced(self.located.source):
            self.located.check_ties()

    def _read(self) -> Sequence[int]:
        """Reports the bytes and the milliseconds."""
        backend, start = self._team.backend, time.monotonic()
        with unless_replaced(self.located.source):
            self.built = without_collector(self.located.run, Unbound(0) if backend is None else Bound(backend))
        size = sum([math.prod(each.shape) * each.array.form.element.size for each in self.located.plan.wanted])
        return size, milliseconds_since(start)

    def _keep_reports(self, reports: Sequence[Vote[Sequence[int]]]) -> None:
        self._reports = reports
