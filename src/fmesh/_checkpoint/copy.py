"""`copy`, which streams any source into a sink."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

import torch

from fmesh._checkpoint.dcp_sink import TorchSink, unfinished_copies
from fmesh._core.cleanup import with_cleanup
from fmesh._core.errors import CheckpointError
from fmesh._core.progress import progress_bar
from fmesh._core.text import brief, some
from fmesh._formats.file_names import GENERATION
from fmesh._formats.native import generations
from fmesh._formats.native.sink import NativeSink
from fmesh._formats.opening import SourceLike, open_source, unless_replaced
from fmesh._formats.safetensors import SUFFIX
from fmesh._formats.sink import Sink, check_no_checkpoint
from fmesh._formats.source import Source
from fmesh._formats.streaming import bytes_in, read_in_turn
from fmesh._job import background
from fmesh._plan.plan import Wanted
from fmesh._storage import locations
from fmesh._storage.interface import STEP_FOLDER, Storage, names_in
from fmesh._storage.locations import PathLike

SINKS: Mapping[str, Callable[[Source, Storage], Sink]] = {"fmesh": NativeSink, "torch": TorchSink}


def copy(source: SourceLike, destination: PathLike, *, format: Literal["fmesh", "torch"] = "fmesh") -> None:
    """Writes any source as a new checkpoint, on a disk or in a bucket, whole or not at all.

    Local. It streams, checks the source's checksums on the way, and shows a progress bar if stderr is a terminal.
    A copy in fmesh's format restores as its source does. That of a series' step keeps its time and its metrics.

    Args:
        source: a checkpoint of fmesh's or torch's, a safetensors file, a Hugging Face folder, or a lazy tree.
        destination: a folder that holds no checkpoint and no weights. Its other files are left alone.
        format: with "torch", write torch's distributed checkpoint, with optimizers as `get_state_dict` lays them out.

    Raises:
        CheckpointError: before anything is written, if the destination is taken, or if torch's format would lose a
            part of the tree, such as a PerRank.
        CheckpointDamaged: if the source is. Nothing is left at the destination.
    """
    if not isinstance(format, str) or format not in SINKS:
        raise ValueError(
            f"format must be 'fmesh' or 'torch', but got {brief(format)}. To write safetensors, use fmesh.export."
        )
    storage, opened = locations.storage_at(destination), open_source(source)
    opened.watch()
    background.wait_for(storage.location)
    _check_free(storage)
    with unless_replaced(opened):
        sink = SINKS[format](opened, storage)
    with_cleanup(lambda: _pour(opened, sink), sink.end)


def _pour(source: Source, sink: Sink) -> None:
    sink.begin()
    with progress_bar("copying") as progress, unless_replaced(source):

        def read(wanted: Sequence[Wanted]) -> Iterator[torch.Tensor]:
            tensors = read_in_turn(source, wanted)
            for each in wanted:
                progress(bytes_in(each), sink.size)
                yield next(tensors)

        sink.write(read)
    sink.commit()


def _check_free(storage: Storage) -> None:
    """Refuses a place where a new checkpoint would replace something, or hide it from whoever opens that place."""
    check_no_checkpoint(storage)
    names = names_in(storage)
    if storage.location.endswith(SUFFIX):
        raise CheckpointError(f"a copy is a folder, but {storage.location} names a safetensors file. Use `export`.")
    if GENERATION.fullmatch(storage.split()[1]):
        raise CheckpointError(f"{storage.location} is part of a checkpoint. Copy to another path.")
    if steps := [name for name in names if STEP_FOLDER.fullmatch(name)]:
        raise CheckpointError(
            f"the destination is the new checkpoint's own folder, but {storage.location} is the root of a series, with "
            f"{some(steps)}. Name a step in it, as in {storage.location}/step-<n>."
        )
    unfinished = unfinished_copies(names)
    data = [name for name in names if name.endswith((SUFFIX, ".distcp")) and name not in unfinished]
    if (generation := generations.without_manifest(storage)) is not None:
        data.append(generation)
    if data:
        raise CheckpointError(
            f"a copy never replaces or hides anything, but {storage.location} holds other weights, or the data of "
            f"another checkpoint: {some(data)}. Choose another path, or move those away."
        )
