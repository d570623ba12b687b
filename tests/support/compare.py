"""Equality that also looks at types, order, dtypes and bits."""

import collections
import json

import numpy as np
import torch
from torch.distributed.tensor import DTensor


def bits(tensor):
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().clone(memory_format=torch.contiguous_format)
    return dense.reshape(-1).view(torch.uint8).tolist() if dense.numel() else []


def assert_same(found, expected, path=()):
    assert type(found) is type(expected), (path, found, expected)
    if isinstance(expected, DTensor):
        assert (found.device_mesh, found.placements) == (expected.device_mesh, expected.placements), path
        assert (found.shape, found.requires_grad) == (expected.shape, expected.requires_grad), path
        assert_same(found.to_local().detach(), expected.to_local().detach(), path)
    elif isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), path
        assert found.requires_grad == expected.requires_grad, path
        assert bits(found) == bits(expected), (path, found, expected)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes()), path
    elif isinstance(expected, dict):
        assert_same(list(found), list(expected), path)
        assert getattr(found, "default_factory", None) is getattr(expected, "default_factory", None), path
        assert getattr(found, "__dict__", None) == getattr(expected, "__dict__", None), path
        for key in expected:
            assert_same(found[key], expected[key], path + (key,))
    elif isinstance(expected, list | tuple | collections.deque):
        assert getattr(found, "maxlen", None) == getattr(expected, "maxlen", None), path
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, path + (index,))
    elif isinstance(expected, float | complex):
        assert repr(found) == repr(expected), path
    else:
        assert found == expected, (path, found, expected)


def data_files(directory):
    return sorted(directory.glob("fmesh-data-*/*.safetensors"))


def split_file(file):
    """A data file's header as JSON, and what follows it."""
    raw = file.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    return json.loads(raw[8:end]), raw[end:]


def damage_last_array(file):
    """Flips a bit in the last byte before the checksums."""
    raw, (first, last) = bytearray(file.read_bytes()), split_file(file)[0]["@checksums"]["data_offsets"]
    raw[first - last - 1] ^= 1
    file.write_bytes(raw)
