"""How each element type is named in a manifest and laid out in a safetensors file."""

import functools
import re

import attrs
import numpy as np
import torch

from fmesh._sharding.boxes import Shape

SAFETENSORS_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "uint16": "U16",
    "int16": "I16",
    "uint32": "U32",
    "int32": "I32",
    "uint64": "U64",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
}
# Not every safetensors release knows these, so they are stored with a last dim of parts or of bytes.
_PAIRS = {"complex32": "F16", "complex64": "F32", "complex128": "F64"}
_RAW = ("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2")

FILE_CODES = SAFETENSORS_CODES | {
    "complex64": "C64",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
}
"""All the codes of safetensors 0.8, for other people's files. Its last dim counts both halves of a float4 pair."""

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in (*SAFETENSORS_CODES, *_PAIRS, *_RAW)}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}

CASTABLE = frozenset(dtype for dtype in DTYPE_NAMES if dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2)
"""The dtypes that `cast=True` converts between. torch has no conversion for pairs of float4."""

_NUMPY = re.compile(r"[<>|][biufcSUmM][1-9]\d{0,7}(\[\d{0,9}[A-Za-z]{1,2}\])?")


def numpy_dtype(text: str) -> np.dtype[np.generic]:
    """Parses a numpy dtype whose elements are plain bytes. Objects and records are refused."""
    if not _NUMPY.fullmatch(text):
        raise ValueError(f"the numpy dtype {text!r} does not hold plain numbers, times or text")
    return np.dtype(text)


@attrs.frozen
class Element:
    size: int
    code: str
    last_dim: Shape = ()

    @property
    def alignment(self) -> int:
        return self.size // self.last_dim[0] if self.last_dim else self.size


@functools.lru_cache(maxsize=256)
def element(dtype: str) -> Element:
    """Returns how a dtype is laid out in a file. `dtype` is torch's name, or numpy's `dtype.str`."""
    if dtype in TORCH_DTYPES:
        name, size = dtype, TORCH_DTYPES[dtype].itemsize
    else:
        found = numpy_dtype(dtype)
        name, size = "" if dtype[0] == ">" else found.name, found.itemsize
    if name in SAFETENSORS_CODES:
        return Element(size, SAFETENSORS_CODES[name])
    return Element(size, _PAIRS[name], (2,)) if name in _PAIRS else Element(size, "U8", (size,))
