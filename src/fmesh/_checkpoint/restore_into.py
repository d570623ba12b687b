"""`restore_into`, the one call that changes objects."""

import functools

from fmesh._binding.calls import Callers, Team, team_of
from fmesh._core.inputs import as_flag
from fmesh._formats.opening import SourceLike
from fmesh._formats.source import Source
from fmesh._job.timing import Stopwatch
from fmesh._objects import meta
from fmesh._plan.plan import JobRank
from fmesh._restore.old_together import Planning, Reading
from fmesh._restore.target import Target
from fmesh._tree.selection import Selection, Skips, as_skips

_VERB = "restore_into"


def _plan(
    team: Team, target: Target, skips: Selection, cast: bool, may_allocate: bool, source: Source, reader: JobRank
) -> Planning:
    if not may_allocate:
        target.check_none_on_meta()
    template, plan, renamed = target.plan(source, reader, skips, cast=cast, is_alone=team.backend is None)
    return Planning(template, plan, renamed, allocates=bool(target.on_meta))


def restore_into(
    source: SourceLike,
    target: object,
    backend: Callers | None = None,
    *,
    skip: Skips = (),
    partial: bool = False,
    cast: bool = False,
) -> None:
    """Restores all of `target` in place, on any mesh: its objects, its tensors and its plain values.

    Collective with a backend. Tensors, weights and optimizer state are read into their own memory, and those on the
    meta device get some first. Objects have their `load_state_dict` called. Plain values are replaced in the nearest
    mutable container.

    Args:
        source: a checkpoint of fmesh's or torch's, a safetensors file, a Hugging Face folder, or a lazy tree.
        target: a module, an optimizer, any object with `state_dict` and `load_state_dict`, a `torch.Generator`, or
            a tree of those, tensors and values. An optimizer's modules must be in it too.
        backend: or a BoundMesh, whose ranks then restore alone. Without one, this process does.
        skip: paths that stay as they are: dotted strings, tuples of keys, or compiled patterns that are searched in
            the dotted path.
        partial: allow saved paths that no rank's target has.
        cast: convert between floating dtypes to the target's, as `Tensor.to` does.

    Raises:
        CheckpointNotFound: on every rank, if there is no checkpoint. Nothing has changed.
        CheckpointDamaged: on every rank. The target's tensors may be partly filled, so restore another step.
        CheckpointError: on every rank, for the rest. Keys, shapes and dtypes are checked before anything changes.
    """
    team, stopwatch = team_of(backend), Stopwatch()
    skips, casts, _ = team.before(_VERB, lambda: (as_skips(skip), as_flag(cast, "cast"), as_flag(partial, "partial")))

    # The objects' own code runs between fmesh's calls, since it may make collective calls itself.
    def read(live: Target, *, may_allocate: bool) -> Reading:
        make_plan = functools.partial(_plan, team, live, skips, casts, may_allocate)
        reading = Reading(team, _VERB, source, skips, make_plan, stopwatch, partial=partial)
        reading.run()
        return reading

    live = team.before(_VERB, lambda: Target(target))
    on_meta, reading = live.on_meta, read(live, may_allocate=True)
    marked: list[meta.Marked] = []
    if not reading.has_read:
        team.together(_VERB, lambda: marked.extend(meta.allocate(on_meta, team.device)))
        stopwatch.lap("allocate")
        live = team.before(_VERB, lambda: Target(target))
        reading = read(live, may_allocate=False)

    def load() -> None:
        live.load(reading.built)
        meta.check_filled(marked)

    team.together(_VERB, load)
    stopwatch.lap("load")
    reading.log()
