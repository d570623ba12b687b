"""`Series`: the checkpoints of one run, with a folder for each step."""

import concurrent.futures
import contextlib
import functools
import numbers
from collections.abc import Mapping
from typing import Literal, SupportsFloat, SupportsIndex, final

import attrs
from torch.distributed.tensor import DTensor

from fmesh._binding.backend import IN_CALLBACK
from fmesh._binding.calls import Callers, Team, team_of
from fmesh._checkpoint import series_root
from fmesh._checkpoint.keep import Keep, KeepRule
from fmesh._checkpoint.local.saving import (
    StepRequest,
    TieredSave,
    check_has_no_tier,
    known_tier,
    tier_of,
    wait_for_lane,
)
from fmesh._checkpoint.local.sink import LocalTier
from fmesh._checkpoint.one_view import seen_by_all
from fmesh._checkpoint.resume import Resumption
from fmesh._checkpoint.retention import StepKeeper
from fmesh._checkpoint.series_root import Saved
from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.inputs import as_flag, as_int, plain_str
from fmesh._core.text import brief
from fmesh._plan.plan import as_options
from fmesh._save.background import save_later, save_now
from fmesh._save.driver import SaveOptions
from fmesh._storage import locations
from fmesh._storage.interface import Storage
from fmesh._storage.locations import PathLike
from fmesh._tree.selection import Skips
from fmesh._union.copies import OnMismatch, as_policy

_MAX_STEP = 1 << 63


def _as_metrics(given: object) -> dict[str, float]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"metrics map names to numbers, as in {{'loss': 0.5}}, but got {brief(given)}.")
    metrics: dict[str, float] = {}
    for name, value in (given or {}).items():
        number = value
        if isinstance(value, DTensor) and not all(each.is_replicate() for each in value.placements):
            raise TypeError(
                f"a metric is read on each rank alone, but {brief(name)} is a DTensor placed as {value.placements}, "
                "whose value takes a collective. Call its full_tensor() on every rank, and pass that."
            )
        if hasattr(value, "item"):
            with contextlib.suppress(RuntimeError, ValueError):
                number = value.item()
        if not isinstance(name, str) or not isinstance(number, numbers.Real):
            raise TypeError(f"metrics map names to single numbers, but got {brief(name)}: {brief(value)}.")
        metrics[plain_str(name)] = int(number) if isinstance(number, numbers.Integral) else float(number)
    return metrics


