"""The operations that only move elements, so that a box of the result is boxes of the inputs. Nothing here reads."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fmesh._formats.lazy.expressions import Call, Expression
from fmesh._sharding.boxes import Box, whole
from fmesh._torch.dispatch import CAST, RESHAPES, by_name

aten = torch.ops.aten


class Move(NamedTuple):
    input: Expression
    box: Box
    place: Callable[[torch.Tensor], torch.Tensor]
    """From the tensor for the result's box, the view of it that this box fills."""


def _with(box: Box, dim: int, span: tuple[int, int]) -> Box:
    return (*box[:dim], span, *box[dim + 1 :])


def _same(call: Call, given: dict[str, Any], box: Box) -> list[Move] | None:
    return [Move(given["self"], box, lambda out: out)]


def _permuted(call: Call, given: dict[str, Any], box: Box) -> list[Move] | None:
    dims = list(range(len(box)))
    if "dims" in given:
        dims = [dim % len(box) for dim in given["dims"]]
    elif len(box) > 1:
        first, second = given.get("dim0", 0), given.get("dim1", 1)
        dims[first], dims[second] = dims[second], dims[first]
    inverse = [dims.index(dim) for dim in range(len(box))]
    return [Move(given["self"], tuple([box[dim] for dim in inverse]), lambda out: out.permute(inverse))]


def _reshaped(call: Call, given: dict[str, Any], box: Box) -> list[Move] | None:
    """Only where it adds or drops dims of size 1."""
    before, after = given["self"].meta.shape, call.meta.shape
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    spans = iter([span for span, size in zip(box, after, strict=True) if size != 1])
    inner = tuple([(0, 1) if size == 1 else next(spans) for size in before])
    return [Move(given["self"], inner, lambda out: out.view([stop - start for start, stop in inner]))]


def _shifted(given: dict[str, Any], box: Box, offset: int) -> list[Move]:
    dim = given["dim"] % len(box)
    return [Move(given["self"], _with(box, dim, (box[dim][0] + offset, box[dim][1] + offset)), lambda out: out)]


def _sliced(call: Call, given: dict[str, Any], box: Box) -> list[Move] | None:
    dim = given["dim"] % len(box)
    taken = range(given["self"].meta.shape[dim])[given["start"] : given["end"] : given["step"]]
    return _shifted(given, box, taken.start) if taken.step == 1 else None


def _split(call: Call, given: dict[str, Any], box: Box) -> list[Move] | None:
    number = call.output or 0
    offset = sum(given["split_sizes"][:number]) if "split_sizes" in given else given["split_size"] * number
    return _shifted(given, box, offset)


def _selected(call: Call, given: dict[str, Any], box: Box) -> list[Move] | None:
    dim = given["dim"] % (len(box) + 1)
    index = given.get("index", call.output) % given["self"].meta.shape[dim]
    return [Move(given["self"], (*box[:dim], (index, index + 1), *box[dim:]), lambda out: out.unsqueeze(dim))]


def _joined(call: Call, given: dict[str, Any], box: Box) -> list[Move] | None:
    dim, parts = given["dim"] % len(box), [each for each in given["tensors"] if each.meta.numel()]
    (low, high), moves = box[dim], []
    bounds = itertools.pairwise(itertools.accumulate([each.meta.shape[dim] for each in parts], initial=0))
    for part, (start, stop) in zip(parts, bounds, strict=True):
        if (first := max(low, start)) < (last := min(high, stop)):
            place = functools.partial(torch.narrow, dim=dim, start=first - low, length=last - first)
            moves.append(Move(part, _with(box, dim, (first - start, last - start)), place))
    return moves


def _stacked(call: Call, given: dict[str, Any], box: Box) -> list[Move] | None:
    dim = given["dim"] % len(box)
    inner, (low, high) = (*box[:dim], *box[dim + 1 :]), box[dim]
    parts = enumerate(given["tensors"][low:high])
    return [Move(part, inner, functools.partial(torch.select, dim=dim, index=at)) for at, part in parts]


_RULES = {
    **dict.fromkeys([aten.alias.default, aten.detach.default, aten.clone.default, CAST], _same),
    **dict.fromkeys([aten.permute.default, aten.transpose.int, aten.t.default], _permuted),
    **dict.fromkeys(
        [*RESHAPES, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims], _reshaped
    ),
    aten.slice.Tensor: _sliced,
    **dict.fromkeys([aten.split.Tensor, aten.split_with_sizes.default], _split),
    **dict.fromkeys([aten.select.int, aten.unbind.int], _selected),
    aten.cat.default: _joined,
    aten.stack.default: _stacked,
}


def moves_of(call: Call, box: Box) -> list[Move] | None:
    """None for any other operation. The box must not be empty. An input may have another dtype than the result."""
    rule = _RULES.get(call.op)
    return None if rule is None else rule(call, by_name(call.op, call.args, dict(call.kwargs)), box)


def is_move(expression: Expression) -> bool:
    """Whether its elements come straight from its inputs. An empty result is computed, since it has no box."""
    if not isinstance(expression, Call) or not expression.meta.numel():
        return False
    return moves_of(expression, whole(expression.meta.shape)) is not None
