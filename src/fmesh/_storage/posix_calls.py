"""File-system calls that the parts of `posix` share."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from fmesh._core.errors import CheckpointError
from fmesh._storage.interface import MaybeStale


@contextlib.contextmanager
def failing_to(verb: str, file: Path, *passes: type[OSError]) -> Iterator[None]:
    try:
        yield
    except passes:
        raise
    except (OSError, ValueError) as error:
        kind = MaybeStale if getattr(error, "errno", None) in (errno.ESTALE, errno.EIO) else CheckpointError
        raise kind(f"cannot {verb} {file}: {getattr(error, 'strerror', None) or error}.") from error


def sync_directory(directory: Path) -> None:
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except PermissionError:
        # One may write to a folder of mode 1733, but not open it. A journalling file system puts the new entry on disk
        # with the next file that is synced.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):  # Some network file systems cannot.
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> bool:
    """Whether it is new. Its entry in its parent is durable before this returns."""
    try:
        os.mkdir(folder)
    except FileNotFoundError:
        make_folder(folder.parent)
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
    except OSError:
        # For a folder that is there, some systems report EROFS or EACCES before EEXIST.
        if os.path.isdir(folder):
            return False
        raise
    sync_directory(folder.parent)
    return True
