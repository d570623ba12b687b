"""The safetensors format: a file's header, the files of a Hugging Face folder, and those files as a Source.

A file starts with the length of its header in 8 bytes. The header is JSON that says where each tensor lies.
"""

import collections
import functools
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
from xxhash import xxh3_64, xxh3_64_digest

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.progress import Progress
from fmesh._core.text import brief, some
from fmesh._formats.file_names import GENERATION
from fmesh._formats.raw_arrays import RawArray, RawPart, as_run, damage_in, pieces_for
from fmesh._formats.source import Format, InStorage, Part
from fmesh._outline.nodes import DICT, ArrayForm, ArrayNode, ContainerNode
from fmesh._plan.plan import Wanted
from fmesh._sharding.boxes import Region, Shape
from fmesh._sharding.pieces import ShardPiece
from fmesh._storage import json_text
from fmesh._storage.batch import find_file, map_spans, read_range, read_whole
from fmesh._storage.interface import Storage, names_in, where
from fmesh._storage.json_text import checked_shape, require
from fmesh._storage.spans import File, Range
from fmesh._tensors.dtypes import FILE_CODES

MAX_HEADER = 100_000_000
"""The limit that safetensors itself sets on the size of a header."""
LENGTH = struct.Struct("<Q")
_DTYPES = {code: name for name, code in FILE_CODES.items()}
_LFS_POINTER = b"version https://git-lfs"
_JSON_SPACE = b" \t\r\n"
_FIRST_READ = 4096
SUFFIX = ".safetensors"
MODEL, INDEX = "model.safetensors", "model.safetensors.index.json"
_NUMBERED = re.compile(r"(.+)-([0-9]{1,6})-of-([0-9]{1,6})\.safetensors")
_ADAPTER = "adapter_model.safetensors"
_DIFFUSERS = "diffusion_pytorch_model.safetensors"
USUAL_NAMES = (MODEL, INDEX, _ADAPTER, _DIFFUSERS, f"{_DIFFUSERS}.index.json")
"""The names to ask for in a folder that cannot be listed."""
_USUAL = re.compile(
    r"(?P<stem>model|diffusion_pytorch_model)(?:-[0-9]+-of-[0-9]+)?(?P<variant>\.[\w-]+)?\.safetensors(?:\.index\.json)?"
)
"""The names that transformers and diffusers give. A variant, such as fp16 or non_ema, is read only on request."""
_SAMPLE = 512


def encode_header(
    metadata: Mapping[str, str], tensors: Iterable[tuple[str, str, Shape, int]], alignment: int = 4096
) -> bytes:
    """Returns the start of a file, padded so that its data begins at a multiple of `alignment`.

    Args:
        tensors: the name, safetensors dtype, shape and size in bytes of each, in the order of their data.
    """
    members: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name, code, shape, size in tensors:
        members[name] = {"dtype": code, "shape": shape, "data_offsets": (offset, offset + size)}
        offset += size
    text = json_text.dumps(members).encode()
    text += b" " * (-(len(text) + LENGTH.size) % alignment)
    if len(text) > MAX_HEADER:
        raise CheckpointError(
            f"a safetensors header may have {MAX_HEADER:,} bytes, but this one needs {len(text):,}. "
            "Store long lists inside a PerRank as tensors or numpy arrays."
        )
    return LENGTH.pack(len(text)) + text


class Entry(NamedTuple):
    form: ArrayForm
    array: RawArray


class Contents(NamedTuple):
    header: bytes
    metadata: Mapping[str, Any]
    entries: Mapping[str, Entry]


def looks_like_one(start: bytes) -> bool:
    """Returns whether a safetensors file can start so. Its name is no guide: the Hugging Face cache uses hashes."""
    text = start[LENGTH.size :]
    return (bool(text) and text.lstrip(_JSON_SPACE)[:1] in (b"{", b"")) or start.startswith(_LFS_POINTER)


