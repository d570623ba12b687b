"""torch's functional collectives, on groups that are given by name. They work along dim 0, and outside autograd.

torch's own wrappers differ between releases, in their names and in whether they have gradients. And the compiler takes
them for pure functions. Ranks that branch compile different graphs, in which it would merge or move different ones.
"""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from xxhash import xxh3_64_intdigest

from fmesh._core.errors import BindError
from fmesh._core.text import name_ranks
from fmesh._torch.compiling import at_run_time
from fmesh._torch.groups import find_group

_ops: Any = torch.ops._c10d_functional


class _GroupHistory:
    """The collectives of one group."""

    def __init__(self) -> None:
        self.agreed: dict[Hashable, int] = {}
        """The kinds that its ranks have made together, with their codes."""
        self.digest = 0
        """A digest of the sequence of kinds, since `take_digest`."""


_histories: weakref.WeakKeyDictionary[Any, _GroupHistory] = weakref.WeakKeyDictionary()
_MOST_AGREED = 4096
_ODD_FACTOR = 0x9E3779B97F4A7C15


def take_digest(name: str) -> int:
    """Returns a digest of this rank's collectives on a group since the last call. It must be equal on all its ranks."""
    if (group := find_group(name)) is None or (history := _histories.get(group)) is None:
        return 0
    digest, history.digest = history.digest, 0
    return digest


def _check_ranks_agree(name: str, device: torch.device, *call: Hashable) -> None:
    """Compares a kind of collective the first time that it is made. A mismatch would abort gloo, and hang NCCL."""
    if (group := find_group(name)) is None or device.type == "meta":
        return
    history = _histories.get(group) or _histories.setdefault(group, _GroupHistory())
    if (code := history.agreed.get(call)) is None:
        code = _agreed_code(name, group, device, call)
        if len(history.agreed) >= _MOST_AGREED:
            history.agreed.clear()
        history.agreed[call] = code
    history.digest = (history.digest * _ODD_FACTOR + code) % 2**64


def _agreed_code(name: str, group: Any, device: torch.device, call: tuple[Hashable, ...]) -> int:
    code = xxh3_64_intdigest(repr(call).encode()) >> 1
    extremes = torch.tensor([code, -code], device=device)
    if _ops.wait_tensor(_ops.all_reduce(extremes, "max", name)).tolist() != [code, -code]:
        raise BindError(
            f"the ranks along an axis must make the same collectives in one order, with blocks of one shape and dtype "
            f"and the same whole perm, but {name_ranks(dist.get_process_group_ranks(group))} do not. This rank's is "
            f"{' '.join(map(str, call))}."
        )
    return code


def _sendable(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.resolve_conj().contiguous()
    return torch.view_as_real(dense) if dense.is_complex() else dense


def _finished(started: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    done: torch.Tensor = _ops.wait_tensor(started)
    return torch.view_as_complex(done) if like.is_complex() else done


def _with_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    return tensor.new_empty((rows, *tensor.shape[1:]))


@at_run_time(fake=lambda tensor, *_: tensor.new_empty(tensor.shape))
def all_reduce(tensor: torch.Tensor, reduction: str, group: str) -> torch.Tensor:
    _check_ranks_agree(group, tensor.device, reduction, tensor.dtype, tensor.shape)
    return _finished(_ops.all_reduce(_sendable(tensor), reduction, group), tensor)


@at_run_time(fake=lambda tensors, _: [each.new_empty(each.shape) for each in tensors])
def sum_each(tensors: list[torch.Tensor], group: str) -> list[torch.Tensor]:
    """Adds up several tensors of one dtype in one collective."""
    _check_ranks_agree(group, tensors[0].device, "sum", tensors[0].dtype, *[each.shape for each in tensors])
    if len(tensors) == 1:  # gloo would copy it into a buffer.
        return [_finished(_ops.all_reduce(_sendable(tensors[0]), "sum", group), tensors[0])]
    return list(map(_finished, _ops.all_reduce_coalesced(list(map(_sendable, tensors)), "sum", group), tensors))


@at_run_time(fake=lambda tensor, size, _: _with_rows(tensor, tensor.shape[0] * size))
def all_gather(tensor: torch.Tensor, size: int, group: str) -> torch.Tensor:
    _check_ranks_agree(group, tensor.device, "all_gather", tensor.dtype, tensor.shape)
    return _finished(_ops.all_gather_into_tensor(_sendable(tensor), size, group), tensor)


@at_run_time(fake=lambda tensor, size, _: _with_rows(tensor, tensor.shape[0] // size))
def reduce_scatter(tensor: torch.Tensor, size: int, group: str) -> torch.Tensor:
    _check_ranks_agree(group, tensor.device, "psum_scatter", tensor.dtype, tensor.shape)
    return _finished(_ops.reduce_scatter_tensor(_sendable(tensor), "sum", size, group), tensor)


@at_run_time(fake=lambda tensor, received, *_: _with_rows(tensor, sum(received)))
def all_to_all(tensor: torch.Tensor, received: list[int], sent: list[int], plan: str, group: str) -> torch.Tensor:
    """`received` and `sent` have the number of rows for each rank of the group. `plan` is the same text on all."""
    _check_ranks_agree(group, tensor.device, plan, tensor.dtype, tensor.shape[1:])
    return _finished(_ops.all_to_all_single(_sendable(tensor), received, sent, group), tensor)
