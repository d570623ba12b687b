"""`Sink`, which a format implements so that one process can copy a `Source` into it."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import torch

from fmesh._core.errors import CheckpointError
from fmesh._formats.file_names import MANIFEST, torch_metadata_in
from fmesh._plan.plan import Wanted
from fmesh._storage.interface import Storage

ReadBoxes: TypeAlias = Callable[[Sequence[Wanted]], Iterator[torch.Tensor]]
"""A function that yields the source's data for each box in turn, with little of it in memory at a time."""


class Sink(abc.ABC):
    """One new checkpoint. Call `begin`, `write` and `commit` in that order, and always `end`.

    Making a sink plans its files, and refuses what its format cannot hold. That changes nothing at the destination.
    """

    size: int
    """The bytes of all the boxes that `write` will ask for."""

    @abc.abstractmethod
    def begin(self) -> None:
        """Takes hold of the destination, and removes what killed copies left there."""

    @abc.abstractmethod
    def write(self, read: ReadBoxes) -> None:
        """Writes the data files, which no reader takes for a checkpoint yet."""

    @abc.abstractmethod
    def commit(self) -> None:
        """Makes the checkpoint appear, all at once. It never replaces another."""

    @abc.abstractmethod
    def end(self) -> None:
        """Removes the data unless it was committed, and lets go. It may be called at any point, and repeatedly."""


def occupied(storage: Storage) -> CheckpointError:
    return CheckpointError(
        f"a copy never replaces anything, but {storage.location} already holds a checkpoint. Choose another path, or "
        "delete that one first."
    )


def check_no_checkpoint(storage: Storage) -> None:
    if storage.exists(MANIFEST) or torch_metadata_in(storage):
        raise occupied(storage)
