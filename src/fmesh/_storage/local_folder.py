"""A folder on one host's own memory or disk. It is private to its user, and nothing in it is synced.

A loss of power may therefore damage any file here. Checksums find that, and another host has a copy.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from fmesh._core.errors import CheckpointError
from fmesh._storage.interface import Output
from fmesh._storage.posix import Directory, FileOutput
from fmesh._storage.posix_files import failing_to


class LocalFolder(Directory):
    @property
    def path(self) -> Path:
        return self._path

    def check_is_private(self) -> None:
        """Raises for a folder that another user could have filled, as anyone can in /dev/shm."""
        with failing_to("use", self._path, FileNotFoundError):
            status = os.lstat(self._path)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise CheckpointError(f"{self._path} must be a folder of this user's own, and no link. Remove it.")

    def make(self) -> None:
        with failing_to("make", self._path):
            os.makedirs(self._path.parent, 0o700, exist_ok=True)
            os.makedirs(self._path, 0o700, exist_ok=True)
            self.check_is_private()
            os.chmod(self._path, 0o700)

    def first_claim(self, name: str, text: str) -> str:
        """Returns the text of the first process to claim this name, which may be this one. It needs no free space."""
        with failing_to("write", self._path / name):
            with contextlib.suppress(FileExistsError):
                os.symlink(text, self._path / name)
            return os.readlink(self._path / name)

    def below(self, folder: str) -> "LocalFolder":
        return LocalFolder(self._path / folder)

    def make_folder(self, folder: str) -> None:
        with failing_to("make", self._path / folder):
            os.makedirs(self._path / folder, 0o700, exist_ok=True)

    def move(self, name: str, new_name: str) -> None:
        with failing_to("write", self._path / new_name):
            os.replace(self._path / name, self._path / new_name)

    def delete_tree(self, name: str) -> None:
        if os.path.islink(path := self._path / name) or not os.path.isdir(path):
            return self.delete(name)
        with failing_to("delete", path):
            shutil.rmtree(path)

    @contextlib.contextmanager
    def create(self, name: str, size: int = 0, replacing: Sequence[str] = ()) -> Iterator[Output]:
        """Writes over a file that is there. On tmpfs, new pages cost twice as much as the copy into them."""
        with failing_to("write", self._path / name):
            descriptor = os.open(self._path / name, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                yield FileOutput(descriptor, will_be_synced=False)
                os.ftruncate(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR))
            finally:
                os.close(descriptor)


def local_folder_at(path: str, name: str) -> LocalFolder:
    """Returns the folder of this name below `path`. It calls no file system, since that one may be failing."""
    return LocalFolder(Path(os.path.abspath(os.path.expanduser(path))) / name)
