"""Reads the pickles in torch's distributed checkpoint without calling anything that they name.

Each allowed name maps to a stand-in of ours, which only records its arguments or builds plain data.
`weights_only` would not do: it refuses the metadata, and trusts whatever any library has added to its list.
"""

import collections
import io
import pathlib
import pickle
import struct
import zipfile
import zlib
from typing import Any, Self

import numpy as np
import torch

from fmesh._core.errors import CheckpointError

_METADATA = "torch.distributed.checkpoint.metadata"
_RECORDS = [
    f"{_METADATA}.{name}"
    for name in (
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
    )
] + ["torch.distributed.checkpoint.filesystem._StorageInfo"]
# Megatron keeps the plans of a save in its metadata, and torchao's float8 weights have their settings.
_PLANNER = "torch.distributed.checkpoint.planner"
_RECORDS += [f"{_PLANNER}.{name}" for name in ("SavePlan", "WriteItem", "TensorWriteData", "BytesIOWriteData")]
_RECORDS += ["torch.distributed.checkpoint.filesystem._StoragePrefix"]
_RECORDS += [
    f"torchao.float8.{module}.{name}"
    for module in ("float8_tensor", "float8_training_tensor")
    for name in ("LinearMMConfig", "ScaledMMConfig")
]
_UNUSED = [f"{_METADATA}._MEM_FORMAT_ENCODING", "torch.serialization._get_layout", f"{_PLANNER}.WriteItemType"]
_PATHS = {
    **dict.fromkeys(("Path", "PosixPath"), pathlib.PosixPath),
    **dict.fromkeys(("WindowsPath", "PureWindowsPath"), pathlib.PureWindowsPath),
    "PurePosixPath": pathlib.PurePosixPath,
}
_STORAGES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}


class RefusedPickle(CheckpointError):
    """A pickle holds something that fmesh does not load, such as a name outside the allow-list."""


class Record:
    """One of torch's metadata objects. `state` is what it pickled: usually a dict of its fields."""

    __slots__ = ("state",)
    state: Any

    def __new__(cls, *fields: object) -> Self:
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Function:
    """A function as a pickle sees it. The pickle cannot set attributes on it."""

    __slots__ = ("_function",)

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *args: object) -> Any:
        return self._function(*args)

    def __setstate__(self, state: object) -> None:
        raise pickle.UnpicklingError("it alters a function")


class _Dtype:
    __slots__ = ("code", "order")

    def __init__(self, code: str, *flags: object) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def read(self, raw: bytes) -> np.ndarray[Any, Any]:
        if self.code[:1] not in tuple("biufcSU") or self.order not in tuple("<>|="):
            raise RefusedPickle(f"it holds a numpy array of dtype {self.code!r}, which is not plain numbers or text")
        return np.frombuffer(raw, self.order + self.code)


class PendingArray:
    """A numpy array, which a pickle makes empty and fills later. The result is in `array`."""

    __slots__ = ("array",)

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, raw = state
        self.array = _Dtype.read(dtype, raw).reshape(shape, order="F" if is_fortran else "C").copy()


def _tensor(
    storage: tuple[torch.dtype, torch.Tensor], offset: int, shape: Any, stride: Any, *rest: Any
) -> torch.Tensor:
    dtype = next((each for each in rest if isinstance(each, torch.dtype)), storage[0])
    tensor = storage[1].view(dtype).as_strided(shape, stride, offset)
    flags = rest[-1] if len(rest) > 2 and isinstance(rest[-1], dict) else {}
    tensor = tensor.conj() if flags.get("conj") else tensor
    return (-tensor if flags.get("neg") else tensor).requires_grad_(bool(rest[0]))


def _mapping(cls: Any) -> _Function:
    return _Function(lambda items=(): cls(dict(items)))


def _defaultdict(factory: Any = None) -> dict[Any, Any]:
    return collections.defaultdict(next(cls for cls, named in _FACTORIES.items() if named is factory))


def _refuse_call(*args: object) -> None:
    raise pickle.UnpicklingError("it calls a type that may only be named")


_FLOAT8_WEIGHT = _Function(_refuse_call)


def _from_type(make: object, cls: object, arguments: object, state: dict[str, Any]) -> Any:
    """Unwraps torchao's float8 weight, which only wraps a plain tensor. Every other subclass is refused."""
    if cls is not _FLOAT8_WEIGHT:
        raise RefusedPickle("it holds a tensor with attributes of its own")
    return state["_tensor"]


