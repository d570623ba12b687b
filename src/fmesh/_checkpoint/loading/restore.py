"""`restore`: every rank plans, the ranks agree, then each reads its own boxes."""

from collections.abc import Iterable, Sequence
from typing import Any

from fmesh._binding.backend import Backend, check_backend_argument
from fmesh._binding.calls import background_of, begin_call, bind_meshes
from fmesh._binding.claims import Binds
from fmesh._checkpoint.formats.opening import open_source
from fmesh._checkpoint.loading import agreement
from fmesh._checkpoint.loading.agreement import FoundNothing, Planned
from fmesh._checkpoint.loading.running import LocatedPlan, warn_of_dropped
from fmesh._core.collector import collector_paused
from fmesh._core.errors import CheckpointError, CheckpointNotFound
from fmesh._job.session import Vote
from fmesh._state.build import Bound
from fmesh._state.like import read_like
from fmesh._state.match import plan_as_saved, plan_like
from fmesh._state.plan import JobRank
from fmesh._storage.locations import PathLike
from fmesh._tree.selection import as_skips


class _Restore:
    """One rank's restore. Each method is run as a step."""

    located: LocatedPlan
    result: Any

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def plan(self, path: object, like: object, skip: object, *, partial: bool, donate: bool) -> Planned | FoundNothing:
        reader, skips = JobRank(self._backend.rank, self._backend.world_size, self._backend.device), as_skips(skip)
        if donate and like is None:
            raise CheckpointError("donate=True reads into the tensors of `like`, but there is no `like`.")
        try:
            source = open_source(path)
        except CheckpointNotFound as error:
            return FoundNothing(str(error))
        template = read_like(like, reader)
        if like is not None:
            plan = plan_like(source, template, skips, donate=donate)
        elif not source.keeps.ranks or source.world_size == reader.world_size:
            plan = plan_as_saved(source, reader, source.root, skips)
        else:
            raise CheckpointError(
                f"without `like` each rank gets back what it saved, but {source.storage.location} was saved by "
                f"{source.world_size} and this job has {reader.world_size}. Pass like=... to say how to shard it now."
            )
        if plan.uncovered_inside and not partial:
            raise agreement.uncovered_error(plan.uncovered_inside)
        self.located = LocatedPlan(source, plan)
        uncovered = () if partial else plan.uncovered
        return agreement.planned(source, template.root, uncovered, skips, reader.rank, binds=bool(plan.meshes))

    def check(self, votes: Sequence[Vote[Planned | FoundNothing]]) -> bool:
        """On rank 0. Returns whether any rank has a mesh to bind."""
        plans = agreement.check_all_found(votes)
        agreement.check_plans(plans, self.located.source.root)
        return any(sent.binds for _, sent in plans)

    def read(self) -> None:
        self.result = self.located.run(Bound(self._backend))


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
    background_of(backend).drain()
    session, job = begin_call(backend, "restore", CheckpointError), _Restore(backend)
    with collector_paused():
        if session.step(lambda: job.plan(path, like, skip, partial=partial, donate=donate), job.check):
            bind_meshes(backend, session, lambda: map(Binds, job.located.plan.meshes))
        session.run(job.read)
    warn_of_dropped(job.located.plan)
    return job.result
