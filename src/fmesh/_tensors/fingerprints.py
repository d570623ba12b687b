"""Fingerprints, by which ranks compare their copies of an array without sending it.

A fingerprint covers the bytes of the elements in row-major order, so strides do not count and a NaN equals itself.
"""

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64, xxh3_64_intdigest

from fmesh._tensors.memory import Data, as_tensor, bytes_of

_ROW = 16 << 10
"""On a GPU, each row of this many bytes becomes one sum."""
_RUN = 16 << 20
"""This many bytes are summed at once, which takes three times as much temporary memory."""
_WORTH_SENDING = 1 << 20
"""An array in host memory with fewer bytes than this is summed there."""


def fingerprints(arrays: Sequence[Data], device: torch.device) -> list[int]:
    """Returns each array's fingerprint. The type of the Backend's `device` picks the method, so all ranks agree."""
    if device.type == "cpu":
        return [xxh3_64_intdigest(bytes_of(each)) for each in arrays]
    sums = [row_sums(each, _place_to_sum(each, device)) for each in arrays]
    if remote := [each for each in sums if not each.is_cpu]:
        fetched = iter(torch.cat(remote).cpu().split(list(map(len, remote))))  # This is the only wait for the device.
        sums = [each if each.is_cpu else next(fetched) for each in sums]
    return [xxh3_64_intdigest(bytes_of(each)) for each in sums]


def fingerprint_on_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a fingerprint as one int64 on `device`, with no wait for it. That of zeros is not zero."""
    if device.type == "cpu":
        return torch.tensor(xxh3_64_intdigest(bytes_of(tensor)) - 2**63, device=device)
    return sum_of_rows(tensor, device)


def sum_of_rows(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    sums = row_sums(tensor, device)
    return (sums * torch.arange(1, 2 * len(sums) + 1, 2, device=device)).sum() + 1


def start_fingerprint(device: torch.device) -> xxh3_64 | None:
    """Returns a hash that computes a fingerprint piece by piece, or None for a GPU, whose method cannot."""
    return xxh3_64() if device.type == "cpu" else None


def _place_to_sum(array: Data, device: torch.device) -> torch.device:
    is_remote = isinstance(array, torch.Tensor) and (not array.is_cpu or array.nbytes >= _WORTH_SENDING)
    return device if is_remote else torch.device("cpu")


@functools.cache
def weights() -> np.ndarray[Any, Any]:
    """Returns an odd factor for each 32-bit word of a row.

    Two flipped signs would cancel if two factors were equal or opposite in their low 33 bits. None of these are.
    """
    return np.asarray(np.frombuffer(hashlib.shake_128(b"fmesh").digest(2 * _ROW), "<i8") | 1)


def row_sums(array: Data, device: torch.device) -> torch.Tensor:
    """Returns the weighted sum of each row's words, modulo 2**64, which is the same on any device.

    Changing one word always changes the sum. Any other change is missed with a chance of at most 2**-32.
    """
    factors = _weights_on(device)
    sums = [factors[:0]]
    with torch.no_grad():
        for run in _runs(np.frombuffer(array, np.uint8) if isinstance(array, bytes) else array):
            tensor = as_tensor(run)
            width = min(len(factors), -(-tensor.nbytes // 4))
            padded = torch.zeros(tensor.nbytes + -tensor.nbytes % (4 * width), dtype=torch.uint8, device=device)
            padded[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
            sums.append((padded.view(torch.int32).view(-1, width) * factors[:width]).sum(1))
    return torch.cat(sums)


@functools.cache
def _weights_on(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(weights()).to(device)


def _runs(array: Any) -> Iterator[Any]:
    """Yields consecutive views of a tensor or a numpy array. The cuts depend on its shape and dtype alone."""
    size = math.prod(array.shape) * array.dtype.itemsize
    if size <= _RUN or not array.ndim:
        yield from [array] if size else []
    elif (rows := _RUN * len(array) // size) == 0:
        for index in range(len(array)):
            yield from _runs(array[index, ...])
    else:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
