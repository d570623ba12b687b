"""The steps under a root. Nothing here changes a file."""

import concurrent.futures
import datetime
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeVar, final

import attrs

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.public import Public
from fmesh._formats.file_names import MANIFEST, TORCH_MARKERS, TORCH_METADATA
from fmesh._formats.native import completeness, manifest
from fmesh._formats.native.generations import names_in
from fmesh._formats.native.manifest import Head
from fmesh._job.messages import message
from fmesh._storage.interface import STEP_FOLDER, Incomplete, Storage, where

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 16
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)


@final
@attrs.frozen
class Saved(metaclass=Public):
    """A committed step of a Series. Local.

    Attributes:
        path: what to pass to `restore_into`, which also takes this value itself.
        time: when it was committed, in UTC. None where that is not recorded, as in torch's format.
        metrics: what the ranks passed to `save`.
        damaged: whether its manifest is. Damage to its data shows when that is read, and so does a missing file.
    """

    step: int
    path: str
    time: datetime.datetime | None
    metrics: Mapping[str, float] = attrs.field(hash=False)
    damaged: bool

    def __fspath__(self) -> str:
        return self.path


@message
@attrs.frozen
class Step:
    number: int
    folder: str
    head: Head | None = None
    """None in torch's format, or if the manifest is damaged."""
    size: int | None = None
    damage: str | None = None

    @property
    def is_torchs(self) -> bool:
        return self.head is None and self.damage is None

    def as_saved(self, root: Storage) -> Saved:
        head = self.head
        when = None if head is None or head.time is None else _EPOCH + datetime.timedelta(microseconds=head.time)
        metrics = {} if head is None else dict(head.metrics)
        return Saved(self.number, where(root, self.folder), when, metrics, self.damage is not None)


def folder_of(number: int) -> str:
    return f"step-{number}"


def step_folders(root: Storage) -> list[tuple[int, str]]:
    """Ascending, finished or not. A root that does not exist has none; any other failure is an error."""
    parent, name = root.split()
    if not root.is_object_store:
        parent.exists(name)  # This gets past a cache that remembers it as missing.
    try:
        names: Sequence[str] = root.list()
    except FileNotFoundError:
        return []
    except NotADirectoryError:
        raise CheckpointError(f"a series is a directory of steps, but {root.location} is not a directory.") from None
    if MANIFEST in names or TORCH_METADATA in names:
        raise CheckpointError(
            f"a series is a directory of steps, but {root.location} is itself a checkpoint. Pass the directory that "
            "holds the `step-<n>` folders."
        )
    return sorted((int(found[1]), name) for name in names if (found := STEP_FOLDER.fullmatch(name)))


def format_in(storage: Storage) -> Literal["fmesh", "torch"] | None:
    """That of the checkpoint in a step's folder. A listing spares a bucket requests, but proves no absence."""
    listed = set(names_in(storage)) if storage.is_object_store else set()
    is_there = storage.exists if listed.isdisjoint([MANIFEST, *TORCH_MARKERS]) else listed.__contains__
    return "torch" if any(map(is_there, TORCH_MARKERS)) else "fmesh" if is_there(MANIFEST) else None


def read_step(root: Storage, number: int, folder: str) -> Step | None:
    """None if nothing is committed there."""
    storage = root.below(folder)
    if (found := format_in(storage)) != "fmesh":
        return None if found is None else Step(number, folder)
    try:
        return Step(number, folder, *manifest.read_head(storage))
    except (CheckpointDamaged, Incomplete) as error:
        return Step(number, folder, damage=str(error)) if format_in(storage) else None  # Or just deleted.


def _only_one(root: Storage, same_number: Iterable[Step | None]) -> list[Step]:
    if len(found := [step for step in same_number if step is not None]) > 1:
        raise CheckpointError(
            f"{root.location} has step {found[0].number} twice, as {found[0].folder} and {found[1].folder}. Rename one."
        )
    return found


def newest_first(root: Storage, folders: Sequence[tuple[int, str]]) -> Iterator[Step]:
    """The committed steps among these folders. Each is read only when it is asked for."""
    for _, same in itertools.groupby(reversed(folders), key=lambda pair: pair[0]):
        yield from _only_one(root, [read_step(root, *pair) for pair in same])


def lack_in(root: Storage, step: Step) -> str | None:
    """Why a step is not all there, if it is not. Its manifest may have gone since it was read."""
    try:
        return None if step.head is None else completeness.lack_in(root.below(step.folder))
    except (CheckpointDamaged, Incomplete):
        return f"{where(root, step.folder)} has lost its manifest."


def is_link(root: Storage, name: str) -> bool:
    return root.below(name).location != where(root, name)


def all_steps(root: Storage, deadline: float = math.inf) -> list[Step]:
    """Ascending. After the deadline, by `time.monotonic`, it is an error."""

    def read(pair: tuple[int, str]) -> Step | None:
        if time.monotonic() > deadline:
            raise CheckpointError("reading the steps takes too long. Raise Backend(timeout=...), or keep fewer.")
        return read_step(root, *pair)

    found = [step for step in side_by_side(root, read, step_folders(root)) if step is not None]
    return [
        step for _, same in itertools.groupby(found, key=lambda each: each.number) for step in _only_one(root, same)
    ]


def side_by_side(root: Storage, look: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map`, in threads where each request is slow."""
    if not root.is_object_store:
        return list(map(look, items))
    pool = concurrent.futures.ThreadPoolExecutor(_AT_ONCE, "fmesh-list")
    try:
        return list(pool.map(look, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