def read_contents(file: File) -> Contents:
    """Reads and checks the header of a file that another program may have written."""
    start = read_range(file, 0, min(file.size, _FIRST_READ))
    _check_not_a_pointer(file, start)
    if len(start) <= LENGTH.size:
        raise CheckpointDamaged(f"{file} is cut short: it has only {file.size} bytes.")
    (length,) = LENGTH.unpack_from(start)
    if length > MAX_HEADER or not looks_like_one(start):
        raise CheckpointDamaged(f"{file} is not a safetensors file, or is damaged: it starts with {start[:16]!r}.")
    if (end := LENGTH.size + length) > file.size:
        raise CheckpointDamaged(f"{file} is cut short: it has {file.size:,} bytes, but its header alone needs {end:,}.")
    header = (start + read_range(file, len(start), end - len(start)) if end > len(start) else start)[LENGTH.size : end]
    with json_text.reading(file):
        members = json_text.loads(header)
        metadata = members.pop("__metadata__", None) or {}
        require(type(metadata) is dict, "its metadata is not an object")
    codes = (member.get("dtype") for member in members.values() if type(member) is dict)
    if unknown := next((code for code in codes if code in ("F6_E2M3", "F6_E3M2")), None):
        raise CheckpointError(f"{file} has a tensor of dtype {brief(unknown)}, for which torch has none.")
    with json_text.reading(file):
        entries, size = _entries(file, members, end)
    if size != file.size:
        cause = "is cut short" if size > file.size else "has bytes after its last tensor"
        raise CheckpointDamaged(f"{file} {cause}: it has {file.size:,} bytes, but its header describes {size:,}.")
    return Contents(header, metadata, entries)


