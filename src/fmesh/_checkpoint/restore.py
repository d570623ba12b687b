"""The calls that read a checkpoint: `restore`, `restore_into`, `load` and `metadata`."""

import contextlib
import functools
from collections import OrderedDict
from typing import Any, Never, SupportsIndex, TypedDict, Unpack, overload

from torch.distributed.tensor import DTensor

from fmesh._binding.calls import Callers, team_of
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import as_flag, as_int
from fmesh._formats.lazy.source import deferred_for
from fmesh._formats.opening import SourceLike, open_source, unless_replaced
from fmesh._formats.source import Source
from fmesh._formats.suppliers import SourceSupplier, supplier_for
from fmesh._outline import values
from fmesh._outline.nodes import ArrayNode, ContainerNode, Node, Outline, PerRankNode, PickleNode, ValueNode
from fmesh._plan.containers import plain_shell
from fmesh._plan.like import AsSaved, AsStandIns, LikeTensor, Template, read_like
from fmesh._plan.plan import FillOptions, NoRank, OneRank, Reader, as_options, reader_of
from fmesh._restore.driver import Driver
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.hints import Placed, Sharded, Unbound
from fmesh._tensors.info import TensorInfo
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import LocalShard
from fmesh._tree.hints import ClassTree, Key, StateTree
from fmesh._tree.selection import Skips


class _RestoreOptions(TypedDict, total=False):
    skip: Skips
    partial: bool
    donate: bool
    cast: bool


class _LoadOptions(TypedDict, total=False):
    rank: SupportsIndex | None
    cast: bool


