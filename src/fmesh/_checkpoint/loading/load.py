"""`load`, which needs no job."""

from collections import OrderedDict
from typing import Any, SupportsIndex, overload

from fmesh._checkpoint.formats.opening import open_source, unless_replaced
from fmesh._checkpoint.formats.source import Source, savers_text
from fmesh._checkpoint.loading.running import LocatedPlan, warn_of_dropped
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import as_flag, as_int
from fmesh._state.build import Unbound
from fmesh._state.like import read_like
from fmesh._state.match import plan_as_saved, plan_like
from fmesh._state.placement import Options
from fmesh._state.plan import NoRank, OneRank, Plan, Reader
from fmesh._storage.locations import PathLike


@overload
def load(
    path: PathLike, *, like: OrderedDict[str, Any], rank: SupportsIndex | None = ..., cast: bool = ...
) -> OrderedDict[str, Any]: ...
@overload
def load(
    path: PathLike, *, like: dict[str, Any], rank: SupportsIndex | None = ..., cast: bool = ...
) -> dict[str, Any]: ...
@overload
def load(path: PathLike, *, like: object = ..., rank: SupportsIndex | None = ..., cast: bool = ...) -> Any: ...
def load(path: PathLike, *, like: object = None, rank: SupportsIndex | None = None, cast: bool = False) -> Any:
    """Reads a checkpoint in this process alone. Nothing in the result is bound.

    By default tensors come back whole on the CPU, and a PerRank as a tuple of all its values. The checkpoint may
    be fmesh's or torch's distributed checkpoint.

    Args:
        like: what to read, as in `restore`, except that it need not cover everything. Sharded leaves give
            LocalShards.
        rank: without `like`, give what this rank saved, as LocalShards. With it, the rank that shards are for.
        cast: convert between floating dtypes to `like`'s, as `Tensor.to` does.
    """
    reader: Reader = NoRank() if rank is None else OneRank(as_int(rank, "rank"))
    source = open_source(path)
    if isinstance(reader, OneRank) and (
        reader.rank < 0 or (like is None and source.keeps.ranks and reader.rank not in source.savers)
    ):
        saved_by = f", saved by {savers_text(source.savers)}" if source.keeps.ranks else ""
        raise CheckpointError(f"there is no rank {reader.rank} in {source.storage.location}{saved_by}.")
    with unless_replaced(source):
        plan, result = without_collector(_load, source, like, reader, Options(cast=as_flag(cast, "cast")))
    warn_of_dropped(plan)
    return result


def _load(source: Source, like: object, reader: Reader, options: Options) -> tuple[Plan, Any]:
    if like is None:
        plan = plan_as_saved(source, reader, source.root)
    else:
        template = read_like(like, reader)
        plan, reader = plan_like(source, template, options=options), template.reader
    return plan, LocatedPlan(source, plan).run(Unbound(0 if isinstance(reader, NoRank) else reader.rank)).tree
