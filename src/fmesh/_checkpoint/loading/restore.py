"""`restore`, which returns new values."""

import functools
from collections import OrderedDict
from typing import Any, ClassVar, Protocol, TypeVar, overload

from fmesh._binding.calls import Callers, team_of
from fmesh._checkpoint.formats.opening import SourceLike
from fmesh._checkpoint.formats.source import Source, savers_text
from fmesh._checkpoint.loading.running import warn_of_dropped
from fmesh._checkpoint.loading.together import Planning, Reading
from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import as_flag
from fmesh._core.text import name_ranks
from fmesh._job.timing import Stopwatch
from fmesh._state.like import read_like
from fmesh._state.match import plan_as_saved, plan_like
from fmesh._state.placement import Options
from fmesh._state.plan import JobRank
from fmesh._tree.selection import Selection, Skips, as_skips


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


Fields = TypeVar("Fields", bound=_Dataclass)


def _plan(like: object, skips: Selection, options: Options, source: Source, reader: JobRank) -> Planning:
    template = read_like(like, reader)
    if like is not None:
        return Planning(template, plan_like(source, template, skips, options))
    if source.keeps.ranks and source.savers != reader.team:
        now = f"this job has {reader.world_size}"
        if len(reader.team) < reader.world_size:
            now = f"this call is by {name_ranks(reader.team.expand())}"
        raise CheckpointError(
            f"without `like` each rank gets back what it saved, but {source.location} was saved by "
            f"{savers_text(source.savers).removesuffix(' ranks')} and {now}. "
            "Pass like=... to say how to shard it now."
        )
    return Planning(template, plan_as_saved(source, reader, source.root, skips))


@overload
def restore(
    path: SourceLike,
    backend: Callers,
    *,
    like: OrderedDict[str, Any],
    skip: Skips = ...,
    partial: bool = ...,
    donate: bool = ...,
    cast: bool = ...,
) -> OrderedDict[str, Any]: ...
@overload
def restore(
    path: SourceLike,
    backend: Callers,
    *,
    like: dict[str, Any],
    skip: Skips = ...,
    partial: bool = ...,
    donate: bool = ...,
    cast: bool = ...,
) -> dict[str, Any]: ...
@overload
def restore(
    path: SourceLike,
    backend: Callers,
    *,
    like: Fields,
    skip: Skips = ...,
    partial: bool = ...,
    donate: bool = ...,
    cast: bool = ...,
) -> Fields: ...
@overload
def restore(
    path: SourceLike,
    backend: Callers,
    *,
    like: object = ...,
    skip: Skips = ...,
    partial: bool = ...,
    donate: bool = ...,
    cast: bool = ...,
) -> Any: ...
def restore(
    path: SourceLike,
    backend: Callers,
    *,
    like: object = None,
    skip: Skips = (),
    partial: bool = False,
    donate: bool = False,
    cast: bool = False,
) -> Any:
    """Loads and binds a checkpoint, on any mesh. Each rank reads only its own shards. For objects, see `restore_into`.

    Collective over the ranks of `backend`, and it blocks until all have read. It reads any source that `load` does.

    Args:
        backend: or a BoundMesh, whose ranks then restore alone.
        like: a tree that says which tensors this rank wants and how they are sharded. Its leaves are DTensors,
            LocalShards, NamedShardings, TensorInfos or plain tensors, also on the meta device. A part without
            tensors means whatever was saved there. Without `like`, each rank gets back what it saved.
        skip: paths that are not read, as dotted strings, tuples of keys, or compiled patterns that are searched in
            the dotted path. Where `like` has one, its own value stays.
        partial: allow saved paths that no rank's `like` covers.
        donate: read into the memory of `like`'s tensors. If reading fails, their contents are undefined. Use the
            result all the same: a state dict may hold copies, and plain values are only there.
        cast: convert between floating dtypes to `like`'s, as `Tensor.to` does.

    Raises:
        CheckpointError: on every rank, if anything fails on any.
    """
    team, stopwatch = team_of(backend, may_be_none=False), Stopwatch()

    def check_arguments() -> tuple[Selection, Options]:
        as_flag(partial, "partial")
        if as_flag(donate, "donate") and like is None:
            raise CheckpointError("donate=True reads into the tensors of `like`, but there is no `like`.")
        return as_skips(skip), Options(donate=donate, cast=as_flag(cast, "cast"))

    skips, options = team.before("restore", check_arguments)
    make_plan = functools.partial(_plan, like, skips, options)
    reading = Reading(team, "restore", path, skips, make_plan, stopwatch, partial=partial)
    reading.run()
    reading.log()
    warn_of_dropped(reading.located.plan)
    return reading.built.tree
