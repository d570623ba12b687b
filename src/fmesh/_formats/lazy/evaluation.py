"""Fills a box of a deferred tensor, straight from the files where that can be done, and else by computing it whole.

A *move* is an operation that only rearranges elements, so that a box of its result is made of boxes of its inputs.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._formats.lazy.deferred import (
    Expression,
    Given,
    OpCall,
    Stored,
    all_within,
    depth_of,
    inputs_of,
    map_arguments,
    promoted_dtype,
)
from fmesh._formats.source import Read, run_reads
from fmesh._plan.plan import Wanted
from fmesh._sharding.boxes import Box, Region, as_region, box_shape, boxes_in, slices, whole
from fmesh._storage.interface import ReadLimits
from fmesh._torch.dispatch import CAST, RESHAPES, by_name
from fmesh._tree.traversal import Path

aten = torch.ops.aten
_NEED_NO_VALUES = {aten.new_zeros, aten.new_ones, aten.new_full, aten.zeros_like, aten.ones_like, aten.full_like}
LastComputed: TypeAlias = dict[Expression, torch.Tensor]
"""A cache of the one result that was computed last. The slices of one tensor are usually wanted in a row."""
_Step: TypeAlias = Generator["_Step", Any, Any]
"""Work that yields each step that it needs, and is sent that step's result."""


class LazyPart(NamedTuple):
    expression: Expression
    region: Region
    path: Path
    last: LastComputed

    def reads(self, out: torch.Tensor, limits: ReadLimits) -> Iterable[Read]:
        """Computes at once what must be computed, so that only one such tensor is in memory, and returns the rest."""
        evaluation = _Evaluation(self.expression, limits, self.last)
        reads: list[Read] = []
        try:
            for box, place in boxes_in(self.region):
                _run(evaluation.fill(self.expression, box, out[slices(place)], reads))
        except CheckpointError:
            raise
        except Exception as error:
            text = f"cannot compute {name_path(self.path)}: {type(error).__name__}: {error}"
            raise CheckpointError(text, path=self.path) from error
        return reads


def _run(first: _Step) -> None:
    """Runs a step and those that it needs. They wait in a list, since a chain may be far deeper than Python's stack."""
    waiting, result = [first], None
    while waiting:
        try:
            waiting.append(waiting[-1].send(result))
            result = None
        except StopIteration as finished:
            waiting.pop()
            result = finished.value


class _Kept:
    """The results that one expression needs more than once. Each is dropped when its last user is done."""

    def __init__(self, root: Expression) -> None:
        self.results: dict[Expression, torch.Tensor] = {}
        self._uses_left: collections.Counter[Expression] = collections.Counter()
        self._shared: set[Expression] = set()
        self._done: set[Expression] = set()
        for user in reversed(all_within([root])):
            # A move has no result to keep, so each of its users reaches through to its inputs.
            is_repeated = user in self._shared and _is_move(user)
            for each in inputs_of(user):
                self._uses_left[each] += 1
                if is_repeated or self._uses_left[each] > 1:
                    self._shared.add(each)

    def add(self, expression: Expression, result: torch.Tensor) -> None:
        if expression in self._shared:
            self.results[expression] = result
        finished = [expression]
        while finished:
            if (user := finished.pop()) not in self._done:
                self._done.add(user)
                self._uses_left.subtract(inputs := inputs_of(user))
                for each in inputs:
                    if not self._uses_left[each]:
                        self.results.pop(each, None)
                        finished.append(each)


