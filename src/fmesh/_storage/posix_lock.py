"""A lock on a directory, which turns a second writer away early. No data rests on it.

It cannot be relied on: `flock` is local to a host on GPFS, under Lustre's `localflock` and under NFS's `nolock`, and
Cray's DVS refuses it.
"""

import contextlib
import fcntl
import os
from pathlib import Path

from fmesh._core.errors import CheckpointError

LOCK = ".fmesh-lock"


class DirectoryLock:
    """The kernel frees the lock when its holder dies, so it is never stale."""

    def __init__(self, directory: Path) -> None:
        self._file = directory / LOCK
        self._descriptor: int | None = None

    def acquire(self) -> None:
        """Raises if another process holds the lock. Where no lock can be had, it goes on without."""
        while self._descriptor is None:
            try:
                descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            except OSError:
                return
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder removes the file before it lets go, so this one may be nameless by now.
                is_ours = os.path.samestat(os.fstat(descriptor), os.stat(self._file))
            except BlockingIOError:
                os.close(descriptor)
                raise CheckpointError(
                    f"another job is saving to {self._file.parent} now. Wait for it to finish, or choose another path."
                ) from None
            except OSError as error:
                is_ours = not isinstance(error, FileNotFoundError)
            if is_ours:
                self._descriptor = descriptor
            else:
                os.close(descriptor)

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._file)
            os.close(descriptor)
