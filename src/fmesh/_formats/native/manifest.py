"""The manifest file: the outline, the list of data files, and a checksum over both."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from fmesh._core.errors import CheckpointError
from fmesh._core.inputs import MAX_WORLD_SIZE
from fmesh._formats.file_names import GENERATION, MANIFEST
from fmesh._formats.safetensors import LENGTH, MAX_HEADER
from fmesh._job.messages import message
from fmesh._mesh import rank_order
from fmesh._mesh.rank_order import RankOrder
from fmesh._outline import document, values
from fmesh._outline.nodes import Keeps, Node
from fmesh._storage import json_text
from fmesh._storage.batch import read_whole
from fmesh._storage.interface import Storage, where
from fmesh._storage.json_text import require

_FORMAT = "fmesh-checkpoint"
_VERSION = 3
"""The newest version of the format that can be read."""
MAX_BYTES = 256 << 20
_TIMES = range(-62_135_596_800_000_000, 253_402_300_800_000_000)
"""The microseconds since 1970 that a datetime can hold: those of the years 1 to 9999."""
_USUAL_TIMES = range(1 << 53)
"""The times that version 2 can hold. Its readers take any other for damage."""
TABLE_ITEM = 8
"""The size of one block's checksum."""
_KEEPS_ALL = Keeps(ranks=True, key_types=True, empty_containers=True, ties=True)
_MANIFESTS_END = re.compile(rb'"checksum":\s*"[^"]*"\s*}\s*$')


@message
@attrs.frozen
class FileRecord:
    size: int
    header_checksum: str
    header_length: int
    """The size of the header, with the 8 bytes that give its length."""
    table_length: int
    """The size of the block checksums at the file's end."""
    version: int = document.USUAL_VERSION
    """The format version that the file's PerRank values need. The manifest stores only the highest."""


@attrs.frozen
class FileRecordV1:
    size: int
    header_checksum: str


_AnyFileRecord: TypeAlias = FileRecord | FileRecordV1


@message
@attrs.frozen
class Head:
    """The part of a manifest that says who saved the checkpoint, and when."""

    generation: str
    world_size: int
    savers: RankOrder
    job: str | None = None
    """A random name of the job, which tells its parts from those of another."""
    time: int | None = None
    """The time of the commit, in microseconds since 1970."""
    metrics: Sequence[tuple[str, float]] = ()
    """The metrics as pairs, and not as a dict: a message takes a dict with the key "$" for a tagged value."""
    sample_orders: Sequence[str] = ()
    """The orders of samples that the run had from `batches`."""
    bound_axes: Sequence[str] | None = None
    """The axes of the meshes that the savers had used, or None if that was not recorded."""

    def is_of_another_part(self, job: str | None, savers: RankOrder, world_size: int) -> bool:
        """Returns whether these ranks are a part of the job that saved it, but not the part that did."""
        return job is not None and job == self.job and savers != self.savers and len(savers) < world_size


@attrs.frozen
class Manifest:
    version: int
    head: Head
    files: Mapping[int, _AnyFileRecord]
    root: Node
    keeps: Keeps
    """What is left of the tree. A copy of another format lacks what that format had lost."""


def encode(head: Head, files: Mapping[int, FileRecord], tree: document.Document, keeps: Keeps = _KEEPS_ALL) -> bytes:
    versions = [document.version_needed(tree), *(file.version for file in files.values())]
    body = {
        "format": _FORMAT,
        "version": max(versions) if head.time is None or head.time in _USUAL_TIMES else 3,
        "generation": head.generation,
        "world_size": head.world_size,
        "savers": head.savers.state(),
        "job": head.job,
        "time": head.time,
        "metrics": {name: values.encode(value) for name, value in head.metrics},
        "files": [
            [rank, file.size, file.header_checksum, file.header_length, file.table_length]
            for rank, file in sorted(files.items())
        ],
        "tree": tree,
    }
    if head.sample_orders:
        body["sample_orders"] = list(head.sample_orders)
    if head.bound_axes is not None:
        body["bound_axes"] = list(head.bound_axes)
    if keeps != _KEEPS_ALL:
        body |= {"version": 3, "keeps": attrs.asdict(keeps)}
    text = json_text.dumps(body | {"checksum": _checksum(body)}).encode() + b"\n"
    if len(text) > MAX_BYTES:
        raise CheckpointError(
            f"a manifest may have {MAX_BYTES:,} bytes, but this tree needs {len(text):,}. "
            "Store long lists and texts as tensors, numpy arrays or bytes."
        )
    return text


