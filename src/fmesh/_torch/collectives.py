"""torch's functional collectives, on groups that are given by name. They work along dim 0, and outside autograd.

torch's own wrappers differ between releases, in their names and in whether they have gradients. And the compiler takes
them for pure functions. Ranks that branch compile different graphs, in which it would merge or move different ones.
"""

from typing import Any

import torch

from fmesh._torch.compiling import at_run_time

_ops: Any = torch.ops._c10d_functional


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
    return _finished(_ops.all_reduce(_sendable(tensor), reduction, group), tensor)


@at_run_time(fake=lambda tensors, _: [each.new_empty(each.shape) for each in tensors])
def sum_each(tensors: list[torch.Tensor], group: str) -> list[torch.Tensor]:
    """Adds up several tensors of one dtype in one collective."""
    if len(tensors) == 1:  # gloo would copy it into a buffer.
        return [_finished(_ops.all_reduce(_sendable(tensors[0]), "sum", group), tensors[0])]
    return list(map(_finished, _ops.all_reduce_coalesced(list(map(_sendable, tensors)), "sum", group), tensors))


@at_run_time(fake=lambda tensor, size, _: _with_rows(tensor, tensor.shape[0] * size))
def all_gather(tensor: torch.Tensor, size: int, group: str) -> torch.Tensor:
    return _finished(_ops.all_gather_into_tensor(_sendable(tensor), size, group), tensor)


@at_run_time(fake=lambda tensor, size, _: _with_rows(tensor, tensor.shape[0] // size))
def reduce_scatter(tensor: torch.Tensor, size: int, group: str) -> torch.Tensor:
    return _finished(_ops.reduce_scatter_tensor(_sendable(tensor), "sum", size, group), tensor)


@at_run_time(fake=lambda tensor, received, *_: _with_rows(tensor, sum(received)))
def all_to_all(tensor: torch.Tensor, received: list[int], sent: list[int], group: str) -> torch.Tensor:
    """`received` and `sent` have the number of rows for each rank of the group."""
    return _finished(_ops.all_to_all_single(_sendable(tensor), received, sent, group), tensor)