@overload
def restore(
    path: SourceLike, backend: Callers, *, like: dict[Never, Never], **options: Unpack[_RestoreOptions]
) -> dict[Any, Any]: ...
@overload
def restore(
    path: SourceLike, backend: Callers, *, like: list[Never] | tuple[()], **options: Unpack[_RestoreOptions]
) -> Any: ...
@overload
def restore(
    path: SourceLike, backend: Callers, *, like: StateTree, **options: Unpack[_RestoreOptions]
) -> StateTree: ...
@overload
def restore(
    path: SourceLike, backend: Callers, *, like: NamedSharding | LocalShard, **options: Unpack[_RestoreOptions]
) -> DTensor: ...
@overload
def restore(
    path: SourceLike, backend: Callers, *, like: OrderedDict[str, Any], **options: Unpack[_RestoreOptions]
) -> OrderedDict[str, Any]: ...
@overload
def restore(
    path: SourceLike, backend: Callers, *, like: dict[Key, Sharded], **options: Unpack[_RestoreOptions]
) -> dict[Key, Placed]: ...
@overload
def restore(
    path: SourceLike, backend: Callers, *, like: list[Sharded], **options: Unpack[_RestoreOptions]
) -> list[Placed]: ...
@overload
def restore(
    path: SourceLike, backend: Callers, *, like: tuple[Sharded, ...], **options: Unpack[_RestoreOptions]
) -> tuple[DTensor, ...]: ...
@overload
def restore(
    path: SourceLike, backend: Callers, *, like: dict[str, Any], **options: Unpack[_RestoreOptions]
) -> dict[str, Any]: ...
@overload
def restore(path: SourceLike, backend: Callers, *, like: object = None, **options: Unpack[_RestoreOptions]) -> Any: ...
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
            LocalShards, NamedShardings, TensorInfos or plain tensors, also on the meta device. A dict gives exactly
            its keys; None and `{}` take whatever was saved there. Without `like`, each rank gets back what it saved.
        skip: paths that are not read, as dotted strings, tuples of keys, or compiled patterns that are searched in
            the dotted path. Where `like` has one, its own value stays.
        partial: allow saved paths that no rank's `like` covers.
        donate: read into the memory of `like`'s tensors. If reading fails, their contents are undefined. Use the
            result all the same: a state dict may hold copies, and plain values are only there.
        cast: convert between floating dtypes to `like`'s, as `Tensor.to` does.

    Raises:
        CheckpointError: on every rank, if anything fails on any.
    """
    team = team_of(backend, may_be_none=False)

    def checked() -> tuple[SourceSupplier, FillOptions, Template]:
        options = as_options(skip, partial, cast, donate=donate)
        if donate and like is None:
            raise CheckpointError("donate=True reads into the tensors of `like`, but there is no `like`.")
        return supplier_for(path, team), options, read_like(like, reader_of(team))

    supplier, options, template = team.before("restore", checked)
    driver = Driver(team, "restore", supplier, options)
    with supplier.allowing_replacement():
        tree = driver.new_tree(template)
    driver.log("restore", supplier.location)
    return tree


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
        target: a module, an optimizer, any object with `state_dict` and `load_state_dict`, a generator, or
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
    team = team_of(backend)
    options, supplier = team.before(
        "restore_into", lambda: (as_options(skip, partial, cast, donate=True), supplier_for(source, team))
    )
    driver = Driver(team, "restore_into", supplier, options)
    with supplier.allowing_replacement():
        driver.fill_target(target)
    driver.log("restore", supplier.location)


@overload
def load(
    path: SourceLike, *, like: OrderedDict[Key, Unbound], **options: Unpack[_LoadOptions]
) -> OrderedDict[Key, LocalShard]: ...
@overload
def load(path: SourceLike, *, like: dict[Never, Never], **options: Unpack[_LoadOptions]) -> dict[Any, Any]: ...
@overload
def load(path: SourceLike, *, like: list[Never] | tuple[()], **options: Unpack[_LoadOptions]) -> Any: ...
@overload
def load(path: SourceLike, *, like: ClassTree, **options: Unpack[_LoadOptions]) -> ClassTree: ...
# mypy is right that a Tensor may be a DTensor, and then comes back as a LocalShard. docs/reference/typing.md says so.
@overload
def load(path: SourceLike, *, like: Unbound, **options: Unpack[_LoadOptions]) -> LocalShard: ...  # type: ignore[overload-overlap]
@overload
def load(path: SourceLike, *, like: dict[Key, Unbound], **options: Unpack[_LoadOptions]) -> dict[Key, LocalShard]: ...
@overload
def load(path: SourceLike, *, like: list[Unbound], **options: Unpack[_LoadOptions]) -> list[LocalShard]: ...
@overload
def load(path: SourceLike, *, like: tuple[Unbound, ...], **options: Unpack[_LoadOptions]) -> tuple[LocalShard, ...]: ...  # type: ignore[overload-overlap]
@overload
def load(path: SourceLike, *, like: StateTree, **options: Unpack[_LoadOptions]) -> StateTree: ...
@overload
def load(
    path: SourceLike, *, like: OrderedDict[str, Any], **options: Unpack[_LoadOptions]
) -> OrderedDict[str, Any]: ...
@overload
def load(path: SourceLike, *, like: dict[str, Any], **options: Unpack[_LoadOptions]) -> dict[str, Any]: ...
@overload
def load(path: SourceLike, *, like: object = None, lazy: bool = False, **options: Unpack[_LoadOptions]) -> Any: ...
def load(
    path: SourceLike, *, like: object = None, rank: SupportsIndex | None = None, cast: bool = False, lazy: bool = False
) -> Any:
    """Reads a checkpoint in this process alone, and binds nothing. Local.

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
    team, options = team_of(None), as_options(skip=(), partial=True, cast=cast, donate=False)
    if as_flag(lazy, "lazy"):
        if like is not None or rank is not None or cast:
            raise CheckpointError(
                "lazy=True gives the whole tree, so pass `like`, `rank` and `cast` when you read that."
            )
        source = open_source(path)
        source.watch()
        return read_from(source, AsStandIns(functools.partial(deferred_for, source)))
    supplier, template = supplier_for(path, team), read_like(like, reader)
    # A call whose `like` has no tensor is only a look, after which this job must not replace the checkpoint unasked.
    is_a_look = like is not None and not any(isinstance(each, LikeTensor) for _, each in template.likes())
    with contextlib.nullcontext() if is_a_look else supplier.allowing_replacement():
        return Driver(team, "load", supplier, options).new_tree(template)


def read_from(source: Source, root: AsSaved | AsStandIns) -> Any:
    """Reads from a source that is open already, in this process alone and for no rank."""
    team = team_of(None)
    driver = Driver(team, "load", SourceSupplier(team, source.location, source), FillOptions(partial=True))
    return driver.new_tree(Template(root, NoRank()))


def read_value(source: Source, node: Node) -> object:
    """Returns one node of a source that is open already, whole."""
    return values.decode(node.encoded) if isinstance(node, ValueNode) else read_from(source, AsSaved(node))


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
