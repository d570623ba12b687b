"""`Source`, which a format implements to be loaded from, and `fill`, which reads from any source into tensors."""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn, Protocol

import attrs
import torch

from fmesh._core.errors import CheckpointError, CheckpointNotFound
from fmesh._core.progress import Progress
from fmesh._outline.nodes import ArrayNode, Node, Outline, PickleNode, ends, map_leaf_nodes, walk
from fmesh._outline.parts import saved_shards
from fmesh._plan.plan import CPU, Wanted
from fmesh._sharding.boxes import Box, as_region, box_shape, boxes_in, slices, whole
from fmesh._storage.batch import Allocate, ReadBatch, read_spans
from fmesh._storage.interface import ReadLimits, Storage, stamp_or_none, where
from fmesh._storage.spans import Span
from fmesh._tensors.memory import Data, bytes_of, host_buffer, memory_of, pinned_buffer
from fmesh._tree.traversal import Path


@attrs.frozen
class Format:
    name: str
    """The name that the commands print as JSON."""
    title: str
    """The phrase by which messages name the format."""
    caveat: str = ""
    """What `verify` cannot vouch for, as a sentence."""


class Read(Span, Protocol):
    """A range of a file, and what to do with its bytes."""

    def deliver(self, data: memoryview) -> None:
        """Moves the checked bytes to their place, unless they were read straight into it."""


class Part(Protocol):
    """A part of a wanted box, and the place where it is stored."""

    def reads(self, out: torch.Tensor, limits: ReadLimits) -> Iterable[Read]:
        """Returns the reads that bring this part to its place in `out`, converted to the dtype of `out`.

        `out` is a tensor from `allocate`, or a donated one of the same shape.
        """


class LoadedPart(NamedTuple):
    """A box of an array that is in memory already."""

    data: Data
    box: Box
    target: Box

    def reads(self, out: torch.Tensor, limits: ReadLimits) -> Iterable[Read]:
        """Copies the box at once, and so returns no reads."""
        if isinstance(self.data, torch.Tensor):
            out[slices(self.target)].copy_(self.data.detach()[slices(self.box)])
        else:
            memory_of(out)[:] = bytes_of(self.data)
        return ()


class Source(Outline):
    """An outline, and the reads for any box of any array in it. It holds nothing open."""

    format: Format

    @property
    @abc.abstractmethod
    def limits(self) -> ReadLimits: ...

    @abc.abstractmethod
    def locate(self, wanted: Sequence[Wanted]) -> list[Sequence[Part]]:
        """Returns the parts of each box. It checks that the files hold them, so allocate memory only after this."""

    def stored_boxes(self, node: ArrayNode) -> list[Box]:
        """Returns the boxes that an array is stored in, less the empty ones. They are the cheapest to read."""
        shards = saved_shards(node, as_region(whole(node.form.shape))).values()
        return [box for region in shards for box, _ in boxes_in(region) if 0 not in box_shape(box)]

    def smallest_read(self, node: ArrayNode) -> int:
        """Returns the bytes of an array that a read may have to fetch or compute, however few it wants."""
        return 0

    @abc.abstractmethod
    def check_data(self, progress: Progress) -> Iterator[CheckpointError]:
        """Reads all the arrays' bytes and yields the damage, going on after each finding."""

    @abc.abstractmethod
    def watch(self) -> None:
        """Makes `check_unchanged` notice any change to the files from now on."""

    @abc.abstractmethod
    def check_unchanged(self) -> None:
        """Raises CheckpointNotFound if the checkpoint is gone, and a CheckpointError for any other change."""


