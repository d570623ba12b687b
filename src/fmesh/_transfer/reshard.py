"""`reshard`."""

from typing import Any, overload

from fmesh._binding.backend import Backend, check_backend_argument
from fmesh._binding.bound import BoundMesh
from fmesh._binding.calls import team_of
from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import as_flag
from fmesh._job.timing import Stopwatch
from fmesh._objects.capture import states_in
from fmesh._plan.placement import Options
from fmesh._restore.old_running import warn_of_dropped
from fmesh._transfer.supplier import Order, Resharding
from fmesh._tree.selection import Skips, as_skips
from fmesh._union.copies import OnMismatch, as_policy


@overload
def reshard(
    tree: object,
    backend: Backend,
    *,
    like: dict[str, Any],
    skip: Skips = ...,
    partial: bool = ...,
    donate: bool = ...,
    cast: bool = ...,
    on_mismatch: OnMismatch = ...,
) -> dict[str, Any]: ...
@overload
def reshard(
    tree: object,
    backend: Backend,
    *,
    like: object,
    skip: Skips = ...,
    partial: bool = ...,
    donate: bool = ...,
    cast: bool = ...,
    on_mismatch: OnMismatch = ...,
) -> Any: ...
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
        CheckpointError: on every rank, if anything fails on any. Messages call the ranks' trees the checkpoint.
    """
    whole_job = backend.backend if isinstance(backend, BoundMesh) else backend
    check_backend_argument(whole_job)
    team, stopwatch = team_of(whole_job), Stopwatch()

    def order() -> Order:
        states = states_in(tree)
        if backend is not whole_job:
            raise TypeError("reshard is a call of the whole job, so it takes the Backend and not a BoundMesh.")
        options = Options(donate=as_flag(donate, "donate"), cast=as_flag(cast, "cast"))
        if donate and like is None:
            raise CheckpointError("donate=True fills the tensors of `like`, but it is None. To want nothing, pass {}.")
        return Order(tree, states, like, as_skips(skip), options, as_flag(partial, "partial"), as_policy(on_mismatch))

    checked = team.before("reshard", order)
    session = team.begin("reshard")
    call = Resharding(backend, session, checked, stopwatch)
    result = session.carry_out(call.run)
    warn_of_dropped(call.plan)
    return result
