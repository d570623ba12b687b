"""`restore`, which returns new values."""

import functools
from collections import OrderedDict
from typing import Any, ClassVar, Protocol, SupportsIndex, TypeVar, overload

from fmesh._binding.calls import Callers, team_of
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import as_flag, as_int
from fmesh._core.text import name_ranks
from fmesh._formats.lazy.source import deferred_for
from fmesh._formats.opening import SourceLike, note_familiar, open_source, unless_replaced
from fmesh._formats.source import Source
from fmesh._job.timing import Stopwatch
from fmesh._outline import values
from fmesh._outline.nodes import ArrayNode, ContainerNode, Node, Outline, PerRankNode, PickleNode, savers_text
from fmesh._plan.containers import plain_shell
from fmesh._plan.like import LikeTensor, likes_in, read_like
from fmesh._plan.match import plan_as_saved, plan_like, plan_with
from fmesh._plan.placement import Options
from fmesh._plan.plan import JobRank, NoRank, OneRank, Plan, Reader, Unbound
from fmesh._restore.old_running import LocatedPlan, warn_of_dropped
from fmesh._restore.old_together import Planning, Reading
from fmesh._tensors.info import TensorInfo
from fmesh._tensors.per_rank import PerRank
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


@overload
def load(
    path: SourceLike, *, like: OrderedDict[str, Any], rank: SupportsIndex | None = ..., cast: bool = ...
) -> OrderedDict[str, Any]: ...
@overload
def load(
    path: SourceLike, *, like: dict[str, Any], rank: SupportsIndex | None = ..., cast: bool = ...
) -> dict[str, Any]: ...
@overload
def load(
    path: SourceLike, *, like: object = ..., rank: SupportsIndex | None = ..., cast: bool = ..., lazy: bool = ...
) -> Any: ...
def load(
    path: SourceLike, *, like: object = None, rank: SupportsIndex | None = None, cast: bool = False, lazy: bool = False
) -> Any:
    """Reads a checkpoint in this process alone. Nothing in the result is bound. Local.

    By default tensors come back whole on the CPU, and a PerRank as a tuple of all its values. The source may
    be a checkpoint of fmesh's or torch's, a safetensors file, a Hugging Face folder, or a lazy tree.

    Args:
        like: what to read, as in `restore`, except that it need not cover everything. Sharded leaves give
            LocalShards.
        rank: without `like`, give what this rank saved, as LocalShards. With it, the rank that shards are for.
        cast: convert between floating dtypes to `like`'s, as `Tensor.to` does.
        lazy: read no tensor. Operations on the result's tensors are deferred, and any tree of them is a source for
            `restore_into`, `restore`, `load` and the exports, which read only what they need.
    """
    reader: Reader = NoRank() if rank is None else OneRank(as_int(rank, "rank"))
    options = Options(cast=as_flag(cast, "cast"))
    if as_flag(lazy, "lazy") and (like is not None or rank is not None or cast):
        raise CheckpointError("lazy=True gives the whole tree, so pass `like`, `rank` and `cast` when you read that.")
    source = open_source(path)
    if lazy:
        source.watch()
        with unless_replaced(source):
            plan = without_collector(plan_with, source, functools.partial(deferred_for, source))
            return without_collector(LocatedPlan(source, plan).run, Unbound(0)).tree
    if isinstance(reader, OneRank) and (
        reader.rank < 0 or (like is None and source.keeps.ranks and reader.rank not in source.savers)
    ):
        saved_by = f", saved by {savers_text(source.savers)}" if source.keeps.ranks else ""
        raise CheckpointError(f"there is no rank {reader.rank} in {source.location}{saved_by}.")
    with unless_replaced(source):
        plan, result, is_a_look = without_collector(_load, source, like, reader, options)
    if not is_a_look:
        note_familiar(source)
    warn_of_dropped(plan)
    return result


def _load(source: Source, like: object, reader: Reader, options: Options) -> tuple[Plan, Any, bool]:
    """Also says whether `like` names no tensor, so that the call is only a look at the checkpoint and no restore."""
    if like is None:
        plan, is_a_look = plan_as_saved(source, reader, source.root), False
    else:
        template = read_like(like, reader)
        plan, reader = plan_like(source, template, options=options), template.reader
        is_a_look = not any(isinstance(each, LikeTensor) for _, each in likes_in(template.root))
    built = LocatedPlan(source, plan).run(Unbound(0 if isinstance(reader, NoRank) else reader.rank))
    return plan, built.tree, is_a_look


def _as_tree(outline: Outline, node: Node) -> Any:
    match node:
        case ArrayNode(form):
            return TensorInfo(form.shape, form.live_dtype, form.sharding)
        case PerRankNode(form):
            return PerRank(None, form.over)
        case PickleNode():
            return _as_tree(outline, outline.unpickled(node))
        case ContainerNode(form):
            children = node.without_attributes()
            return plain_shell(form, children).fill([_as_tree(outline, child) for child in children.values()])
    value = values.decode(node.encoded)
    return value.mesh if isinstance(value, values.ToBind) else value


def metadata(path: SourceLike) -> Any:
    """The saved tree with a TensorInfo for each tensor, and `PerRank(None, over)` for each PerRank.

    Local. Plain values are there as they are. No tensor data is read.
    """
    source = open_source(path)
    with unless_replaced(source):
        return without_collector(_as_tree, source, source.root)
