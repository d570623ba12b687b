"""What a format must offer to be loaded from. To add one, implement `Source` and teach `opening` to recognise it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn, Protocol, TypeAlias

import attrs
import torch

from fmesh._core.errors import CheckpointError, CheckpointNotFound
from fmesh._core.text import counted, name_ranks
from fmesh._mesh.rank_order import RankOrder, first_ranks
from fmesh._outline.nodes import ArrayNode, Keeps, Node, Outline, PerRankNode, PickleNode, SavedParts, ends
from fmesh._plan.plan import CPU, Wanted
from fmesh._sharding.boxes import Box, as_region, slices, whole
from fmesh._storage.batch import Allocate, read_spans
from fmesh._storage.interface import ReadLimits, Storage, where
from fmesh._storage.spans import Span
from fmesh._tensors.memory import Data, bytes_of, host_buffer, memory_of, pinned_buffer
from fmesh._tree.traversal import Path

Progress: TypeAlias = Callable[[int, int], None]
"""Takes the bytes just done and the total."""


@attrs.frozen
class Format:
    name: str
    """For programs."""
    title: str
    """For people."""
    caveat: str = ""
    """What `verify` cannot vouch for, as a sentence."""


class Read(Span, Protocol):
    """A range of a file, and what to do with its bytes."""

    def deliver(self, data: memoryview) -> None:
        """Moves the checked bytes to their place, unless they were read straight into it."""


class Part(Protocol):
    """Some of a wanted box, and where it lies."""

    def reads(self, out: torch.Tensor, limits: ReadLimits) -> Iterable[Read]:
        """The reads that bring this part to its place in `out`, which is what `build.allocate` gives or is donated.

        If `out` has another dtype, they convert to it.
        """


class LoadedPart(NamedTuple):
    """A box of an array that is in memory already."""

    data: Data
    box: Box
    target: Box

    def reads(self, out: torch.Tensor, limits: ReadLimits) -> Iterable[Read]:
        """It needs none, and is copied now."""
        if isinstance(self.data, torch.Tensor):
            out[slices(self.target)].copy_(self.data.detach()[slices(self.box)])
        else:
            memory_of(out)[:] = bytes_of(self.data)
        return ()


class Source(Outline, Protocol):
    """An outline, and the reads for any box of any array in it. It holds nothing open."""

    @property
    def location(self) -> str: ...
    @property
    def limits(self) -> ReadLimits: ...
    @property
    def format(self) -> Format: ...
    @property
    def identity(self) -> str:
        """Equal for copies of one checkpoint."""

    def locate(self, wanted: Sequence[Wanted]) -> list[Sequence[Part]]:
        """The parts of each box. It checks that the files hold them, so callers allocate memory only after this."""

    def check_data(self, progress: Progress) -> Iterator[CheckpointError]:
        """Reads all the arrays' bytes, and goes on after damage."""

    def watch(self) -> None:
        """From now on, `check_unchanged` notices a change to the files."""

    def check_unchanged(self) -> None:
        """Raises CheckpointNotFound if the checkpoint is gone, and a CheckpointError for any other change."""


class InStorage:
    """What the sources that lie in files share."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self.location = storage, storage.location
        self.stamps: dict[str, str | None] = {}
        """Of each watched file when it was first seen, or None if it was missing."""

    @property
    def limits(self) -> ReadLimits:
        return self.storage.limits

    def watch_files(self, names: Iterable[str]) -> None:
        self.stamps.update({name: self._stamp(name) for name in names if name not in self.stamps})

    def is_gone(self) -> bool:
        """Whether no checkpoint is left here, given that a watched file is missing."""
        return not any(map(self.storage.exists, self.stamps))

    def check_unchanged(self) -> None:
        stamps = {name: self._stamp(name) for name in self.stamps}
        if None in stamps.values() and self.is_gone():
            raise CheckpointNotFound(f"{self.location} has been deleted since it was opened.")
        for name, stamp in stamps.items():
            if stamp != self.stamps[name]:
                raise CheckpointError(
                    f"{where(self.storage, name)} has been changed or replaced since it was opened. Read it again."
                )

    @contextlib.contextmanager
    def blaming_changes(self) -> Iterator[None]:
        """A read that fails because the files were deleted or replaced says so, since that is no damage."""
        try:
            yield
        except CheckpointError:
            self.check_unchanged()
            raise

    def _stamp(self, name: str) -> str | None:
        try:
            return self.storage.stamp(name)
        except FileNotFoundError:
            return None


class PlainOutline:
    """The outline of a format that keeps the least of a tree. A format overrides whatever more it has."""

    keeps = Keeps(ranks=False, key_types=False, empty_containers=False, ties=False)
    savers = first_ranks(1)

    def per_rank_values(self, node: PerRankNode, indices: Sequence[int], path: Path) -> list[Node]:
        raise TypeError("this format holds no PerRank.")

    def saved_parts(self, node: ArrayNode, rank: int, path: Path) -> SavedParts | None:
        raise TypeError("this format holds no tensor in parts.")

    def unpickled(self, node: PickleNode) -> Node:
        raise TypeError("this format holds no pickles.")


def opened_ends(outline: Outline, root: Node, prefix: Path = ()) -> Iterator[tuple[Path, Node | CheckpointError]]:
    """The leaves and empty containers, with pickles opened. One that is refused must not hide the rest."""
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


def about(path: Path, error: CheckpointError, context: str = "") -> CheckpointError:
    """The same error, for the leaf at `path`."""
    return type(error)(f"{context}{error}", path=path)


def savers_text(savers: RankOrder) -> str:
    return counted(len(savers), "rank") if savers.highest < len(savers) else name_ranks(savers.expand())


_GPU_BUFFER = 32 << 20


def whole_array(node: ArrayNode, path: Path, cast_to: torch.dtype | None = None) -> Wanted:
    return Wanted(node, as_region(whole(node.form.shape)), node.form.shape, CPU, path, cast_to)


def _for_gpu(limits: ReadLimits) -> ReadLimits:
    """Every byte then passes through a buffer, and a copy to the device is fast only if it is large and pinned."""
    buffer = max(limits.buffer, _GPU_BUFFER)
    return attrs.evolve(
        limits, buffer=buffer, request=max(limits.request, buffer), budget=max(limits.budget, 4 * buffer)
    )


def fill(
    source: Source, wanted: Sequence[Wanted], parts: Sequence[Sequence[Part]], outs: Sequence[torch.Tensor]
) -> None:
    """The three lists run side by side. The tensors are outside autograd, and share no memory."""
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
    run_reads(reads, limits, paths, allocate)


def run_reads(
    reads: Sequence[Read], limits: ReadLimits, paths: Sequence[Path] = (), allocate: Allocate = host_buffer
) -> None:
    """`paths` say for errors which leaf each read is for."""

    def failed(index: int, error: CheckpointError) -> NoReturn:
        raise (about(paths[index], error) if paths else error) from error.__cause__

    def arrived(index: int, data: memoryview) -> None:
        try:
            reads[index].deliver(data)
        except CheckpointError as error:
            failed(index, error)

    read_spans(reads, limits, arrived, failed, allocate)
