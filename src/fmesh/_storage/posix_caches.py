"""Gets past what a network file system remembers of a name.

NFS remembers a failed look-up for 30 to 60 s, and gcsfuse for 5 s. A name that another host has replaced is as stale.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

_PAUSE = 0.25


def _refresh(path: Path) -> None:
    """Makes the file system look the name up afresh. It changes nothing, so readers may call it."""
    with contextlib.suppress(OSError):
        # When a directory is opened, NFS checks whether it has changed, and if so forgets its entries.
        os.close(os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            # Linux never links a directory, but before it refuses, FUSE looks the new name up afresh.
            os.link(path.parent, path)


def _is_there(path: Path) -> bool:
    _refresh(path)
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def exists_now(path: Path) -> bool:
    if _is_there(path):
        return True
    # It may be a folder above that is wrongly remembered as missing.
    return not os.path.lexists(path.parent) and exists_now(path.parent) and _is_there(path)


def appears(path: Path, seconds: float) -> bool:
    """Returns whether a file that another host has just made shows here within `seconds`. Only writers may call it."""
    deadline = time.monotonic() + seconds
    while not exists_now(path):
        missing = [folder for folder in path.parents if not os.path.lexists(folder)]
        if (missing and _is_truly_missing(missing[-1])) or time.monotonic() > deadline:
            return False
        time.sleep(_PAUSE)
    return True


def _is_truly_missing(folder: Path) -> bool:
    """Tests for a folder by making and removing it. That always asks the server, and corrects a stale cache.

    Mounts of object stores let a folder be made twice, but refuse to remove one that has something in it.
    """
    try:
        os.mkdir(folder)
        os.rmdir(folder)
    except OSError:
        return False
    return True
