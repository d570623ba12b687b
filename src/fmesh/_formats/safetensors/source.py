"""Safetensors files as a Source: a flat dict of whole tensors."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
from xxhash import xxh3_64

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.text import some
from fmesh._formats.file_names import GENERATION
from fmesh._formats.raw_arrays import BlockRead, RawArray, RawPart, as_run
from fmesh._formats.safetensors.file import Entry, read_contents
from fmesh._formats.safetensors.folder import SUFFIX, Weights, not_consolidated
from fmesh._formats.source import Format, InStorage, Part, PlainOutline, Progress
from fmesh._mesh.rank_order import first_ranks
from fmesh._outline.nodes import DICT, ArrayForm, ArrayNode, ContainerNode, Keeps
from fmesh._plan.plan import Wanted
from fmesh._sharding.boxes import Region, box_shape, boxes_in
from fmesh._sharding.pieces import ShardPiece
from fmesh._storage import json_text
from fmesh._storage.batch import find_file, read_spans
from fmesh._storage.interface import Storage, where
from fmesh._storage.spans import File, Range

_SAMPLE = 512


class SafetensorsSource(InStorage, PlainOutline):
    keeps = Keeps(ranks=False, key_types=False, empty_containers=False, ties=False)
    format = Format(
        "safetensors", "safetensors", "safetensors has no checksums, so only sizes and headers are checked."
    )
    savers = first_ranks(1)

    def __init__(self, storage: Storage, weights: Weights, location: str) -> None:
        super().__init__(storage)
        self.location, self._files = location, weights.files
        self.watch_files([*weights.files, *filter(None, [weights.index_name])])  # No checksum would show a change.
        self._entries: dict[str, Entry] = {}
        self._digest = xxh3_64()
        with self.blaming_changes():
            self._read_headers(weights)
        order = weights.places or self._entries
        self.root = ContainerNode(DICT, {name: ArrayNode(self._entries[name].form, name) for name in order})

    def _read_headers(self, weights: Weights) -> None:
        failures = []
        for name in weights.files:
            try:
                contents = read_contents(file := find_file(self.storage, name))
            except CheckpointDamaged as error:
                failures.append(error)
                continue
            _check_whole(file, contents.metadata)
            if twice := [repr(each) for each in contents.entries if each in self._entries]:
                raise CheckpointDamaged(f"{file} has {some(twice)}, and so has another file of {self.location}.")
            self._entries |= contents.entries
            self._digest.update(contents.header)
        if failures:
            named_by = f" {weights.index_name} lists these files." if weights.index_name else ""
            raise CheckpointDamaged(some(list(map(str, failures)), 4, " ") + named_by) from failures[0]
        if weights.index_name is not None:
            _check_index(where(self.storage, weights.index_name), weights.places, self._entries)

    @functools.cached_property
    def identity(self) -> str:
        """Two fine-tunes of one model have equal headers, so it takes in what tells their tensors apart."""
        digest = self._digest.copy()
        if self.storage.is_object_store:  # The server's tags cover every byte, and a request for each tensor is dear.
            digest.update(ascii([self.stamps[name] for name in self._files]).encode())
            return digest.hexdigest()
        samples = [sample for entry in self._entries.values() for sample in _samples_of(entry.array)]
        sums = [b""] * len(samples)

        def arrived(index: int, data: memoryview) -> None:
            sums[index] = xxh3_64(data).digest()

        with self.blaming_changes():
            read_spans(samples, attrs.evolve(self.limits, gap=0), arrived)
        digest.update(b"".join(sums))
        return digest.hexdigest()

    def watch(self) -> None:
        """Does nothing: the files are watched from when they are opened."""

    def is_gone(self) -> bool:
        """A folder that still has some weights or an index was replaced or damaged, and not deleted."""
        if self.location != self.storage.location:
            return super().is_gone()
        try:
            return not any(SUFFIX in name for name in self.storage.list())
        except (FileNotFoundError, NotADirectoryError):
            return True

    def locate(self, wanted: Sequence[Wanted]) -> list[Sequence[Part]]:
        by_kind: dict[tuple[ArrayForm, Region], tuple[list[ShardPiece], tuple[int, int] | None]] = {}
        located: list[Sequence[Part]] = []
        for each in wanted:
            form, array = self._entries[each.array.name]
            if (found := by_kind.get(key := (form, each.region))) is None:
                boxes = [] if 0 in each.shape else boxes_in(each.region)
                pieces = [ShardPiece(0, form.shape, *pair) for pair in boxes if 0 not in box_shape(pair[0])]
                found = by_kind[key] = pieces, as_run(pieces[0], form.element.size) if len(pieces) == 1 else None
            located.append([RawPart(array, form.read_as, piece, found[1]) for piece in found[0]])
        return located

    def check_data(self, progress: Progress) -> Iterator[CheckpointError]:
        """That every byte can be read."""
        arrays = [entry.array for entry in self._entries.values()]
        reads = [BlockRead(a.file, *run, None, a) for a in arrays for run in a.in_runs(0, a.size, self.limits.buffer)]
        total = sum(array.size for array in arrays)
        failures: list[CheckpointError] = []
        read_spans(
            reads, self.limits, lambda _, data: progress(len(data), total), lambda _, error: failures.append(error)
        )
        return iter(failures)


def _samples_of(array: RawArray) -> list[Range]:
    """The start, the middle and the end of a tensor, or all of a small one."""
    if array.size <= 3 * _SAMPLE:
        return [Range(array.file, array.offset, array.size)] if array.size else []
    last = array.size - _SAMPLE
    return [Range(array.file, array.offset + start, _SAMPLE) for start in (0, last // 2, last)]


def _check_whole(file: File, metadata: Mapping[str, Any]) -> None:
    if "rank" in metadata and GENERATION.fullmatch(str(metadata.get("generation"))):
        raise CheckpointError(f"{file} is one rank's file of an fmesh checkpoint. Pass the checkpoint's directory.")
    with json_text.reading(file):
        corners = json_text.loads(metadata.get("DCP_SHARDING_INFO", "{}").encode()).values()
        is_shard = any(any(each["saved_offsets"]) for each in corners) or (corners and file.name.startswith("shard-"))
    if is_shard:
        raise not_consolidated(file)


def _check_index(index: str, places: Mapping[str, str], entries: Mapping[str, Entry]) -> None:
    found = {name: entry.array.file.name for name, entry in entries.items()}
    problems = [
        f"it puts {name!r} in {place}, {f'but that is in {found[name]}' if name in found else 'which lacks it'}"
        for name, place in places.items()
        if found.get(name) != place
    ]
    problems += [f"it does not list {name!r} of {found[name]}" for name in found.keys() - places.keys()]
    if problems:
        raise CheckpointDamaged(f"{index} disagrees with its files: {some(problems, 3, '; ')}.")
