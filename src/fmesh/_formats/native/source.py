"""fmesh's own format as a Source."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fmesh._core.errors import CheckpointError
from fmesh._core.progress import Progress
from fmesh._formats.file_names import MANIFEST, contents_of, data_file
from fmesh._formats.native import manifest
from fmesh._formats.native.data_file import DataFiles
from fmesh._formats.raw_arrays import RawPart, damage_in, pieces_for
from fmesh._formats.source import Format, InStorage, Part, about
from fmesh._outline.nodes import ArrayForm, ArrayNode, Node, PerRankNode, SavedParts
from fmesh._outline.parts import only_as_saved
from fmesh._plan.plan import Wanted
from fmesh._sharding.boxes import Region, whole
from fmesh._sharding.pieces import ShardPiece
from fmesh._storage.interface import Storage
from fmesh._tree.traversal import Path

_CAVEATS = {
    1: "It has format version 1, whose checksum is weaker and can miss regular damage. Saving it again upgrades it."
}


class _Expected(NamedTuple):
    """A piece of a wanted box, and the entry that its rank's file must have."""

    piece: ShardPiece
    shape: list[int]
    size: int
    is_everything: bool


def _expect(wanted: Wanted) -> list[_Expected]:
    form, pieces, found = wanted.array.form, pieces_for(wanted), []
    for piece in pieces:
        shape, size = [*piece.shape, *form.element.last_dim], math.prod(piece.shape) * form.element.size
        is_everything = len(pieces) == 1 and piece.shape == wanted.shape
        if not form.is_tensor:  # Such an array is read whole, as bytes.
            piece = ShardPiece(piece.rank, (size,), whole((size,)), whole((size,)))
        found.append(_Expected(piece, shape, size, is_everything))
    return found


class NativeSource(InStorage):
    def __init__(self, storage: Storage, fetched: bytes | None = None) -> None:
        super().__init__(storage)
        self._manifest = manifest.read(storage, fetched)
        self.root, self.savers = self._manifest.root, self._manifest.head.savers
        self.head, self.keeps = self._manifest.head, self._manifest.keeps
        self.sample_orders, self.bound_axes = self.head.sample_orders, self.head.bound_axes
        self.format = Format("fmesh", "an fmesh checkpoint", _CAVEATS.get(self._manifest.version, ""))
        self._files = DataFiles(storage, self._manifest)

    @property
    def identity(self) -> str:
        return contents_of(self.head.generation)

    def file_sizes(self) -> dict[str, int]:
        return {data_file(self.head.generation, rank): each.size for rank, each in self._manifest.files.items()}

    def per_rank_values(self, node: PerRankNode, indices: Sequence[int], path: Path) -> list[Node]:
        ranks = node.writers.take(indices)
        self._files.open(ranks)
        try:
            return [self._files.get(rank).per_rank_value(node.name) for rank in ranks]
        except CheckpointError as error:
            raise about(path, error, f"cannot read the PerRank {node.name!r}: ") from error

    def saved_parts(self, node: ArrayNode, rank: int, path: Path) -> SavedParts | None:
        try:
            return self._files.get(rank).saved_parts(node.name)
        except CheckpointError as error:
            raise about(path, error, f"cannot read tensor {node.name!r}: ") from error

    def watch(self) -> None:
        self.watch_files([MANIFEST])  # A change to a data file shows in its checksums.

    def locate(self, wanted: Sequence[Wanted]) -> list[Sequence[Part]]:
        by_kind: dict[tuple[ArrayForm, int, Region], list[_Expected]] = {}
        expected = []
        for each in wanted:
            key = each.array.form, each.array.writer, each.region
            if (found := by_kind.get(key)) is None:
                found = by_kind[key] = _expect(each)
            expected.append(found)
        self._files.open({entry.piece.rank for entries in by_kind.values() for entry in entries})
        return list(map(self._parts, wanted, expected))

    def _parts(self, wanted: Wanted, expected: list[_Expected]) -> Sequence[Part]:
        name, code, dtype, parts = wanted.array.name, wanted.array.form.element.code, wanted.array.form.read_as, []
        if wanted.array.in_parts and any(self.saved_parts(wanted.array, e.piece.rank, wanted.path) for e in expected):
            raise only_as_saved(wanted.array, wanted.path)
        try:
            for piece, shape, size, is_everything in expected:
                array = self._files.get(piece.rank).array(name, code, shape, size)
                parts.append(RawPart(array, dtype, piece, (0, size) if is_everything else None))
        except CheckpointError as error:
            raise about(wanted.path, error, f"cannot read tensor {name!r}: ") from error
        return parts

    def check_data(self, progress: Progress) -> Iterator[CheckpointError]:
        total = sum(record.size for record in self._manifest.files.values())
        self._files.open(self._manifest.files)
        for rank in self._manifest.files:
            yield from self.check_file(rank, lambda done, _: progress(done, total))

    def check_file(self, rank: int, progress: Progress) -> Iterator[CheckpointError]:
        """Reads all of one rank's file, and yields the damage."""
        try:
            arrays = list(self._files.get(rank).arrays.values())
        except CheckpointError as error:
            arrays = []
            yield error
        size = self._manifest.files[rank].size if rank in self._manifest.files else 0
        progress(size - sum(array.size for array in arrays), size)
        yield from damage_in(arrays, self.limits, progress, size)