def _check_not_a_pointer(file: object, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointDamaged(
            f"{file} is a Git LFS pointer, not the data that it stands for. Run `git lfs pull` in that repository."
        )


def _entries(file: File, members: Mapping[str, Any], start: int) -> tuple[dict[str, Entry], int]:
    """Returns the entry of each tensor, and the size that the file must have."""
    forms: dict[tuple[Any, ...], ArrayForm] = {}
    entries, spans = {}, []
    for name, member in members.items():
        key, (begin, end) = (member["dtype"], *member["shape"]), member["data_offsets"]
        if (form := forms.get(key)) is None:
            form = forms[key] = _form(member["dtype"], member["shape"])
        if type(begin) is not int or type(end) is not int or end - begin != form.nbytes:
            raise ValueError(f"the offsets of {brief(name)} do not fit its shape")
        entries[name] = Entry(form, RawArray(file, name, start + begin, form.nbytes))
        spans.append((begin, end))
    position = 0
    for begin, end in sorted(spans):
        require(begin == position, "the offsets of its tensors overlap or leave a gap")
        position = end
    return entries, start + position


def _form(code: str, dims: list[Any]) -> ArrayForm:
    require(code in _DTYPES, f"it has the unknown dtype {brief(code)}")
    shape = checked_shape(dims)
    if code == "F4":
        require(shape and not shape[-1] % 2, "it has float4 values that make no pairs")
        shape = (*shape[:-1], shape[-1] // 2)
    return ArrayForm("tensor", _DTYPES[code], shape)


class Weights(NamedTuple):
    """The files of a folder that hold one model's weights."""

    files: Sequence[str]
    index_name: str | None = None
    places: Mapping[str, str] = {}
    """The file of each tensor, as the index says."""


def find_weights(storage: Storage, listed: Sequence[str]) -> Weights | None:
    """Chooses among the names `listed` in a folder as `from_pretrained` does. Returns None if it has no safetensors."""
    # macOS leaves a hidden `._` file beside each file that it copies.
    names = _without_variants([name for name in listed if not name.startswith(".")])
    files, indexes = ([name for name in names if name.endswith(end)] for end in (SUFFIX, f"{SUFFIX}.index.json"))
    if MODEL in files:
        return Weights([MODEL])
    if INDEX in indexes or len(indexes) == 1:
        return read_index(storage, INDEX if INDEX in indexes else indexes[0])
    if _ADAPTER in files:
        return Weights([_ADAPTER])
    return Weights(_one_set(storage, files)) if files else None


def _without_variants(names: Sequence[str]) -> list[str]:
    """Leaves out each variant, such as fp16, beside which the folder has the plain weights."""
    usual = [found for name in names if (found := _USUAL.fullmatch(name))]
    plain = {found["stem"] for found in usual if not found["variant"]}
    variants = {found[0] for found in usual if found["variant"] and found["stem"] in plain}
    return [name for name in names if name not in variants]


def read_index(storage: Storage, index: str) -> Weights:
    raw = read_whole(storage, index, MAX_HEADER)
    _check_not_a_pointer(where(storage, index), raw)
    with json_text.reading(where(storage, index)):
        body = json_text.loads(raw)
        require(type(body) is dict and type(body.get("weight_map")) is dict, "it has no weight_map")
        places = body["weight_map"]
        require(places and all(type(name) is str and name for name in places.values()), "it names no files")
    return Weights(sorted(set(places.values())), index, places)


def _one_set(storage: Storage, files: Sequence[str]) -> Sequence[str]:
    """Returns the files of a folder without an index. They must be one file, or all the numbered files of one model."""
    sets = collections.defaultdict(set)
    for name in files:
        found = _NUMBERED.fullmatch(name)
        sets[(found[1], int(found[3])) if found else (name, 1)].add(int(found[2]) if found else 1)
    if any(name.startswith("shard-") for name in files):
        raise _not_consolidated(storage.location)
    if len(sets) > 1:
        raise CheckpointError(
            f"{storage.location} has no index, and several sets of weights: {some(files)}. Pass one file, or move the "
            "others away."
        )
    (((_, count), numbers),) = sets.items()
    first = 0 if 0 in numbers else 1
    if missing := [str(number) for number in range(first, first + count) if number not in numbers]:
        raise CheckpointDamaged(
            f"a shard is missing from {storage.location}: of {count} files it lacks number {some(missing)}."
        )
    return files


def _not_consolidated(place: object) -> CheckpointError:
    return CheckpointError(
        f"{place} has ranks' shards and not whole tensors, as torch's HuggingFaceStorageWriter leaves them with "
        "save_distributed=True. Join them first, as its enable_consolidation=True does."
    )


class SafetensorsSource(InStorage):
    """A flat dict of whole tensors."""

    format = Format(
        "safetensors", "safetensors", "safetensors has no checksums, so only sizes and headers are checked."
    )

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
        """A digest of the headers and of samples of the data, since two fine-tunes of one model have equal headers."""
        digest = self._digest.copy()
        if self.storage.is_object_store:  # The server's tags cover every byte, and a request for each tensor is dear.
            digest.update(ascii([self.stamps[name] for name in self._files]).encode())
            return digest.hexdigest()
        samples = [sample for entry in self._entries.values() for sample in _samples_of(entry.array)]
        with self.blaming_changes():
            digest.update(b"".join(map_spans(xxh3_64_digest, samples, attrs.evolve(self.limits, gap=0))))
        return digest.hexdigest()

    def watch(self) -> None:
        """Does nothing: the files are watched from when they are opened."""

    def is_gone(self) -> bool:
        """Returns False for a folder that still has weights or an index: it was replaced or damaged, not deleted."""
        if self.location != self.storage.location:
            return super().is_gone()
        return not any(SUFFIX in name for name in names_in(self.storage))

    def locate(self, wanted: Sequence[Wanted]) -> list[Sequence[Part]]:
        by_kind: dict[tuple[ArrayForm, Region], tuple[list[ShardPiece], tuple[int, int] | None]] = {}
        located: list[Sequence[Part]] = []
        for each in wanted:
            form, array = self._entries[each.array.name]
            if (found := by_kind.get(key := (form, each.region))) is None:
                pieces = pieces_for(each)
                found = by_kind[key] = pieces, as_run(pieces[0], form.element.size) if len(pieces) == 1 else None
            located.append([RawPart(array, form.read_as, piece, found[1]) for piece in found[0]])
        return located

    def check_data(self, progress: Progress) -> Iterator[CheckpointError]:
        arrays = [entry.array for entry in self._entries.values()]
        return iter(damage_in(arrays, self.limits, progress, sum(array.size for array in arrays)))


def _samples_of(array: RawArray) -> list[Range]:
    """Returns the ranges at the start, the middle and the end of a tensor, or all of a small one."""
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
        raise _not_consolidated(file)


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