class _Evaluation:
    def __init__(self, root: Expression, limits: ReadLimits, last: LastComputed) -> None:
        self._root, self._limits, self._last = root, limits, last

    @functools.cached_property
    def _kept(self) -> _Kept:
        return _Kept(self._root)

    def fill(self, expression: Expression, box: Box, out: torch.Tensor, reads: list[Read]) -> _Step:
        """Computes into `out` what must be computed, and adds the reads for the rest. `out` may have another dtype."""
        if 0 in box_shape(box):
            return
        if isinstance(expression, Stored):
            wanted = Wanted(expression.array, as_region(box), box_shape(box), out.device, expression.path)
            for part in expression.source.locate([wanted])[0]:
                reads += part.reads(out, self._limits)
        elif isinstance(expression, Given) or (moves := _moves_of(expression, box)) is None:
            if expression not in self._last:
                self._last.clear()
                computed = yield self._whole(expression)
                self._last.clear()
                self._last[expression] = computed
            out.copy_(self._last[expression][slices(box)])
        elif _converts_at_most_once(expression, moves, out):
            for move in moves:
                yield self.fill(move.input, move.box, move.place(out), reads)
        else:  # Two conversions in a row may round twice.
            between = torch.empty(out.shape, dtype=expression.meta.dtype, device="cpu")
            out.copy_((yield self._filled(expression, box, between)))

    def _filled(self, expression: Expression, box: Box, out: torch.Tensor) -> _Step:
        reads: list[Read] = []
        yield self.fill(expression, box, out, reads)
        run_reads(reads, self._limits)
        return out

    def _whole(self, expression: Expression) -> _Step:
        if isinstance(expression, Given):
            return expression.tensor
        if (found := self._kept.results.get(expression)) is not None:
            return found
        if isinstance(expression, OpCall) and expression.meta.numel() and not _is_move(expression):
            found = _computed(expression, (yield self._inputs(expression)))
        else:  # The strides must be the real tensor's, since they decide how a product or a sum is rounded.
            out = torch.empty_like(expression.meta, device="cpu")
            found = yield self._filled(expression, whole(out.shape), out)
        self._kept.add(expression, found)
        return found

    def _inputs(self, call: OpCall) -> _Step:
        """Computes a call's inputs, the deepest first, so that the others do not wait in memory during its chain."""
        inputs = {}
        for each in sorted(inputs_of(call), key=depth_of, reverse=True):
            if call.op.overloadpacket in _NEED_NO_VALUES:
                inputs[each] = torch.empty_like(each.meta, device="cpu")
            else:
                inputs[each] = yield self._whole(each)
        return inputs


def _computed(call: OpCall, inputs: dict[Expression, torch.Tensor]) -> torch.Tensor:
    """Returns what the call would have given when it was made, whatever modes are on now."""
    args, kwargs = map_arguments(
        lambda each: inputs[each] if isinstance(each, Expression) else each, call.args, call.kwargs
    )
    if call.default_dtype != torch.get_default_dtype() and (dtype := promoted_dtype(call)) is not None:
        # All threads share the default dtype, so it is left as it is. One floating input makes torch ignore it.
        first = next(at for at, each in enumerate(args) if isinstance(each, torch.Tensor))
        args = (*args[:first], args[first].to(dtype), *args[first + 1 :])
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        result = (torch.reshape if call.op in RESHAPES else call.op)(*args, **kwargs)
    found: torch.Tensor = result if call.output is None else result[call.output]
    if (found.shape, found.dtype) != (call.meta.shape, call.meta.dtype):
        raise ValueError(f"{call.op} gave {found.dtype} {tuple(found.shape)}, and not what it gave on the meta device")
    return found


class _Move(NamedTuple):
    """A box of an operation's input, and its place in the result."""

    input: Expression
    box: Box
    place: Callable[[torch.Tensor], torch.Tensor]
    """A function that takes the tensor for the result's box, and returns the view of it that `box` fills."""


def _moves_of(call: OpCall, box: Box) -> list[_Move] | None:
    """Returns the inputs' boxes for a box that is not empty, or None if the call is no move. Dtypes may differ."""
    rule = _RULES.get(call.op)
    return None if rule is None else rule(call, by_name(call.op, call.args, dict(call.kwargs)), box)


def _is_move(expression: Expression) -> bool:
    """Returns whether the elements come straight from the inputs. An empty result has no box, so it is computed."""
    if not isinstance(expression, OpCall) or not expression.meta.numel():
        return False
    return _moves_of(expression, whole(expression.meta.shape)) is not None


