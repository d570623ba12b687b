"""Rank 0's hold on a checkpoint directory during a save: lock, fresh generation, commit, clean-up."""

import contextlib
import errno
import fcntl
import os
import secrets
from pathlib import Path

from fmesh._checkpoint.formats.native import manifest
from fmesh._core.errors import CheckpointError
from fmesh._storage.locations import DATA_FILE, GENERATION, MANIFEST, TORCH_METADATA, holds_checkpoint

LOCK = ".fmesh-lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # Some network file systems cannot.
            raise
    finally:
        os.close(descriptor)


def _remove_generation(directory: Path) -> None:
    """Removes the files that fmesh writes, and the directory if that leaves it empty."""
    with contextlib.suppress(OSError):
        if directory.is_symlink():
            return
        for name in os.listdir(directory):
            if name == MANIFEST or DATA_FILE.fullmatch(name):
                (directory / name).unlink()
        directory.rmdir()


class Transaction:
    """`begin`, then `commit` once the data files are synced, and always `end`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.generation = f"fmesh-data-{secrets.token_hex(8)}"
        self._made: list[Path] = []
        self._lock: int | None = None
        self._is_locked = self._may_be_committed = False

    def begin(self, *, overwrite: bool) -> None:
        directory = self._directory
        if directory.exists() and not directory.is_dir():
            raise CheckpointError(f"a checkpoint is a directory, but {directory} is a file. Choose another path.")
        self._made = [each for each in (directory, *directory.parents) if not each.exists()]
        directory.mkdir(parents=True, exist_ok=True)
        self._take_lock()
        if os.path.lexists(directory / TORCH_METADATA):
            raise CheckpointError(
                f"{directory} holds torch's distributed checkpoint, which fmesh never deletes and torch would go on "
                "reading. Choose another path, or remove it first."
            )
        if holds_checkpoint(directory) and not overwrite:
            raise CheckpointError(f"{directory} already holds a checkpoint. To replace it, pass overwrite=True.")
        # Leftovers go first, to free their space. Beside a damaged manifest they may be all that remains.
        current = self._current_generation()
        if current or not os.path.lexists(directory / MANIFEST):
            self._remove_leftovers(keep=current)
        (directory / self.generation).mkdir()

    def _take_lock(self) -> None:
        """The kernel frees the lock when its holder dies, so it is never stale."""
        file = self._directory / LOCK
        while self._lock is None:
            descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder removes the file before it lets go, so this one may be nameless by now.
                self._is_locked = os.path.samestat(os.fstat(descriptor), os.stat(file))
            except FileNotFoundError:
                pass
            except OSError as error:
                if error.errno in _NO_LOCKS:
                    self._lock = descriptor
                    return
                os.close(descriptor)
                raise CheckpointError(
                    f"another job is saving to {self._directory} now. Wait for it to finish, or choose another path."
                ) from error
            if self._is_locked:
                self._lock = descriptor
            else:
                os.close(descriptor)

    def _current_generation(self) -> str | None:
        try:
            return str(manifest.read_body(self._directory)["generation"])
        except CheckpointError:
            return None

    def _remove_leftovers(self, *, keep: str | None) -> None:
        # Without the lock, another generation may be a save that is still running.
        for name in os.listdir(self._directory) if self._is_locked else ():
            if GENERATION.fullmatch(name) and name != keep:
                _remove_generation(self._directory / name)

    def commit(self, text: bytes, *, overwrite: bool) -> None:
        directory = self._directory
        draft = directory / self.generation / MANIFEST
        with open(draft, "xb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        for each in (draft.parent, directory, *(made.parent for made in self._made)):
            sync_directory(each)
        if not overwrite and holds_checkpoint(directory):
            raise CheckpointError(f"another job saved a checkpoint to {directory} meanwhile. Choose another path.")
        replaced = None if self._is_locked else self._current_generation()
        self._may_be_committed = True
        os.replace(draft, directory / MANIFEST)
        sync_directory(directory)
        self._remove_leftovers(keep=self.generation)
        if replaced:
            _remove_generation(directory / replaced)

    def end(self) -> None:
        """Undoes a save that was not committed, and lets go of the directory."""
        generation = self._directory / self.generation
        failed = not self._may_be_committed or os.path.exists(generation / MANIFEST)
        if failed:
            _remove_generation(generation)
        lock, self._lock = self._lock, None
        if lock is not None:
            with contextlib.suppress(OSError):
                (self._directory / LOCK).unlink()
            os.close(lock)
        with contextlib.suppress(OSError):
            for made in self._made[:1] if failed else ():
                made.rmdir()
        self._made = []
