"""The steps under a root. Nothing here changes a file."""

import contextlib
import datetime
import functools
import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeVar, final

import attrs

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.threads import map_in_threads
from fmesh._formats.file_names import GENERATION, MANIFEST, TORCH_MARKERS, TORCH_METADATA, generation_of
from fmesh._formats.native import data_file, generations, manifest
from fmesh._formats.native.manifest import Head
from fmesh._job.messages import digest, message
from fmesh._storage import locations
from fmesh._storage.interface import (
    STEP_FOLDER,
    Denied,
    Incomplete,
    Storage,
    incomplete,
    names_in,
    stamp_or_none,
    where,
)

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 16
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)
_MOST_LOOKS = 100
_SEARCH_DEPTH = 3
_WEIGHTS = re.compile(r".*\.(safetensors|distcp|ckpt)|.*(model|optim|weights|checkpoint|ckpt).*\.bin")
_PICKLE = re.compile(r".*\.pth?(\.tar)?")
_NO_STATE = re.compile(r"(^|/)(data(sets?)?/|[^/]*(args|config|hparams|vocab|token)[^/]*$)")
"""The paths, below the root, of pickles that hold no training state. Any other pickle counts as a checkpoint."""
_NO_FOLDER = re.compile(r"\..*|.*\.(log|out|err|txt|md|csv|jsonl?|ya?ml|toml|py|png)")


@final
@attrs.frozen
class Saved:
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
    """The head of the manifest, or None if that is damaged or the step is in torch's format."""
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
    """Returns each step's number and folder, finished or not, in ascending order. A missing root has none."""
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
    """Returns the format of a folder's checkpoint. Listing a bucket saves requests, but cannot prove an absence."""
    listed = set(names_in(storage)) if storage.is_object_store else set()
    is_there = storage.exists if listed.isdisjoint([MANIFEST, *TORCH_MARKERS]) else listed.__contains__
    return "torch" if any(map(is_there, TORCH_MARKERS)) else "fmesh" if is_there(MANIFEST) else None


def _read_step(root: Storage, number: int, folder: str) -> Step | None:
    """Returns the step in a folder, or None if nothing is committed there."""
    storage = root.below(folder)
    if (found := format_in(storage)) != "fmesh":
        return None if found is None else Step(number, folder)
    try:
        head, sizes = manifest.read_head(storage)
        return Step(number, folder, head, sum(sizes.values()))
    except (CheckpointDamaged, Incomplete) as error:
        # The step may have been deleted just now, which is no damage.
        return Step(number, folder, damage=str(error)) if format_in(storage) else None


def _only_one(root: Storage, same_number: Iterable[Step | None]) -> list[Step]:
    if len(found := [step for step in same_number if step is not None]) > 1:
        raise CheckpointError(
            f"{root.location} has step {found[0].number} twice, as {found[0].folder} and {found[1].folder}. Rename one."
        )
    return found


def newest_first(root: Storage, folders: Sequence[tuple[int, str]]) -> Iterator[Step]:
    """Yields the committed steps among these folders. Each is read only when it is asked for."""
    for _, same in itertools.groupby(reversed(folders), key=lambda pair: pair[0]):
        yield from _only_one(root, [_read_step(root, *pair) for pair in same])


def lack_in(root: Storage, step: Step) -> str | None:
    """Returns what a step lacks, or None if it is whole. Its manifest may have gone since it was read."""
    try:
        return None if step.head is None else data_file.lack_in(root.below(step.folder))
    except (CheckpointDamaged, Incomplete):
        return f"{where(root, step.folder)} has lost its manifest."


def is_link(root: Storage, name: str) -> bool:
    return root.below(name).location != where(root, name)


def steps_among(root: Storage, folders: Sequence[tuple[int, str]], deadline: float) -> list[Step]:
    """Returns the committed steps among these folders. Raises once `time.monotonic()` has passed the deadline."""

    def read(pair: tuple[int, str]) -> Step | None:
        if time.monotonic() > deadline:
            raise CheckpointError("reading the steps takes too long. Raise Backend(timeout=...), or keep fewer.")
        return _read_step(root, *pair)

    found = [step for step in side_by_side(root, read, folders) if step is not None]
    return [
        step for _, same in itertools.groupby(found, key=lambda each: each.number) for step in _only_one(root, same)
    ]