_FACTORIES: dict[Any, Any] = {None: None} | {cls: _Function(_refuse_call) for cls in (dict, list, int, float)}
_ALLOWED: dict[str, Any] = {
    **dict.fromkeys(_RECORDS, Record),
    **dict.fromkeys(_UNUSED, _Function(lambda *args: None)),
    **{f"{module}.{name}": _Function(cls) for module in ("pathlib", "pathlib._local") for name, cls in _PATHS.items()},
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    **{f"builtins.{cls.__name__}": named for cls, named in _FACTORIES.items() if cls},
    "torch.storage.UntypedStorage": torch.uint8,
    "torch.Size": _Function(lambda sizes: torch.Size(sizes)),
    "torch._utils._rebuild_tensor_v2": _Function(_tensor),
    "torch._utils._rebuild_tensor_v3": _Function(_tensor),
    "torch._utils._rebuild_parameter": _Function(lambda data, grad, hooks: torch.nn.Parameter(data, grad)),
    "torch._tensor._rebuild_from_type_v2": _Function(_from_type),
    "torch._utils._rebuild_wrapper_subclass": _Function(_refuse_call),
    "torchao.float8.fsdp_utils.WeightWithDynamicFloat8CastTensor": _FLOAT8_WEIGHT,
    "torch.device": _Function(lambda *parts: torch.device(*parts)),
    "_io.BytesIO": io.BytesIO,
    "builtins.set": _Function(lambda items=(): set(items)),
    "collections.OrderedDict": _mapping(collections.OrderedDict),
    "collections.Counter": _mapping(collections.Counter),
    "collections.defaultdict": _Function(_defaultdict),
    "builtins.bytes": _Function(lambda: b""),
    "builtins.complex": _Function(complex),
    "_codecs.encode": _Function(lambda text, encoding: str.encode(text, "latin1")),
    "numpy.dtype": _Function(_Dtype),
    "numpy.ndarray": _Function(_refuse_call),
    **{f"numpy.{core}.multiarray._reconstruct": _Function(PendingArray) for core in ("core", "_core")},
    **{
        f"numpy.{core}.multiarray.scalar": _Function(lambda dtype, raw: _Dtype.read(dtype, raw)[0])
        for core in ("core", "_core")
    },
}
_OLD_NAMES = {"__builtin__.long": "builtins.int"}


class _Unpickler(pickle.Unpickler):
    archive: "_Archive | None" = None

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        full = _OLD_NAMES.get(full, full.replace("__builtin__.", "builtins."))
        if full not in _ALLOWED:
            raise RefusedPickle(f"its pickle names {full}, which is not plain data, and fmesh runs no code from a file")
        return _ALLOWED[full]

    def persistent_load(self, key: Any) -> tuple[torch.dtype, torch.Tensor]:
        if self.archive is None:
            raise pickle.UnpicklingError("it refers to a storage")
        return key[1], self.archive.storage(f"data/{key[2]}")


class _Archive:
    """What `torch.save` wrote: a zip file of uncompressed members."""

    def __init__(self, raw: memoryview) -> None:
        self._raw = raw
        with zipfile.ZipFile(_Window(raw)) as archive:
            self._members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def member(self, name: str) -> memoryview:
        member = self._members[name]
        start = member.header_offset + 30 + sum(struct.unpack_from("<HH", self._raw, member.header_offset + 26))
        data = memoryview(self._raw)[start : start + member.file_size]
        # torch never checks these sums itself. They are 0 if it was told not to compute them.
        if len(data) != member.file_size or member.compress_type or member.CRC not in (0, zlib.crc32(data)):
            raise ValueError("it fails its checksum")
        return data

    def storage(self, name: str) -> torch.Tensor:
        data = self.member(name)
        return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8, device="cpu")


class _Window(io.RawIOBase):
    """A buffer as a file. BytesIO would copy it."""

    def __init__(self, raw: memoryview) -> None:
        self._raw, self._position = memoryview(raw), 0

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, len(self._raw))[whence]
        if position < 0:
            raise OSError("before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        data = bytes(self._raw[self._position :][: size if size >= 0 else None])
        self._position += len(data)
        return data


def load_metadata(raw: bytes) -> Any:
    return _Unpickler(io.BytesIO(raw)).load()


def load_saved(raw: memoryview) -> Any:
    """Loads what one `torch.save` wrote. The tensors share the memory of `raw`."""
    archive = _Archive(raw)
    unpickler = _Unpickler(io.BytesIO(archive.member("data.pkl")))
    unpickler.archive = archive
    return unpickler.load()
