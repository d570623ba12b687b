"""`reshard` and `reshard_into`, which move state between the meshes of one job."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Never, TypedDict, Unpack, overload

from torch.distributed.tensor import DTensor

from fmesh._binding.backend import Backend
from fmesh._binding.calls import Team
from fmesh._core.errors import CheckpointError
from fmesh._plan.like import AsNothing, Template, is_empty, read_like
from fmesh._plan.plan import FillOptions, as_options, reader_of
from fmesh._restore.driver import Driver
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.hints import Placed, Sharded
from fmesh._tensors.shard import LocalShard
from fmesh._transfer.supplier import RanksSupplier, whole_job
from fmesh._tree.hints import Key, StateTree
from fmesh._tree.selection import Skips
from fmesh._union.copies import OnMismatch


class _ReshardOptions(TypedDict, total=False):
    skip: Skips
    partial: bool
    donate: bool
    cast: bool
    on_mismatch: OnMismatch


@overload
def reshard(
    tree: object, backend: Backend, *, like: dict[Never, Never], **options: Unpack[_ReshardOptions]
) -> dict[Any, Any]: ...
@overload
def reshard(
    tree: object, backend: Backend, *, like: list[Never] | tuple[()], **options: Unpack[_ReshardOptions]
) -> Any: ...
@overload
def reshard(tree: object, backend: Backend, *, like: StateTree, **options: Unpack[_ReshardOptions]) -> StateTree: ...
@overload
def reshard(
    tree: object, backend: Backend, *, like: NamedSharding | LocalShard, **options: Unpack[_ReshardOptions]
) -> DTensor: ...
@overload
def reshard(
    tree: object, backend: Backend, *, like: OrderedDict[str, Any], **options: Unpack[_ReshardOptions]
) -> OrderedDict[str, Any]: ...
@overload
def reshard(
    tree: object, backend: Backend, *, like: dict[Key, Sharded], **options: Unpack[_ReshardOptions]
) -> dict[Key, Placed]: ...
@overload
def reshard(
    tree: object, backend: Backend, *, like: list[Sharded], **options: Unpack[_ReshardOptions]
) -> list[Placed]: ...
@overload
def reshard(
    tree: object, backend: Backend, *, like: tuple[Sharded, ...], **options: Unpack[_ReshardOptions]
) -> tuple[DTensor, ...]: ...
@overload
def reshard(
    tree: object, backend: Backend, *, like: dict[str, Any], **options: Unpack[_ReshardOptions]
) -> dict[str, Any]: ...
@overload
def reshard(tree: object, backend: Backend, *, like: object, **options: Unpack[_ReshardOptions]) -> Any: ...
def reshard(
    tree: object,
    backend: Backend,
    *,
    like: object,
    skip: Skips = (),
    partial: bool = False,
    donate: bool = False,
    cast: bool = False,
    on_mismatch: OnMismatch = "error",
) -> Any:
    """What `save` and then `restore` would give, with no files: state moves from any meshes to any others.

    Collective: every rank of the job calls it, and it blocks until all have their data. No tensor is gathered, and a
    repeated call reuses its plan. What several ranks have at one path is compared before any data moves.

    Args:
        tree: what this rank has, as for `save`, or `{}` for nothing.
        like: what this rank wants, as for `restore`, or `{}` for nothing.
        skip: paths that this rank leaves out of its result, as for `restore`.
        partial: allow paths that no rank's `like` covers.
        donate: fill the memory of `like`'s tensors, which may be views. If moving fails, their contents are undefined.
        cast: convert between floating dtypes to `like`'s, as `Tensor.to` does.
        on_mismatch: as for `save`. With "first", all get the lowest rank's replica, and nothing is compared.

    Raises:
        CheckpointError: on every rank, if anything fails on any. Messages call the ranks' trees the source.
    """
    options = functools.partial(as_options, skip, partial, cast, donate=donate)
    team, driver = _driver_for("reshard", tree, backend, on_mismatch, options)

    def template() -> Template:
        if donate and like is None:
            raise CheckpointError("donate=True fills the tensors of `like`, but it is None. To want nothing, pass {}.")
        if like is None and (tree is None or is_empty(tree)):  # This rank gets back what it passed, which is nothing.
            return Template(AsNothing({}), reader_of(team))
        return Template(AsNothing(like), reader_of(team)) if is_empty(like) else read_like(like, reader_of(team))

    result = driver.new_tree(team.before("reshard", template))
    driver.log("reshard")
    return result


def reshard_into(
    tree: object,
    target: object,
    backend: Backend,
    *,
    skip: Skips = (),
    partial: bool = False,
    cast: bool = False,
    on_mismatch: OnMismatch = "error",
) -> None:
    """What `save` and then `restore_into` would do, with no files: modules, optimizers and values move to any mesh.

    Collective: every rank of the job calls it, and it blocks until all are filled. Names are free of wrappers on both
    sides, hooks run, and ties hold. No tensor is gathered, and a repeated call reuses its plan.

    Args:
        tree: what this rank has, as for `save`, or `{}` for nothing.
        target: what this rank fills in place, as for `restore_into`, or `{}` for nothing.
        skip: paths of this rank's target that stay as they are, as for `restore_into`.
        partial: allow paths that no rank's target has.
        cast: convert between floating dtypes to the target's, as `Tensor.to` does.
        on_mismatch: as for `save`. With "first", all get the lowest rank's replica, and nothing is compared.

    Raises:
        CheckpointError: on every rank, if anything fails on any. Keys, shapes, dtypes, ties and replicas are checked
            before anything changes. Messages call the ranks' trees the source.
    """
    options = functools.partial(as_options, skip, partial, cast, donate=True)
    _, driver = _driver_for("reshard_into", tree, backend, on_mismatch, options)
    driver.fill_target(target)
    driver.log("reshard")


def _driver_for(
    verb: str, tree: object, backend: Backend, on_mismatch: object, options: Callable[[], FillOptions]
) -> tuple[Team, Driver]:
    """Takes the states of the tree's objects, and checks the arguments that both calls have."""
    team = whole_job(verb, backend)
    return team, team.before(
        verb, lambda: Driver(team, verb, RanksSupplier(backend, verb, tree, on_mismatch), options())
    )
