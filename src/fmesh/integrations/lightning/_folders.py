"""Saves, links and removes checkpoints at Lightning's paths, in an order that is safe against a kill."""

import concurrent.futures
import contextlib
import functools
import os
import re
import shutil
from collections.abc import Callable

import fmesh
from fmesh.integrations.lightning._contents import Checkpoint

_MANIFEST = "fmesh-manifest.json"
_BESIDE = ".fmesh"
"""A folder cannot replace a file in one move, but a link can. So the folder gets this suffix, and a link the name."""


def is_ours(path: str) -> bool:
    """Whether a checkpoint of fmesh's is committed here."""
    return os.path.isfile(os.path.join(path, _MANIFEST))


def _is_stock_folder(path: str) -> bool:
    return any(os.path.exists(os.path.join(path, name)) for name in (".metadata", "meta.pt"))


def is_whole(path: str) -> bool:
    """Whether a checkpoint of either kind is here, and not only what a killed save has left."""
    return os.path.isfile(path) or is_ours(path) or _is_stock_folder(path)


def _remove(path: str) -> None:
    if os.path.islink(path) or os.path.isfile(path):
        os.remove(path)
    elif is_ours(path):
        fmesh.delete(path)
    elif _is_stock_folder(path):
        shutil.rmtree(path)
    if is_ours(path + _BESIDE):
        fmesh.delete(path + _BESIDE)


def _link(target: str, path: str) -> None:
    new, old = f"{path}.new", f"{path}.old"
    with contextlib.suppress(FileNotFoundError):
        os.remove(new)
    os.symlink(os.path.relpath(target, os.path.dirname(path)), new)
    is_folder = os.path.isdir(path) and not os.path.islink(path)
    if is_folder:
        os.rename(path, old)
    os.replace(new, path)
    if is_folder:
        _remove(old)


class Folders:
    """The background work of one `fit`. The first rank links and removes, each time after all saves before."""

    def __init__(self, backend: fmesh.Backend | None) -> None:
        self._backend = backend
        self._is_first_rank = backend is None or backend.rank == 0
        self._chores = concurrent.futures.ThreadPoolExecutor(1, "fmesh-lightning")
        self._pending: list[concurrent.futures.Future[None]] = []
        self._doomed: list[str] = []
        self.promised: set[str] = set()
        """The paths that the pending work will make."""

    @staticmethod
    def folder_for(path: str) -> str:
        """Returns where the checkpoint for a path is written."""
        return path + _BESIDE if os.path.islink(path) or os.path.isfile(path) or _is_stock_folder(path) else path

    def may_overwrite(self, path: str) -> bool:
        """Committed data whose manifest is missing, as in an unfinished copy, is not to be replaced."""
        return path in self.promised or is_ours(self.folder_for(path))

    def save(self, path: str, folder: str, tree: Checkpoint, may_differ: re.Pattern[str], *, overwrite: bool) -> None:
        """Starts a save to `folder`, which is the first rank's `folder_for(path)`. Collective."""
        future = fmesh.save_async(folder, tree, self._backend, overwrite=overwrite, on_mismatch={may_differ: "first"})
        self._pending.append(future)
        self.promised.add(path)
        if folder != path:
            self.link(folder, path)

    def link(self, target: str, path: str) -> None:
        self.promised.add(path)
        self._later(lambda: _link(target, path))

    def doom(self, path: str) -> None:
        """Notes a path for `remove_doomed`. A link may still lead to it."""
        self._doomed.append(path)

    def remove_doomed(self) -> None:
        while self._doomed:
            self._later(functools.partial(_remove, self._doomed.pop()))

    def _later(self, chore: Callable[[], None]) -> None:
        earlier = list(self._pending)

        def after_the_earlier() -> None:
            for future in earlier:
                future.result()
            chore()

        if self._is_first_rank:
            self._pending.append(self._chores.submit(after_the_earlier))

    def wait(self) -> None:
        """Waits for all pending work, and raises its first failure. Local."""
        self.remove_doomed()
        pending, self._pending = self._pending, []
        failures = [failure for future in pending if (failure := future.exception()) is not None]
        self.promised.clear()
        if failures:
            raise failures[0]

    def close(self) -> None:
        with self._backend or contextlib.nullcontext(), self._chores:
            self.wait()
