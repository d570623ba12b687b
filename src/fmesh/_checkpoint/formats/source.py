"""What a format must offer to be loaded from. To add one, implement `Source` and teach `opening` to recognise it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import attrs
import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import counted, name_ranks
from fmesh._mesh.rank_order import RankOrder
from fmesh._sharding.boxes import Box
from fmesh._state.outline import Node, Outline, PickleNode, ends
from fmesh._state.plan import Wanted
from fmesh._storage.interface import ReadLimits, Storage
from fmesh._storage.spans import Span
from fmesh._tensors.memory import Data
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


class StoredPart(Protocol):
    """Where some of a wanted box lies in a file."""

    def reads(self, out: torch.Tensor, limits: ReadLimits) -> Iterable[Read]:
        """The reads that bring this part to its place in `out`, which is what `build.allocate` gives or is donated."""


class LoadedPart(NamedTuple):
    """A wanted box of an array that is in memory already."""

    data: Data
    box: Box
    target: Box


Part: TypeAlias = StoredPart | LoadedPart


class Source(Outline, Protocol):
    """An outline, and the reads for any box of any array in it. It holds nothing open."""

    @property
    def storage(self) -> Storage: ...
    @property
    def format(self) -> Format: ...
    @property
    def identity(self) -> str:
        """Equal for copies of one checkpoint."""

    def locate(self, wanted: Sequence[Wanted]) -> list[Sequence[Part]]:
        """The parts of each box. It checks that the files hold them, so callers allocate memory only after this."""

    def check_data(self, progress: Progress) -> Iterator[CheckpointError]:
        """Reads all the arrays' bytes, and goes on after damage."""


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
