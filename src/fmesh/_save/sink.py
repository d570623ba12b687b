"""`SaveSink`, which is all that the driver of a save knows of where the files go, and the one for shared storage."""

import abc
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import attrs

from fmesh._core.errors import CheckpointError
from fmesh._formats.file_names import mark_file, new_generation
from fmesh._formats.native import generations
from fmesh._formats.native.manifest import FileRecord, Head
from fmesh._formats.native.transaction import Transaction
from fmesh._job.failures import OutOfStep
from fmesh._job.messages import message
from fmesh._job.session import Session
from fmesh._job.timing import Stopwatch
from fmesh._job.verdicts import NO_WAY_ON, Vote
from fmesh._save.duties import Metrics
from fmesh._storage.interface import Storage, cache_patience

WriteFile: TypeAlias = Callable[[Storage], FileRecord | None]
"""A function that writes this rank's data file there, if it has one."""


@message
@attrs.frozen
class Begun:
    """What the leader's sink tells those of the other ranks."""

    location: str
    generation: str
    replacing: Sequence[str] = ()
    """The files of the checkpoint that is overwritten. The new data files get no wider permissions than these."""


class SaveSink(abc.ABC):
    """One rank's end of one save. The driver calls the methods in this order, and always `end`."""

    location: str
    generation: str
    """Only the leader's counts."""

    def open(self, session: Session) -> None:  # noqa: B027
        """Takes the collective steps, if any, that must come first."""

    @abc.abstractmethod
    def begin(self, session: Session, head: Head) -> Begun:
        """Runs on the leader, once it has checked the tree and before any rank writes."""

    @abc.abstractmethod
    def write(self, session: Session, begun: Begun, write_file: WriteFile) -> FileRecord | None:
        """Runs on all ranks at once."""

    @abc.abstractmethod
    def agreed_metrics(self, votes: Sequence[Vote[Metrics]]) -> Metrics:
        """Runs on the leader, and returns the metrics to store, given those that the ranks passed."""

    @abc.abstractmethod
    def commit(self, session: Session, manifest: bytes, ranks_with_files: Sequence[int], stopwatch: Stopwatch) -> None:
        """Runs on the leader, once all files are written and all copies have been compared."""

    def finish(self, session: Session) -> None:  # noqa: B027
        """Takes the collective steps, if any, that complete the commit."""

    def end(self) -> None:  # noqa: B027
        """Undoes a save that was not committed. It may be called at any point, and repeatedly."""


class Housekeeper(Protocol):
    """What a Series has the leader do around the save of a step."""

    def check(self, head: Head) -> bool:
        """Runs before anything is written, and returns whether the save may replace what is in the step's folder."""

    def agreed_metrics(self, votes: Sequence[Vote[Metrics]]) -> Metrics:
        """Returns the metrics to store, given those that the ranks passed."""

    def tidy(self, seconds: float) -> None:
        """Deletes old steps after the commit. The other ranks wait meanwhile, and would give up after `seconds`."""


@attrs.frozen
class OnePath:
    """The Housekeeper of a save outside any Series."""

    _overwrite: bool

    def check(self, head: Head) -> bool:
        return self._overwrite

    def agreed_metrics(self, votes: Sequence[Vote[Metrics]]) -> Metrics:
        return ()

    def tidy(self, seconds: float) -> None:
        """Does nothing, since there are no other steps."""


class SharedSink(SaveSink):
    """A location that all ranks share. The leader's Transaction keeps other savers out."""

    def __init__(self, storage: Storage, keeper: Housekeeper, generation: str | None = None) -> None:
        self._storage, self._keeper = storage, keeper
        self.location, self.generation = storage.location, generation or new_generation()
        self._transactions: list[Transaction] = []
        """The leader has one, from `begin` on."""

    def begin(self, session: Session, head: Head) -> Begun:
        self._transactions.append(transaction := Transaction(self._storage, head, _patience_in(session)))
        transaction.begin(overwrite=self._keeper.check(head))
        return Begun(self.location, head.generation, transaction.replaced_files())

    def write(self, session: Session, begun: Begun, write_file: WriteFile) -> FileRecord | None:
        storage = self._storage
        _check_shared(storage, begun, session.leader, _patience_in(session))
        generations.note_familiar(begun.generation)
        file = write_file(storage)
        if file and session.rank != session.leader and not generations.is_marked(storage, begun.generation):
            # The leader has tidied up without this file, which would pass for data whose manifest is lost.
            generations.remove(storage, begun.generation)
            raise CheckpointError("the save was given up while this rank was writing. Nothing was replaced.")
        return file

    def agreed_metrics(self, votes: Sequence[Vote[Metrics]]) -> Metrics:
        return self._keeper.agreed_metrics(votes)

    def commit(self, session: Session, manifest: bytes, ranks_with_files: Sequence[int], stopwatch: Stopwatch) -> None:
        self._transactions[0].commit(manifest, ranks_with_files)
        self.end()
        stopwatch.lap("commit")
        if not isinstance(self._keeper, OnePath):
            self._keeper.tidy(session.peers.timeout.total_seconds())
            stopwatch.lap("prune")

    def end(self) -> None:
        for transaction in self._transactions:
            transaction.end()


def _patience_in(session: Session) -> float:
    return cache_patience(session.peers.timeout)


def _check_shared(storage: Storage, begun: Begun, leader: int, patience: float) -> None:
    """Raises unless this rank sees the leader's mark, whose new and random name proves that they share a location."""
    location = storage.location
    if storage.appears(mark_file(begun.generation), patience):
        return
    if location == begun.location and storage.is_object_store:
        raise CheckpointError(
            f"what rank {leader} made in {location} is not there for this one. Another job has saved there meanwhile, "
            "or the ranks use different endpoints."
        )
    if location == begun.location:
        raise CheckpointError(
            f"the ranks share no file system: what rank {leader} made in {location} is not there for this one. "
            "Save to a directory that every host mounts."
        )
    raise OutOfStep(
        f"the ranks were given different paths: {location} here and {begun.location} on rank {leader}. Pass one path "
        f"on all of them. {NO_WAY_ON}"
    )
