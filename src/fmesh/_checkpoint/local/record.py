"""The record in a series' root that says which local steps count.

An *attempt* is a run from one start, resume or rewind to the next. Hosts come and go with the steps of any attempt, so
only the root can say which is the current one. An attempt takes over when it commits its first step, in either tier.
"""

import secrets
import threading
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from fmesh._checkpoint import retention, series_root
from fmesh._checkpoint.series_root import Step
from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._formats.file_names import GENERATION, contents_of
from fmesh._job.messages import message
from fmesh._save.duties import Metrics
from fmesh._storage import json_text
from fmesh._storage.batch import read_whole
from fmesh._storage.interface import Storage, where
from fmesh._storage.json_text import require

RECORD = "fmesh-local.json"
_DRAFT = ".fmesh-local.draft"
_FORMAT, _VERSION = "fmesh-local-tier", 1
_MAX_BYTES = 1 << 20
_DIGITS = 16
_STRIDE = 1 << 24
"""The distance between the names of an attempt's generations. They must differ in the digits that a copy keeps."""
_MOST_SAVES = 1 << 32


def _as_int(generation: str) -> int:
    return int(generation[-_DIGITS:], 16)


def place_in(attempt: str, generation: str) -> int | None:
    """Returns which of an attempt's saves made this generation, or None if none did."""
    place, odd = divmod((_as_int(generation) - _as_int(attempt)) % 16**_DIGITS, _STRIDE)
    return None if odd or place >= _MOST_SAVES else place


@message
@attrs.frozen
class AttemptRecord:
    attempt: str
    """The name of the attempt's generation number 0, from which those of its saves follow."""
    newest_step: int | None
    """The root's newest step when the record was written, if it had one."""
    newest_generation: str | None
    damaged: Mapping[str, str]
    """The steps in the root that the attempt has fallen back from: the `stamp_of` each, by its folder."""
    inherited: str | None
    """The generation of the local step that the attempt resumed from, if any. It counts as the attempt's number 0."""

    def place_of_local(self, generation: str) -> int | None:
        return 0 if generation == self.inherited else place_in(self.attempt, generation)

    def place_of(self, step: Step) -> int | None:
        return None if step.head is None else place_in(self.attempt, step.head.generation)

    def holds_beside(self, newest: Step | None) -> bool:
        """Whether the root's steps are still as the attempt left them. If not, someone has gone on without it."""
        recorded = self.newest_generation
        if newest is None or newest.head is None or recorded is None:
            if self.newest_step == (None if newest is None else newest.number):
                return True
        elif contents_of(newest.head.generation) == contents_of(recorded):
            return True
        # The attempt may have been killed between a commit and the record of it.
        place = None if newest is None else self.place_of(newest)
        return place is not None and place > ((recorded and place_in(self.attempt, recorded)) or 0)


def newest_in(root: Storage) -> Step | None:
    return next(series_root.newest_first(root, series_root.step_folders(root)), None)


def read_record(root: Storage) -> AttemptRecord | None:
    if not root.exists(RECORD):
        return None
    try:
        with json_text.reading(where(root, RECORD)):
            body = json_text.loads(read_whole(root, RECORD, _MAX_BYTES))
            require(body.pop("format") == _FORMAT, "it is not a record of local steps")
            if body.pop("version") > _VERSION:
                raise CheckpointError(f"{where(root, RECORD)} is from a newer fmesh. To open it, upgrade fmesh.")
            record = AttemptRecord(**body)
            generations = [record.attempt, *filter(None, [record.newest_generation])]
            require(all(map(GENERATION.fullmatch, generations)) and type(record.damaged) is dict, "it has bad names")
            return record
    except CheckpointDamaged as error:
        raise CheckpointError(f"{error} Remove it, and the run goes on from the newest step in the root.") from error


class Reached(NamedTuple):
    """The newest step of a series, in either tier."""

    number: int
    is_familiar: bool
    """Whether this job has written or restored it, and so may save it again."""

    def check_is_not_above(self, number: int, root: Storage) -> None:
        if number < self.number or (number == self.number and not self.is_familiar):
            raise CheckpointError(
                f"steps must not go down, but the series {root.location} has reached step {self.number}, and this is "
                f"step {number}. Call `resume` first, and go on from its step. To go back, and delete the later steps, "
                "pass rewind=True."
            )


class Attempt:
    """What a rank remembers of the current attempt. Its name and its record are those of the leader."""

    def __init__(self) -> None:
        self.name = f"fmesh-data-{secrets.token_hex(_DIGITS // 2)}"
        self.saves = 0
        self.reached = Reached(0, is_familiar=True)
        self.kept: str | None = None
        """The folder of the newest whole local step, which must outlive the next save."""
        self.inherited: str | None = None
        self.has_surveyed = self.is_recorded = False
        self.may_save_durably = False
        """Whether the ranks have made sure that no other attempt's local steps are in the way of a durable save."""
        self.metrics: dict[int, Metrics] = {}
        """Those of the last few steps, which stay if a step is saved again in either tier."""
        self._lock, self._lock_on_metrics = threading.Lock(), threading.Lock()

    def go_on_to(self, number: int, root: Storage) -> None:
        """Checks the step of a save as it is called, since the two tiers may then take their steps in any order."""
        self.reached.check_is_not_above(number, root)
        self.reached = Reached(number, is_familiar=True)

    def with_earlier_metrics(self, number: int, metrics: Metrics) -> Metrics:
        with self._lock_on_metrics:
            found = self.metrics[number] = list((dict(self.metrics.pop(number, ())) | dict(metrics)).items())
            self.metrics = dict(list(self.metrics.items())[-4:])
            return found

    def next_generation(self) -> str:
        self.saves += 1
        return f"fmesh-data-{(_as_int(self.name) + self.saves * _STRIDE) % 16**_DIGITS:0{_DIGITS}x}"

    def record_in(self, root: Storage) -> None:
        """Makes this attempt the current one. The threads of both tiers call it."""
        with self._lock:
            newest = newest_in(root)
            generation = None if newest is None or newest.head is None else newest.head.generation
            number = None if newest is None else newest.number
            record = AttemptRecord(self.name, number, generation, retention.damaged_in(root), self.inherited)
            text = json_text.dumps({"format": _FORMAT, "version": _VERSION, **attrs.asdict(record)})
            if not root.is_object_store:
                root.delete(_DRAFT)
            with root.publish(RECORD, draft=_DRAFT, replace=True) as output:
                output.write(text.encode() + b"\n")
            self.is_recorded = True