class InStorage(Source):
    """The base of the sources that lie in files. It notices when those files change."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.location = storage, storage.location
        self.stamps: dict[str, str | None] = {}
        """The stamp that each watched file had when it was first seen, or None if it was missing."""

    @property
    def limits(self) -> ReadLimits:
        return self.storage.limits

    def watch_files(self, names: Iterable[str]) -> None:
        self.stamps.update({name: stamp_or_none(self.storage, name) for name in names if name not in self.stamps})

    def is_gone(self) -> bool:
        """Returns whether no checkpoint is left here, given that a watched file is missing."""
        return not any(map(self.storage.exists, self.stamps))

    def check_unchanged(self) -> None:
        stamps = {name: stamp_or_none(self.storage, name) for name in self.stamps}
        if None in stamps.values() and self.is_gone():
            raise CheckpointNotFound(f"{self.location} has been deleted since it was opened.")
        for name, stamp in stamps.items():
            if stamp != self.stamps[name]:
                raise CheckpointError(
                    f"{where(self.storage, name)} has been changed or replaced since it was opened. Read it again."
                )

    @contextlib.contextmanager
    def blaming_changes(self) -> Iterator[None]:
        """Reports a read that failed because the files were deleted or replaced as such, since that is no damage."""
        try:
            yield
        except CheckpointError:
            self.check_unchanged()
            raise


def opened_ends(outline: Outline, root: Node, prefix: Path = ()) -> Iterator[tuple[Path, Node | CheckpointError]]:
    """Yields the leaves and empty containers, with pickles opened. A refused pickle is yielded as its error."""
    for path, node in ends(root, prefix):
        if not isinstance(node, PickleNode):
            yield path, node
            continue
        try:
            inner = outline.unpickled(node)
        except CheckpointError as error:
            yield path, error
        else:
            yield from opened_ends(outline, inner, path)


def opened_outline(outline: Outline, root: Node) -> Node:
    """Returns the outline with the contents of each pickle in its place."""
    opened = {}
    for path, node in walk(root):
        if isinstance(node, PickleNode):
            try:
                opened[node] = outline.unpickled(node)
            except CheckpointError as error:
                raise about(path, error) from error.__cause__
    return map_leaf_nodes(root, opened)


def about(path: Path, error: CheckpointError, context: str = "") -> CheckpointError:
    """Returns the same error for the leaf at `path`."""
    return type(error)(f"{context}{error}", path=path)


_GPU_BUFFER = 32 << 20


def whole_array(node: ArrayNode, path: Path, cast_to: torch.dtype | None = None) -> Wanted:
    return Wanted(node, as_region(whole(node.form.shape)), node.form.shape, CPU, path, cast_to)


def _for_gpu(limits: ReadLimits) -> ReadLimits:
    """Returns larger limits. Every byte for a GPU passes through a buffer, and only large copies are fast."""
    buffer = max(limits.buffer, _GPU_BUFFER)
    return attrs.evolve(
        limits, buffer=buffer, request=max(limits.request, buffer), budget=max(limits.budget, 4 * buffer)
    )


def fill(
    source: Source, wanted: Sequence[Wanted], parts: Sequence[Sequence[Part]], outs: Sequence[torch.Tensor]
) -> None:
    """Reads `parts[i]`, as located for `wanted[i]`, into `outs[i]`, all in one batch.

    The tensors must be outside autograd, and share no memory.
    """
    read_spans(*batch_for(source, wanted, parts, outs))


def batch_for(
    source: Source, wanted: Sequence[Wanted], parts: Sequence[Sequence[Part]], outs: Sequence[torch.Tensor]
) -> ReadBatch:
    """Returns the reads that `fill` makes. Parts that need none are written to `outs` at once."""
    limits, allocate = source.limits, host_buffer
    if any(out.is_cuda for out in outs):
        limits, allocate = _for_gpu(limits), pinned_buffer
    reads: list[Read] = []
    paths: list[Path] = []
    for each, located, out in zip(wanted, parts, outs, strict=True):
        for part in located:
            for read in part.reads(out, limits):
                reads.append(read)
                paths.append(each.path)
    return _as_batch(reads, limits, paths, allocate)


def run_reads(reads: Sequence[Read], limits: ReadLimits) -> None:
    read_spans(*_as_batch(reads, limits, (), host_buffer))


def _as_batch(reads: Sequence[Read], limits: ReadLimits, paths: Sequence[Path], allocate: Allocate) -> ReadBatch:
    """`paths` has the leaf that each read is for, which errors name."""

    def failed(index: int, error: CheckpointError) -> NoReturn:
        raise (about(paths[index], error) if paths else error) from error.__cause__

    def arrived(index: int, data: memoryview) -> None:
        try:
            reads[index].deliver(data)
        except CheckpointError as error:
            failed(index, error)

    return ReadBatch(reads, limits, arrived, failed, allocate)
