"""`Series.resume`: tries the steps from the newest down, and goes past only those that prove to be damaged."""

import functools
import logging
from collections.abc import Sequence

import attrs

from fmesh._binding.calls import Team
from fmesh._checkpoint import series_root
from fmesh._checkpoint.retention import note_damaged
from fmesh._checkpoint.series_root import Saved, Step
from fmesh._core.errors import CheckpointDamaged, CheckpointError, CheckpointNotFound
from fmesh._core.text import some
from fmesh._formats.suppliers import FileSupplier
from fmesh._job.messages import message
from fmesh._plan.plan import FillOptions
from fmesh._restore.driver import Driver
from fmesh._storage.interface import Storage

_log = logging.getLogger("fmesh")
_MOST_VANISHED = 10
"""How many steps in a row may be pruned while they are read, as happens to a slow evaluator beside a fast trainer."""


@message
@attrs.frozen
class Candidate:
    """The newest step that has not been tried, if there is one."""

    step: Step | None
    damaged_stamp: str | None = None
    """What `stamp_of` gives for the step that has just proved damaged."""


def _next_candidate(root: Storage, damaged: Step | None, below: int | None) -> Candidate:
    steps = series_root.newest_steps(root, only_latest=True, below=below)
    stamp = None if damaged is None else series_root.stamp_of(root, damaged.folder)
    return Candidate(steps[0] if steps else None, stamp)


def resume(team: Team, root: Storage, target: object, options: FillOptions) -> Saved | None:
    driver: Driver | None = None
    damages: list[CheckpointDamaged] = []
    stamps: dict[str, str] = {}
    damaged: Step | None = None
    below, vanished = None, 0
    while True:
        found = series_root.seen_by_all(team, "resume", root, functools.partial(_next_candidate, root, damaged, below))
        if damaged is not None and found.damaged_stamp is not None:
            stamps[root.below(damaged.folder).location] = found.damaged_stamp
        if (step := found.step) is None:
            break
        supplier = FileSupplier(team, root.below(step.folder))
        driver = driver or Driver(team, "resume", supplier, options)
        driver.switch_to(supplier)
        try:
            with supplier.allowing_replacement():
                driver.fill_target(target)
        except CheckpointError as error:
            driver.wipe()
            if isinstance(error, CheckpointDamaged):
                damages.append(error)
                damaged, below = step, step.number
            elif isinstance(error, CheckpointNotFound) and (vanished := vanished + 1) < _MOST_VANISHED:
                damaged = None
            else:
                raise
            continue
        note_damaged(stamps)
        if damages and team.peers.rank == team.peers.ranks[0]:
            _log.warning("resumed from step %d, since what is newer is damaged. %s", step.number, _listed(damages))
        driver.log("restore", supplier.location)
        return step.as_saved(root)
    if damages:
        raise CheckpointDamaged(
            f"no step in {root.location} is whole. {_listed(damages)} To start afresh, use another root, and make the "
            "target anew.",
            path=damages[0].path,
            ranks=damages[0].ranks,
        )
    if vanished:
        raise CheckpointError(f"the steps in {root.location} were deleted while one of them was being read.")
    return None


def _listed(damages: Sequence[CheckpointDamaged]) -> str:
    return some(list(map(str, damages)), 3, " ")
