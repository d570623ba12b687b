"""A directory as a Storage. It keeps no file open between calls."""

import contextlib
import errno
import os
import resource
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._storage import posix_caches
from fmesh._storage.interface import CannotPublish, DraftRemoved, Hold, Output, ReadLimits, Storage, check_inside
from fmesh._storage.posix_files import failing_to, make_folder, most_private, open_new, sync_directory
from fmesh._storage.posix_hold import DirectoryHold

_MOST_BUFFERS = 1024  # One `preadv` takes at most this many buffers.
_WRITEBACK = 16 << 20
_WHEN_WAITING = ReadLimits(gap=64 << 10, request=16 << 20, parallel=16, buffer=2 << 20, budget=10 << 20)
_WHEN_CACHED = attrs.evolve(_WHEN_WAITING, request=1 << 20, parallel=1)
"""A request of this size is still in the processor's cache when it is checksummed."""
_THIS_THREAD: int | None = getattr(resource, "RUSAGE_THREAD", None)


def _waits_so_far() -> int:
    """Returns how often this thread has had to wait for something. Only Linux counts that."""
    return 0 if _THIS_THREAD is None else resource.getrusage(_THIS_THREAD).ru_nvcsw


class FileOutput:
    def __init__(self, descriptor: int, *, will_be_synced: bool = True) -> None:
        self._descriptor, self._will_be_synced = descriptor, will_be_synced
        self._written = self._handed_over = 0

    def write(self, data: bytes | memoryview) -> None:
        left = memoryview(data)
        while left:
            count = os.write(self._descriptor, left)
            self._written += count
            left = left[count:]
        waiting = self._written - self._handed_over
        if self._will_be_synced and waiting >= _WRITEBACK and hasattr(os, "posix_fadvise"):
            # On Linux this starts writing the pages out without waiting, so the final fsync has little left to do.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._descriptor, self._handed_over, waiting, os.POSIX_FADV_DONTNEED)
            self._handed_over = self._written


@contextlib.contextmanager
def _new_file(file: Path, replacing: Sequence[Path]) -> Iterator[Output]:
    make_folder(file.parent)
    descriptor = open_new(file, replacing)
    try:
        yield FileOutput(descriptor)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _put_in_place(draft: Path, file: Path, *, replace: bool) -> None:
    if not replace:
        try:
            # Unlike a look and then a rename, this is one step on the server, so of two writers only one wins.
            os.link(draft, file)
            return
        except OSError as error:
            if posix_caches.exists_now(file) or error.errno == errno.EEXIST:
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(os.stat(draft), os.lstat(file)):  # NFS may repeat a request that has succeeded.
                        return
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(file)) from None
    try:
        os.replace(draft, file)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        raise CannotPublish(
            f"cannot write {file}: its file system cannot rename a file, which makes a write all or nothing. Mounts "
            "of object stores are like that. Pass the bucket's URL, such as s3://bucket/run."
        ) from error