def _checksum(body: dict[str, Any]) -> str:
    """Returns a checksum of the contents and not of the bytes, so that indentation and line ends may change."""
    return hashlib.sha256(json_text.dumps(body, sort_keys=True).encode()).hexdigest()


def read(storage: Storage, fetched: bytes | None = None) -> Manifest:
    """Reads and decodes the manifest. `fetched` is its text, if another rank has read that."""
    body = _read_body(storage, fetched)
    with json_text.reading(where(storage, MANIFEST)):
        head = _head(body)
        root = document.decode(body["tree"], head.world_size)
        return Manifest(body["version"], head, _files(body), root, _keeps(body))


def read_head(storage: Storage) -> tuple[Head, dict[int, int]]:
    """Returns the head and the size of each rank's data file, without the cost of decoding the tree."""
    body = _read_body(storage)
    with json_text.reading(where(storage, MANIFEST)):
        return _head(body), {rank: record.size for rank, record in _files(body).items()}


def is_cut_short(storage: Storage) -> bool:
    """Returns whether a manifest that cannot be decoded may be the start of a good one."""
    raw = read_whole(storage, MANIFEST, MAX_BYTES)
    return raw[:1] in (b"", b"{") and not _MANIFESTS_END.search(raw[-256:])


def _read_body(storage: Storage, fetched: bytes | None = None) -> dict[str, Any]:
    """Returns the manifest's JSON, after checking its version and its checksum."""
    file, raw = where(storage, MANIFEST), fetched or read_whole(storage, MANIFEST, MAX_BYTES)
    with json_text.reading(file):
        body: dict[str, Any] = json_text.loads(raw)
        require(type(body) is dict and body.get("format") == _FORMAT, "it is not an fmesh manifest")
        version = body["version"]
        require(type(version) is int and version >= 1, f"{version!r} is not a format version")
    if version > _VERSION:
        raise CheckpointError(
            f"{file} has format version {version}, and this fmesh reads up to version {_VERSION}. "
            "To open it, upgrade fmesh."
        )
    with json_text.reading(file):
        require(body.pop("checksum") == _checksum(body), "its contents do not match its checksum")
        require(GENERATION.fullmatch(body["generation"]), "it names a bad data directory")
    return body


def _head(body: dict[str, Any]) -> Head:
    """Decodes the head. In version 1 that has only the generation and the world size."""
    world_size, job, time = body["world_size"], body.get("job"), body.get("time")
    require(type(world_size) is int and 0 < world_size <= MAX_WORLD_SIZE, "its world size is out of range")
    savers = rank_order.from_state(body["savers"]) if "savers" in body else rank_order.first_ranks(world_size)
    require(savers.highest < world_size, "a rank that saved it lies outside the world")
    require(job is None or type(job) is str, "its job's name is not a string")
    require(time is None or (type(time) is int and time in _TIMES), "its time is out of range")
    metrics = {name: values.decode(value) for name, value in body.get("metrics", {}).items()}
    require(all(type(value) in (int, float) for value in metrics.values()), "a metric is not a number")
    orders, axes = body.get("sample_orders", []), body.get("bound_axes")
    require(_is_texts(orders), "its orders of samples are not texts")
    require(axes is None or _is_texts(axes), "its bound axes are not texts")
    return Head(body["generation"], world_size, savers, job, time, list(metrics.items()), orders, axes)


def _is_texts(value: object) -> bool:
    return type(value) is list and all(type(each) is str for each in value)


def _keeps(body: dict[str, Any]) -> Keeps:
    keeps = Keeps(**body["keeps"]) if "keeps" in body else _KEEPS_ALL
    require(all(type(flag) is bool for flag in attrs.astuple(keeps)), "its `keeps` are not flags")
    return keeps


def _files(body: dict[str, Any]) -> dict[int, _AnyFileRecord]:
    files = {}
    for rank, *fields in body["files"]:
        require(type(rank) is int and 0 <= rank < body["world_size"], "it lists a file of a rank outside the world")
        files[rank] = _file_record(body["version"], fields)
    return files


def _file_record(version: int, fields: list[Any]) -> _AnyFileRecord:
    record = FileRecordV1(*fields) if version == 1 else FileRecord(*fields)
    require(type(record.size) is int and LENGTH.size <= record.size < 1 << 62, "it lists a file with a bad size")
    if isinstance(record, FileRecord):
        header, table = record.header_length, record.table_length
        require(type(header) is int and LENGTH.size < header <= LENGTH.size + MAX_HEADER, "it lists a bad header")
        require(type(table) is int and 0 <= table <= MAX_BYTES and not table % TABLE_ITEM, "it lists bad checksums")
        require(header + table <= record.size, "it lists a file that is smaller than its parts")
    return record
