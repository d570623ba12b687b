"""A writer's hold on a directory. Its lock turns a second writer away early, but no data rests on it.

The lock cannot be relied on: `flock` is local to a host on GPFS, under Lustre's `localflock` and under NFS's `nolock`,
Cray's DVS refuses it, and the lock file may be another user's.
"""

import contextlib
import fcntl
import io
import os
import threading
from pathlib import Path

from fmesh._core.errors import CheckpointError
from fmesh._storage.posix_files import failing_to, make_folder

LOCK = ".fmesh-lock"

_open: dict["DirectoryHold", io.FileIO] = {}
_no_fork = threading.RLock()


def _close_in_child() -> None:
    """Closes the lock files in a forked child, such as a data loader's worker, which could outlive the saver."""
    global _no_fork
    _no_fork = threading.RLock()
    for hold in list(_open):
        hold._close()


os.register_at_fork(
    before=lambda: _no_fork.acquire(), after_in_parent=lambda: _no_fork.release(), after_in_child=_close_in_child
)


def _open_lock_file(name: str, flags: int) -> int:
    return os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_CLOEXEC, 0o666)


class DirectoryHold:
    """A lock on a directory. The kernel frees it when its holder dies, so it is never stale."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._file = directory, directory / LOCK
        self._is_new = self._owns_file = False

    def take(self) -> None:
        if os.path.exists(self._directory) and not os.path.isdir(self._directory):
            raise CheckpointError(f"a checkpoint is a directory, but {self._directory} is a file. Choose another path.")
        if any(other._directory == self._directory for other in list(_open)):
            raise CheckpointError(
                f"this process is already saving to {self._directory}, in another thread or in the code that a signal "
                "handler has interrupted. In a handler, set a flag for the loop, or choose another path."
            )
        with failing_to("make", self._directory):
            self._is_new = make_folder(self._directory)
        with contextlib.suppress(OSError):  # Where no lock can be had, the save goes on without one.
            while not self._try_lock():
                self._close()

    def _try_lock(self) -> bool:
        with _no_fork:
            file = _open[self] = io.FileIO(self._file, "r+", opener=_open_lock_file)
        try:
            fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(
                f"another job is saving to {self._directory} now. Wait for it to finish, or choose another path."
            ) from None
        except OSError:
            self._owns_file = True
            raise
        # The last holder removes the file before it lets go, so this one may be nameless by now.
        with contextlib.suppress(FileNotFoundError):
            self._owns_file = os.path.samestat(os.fstat(file.fileno()), os.stat(self._file))
        return self._owns_file

    def _close(self) -> None:
        if (file := _open.get(self)) is not None:
            with contextlib.suppress(OSError):  # FUSE mounts may report here that they did not like the open.
                file.close()
        _open.pop(self, None)

    def release(self) -> None:
        if self._owns_file:
            self._owns_file = False
            with contextlib.suppress(OSError):
                os.unlink(self._file)
        self._close()
        if self._is_new:
            self._is_new = False
            with contextlib.suppress(OSError):
                os.rmdir(self._directory)
