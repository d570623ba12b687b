"""The interface to a place that holds files, which a directory and a prefix in an object store both provide."""

import contextlib
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Protocol, TypeVar

import attrs

from fmesh._core.errors import CheckpointDamaged, CheckpointError

T = TypeVar("T")

STEP_FOLDER = re.compile(r"step-([0-9]+)")


@attrs.frozen(kw_only=True)
class ReadLimits:
    """How `batch` reads from one kind of storage. All but `parallel` are in bytes."""

    gap: int
    """Ranges that lie this close are read in one request."""
    request: int
    """Ranges are merged up to this length."""
    parallel: int
    """The number of requests under way at once."""
    buffer: int
    """The size of a buffer for bytes that cannot go straight to their place."""
    budget: int
    """The total size of all such buffers. A single range that is larger is read alone."""


class CannotPublish(CheckpointError):
    """The storage has no way to make a file appear all at once."""


class Denied(CheckpointError):
    """The credentials of an object store lack a right. Without the right to list, a missing file is denied too."""


class CannotDelete(Denied):
    """The credentials may not delete. The storage has already warned, so a caller that only tidies up can ignore it."""


class Interrupted(CheckpointError):
    """A file's upload broke off, and can be begun again. The storage raises this only a few times for one file."""


class DraftRemoved(CheckpointError):
    """Another writer deleted the draft of a `publish`, so that it could not be put in place."""


class MaybeStale(CheckpointError):
    """A failure whose cause may be that this host has cached a file which another host has since replaced."""


class Incomplete(MaybeStale):
    """A file of a series' step is missing or short. That proves no damage: it may be out of reach, or being copied."""


class Output(Protocol):
    """A file that is being written from front to back."""

    def write(self, data: bytes | memoryview) -> None:
        """Appends the bytes. The caller may reuse the memory as soon as this returns."""


class Hold(Protocol):
    """One writer's hold on a location."""

    def take(self) -> None:
        """Prepares the location for writing, and raises if it detects another writer. It cannot always detect one."""

    def release(self) -> None:
        """Lets go, and removes the location if it is new and empty. It may be called at any point, and repeatedly."""


class Storage(Protocol):
    """The files under one location. Names are relative to it, with "/" between folders.

    A folder comes into being with its first file. Reading follows links, but no name may lead out of the location. A
    name that is not there raises FileNotFoundError. Any other failure is a CheckpointError that names the file and the
    cause. `read` is called from several threads at once.
    """

    @property
    def location(self) -> str:
        """The canonical path or URL, which is the same for all spellings of one place and is safe to print."""

    @property
    def is_object_store(self) -> bool:
        """Whether this is an object store, which has no folders or caches, and where requests are slow and priced."""

    def excludes_writers(self) -> bool:
        """Returns whether `publish` can be relied on to check `over`. Finding out may write a file and remove it."""

    @property
    def limits(self) -> ReadLimits:
        """The limits for reading, which may change as the storage learns how slow it is, even during a batch."""

    def split(self) -> tuple["Storage", str]:
        """Returns the storage one level up, and this one's name in it."""

    def below(self, folder: str) -> "Storage":
        """Returns the storage for one of this one's folders. If that folder is a link, its location lies elsewhere."""

    def list(self, folder: str = "") -> Sequence[str]:
        """Returns the names directly in a folder, sorted. If `folder` is a file, it raises NotADirectoryError."""

    def links(self, folder: str = "") -> Sequence[str]:
        """Returns the names of the links directly in a folder. One that is missing, or is a file, has none."""

    def exists(self, name: str) -> bool:
        """Returns whether the file is there now, bypassing caches where that is possible."""

    def appears(self, name: str, seconds: float) -> bool:
        """Returns whether a file that another host has just made shows here. It may wait `seconds` for a cache."""

    def size(self, name: str) -> int: ...

    def modified(self, name: str) -> float:
        """Returns when the file last changed, in seconds since 1970."""

    def stamp(self, name: str) -> str:
        """Returns a string that changes when the file is written to or replaced."""

    def read(self, name: str, offset: int, buffers: Sequence[memoryview]) -> int:
        """Fills the buffers, one after another, from `offset` on or until the file ends. Returns the file's size."""

    def create(self, name: str, size: int = 0, replacing: Sequence[str] = ()) -> AbstractContextManager[Output]:
        """Writes a new file, which is durable once the block ends. After an exception a part of it may remain.

        Args:
            size: about how large it will be, if that is known. An object store must know for one beyond 150 GB.
            replacing: files whose place it will take. Where files have permissions, it gets theirs.
        """

    def publish(
        self,
        name: str,
        *,
        draft: str,
        replace: bool,
        over: str | None = None,
        size: int = 0,
        replacing: Sequence[str] = (),
    ) -> AbstractContextManager[Output]:
        """Writes a file that appears under `name`, whole and durable, only if the block ends without an exception.

        Args:
            draft: an unused name that the storage may write to first. A killed process can leave it behind.
            replace: whether it may take the place of a file. If not, finding one raises FileExistsError, and of two
                writers only one succeeds: on an object store, that is a conditional put.
            over: the stamp of the file that it may replace. An object store raises FileExistsError for another.
            replacing: further files whose place it takes, as for `create`.

        After that error or CannotPublish nothing has appeared. After any other at the block's end, it may have.
        """

    def delete(self, name: str, *, durably: bool = False) -> None:
        """Removes a file or an empty folder. A name that is not there is no error.

        Args:
            durably: whether to make sure that no loss of power brings it back.
        """

    def delete_all(self, names: Sequence[str]) -> None:
        """Removes several files, in as few requests as possible."""

    def delete_folder(self, folder: str) -> None:
        """Removes the folder if it is empty. It never removes a file, and a folder that stays is no error."""

    def hold(self) -> Hold: ...


def names_in(storage: Storage, folder: str = "") -> Sequence[str]:
    """Lists a folder. One that is missing, or is a file, counts as empty."""
    try:
        return storage.list(folder)
    except (FileNotFoundError, NotADirectoryError):
        return ()


def stamp_or_none(storage: Storage, name: str) -> str | None:
    try:
        return storage.stamp(name)
    except FileNotFoundError:
        return None


def until_written(write: Callable[[], T]) -> T:
    """Repeats `write`, which makes one large file, while its upload is interrupted. Only it still has the bytes."""
    while True:
        with contextlib.suppress(Interrupted):
            return write()


def cache_patience(timeout: timedelta) -> float:
    """Returns how many seconds a rank waits to see a file that another rank sees, before it takes it for missing."""
    return min(8.0, timeout.total_seconds() / 2)


def check_inside(storage: Storage, name: str) -> None:
    if name.startswith("/") or ".." in name.split("/"):
        raise CheckpointError(f"loading reads nothing outside {storage.location}, but a file there names {name!r}.")


def is_step(storage: Storage) -> bool:
    return STEP_FOLDER.fullmatch(storage.location.rpartition("/")[2]) is not None


def not_all_there(storage: Storage, text: str) -> CheckpointError:
    """Returns the error for a missing or short file. In a step it is not damage, which would make a run fall back."""
    return incomplete(text) if is_step(storage) else CheckpointDamaged(text)


def incomplete(text: str) -> Incomplete:
    return Incomplete(
        f"{text} The step may be out of reach, or still being copied, so try again. If it is lost for good, move its "
        "folder out of the series, and the run goes on from the step before."
    )


def where(storage: Storage, name: str) -> str:
    """Returns the full path or URL by which messages name a file."""
    return f"{storage.location.rstrip('/')}/{name}"
