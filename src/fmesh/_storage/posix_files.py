"""Makes folders that are durable and files that are as private as those they replace, and words their errors."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from fmesh._core.errors import CheckpointError
from fmesh._storage.interface import MaybeStale


@contextlib.contextmanager
def failing_to(verb: str, file: Path | str, *passes: type[OSError]) -> Iterator[None]:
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
        # Some network file systems cannot sync a directory.
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> bool:
    """Makes a folder and its parents durably, and returns whether it is new."""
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


_ACL = "system.posix_acl_access"
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def most_private(files: Iterable[Path]) -> tuple[Path, os.stat_result] | None:
    """Returns the one among the files that gives others the fewest rights, or None if none is there."""
    found = []
    for each in files:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            found.append((each, os.stat(each)))
    return min(found, key=lambda pair: (pair[1].st_mode & stat.S_IRWXO, pair[1].st_mode & stat.S_IRWXG), default=None)


def open_new(file: Path, replacing: Iterable[Path]) -> int:
    """Opens a new file for writing, with the permissions of the most private of the files that it will replace.

    A folder among them counts too, since it may be all that kept its files private.
    """
    if (found := most_private(replacing)) is None:
        return os.open(file, _NEW, 0o666)
    model, old = found
    # It starts private, because whoever opens it now could go on reading after a change of mode.
    descriptor = os.open(file, _NEW, 0o600)
    mode = old.st_mode & (0o666 if stat.S_ISDIR(old.st_mode) else 0o777)
    try:
        _copy_owners(descriptor, old)
        _copy_acl(descriptor, model)
    except OSError:  # The group's rights would go to other people than before, so they get only what all have.
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(OSError):  # Some mounts have no modes.
        os.fchmod(descriptor, mode)
    return descriptor


def _copy_owners(descriptor: int, old: os.stat_result) -> None:
    new = os.fstat(descriptor)
    if new.st_gid != old.st_gid:
        os.fchown(descriptor, -1, old.st_gid)
    if new.st_uid != old.st_uid:
        with contextlib.suppress(OSError):  # Only root may give a file away.
            os.fchown(descriptor, old.st_uid, -1)


def _copy_acl(descriptor: int, old: Path) -> None:
    """Copies the access control list. With one, a mode's group bits are only the most that its entries may do."""
    if sys.platform != "linux":
        return
    try:
        try:
            os.setxattr(descriptor, _ACL, os.getxattr(old, _ACL))
        except OSError as error:
            if error.errno != errno.ENODATA:
                raise
            os.removexattr(descriptor, _ACL)  # The new file may have inherited one from its folder.
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise
