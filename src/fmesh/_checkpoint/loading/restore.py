"""`restore`: every rank plans, the ranks agree, then each reads its own boxes."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from fmesh._binding.backend import Backend, check_backend_argument
from fmesh._binding.calls import begin_call, bind_meshes, wait_for_background
from fmesh._binding.claims import Binds
from fmesh._checkpoint.formats.opening import open_source, unless_replaced
from fmesh._checkpoint.formats.source import Source
from fmesh._checkpoint.loading import agreement
from fmesh._checkpoint.loading.agreement import Agreed, Found, FoundNothing, LookAgain, Planned, Unreadable
from fmesh._checkpoint.loading.running import LocatedPlan, warn_of_dropped
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointDamaged, CheckpointError, CheckpointNotFound
from fmesh._job.failures import Failure
from fmesh._job.verdicts import Vote
from fmesh._state.build import Bound
from fmesh._state.like import read_like
from fmesh._state.match import plan_as_saved, plan_like
from fmesh._state.plan import JobRank
from fmesh._storage import locations
from fmesh._storage.interface import MaybeStale, cache_patience
from fmesh._storage.locations import PathLike
from fmesh._tree.selection import Selection, as_skips

_PAUSE = 0.5


class _Restore:
    """One rank's restore."""

    located: LocatedPlan
    result: Any

    def __init__(
        self, backend: Backend, path: object, like: object, skip: object, *, partial: bool, donate: bool
    ) -> None:
        self.session = begin_call(backend, "restore", CheckpointError)
        self._backend, self._path, self._like, self._skip = backend, path, like, skip
        self._partial, self._donate = partial, donate
        self._patience_ends: float | None = None

    def run(self) -> None:
        session, backend = self.session, self._backend
        wait_for_background(backend, session)
        while isinstance(agreed := session.step(self._open_and_plan, self._check), LookAgain):
            time.sleep(_PAUSE)
        if agreed.binds:
            bind_meshes(backend, session, lambda: map(Binds, self.located.plan.meshes))
        session.run(self._read)

    def _open_and_plan(self) -> Found:
        location = locations.storage_at(self._path).location
        self.session.set_location(location)
        skips = as_skips(self._skip)
        if self._donate and self._like is None:
            raise CheckpointError("donate=True reads into the tensors of `like`, but there is no `like`.")
        try:
            source = open_source(self._path)
            return without_collector(self._plan, source, skips)
        except CheckpointNotFound as error:
            return FoundNothing(location, str(error))
        except (CheckpointDamaged, MaybeStale) as error:
            return Unreadable(Failure.of(error))

    def _plan(self, source: Source, skips: Selection) -> Planned:
        reader = JobRank(self._backend.rank, self._backend.world_size, self._backend.device)
        template = read_like(self._like, reader)
        if self._like is not None:
            plan = plan_like(source, template, skips, donate=self._donate)
        elif not source.keeps.ranks or source.world_size == reader.world_size:
            plan = plan_as_saved(source, reader, source.root, skips)
        else:
            raise CheckpointError(
                f"without `like` each rank gets back what it saved, but {source.storage.location} was saved by "
                f"{source.world_size} and this job has {reader.world_size}. Pass like=... to say how to shard it now."
            )
        if plan.uncovered_inside and not self._partial:
            raise agreement.uncovered_error(plan.uncovered_inside)
        self.located = LocatedPlan(source, plan)
        uncovered = () if self._partial else plan.uncovered
        return agreement.planned(source, template.root, uncovered, skips, reader.rank, binds=bool(plan.meshes))

    def _check(self, votes: Sequence[Vote[Found]]) -> Agreed | LookAgain:
        """On rank 0."""
        if agreement.may_be_stale(votes):
            patience = cache_patience(self.session.peers.timeout)
            self._patience_ends = self._patience_ends or time.monotonic() + patience
            if time.monotonic() < self._patience_ends:
                return LookAgain()
        plans = agreement.check_all_found(votes)
        agreement.check_plans(plans, self.located.source.root)
        return Agreed(any(sent.binds for _, sent in plans))

    def _read(self) -> None:
        with unless_replaced(self.located.source):
            self.result = without_collector(self.located.run, Bound(self._backend))


def restore(
    path: PathLike,
    backend: Backend,
    *,
    like: object = None,
    skip: Iterable[str | Sequence[Any]] = (),
    partial: bool = False,
    donate: bool = False,
) -> Any:
    """Loads and binds a checkpoint, on any mesh. Each rank reads only its own shards.

    Collective: every rank calls it, and it blocks until all have read. The checkpoint may be fmesh's or torch's
    distributed checkpoint.

    Args:
        like: a tree that says which tensors this rank wants and how they are sharded. Its leaves are DTensors,
            LocalShards, NamedShardings, TensorInfos or plain tensors, also on the meta device. A part without
            tensors means whatever was saved there. Without `like`, each rank gets back what it saved.
        skip: paths that are not read, as dotted strings or tuples of keys. Where `like` has one, its own value stays.
        partial: allow saved paths that no rank's `like` covers.
        donate: read into the memory of `like`'s tensors. If reading fails, their contents are undefined. Use the
            result all the same: a state dict may hold copies, and plain values are only there.

    Raises:
        CheckpointError: on every rank, if anything fails on any.
    """
    check_backend_argument(backend)
    job = _Restore(backend, path, like, skip, partial=partial, donate=donate)
    job.session.carry_out(job.run)
    warn_of_dropped(job.located.plan)
    return job.result