@final
@attrs.frozen(init=False)
class Series:
    """The checkpoints of one run, each in the folder `step-<n>` under `root`. A value: it remembers no files.

    With a backend, or a BoundMesh for its ranks alone, every method is collective.

    Args:
        keep: a `Keep`, or any function from the list of steps to those that stay. After each save the rest are
            deleted, but never the newest, a damaged one, one that a link leads to, or one in torch's format.
            By default all stay.
        local: a folder on each host's own memory or disk, such as "/dev/shm/my-run". Every save then goes there too,
            with a copy on one other host, and `resume` takes the newest step of both tiers.
    """

    root: str
    keep: KeepRule | None
    local: str | None

    def __init__(self, root: PathLike, *, keep: KeepRule | None = None, local: PathLike | None = None) -> None:
        if keep is not None and not callable(keep):
            raise TypeError(f"keep must be a function such as fmesh.Keep(last=3), but got {brief(keep)}.")
        self.__attrs_init__(locations.as_text(root), keep, None if local is None else locations.as_local_path(local))

    def list(self, backend: Callers | None = None) -> tuple[Saved, ...]:
        """The committed steps in the root, ascending. All ranks get the first rank's view.

        Raises:
            CheckpointError: if a newer step may be there but cannot be read, or if there is no step but the root holds
                a checkpoint under another name.
        """
        return self._newest(backend, "list")[::-1]

    def latest(self, backend: Callers | None = None) -> Saved | None:
        """The newest committed step, or None if the root holds no checkpoint at all.

        Raises:
            CheckpointDamaged: if its manifest is damaged. `resume` falls back from such a step.
            CheckpointError: if one of its files is missing or short, and wherever `list` does.
        """
        return next(iter(self._newest(backend, "latest")), None)

    def _newest(self, backend: Callers | None, verb: Literal["list", "latest"]) -> tuple[Saved, ...]:
        team = team_of(backend)
        root = team.before(verb, lambda: locations.storage_at(self.root, team.timeout))
        look = functools.partial(series_root.newest_steps, root, only_latest=verb == "latest")
        found = seen_by_all(team, verb, root, look)
        if verb == "latest" and found and found[0].damage is not None:
            raise CheckpointDamaged(f"{found[0].damage} It is the newest step; `resume` falls back from it.")
        return tuple(step.as_saved(root) for step in found)

    def resume(
        self,
        target: object,
        backend: Callers | None = None,
        *,
        skip: Skips = (),
        partial: bool = False,
        cast: bool = False,
    ) -> Saved | None:
        """Restores the newest step that is whole, as `restore_into` does, and returns it. None means a fresh start.

        It falls back only from a step whose bytes were read and are wrong, and logs a warning. The job's next save
        then deletes those steps once it is committed, unless their files have changed since.

        Raises:
            CheckpointDamaged: if there are steps, but none is whole. Tensors that it had begun to fill hold NaNs.
            CheckpointError: if the target does not fit, if a file is missing or short, and wherever `list` does.
        """
        team = team_of(backend)
        root, options = team.before(
            "resume",
            lambda: (locations.storage_at(self.root, team.timeout), as_options(skip, partial, cast, donate=True)),
        )
        resumption = Resumption(team, root, target, options)
        if self.local is None:
            return resumption.from_root()
        return resumption.from_both_tiers(tier_of(team, self.root, root, self.local))

    def save(
        self,
        step: SupportsIndex,
        tree: object,
        backend: Callers | None = None,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
        rewind: bool = False,
        durable: bool = True,
        on_mismatch: OnMismatch = "error",
    ) -> None:
        """`fmesh.save` for one step, and then pruning, whose failures are only logged.

        Saving the latest step again replaces it, if this job wrote it, restored it, or found it damaged. Without
        `rewind`, it keeps the metrics that are not passed anew. The call
        first waits for a `save_async` of this series. If that has failed unseen, this step is saved, and then the
        failure is raised.

        Args:
            metrics: numbers for `Keep` and `fmesh list`. One rank's are enough. Where ranks differ, the lowest's is
                stored, but for a metric that `keep` may choose by that is an error.
            rewind: allow any step, and delete the later ones once this one is committed.
            durable: with False, the step goes to the `local` folders alone. With True, a failure of those is only
                logged.
        """
        team, check = team_of(backend), functools.partial(self._checked, step, metrics, rewind, durable, on_mismatch)
        if self.local is None:
            root = self._after_last_save(team)
            return save_now(team, tree, lambda: check(root).to_root(root))
        tier = self._tier(team, self.local, durable=durable is True)
        TieredSave(team, tier, check).start(tree, durable=durable is True, rewind=rewind is True).result()
        wait_for_lane(team, tier)

    def save_async(
        self,
        step: SupportsIndex,
        tree: object,
        backend: Callers | None = None,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
        rewind: bool = False,
        durable: bool = True,
        on_mismatch: OnMismatch = "error",
    ) -> concurrent.futures.Future[None]:
        """Like `save`, but returns once `tree` is copied to host memory. One runs at a time.

        It does not wait for the other ranks. Its failure is in the future. If nobody looks there, it is raised as
        that of `fmesh.save_async` is.

        With `local`, one runs at a time in each tier, and the future of a durable save is that of its part in the
        root. The failure of a local folder is logged, and is raised only if no later save has been called.
        """
        team, check = team_of(backend), functools.partial(self._checked, step, metrics, rewind, durable, on_mismatch)
        if self.local is None:
            root = self._after_last_save(team)
            return save_later(team, tree, lambda: check(root).to_root(root), series=root.location)
        tier = self._tier(team, self.local, durable=durable is True)
        return TieredSave(team, tier, check).start(tree, durable=durable is True, rewind=rewind is True)

    def _after_last_save(self, team: Team) -> Storage:
        """Waits for this series' background save to the root, if one is running, and returns the root."""
        if team.queue.is_own_thread:
            team.begin("save").refuse_for_good(IN_CALLBACK)
        root = team.before("save", lambda: locations.storage_at(self.root, team.timeout))
        team.before("save", lambda: team.queue.wait_for(root.location))
        if self.local is None:
            team.before("save", lambda: check_has_no_tier(team, root))
        return root

    def _tier(self, team: Team, local: str, *, durable: bool) -> LocalTier:
        if durable:
            return tier_of(team, self.root, self._after_last_save(team), local)
        if (known := known_tier(team, self.root, local)) is not None:
            return known
        root = team.local_lane().before("save", lambda: locations.storage_at(self.root, team.timeout))
        return tier_of(team, self.root, root, local)

    def _checked(
        self, step: object, metrics: object, rewind: object, durable: object, on_mismatch: object, root: Storage
    ) -> StepRequest:
        number, policy = as_int(step, "the step"), as_policy(on_mismatch)
        if not 0 <= number < _MAX_STEP:
            raise CheckpointError(f"a step must be from 0 to 2**63 - 1, but got {brief(number)}.")
        keep = None if self.keep is None else repr(self.keep) if isinstance(self.keep, Keep) else "a function"
        options = SaveOptions(True, str(policy), number, as_flag(rewind, "rewind"), as_flag(durable, "durable"), keep)
        if not options.durable and self.local is None:
            raise CheckpointError("durable=False saves to the local folders alone, but this Series has no `local`.")
        if options.rewind and not options.durable:
            raise CheckpointError("rewind=True deletes the later steps in the root, so that save must be durable.")
        keeper = StepKeeper(root, number, self.keep, options.rewind)
        return StepRequest(policy, options, [*_as_metrics(metrics).items()], keeper)
