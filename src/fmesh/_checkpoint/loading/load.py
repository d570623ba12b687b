"""`load`, which needs no job."""

import functools
from collections import OrderedDict
from typing import Any, SupportsIndex, overload

from fmesh._checkpoint.formats.lazy.source import deferred_for
from fmesh._checkpoint.formats.opening import SourceLike, note_familiar, open_source, unless_replaced
from fmesh._checkpoint.formats.source import Source, savers_text
from fmesh._checkpoint.loading.running import LocatedPlan, warn_of_dropped
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import as_flag, as_int
from fmesh._state.build import Unbound
from fmesh._state.like import LikeTensor, likes_in, read_like
from fmesh._state.match import plan_as_saved, plan_like, plan_with
from fmesh._state.placement import Options
from fmesh._state.plan import NoRank, OneRank, Plan, Reader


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
