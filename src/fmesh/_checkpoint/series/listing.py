"""The steps under a root. Nothing here changes a file."""

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import final

import attrs

from fmesh._checkpoint.formats.file_names import MANIFEST, TORCH_METADATA, torch_metadata_in
from fmesh._checkpoint.formats.native import manifest
from fmesh._checkpoint.formats.native.manifest import Head
from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.public import Public
from fmesh._job.messages import message
from fmesh._storage.interface import Storage, where

_FOLDER = re.compile(r"step-([0-9]+)")
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)


@final
@attrs.frozen
class Saved(metaclass=Public):
    """A committed step of a Series.

    Attributes:
        path: what to pass to `restore_into`, which also takes this value itself.
        time: when it was committed, in UTC. None where that is not recorded, as in torch's format.
        metrics: what the first rank passed to `save`.
        damaged: whether its manifest is. Damage to its data shows when that is read.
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
        time = None if head is None or head.time is None else _EPOCH + datetime.timedelta(microseconds=head.time)
        metrics = {} if head is None else dict(head.metrics)
        return Saved(self.number, where(root, self.folder), time, metrics, self.damage is not None)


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
    return sorted((int(found[1]), name) for name in names if (found := _FOLDER.fullmatch(name)))


def read_step(root: Storage, number: int, folder: str) -> Step | None:
    """None if nothing is committed there."""
    storage = root.below(folder)
    ours, torchs = storage.exists(MANIFEST), torch_metadata_in(storage)
    if torchs or not ours:
        return Step(number, folder) if torchs else None
    try:
        return Step(number, folder, *manifest.read_head(storage))
    except CheckpointDamaged as error:
        return Step(number, folder, damage=str(error)) if storage.exists(MANIFEST) else None  # Or just deleted.


def newest_first(root: Storage) -> Iterator[Step]:
    """The committed steps. Each is read only when it is asked for."""
    folders = step_folders(root)
    while folders:
        number, same = folders[-1][0], []
        while folders and folders[-1][0] == number:
            same.append(read_step(root, *folders.pop()))
        if len(found := [step for step in same if step is not None]) > 1:
            raise CheckpointError(
                f"{root.location} has step {number} twice, as {found[0].folder} and {found[1].folder}. Rename one."
            )
        yield from found


def all_steps(root: Storage) -> list[Step]:
    return list(newest_first(root))[::-1]