class Directory:
    is_object_store = False

    def __init__(self, path: Path) -> None:
        """`path` must be absolute and free of links."""
        self._path = path
        self._has_waited = _THIS_THREAD is None
        self.location = str(path)

    @property
    def limits(self) -> ReadLimits:
        """Reads are parallel only after one has had to wait. Threads just add cost while the page cache serves all."""
        return _WHEN_WAITING if self._has_waited else _WHEN_CACHED

    def excludes_writers(self) -> bool:
        return False

    def split(self) -> tuple[Storage, str]:
        return Directory(self._path.parent), self._path.name

    def below(self, folder: str) -> Storage:
        return Directory(Path(os.path.realpath(self._path / folder)))

    def list(self, folder: str = "") -> Sequence[str]:
        path = self._path / folder
        with failing_to("list", path, FileNotFoundError, NotADirectoryError):
            if folder and os.path.islink(path):  # Whoever deletes what is listed must not reach outside.
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(path))
            return sorted(os.listdir(path))

    def links(self, folder: str = "") -> Sequence[str]:
        path = f"{self._path}/{folder}"
        with (
            failing_to("list", path),
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(path) as entries,
        ):
            return [entry.name for entry in entries if entry.is_symlink()]
        return ()

    def exists(self, name: str) -> bool:
        with failing_to("look for", self._path / name):
            return posix_caches.exists_now(self._path / name)

    def appears(self, name: str, seconds: float) -> bool:
        with failing_to("look for", self._path / name):
            return posix_caches.appears(self._path / name, seconds)

    def size(self, name: str) -> int:
        with self._opened(name) as (_, size):
            return size

    def modified(self, name: str) -> float:
        with failing_to("look at", self._path / name, FileNotFoundError):
            return os.lstat(self._path / name).st_mtime

    def stamp(self, name: str) -> str:
        with self._opened(name) as (descriptor, size):
            status = os.fstat(descriptor)
        return f"{status.st_ino}-{size}-{status.st_mtime_ns}"

    def read(self, name: str, offset: int, buffers: Sequence[memoryview]) -> int:
        waits = _waits_so_far()
        size = self._read(name, offset, buffers)
        self._has_waited |= _waits_so_far() > waits
        return size

    def _read(self, name: str, offset: int, buffers: Sequence[memoryview]) -> int:
        left, first = [buffer for buffer in buffers if buffer], 0
        with self._opened(name) as (descriptor, size):
            while first < len(left):
                count = os.preadv(descriptor, left[first : first + _MOST_BUFFERS], offset)
                if not count:
                    return min(size, offset)
                offset += count
                while first < len(left) and count >= len(left[first]):
                    count -= len(left[first])
                    first += 1
                if count:
                    left[first] = left[first][count:]
            return size

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[tuple[int, int]]:
        """Opens a regular file for reading, and yields its descriptor and its size."""
        file = f"{self._path}/{name}"
        with failing_to("read", file, FileNotFoundError):
            descriptor = self._open(name)
            try:
                status = os.fstat(descriptor)
                if not stat.S_ISREG(status.st_mode):
                    raise CheckpointDamaged(f"{file} is not a regular file.")
                yield descriptor, status.st_size
            finally:
                os.close(descriptor)

    def _open(self, name: str) -> int:
        check_inside(self, name)
        path, flags = f"{self._path}/{name}", os.O_RDONLY | os.O_NONBLOCK  # A named pipe would wait for a writer.
        try:
            return os.open(path, flags)
        except (FileNotFoundError, NotADirectoryError):
            if not posix_caches.exists_now(self._path / name):
                raise FileNotFoundError(name) from None
        except BlockingIOError:
            # The holder of a lease, such as Samba, has been asked to give it up, and the kernel limits the wait.
            if os.path.isfile(path):
                flags &= ~os.O_NONBLOCK
        return os.open(path, flags)

    @contextlib.contextmanager
    def create(self, name: str, size: int = 0, replacing: Sequence[str] = ()) -> Iterator[Output]:
        old = [self._path / each for each in replacing]
        with failing_to("write", self._path / name), _new_file(self._path / name, old) as output:
            yield output

    @contextlib.contextmanager
    def publish(
        self,
        name: str,
        *,
        draft: str,
        replace: bool,
        over: str | None = None,
        size: int = 0,
        replacing: Sequence[str] = (),
    ) -> Iterator[Output]:
        file, unfinished = self._path / name, self._path / draft
        if os.path.exists(file) and not os.path.isfile(file):
            raise CheckpointError(f"the output must be a file, but {file} is not. Choose another name.")
        old = [self._path / each for each in (name, *replacing)] if replace else []
        try:
            with failing_to("write", file), _new_file(unfinished, old) as output:
                yield output
            with failing_to("write", file, FileExistsError):
                try:
                    # The files beside the draft, and their folder, must be on disk before anything refers to them.
                    for folder in {unfinished.parent, file.parent}:
                        sync_directory(folder)
                    _put_in_place(unfinished, file, replace=replace)
                except FileNotFoundError:
                    raise DraftRemoved(f"cannot write {file}: something removed its draft, {unfinished}.") from None
                sync_directory(file.parent)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(unfinished)

    def most_private(self, names: Sequence[str]) -> Sequence[str]:
        """Returns the one name, if any, that has the same effect in `replacing` as all of these."""
        with failing_to("look into", self._path):
            found = most_private([self._path / name for name in names])
        return [] if found is None else [str(found[0].relative_to(self._path))]

    def move(self, name: str, new_name: str) -> None:
        """Renames a file atomically and durably, replacing any file of the new name."""
        with failing_to("write", self._path / new_name):
            _put_in_place(self._path / name, self._path / new_name, replace=True)
            sync_directory((self._path / new_name).parent)

    def delete(self, name: str, *, durably: bool = False) -> None:
        path = self._path / name
        with failing_to("delete", path), contextlib.suppress(FileNotFoundError):
            (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
            if durably:
                sync_directory(path.parent)

    def delete_all(self, names: Sequence[str]) -> None:
        for name in names:
            self.delete(name)

    def delete_folder(self, folder: str) -> None:
        with contextlib.suppress(CheckpointError, FileNotFoundError, NotADirectoryError):
            if not self.list(folder):
                self.delete(folder)

    def hold(self) -> Hold:
        return DirectoryHold(self._path)