def _converts_at_most_once(call: OpCall, moves: Iterable[_Move], out: torch.Tensor) -> bool:
    return out.dtype == call.meta.dtype or all(move.input.meta.dtype == call.meta.dtype for move in moves)


def _with(box: Box, dim: int, span: tuple[int, int]) -> Box:
    return (*box[:dim], span, *box[dim + 1 :])


def _same(call: OpCall, given: dict[str, Any], box: Box) -> list[_Move] | None:
    return [_Move(given["self"], box, lambda out: out)]


def _permuted(call: OpCall, given: dict[str, Any], box: Box) -> list[_Move] | None:
    dims = list(range(len(box)))
    if "dims" in given:
        dims = [dim % len(box) for dim in given["dims"]]
    elif len(box) > 1:
        first, second = given.get("dim0", 0), given.get("dim1", 1)
        dims[first], dims[second] = dims[second], dims[first]
    inverse = [dims.index(dim) for dim in range(len(box))]
    return [_Move(given["self"], tuple([box[dim] for dim in inverse]), lambda out: out.permute(inverse))]


def _reshaped(call: OpCall, given: dict[str, Any], box: Box) -> list[_Move] | None:
    """Returns None unless the reshape only adds or drops dims of size 1."""
    before, after = given["self"].meta.shape, call.meta.shape
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    spans = iter([span for span, size in zip(box, after, strict=True) if size != 1])
    inner = tuple([(0, 1) if size == 1 else next(spans) for size in before])
    return [_Move(given["self"], inner, lambda out: out.view([stop - start for start, stop in inner]))]


def _shifted(given: dict[str, Any], box: Box, offset: int) -> list[_Move]:
    dim = given["dim"] % len(box)
    return [_Move(given["self"], _with(box, dim, (box[dim][0] + offset, box[dim][1] + offset)), lambda out: out)]


def _sliced(call: OpCall, given: dict[str, Any], box: Box) -> list[_Move] | None:
    dim = given["dim"] % len(box)
    taken = range(given["self"].meta.shape[dim])[given["start"] : given["end"] : given["step"]]
    return _shifted(given, box, taken.start) if taken.step == 1 else None


def _split(call: OpCall, given: dict[str, Any], box: Box) -> list[_Move] | None:
    number = call.output or 0
    offset = sum(given["split_sizes"][:number]) if "split_sizes" in given else given["split_size"] * number
    return _shifted(given, box, offset)


def _selected(call: OpCall, given: dict[str, Any], box: Box) -> list[_Move] | None:
    dim = given["dim"] % (len(box) + 1)
    index = given.get("index", call.output) % given["self"].meta.shape[dim]
    return [_Move(given["self"], (*box[:dim], (index, index + 1), *box[dim:]), lambda out: out.unsqueeze(dim))]


def _joined(call: OpCall, given: dict[str, Any], box: Box) -> list[_Move] | None:
    dim, parts = given["dim"] % len(box), [each for each in given["tensors"] if each.meta.numel()]
    (low, high), moves = box[dim], []
    bounds = itertools.pairwise(itertools.accumulate([each.meta.shape[dim] for each in parts], initial=0))
    for part, (start, stop) in zip(parts, bounds, strict=True):
        if (first := max(low, start)) < (last := min(high, stop)):
            place = functools.partial(torch.narrow, dim=dim, start=first - low, length=last - first)
            moves.append(_Move(part, _with(box, dim, (first - start, last - start)), place))
    return moves


def _stacked(call: OpCall, given: dict[str, Any], box: Box) -> list[_Move] | None:
    dim = given["dim"] % len(box)
    inner, (low, high) = (*box[:dim], *box[dim + 1 :]), box[dim]
    parts = enumerate(given["tensors"][low:high])
    return [_Move(part, inner, functools.partial(torch.select, dim=dim, index=at)) for at, part in parts]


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
