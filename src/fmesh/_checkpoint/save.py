"""`save` and `save_async`."""

import concurrent.futures

from fmesh._binding.calls import Callers, Team, team_of
from fmesh._core.inputs import as_flag
from fmesh._save.background import save_later, save_now
from fmesh._save.driver import SaveOptions, SaveRequest
from fmesh._save.sink import OnePath, SharedSink
from fmesh._storage import locations
from fmesh._storage.locations import PathLike
from fmesh._union.copies import OnMismatch, as_policy


def _request(team: Team, path: object, overwrite: object, on_mismatch: object) -> SaveRequest:
    storage, policy = locations.storage_at(path, team.timeout), as_policy(on_mismatch)
    options = SaveOptions(as_flag(overwrite, "overwrite"), str(policy))
    return SaveRequest(SharedSink(storage, OnePath(options.overwrite)), policy, options)


def save(
    path: PathLike,
    tree: object,
    backend: Callers | None = None,
    *,
    overwrite: bool = False,
    on_mismatch: OnMismatch = "error",
) -> None:
    """Writes `tree` as a checkpoint directory, whole or not at all. No tensor is gathered.

    Collective over the ranks of `backend`; without one, this process saves alone. It returns once the checkpoint is
    on disk. Ranks may pass different trees; the checkpoint is their union.

    Args:
        tree: tensors, plain values and containers, and objects with `state_dict` and `load_state_dict`, such as
            modules and optimizers. The generators of torch, `random` and numpy count too.
        backend: or a BoundMesh, whose ranks then save alone.
        overwrite: replace a checkpoint that is already there. Other files are left alone.
        on_mismatch: what to do where ranks save different things under one path: raise, or with "first" keep
            the lowest rank's. Replicas of a sharded tensor count too. A mapping from paths or patterns to "first"
            allows a difference only there.

    Raises:
        CheckpointError: on every rank, if anything fails on any. Also after this save has succeeded, if an earlier
            `save_async` failed and nobody has looked at its future.
    """
    team = team_of(backend)
    save_now(team, tree, lambda: _request(team, path, overwrite, on_mismatch))


def save_async(
    path: PathLike,
    tree: object,
    backend: Callers | None = None,
    *,
    overwrite: bool = False,
    on_mismatch: OnMismatch = "error",
) -> concurrent.futures.Future[None]:
    """Like `save`, but returns once `tree` is copied to host memory and all ranks have made the call.

    Collective, as `save` is. Training may then change the tensors and run collectives. Errors arrive through the
    future, which cannot be cancelled. `Backend.close` waits for it, and so do this thread's later calls on that path.

    A failure that nobody looks at is raised by a later save, which is still made, or by `Backend.close`. Failing
    those, the process exits with code 1.

    A Backend keeps up to two sets of host buffers for the copies, until it is closed.
    """
    team = team_of(backend)
    return save_later(team, tree, lambda: _request(team, path, overwrite, on_mismatch))
