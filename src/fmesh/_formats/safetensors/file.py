"""One safetensors file that somebody else wrote: which tensors it has, and where."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.text import brief
from fmesh._formats.raw_arrays import RawArray
from fmesh._formats.safetensors_header import LENGTH, MAX_HEADER
from fmesh._outline.nodes import ArrayForm
from fmesh._storage import json_text
from fmesh._storage.batch import read_range
from fmesh._storage.json_text import checked_shape, require
from fmesh._storage.spans import File
from fmesh._tensors.dtypes import FILE_CODES

_DTYPES = {code: name for name, code in FILE_CODES.items()}
_LFS_POINTER = b"version https://git-lfs"
_JSON_SPACE = b" \t\r\n"
FIRST_READ = 4096


class Entry(NamedTuple):
    form: ArrayForm
    array: RawArray


class Contents(NamedTuple):
    header: bytes
    metadata: Mapping[str, Any]
    entries: Mapping[str, Entry]


def looks_like_one(start: bytes) -> bool:
    """For the first bytes of a file. In the Hugging Face cache its real name is only a hash."""
    text = start[LENGTH.size :]
    return (bool(text) and text.lstrip(_JSON_SPACE)[:1] in (b"{", b"")) or start.startswith(_LFS_POINTER)


def check_not_a_pointer(file: object, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointDamaged(
            f"{file} is a Git LFS pointer, not the data that it stands for. Run `git lfs pull` in that repository."
        )


def read_contents(file: File) -> Contents:
    start = read_range(file, 0, min(file.size, FIRST_READ))
    check_not_a_pointer(file, start)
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
    if unknown := _unknown_dtype(members):
        raise CheckpointError(f"{file} has a tensor of dtype {brief(unknown)}, for which torch has none.")
    with json_text.reading(file):
        entries, size = _entries(file, members, end)
    if size != file.size:
        cause = "is cut short" if size > file.size else "has bytes after its last tensor"
        raise CheckpointDamaged(f"{file} {cause}: it has {file.size:,} bytes, but its header describes {size:,}.")
    return Contents(header, metadata, entries)


def _unknown_dtype(members: Mapping[str, Any]) -> str | None:
    codes = (member.get("dtype") for member in members.values() if type(member) is dict)
    return next((code for code in codes if code in ("F6_E2M3", "F6_E3M2")), None)


def _form(code: str, dims: list[Any]) -> ArrayForm:
    require(code in _DTYPES, f"it has the unknown dtype {brief(code)}")
    shape = checked_shape(dims)
    if code == "F4":
        require(shape and not shape[-1] % 2, "it has float4 values that make no pairs")
        shape = (*shape[:-1], shape[-1] // 2)
    return ArrayForm("tensor", _DTYPES[code], shape)


def _entries(file: File, members: Mapping[str, Any], start: int) -> tuple[dict[str, Entry], int]:
    """Also gives the size that the file must have."""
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
