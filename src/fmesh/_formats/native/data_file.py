"""One rank's data file, from its header and its checksums. Nothing here reads."""

import functools
from collections.abc import Mapping
from typing import Any

from fmesh._core.errors import CheckpointDamaged
from fmesh._formats.native.checksums import TABLE, FoldedChecksums, Xxh3Checksums, header_checksum
from fmesh._formats.native.manifest import FileRecordV1, Manifest
from fmesh._formats.raw_arrays import BLOCK, RawArray
from fmesh._formats.safetensors_header import LENGTH
from fmesh._outline import document
from fmesh._outline.nodes import ContainerNode, Node, SavedParts
from fmesh._storage import json_text
from fmesh._storage.json_text import require
from fmesh._storage.spans import File


class DataFile:
    def __init__(self, file: File, manifest: Manifest, rank: int, header: bytes, table: bytes) -> None:
        """`header` is the start of the file up to its data, and `table` its end, which in version 1 is empty."""
        self.file, self._world_size, record = file, manifest.head.world_size, manifest.files[rank]
        if header_checksum(header) != record.header_checksum:
            raise CheckpointDamaged(f"{file} {_why_foreign(header, manifest.head.generation, rank)}.")
        with json_text.reading(file):
            self._members: dict[str, Any] = json_text.loads(header[LENGTH.size :])
            self._metadata = self._members.pop("__metadata__")
            checksums: FoldedChecksums | Xxh3Checksums
            if isinstance(record, FileRecordV1):
                checksums = FoldedChecksums.decode(self._metadata["checksums"])
            else:
                checksums = Xxh3Checksums.decode(header, table)
                self._members.pop(TABLE, None)
            self.arrays = self._find_arrays(len(header), file.size - len(table), checksums)

    def _find_arrays(self, start: int, stop: int, checksums: FoldedChecksums | Xxh3Checksums) -> dict[str, RawArray]:
        arrays, position, blocks = {}, 0, 0
        for name, member in self._members.items():
            begin, end = member["data_offsets"]
            # Arrays follow one another, so no file can describe more data than it has.
            if begin != position or type(end) is not int or end <= begin:
                raise ValueError(f"the offsets of {name!r} overlap or leave a gap")
            arrays[name] = RawArray(self.file, name, start + position, end - position, checksums, blocks)
            blocks += -((position - end) // BLOCK)
            position = end
        require(start + position == stop, "its offsets do not match its size")
        require(len(checksums.table) == blocks, "it lacks checksums")
        return arrays

    def array(self, name: str, code: str, shape: list[int], size: int) -> RawArray:
        """The entry of this name, which must have this safetensors dtype, this shape and so many bytes."""
        array, member = self.arrays.get(name), self._members.get(name, {})
        if array is None or array.size != size or member.get("shape") != shape or member.get("dtype") != code:
            found = (
                "nothing" if array is None else f"{member.get('dtype')} {member.get('shape')} in {array.size:,} bytes"
            )
            raise CheckpointDamaged(f"{self.file} should hold {code} {shape} of tensor {name!r}, but holds {found}.")
        return array

    @functools.cached_property
    def _per_rank_values(self) -> Mapping[Any, Node]:
        text = self._metadata["per_rank"].encode()
        root = document.decode(json_text.loads(text), self._world_size, is_per_rank=True)
        return root.children if isinstance(root, ContainerNode) else {}

    def per_rank_value(self, name: str) -> Node:
        with json_text.reading(self.file):
            return self._per_rank_values[name]

    def saved_parts(self, name: str) -> SavedParts | None:
        with json_text.reading(self.file):
            node = self._per_rank_values.get(name) if "per_rank" in self._metadata else None
            return None if node is None else SavedParts.of_node(node)


def _why_foreign(header: bytes, generation: str, rank: int) -> str:
    """Why a header does not match the manifest."""
    try:
        metadata = json_text.loads(header[LENGTH.size :])["__metadata__"]
        if metadata["generation"] != generation:
            return "belongs to another checkpoint, or its header is damaged"
        if metadata["rank"] != str(rank):
            return f"says that it is rank {metadata['rank'][:9]}'s file: it was swapped, or its header is damaged"
    except json_text.DAMAGE:
        pass
    return "is damaged: its header fails its checksum"
