"""The manifest file: the tree, the list of data files, and a checksum over both."""

import hashlib
from pathlib import Path
from typing import Any

import attrs

from fmesh._checkpoint.formats import json_text
from fmesh._checkpoint.formats.native import document
from fmesh._checkpoint.formats.native.document import require
from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import MAX_WORLD_SIZE
from fmesh._state.outline import Node
from fmesh._storage.locations import GENERATION, MANIFEST, read_inside

FORMAT = "fmesh-checkpoint"
VERSION = 1
MAX_BYTES = 256 << 20


@attrs.frozen
class FileRecord:
    size: int
    header_checksum: str


@attrs.frozen
class Manifest:
    generation: str
    world_size: int
    files: dict[int, FileRecord]
    root: Node


def checksum(body: dict[str, Any]) -> str:
    """Over the contents and not the bytes, so that indentation and line ends may change."""
    return hashlib.sha256(json_text.dumps(body, sort_keys=True).encode()).hexdigest()


def encode(manifest: Manifest) -> bytes:
    body = {
        "format": FORMAT,
        "version": VERSION,
        "generation": manifest.generation,
        "world_size": manifest.world_size,
        "files": [[rank, file.size, file.header_checksum] for rank, file in sorted(manifest.files.items())],
        "tree": document.encode(manifest.root),
    }
    text = json_text.dumps(body | {"checksum": checksum(body)}).encode() + b"\n"
    if len(text) > MAX_BYTES:
        raise CheckpointError(
            f"a manifest may have {MAX_BYTES:,} bytes, but this tree needs {len(text):,}. "
            "Store long lists and texts as tensors, numpy arrays or bytes."
        )
    return text


def read_body(directory: Path) -> dict[str, Any]:
    """The manifest's JSON, of a known version and matching its checksum."""
    file, raw = directory / MANIFEST, read_inside(directory, MANIFEST, MAX_BYTES)
    with json_text.reading(file):
        body: dict[str, Any] = json_text.loads(raw)
        require(type(body) is dict and body.get("format") == FORMAT, "it is not an fmesh manifest")
        version = body["version"]
        require(type(version) is int and version >= 1, f"{version!r} is not a format version")
    if version > VERSION:
        raise CheckpointError(
            f"{file} has format version {version}, and this fmesh reads up to version {VERSION}. "
            "To open it, upgrade fmesh."
        )
    with json_text.reading(file):
        require(body.pop("checksum") == checksum(body), "its contents do not match its checksum")
        require(GENERATION.fullmatch(body["generation"]), "it names a bad data directory")
    return body


def read(directory: Path) -> Manifest:
    body = read_body(directory)
    with json_text.reading(directory / MANIFEST):
        world_size = body["world_size"]
        require(type(world_size) is int and 0 < world_size <= MAX_WORLD_SIZE, "its world size is out of range")
        files = {}
        for rank, size, header_checksum in body["files"]:
            require(type(rank) is int and 0 <= rank < world_size and type(size) is int, "it lists a bad file")
            files[rank] = FileRecord(size, header_checksum)
        return Manifest(body["generation"], world_size, files, document.decode(body["tree"], world_size))