def side_by_side(root: Storage, look: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Maps `look` over the items, in threads if the root is in an object store, where each request is slow."""
    return map_in_threads(look, items, _AT_ONCE) if root.is_object_store else list(map(look, items))


def newest_steps(root: Storage, *, only_latest: bool, below: int | None = None) -> Sequence[Step]:
    """Returns the committed steps, newest first, or only the latest, which must then have all its files.

    A trainer may be saving and pruning meanwhile. So unless the newest folder is a sound step, two looks must agree.
    With `below`, that step and the later ones are left out.
    """
    earlier = None
    for _ in range(_MOST_LOOKS):
        folders = [pair for pair in step_folders(root) if below is None or pair[0] < below]
        steps = list(itertools.islice(newest_first(root, folders), 1 if only_latest else None))
        troubles = _troubles(root, folders, steps[0] if steps else None, only_latest=only_latest)
        trouble = next(troubles if steps or below is not None else itertools.chain(troubles, _strays(root)), None)
        look = folders, [step.number for step in steps], trouble
        if look == earlier and trouble is not None:
            raise CheckpointError(trouble)
        if look == earlier or (steps and steps[0].number == folders[-1][0] and trouble is None):
            return steps
        earlier = look
    raise CheckpointError(f"the steps in {root.location} changed during each of {_MOST_LOOKS} listings. Try again.")


def _troubles(
    root: Storage, folders: Sequence[tuple[int, str]], newest: Step | None, *, only_latest: bool
) -> Iterator[str]:
    """Yields the reasons why `newest` may not be the checkpoint to resume from."""
    for number, folder in reversed(folders):
        if newest is not None and number <= newest.number:
            break
        if (found := unfinished_copy(root, folder) or _foreign_weights(root, folder)) is not None:
            yield found
    if newest is not None and only_latest and (lack := lack_in(root, newest) or _short_manifest(root, newest)):
        yield str(incomplete(f"step {newest.number} is the one to resume from, but {lack}"))


def _short_manifest(root: Storage, step: Step) -> str | None:
    with contextlib.suppress(CheckpointDamaged, Incomplete):
        if step.damage is not None and manifest.is_cut_short(root.below(step.folder)):
            return f"{where(root, step.folder)}/{MANIFEST} is cut short."
    return None


def _strays(root: Storage) -> Iterator[str]:
    """Yields the reasons why a root without steps is no fresh start."""
    for path in _stray_checkpoints(root, "", _SEARCH_DEPTH):
        yield (
            f"{root.location} has no step, but it is no fresh start either, since it holds {path}. To resume from "
            "a checkpoint of fmesh's or torch's, move it to a folder `step-<n>` there. Otherwise restore it by its "
            "path, and give the series a root of its own."
        )


def stamp_of(root: Storage, folder: str) -> str:
    """Returns a text that changes when any file of a step is written to, replaced, added or removed."""
    storage = root.below(folder)
    names = list(names_in(storage))
    files = [name for name in names if not GENERATION.fullmatch(name)]
    files += [file for name in filter(GENERATION.fullmatch, names) for file in generations.files_in(storage, name)]
    ours = sorted(name for name in files if name in (MANIFEST, *TORCH_MARKERS) or _WEIGHTS.fullmatch(name))
    return digest([ours, side_by_side(root, functools.partial(stamp_or_none, storage), ours)])


def unfinished_copy(root: Storage, folder: str) -> str | None:
    """Returns why a folder without a manifest may hold a step all the same, or None if it cannot."""
    if is_link(root, folder):
        try:
            locations.check_links(where(root, folder))
        except CheckpointError as error:
            return str(error)
    if generations.has_unfinished_copy(root.below(folder)):
        return str(incomplete(f"{where(root, folder)} is being written by `copy`, or that was killed."))
    if generations.without_manifest(root.below(folder)) is None:
        return None
    return str(incomplete(f"{where(root, folder)} has committed data, but no {MANIFEST}."))


def _foreign_weights(root: Storage, folder: str) -> str | None:
    """Returns a complaint if a step's folder has another program's weights, except beside an unfinished save."""
    if (found := next(_stray_checkpoints(root.below(folder), f"{folder}/", _SEARCH_DEPTH - 1), None)) is None:
        return None
    return (
        f"{where(root, folder)} is newer than every step, and has neither {MANIFEST} nor torch's hidden "
        f"{TORCH_MARKERS[0]}, but it holds {found}. If it is being written or copied, try again. Otherwise move it out "
        "of the series, and restore it by its path if you want it."
    )


def _stray_checkpoints(storage: Storage, prefix: str, depth: int) -> Iterator[str]:
    """Yields the files of any checkpoint that lies here or in the folders below, as paths from the root."""
    names = names_in(storage)
    if any(map(generation_of, names)) and MANIFEST not in names:
        yield from [prefix + found] if (found := generations.without_manifest(storage)) else []
        return
    for name in names:
        if (
            name in (MANIFEST, *TORCH_MARKERS)
            or _WEIGHTS.fullmatch(name)
            or (_PICKLE.fullmatch(name) and not _NO_STATE.search(prefix + name))
        ):
            yield prefix + name
    for name in itertools.filterfalse(_NO_FOLDER.fullmatch, names) if depth else ():
        # A folder that this user may not read, as lost+found, is no run's. A bucket's outage proves nothing.
        with contextlib.suppress(Denied if storage.is_object_store else CheckpointError):
            yield from _stray_checkpoints(storage.below(name), f"{prefix}{name}/", depth - 1)
