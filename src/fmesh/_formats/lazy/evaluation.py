"""Fills a box of a deferred tensor: through moves straight from the files, and otherwise by computing it whole."""

import collections
import functools
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._formats.filling import run_reads
from fmesh._formats.lazy.expressions import (
    Call,
    Expression,
    Given,
    Stored,
    all_within,
    depth_of,
    inputs_of,
    map_arguments,
    promoted_dtype,
)
from fmesh._formats.lazy.moves import Move, is_move, moves_of
from fmesh._formats.source import Read
from fmesh._plan.plan import Wanted
from fmesh._sharding.boxes import Box, Region, as_region, box_shape, boxes_in, slices, whole
from fmesh._storage.interface import ReadLimits
from fmesh._torch.dispatch import RESHAPES
from fmesh._tree.traversal import Path

aten = torch.ops.aten
_NEED_NO_VALUES = {aten.new_zeros, aten.new_ones, aten.new_full, aten.zeros_like, aten.ones_like, aten.full_like}


LastComputed: TypeAlias = dict[Expression, torch.Tensor]
"""At most one result, which goes when the next is computed. The slices of one tensor usually come in a row."""

_Step: TypeAlias = Generator["_Step", Any, Any]
"""Work that yields each step that it needs, and is sent that step's result."""


class LazyPart(NamedTuple):
    expression: Expression
    region: Region
    path: Path
    last: LastComputed

    def reads(self, out: torch.Tensor, limits: ReadLimits) -> Iterable[Read]:
        """What has to be computed is computed now, so that only one such tensor is in memory at a time."""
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
    """The steps wait in a list, because a chain of operations may be far deeper than Python's stack."""
    waiting, result = [first], None
    while waiting:
        try:
            waiting.append(waiting[-1].send(result))
            result = None
        except StopIteration as finished:
            waiting.pop()
            result = finished.value


def _converts_at_most_once(call: Call, moves: Iterable[Move], out: torch.Tensor) -> bool:
    return out.dtype == call.meta.dtype or all(move.input.meta.dtype == call.meta.dtype for move in moves)


class _Kept:
    """The results that one expression needs more than once. Each is dropped when its last user is done."""

    def __init__(self, root: Expression) -> None:
        self.results: dict[Expression, torch.Tensor] = {}
        self._uses_left: collections.Counter[Expression] = collections.Counter()
        self._shared: set[Expression] = set()
        self._done: set[Expression] = set()
        for user in reversed(all_within([root])):
            # A move has no result to keep, so each of its users reaches through to its inputs.
            is_repeated = user in self._shared and is_move(user)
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
        elif isinstance(expression, Given) or (moves := moves_of(expression, box)) is None:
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
        if isinstance(expression, Call) and expression.meta.numel() and not is_move(expression):
            found = _computed(expression, (yield self._inputs(expression)))
        else:  # In the real tensor's memory order, which decides how a product or a sum is rounded.
            out = torch.empty_like(expression.meta, device="cpu")
            found = yield self._filled(expression, whole(out.shape), out)
        self._kept.add(expression, found)
        return found

    def _inputs(self, call: Call) -> _Step:
        """The deepest comes first, so that the others do not wait in memory all the way down its chain."""
        inputs = {}
        for each in sorted(inputs_of(call), key=depth_of, reverse=True):
            if call.op.overloadpacket in _NEED_NO_VALUES:
                inputs[each] = torch.empty_like(each.meta, device="cpu")
            else:
                inputs[each] = yield self._whole(each)
        return inputs


def _computed(call: Call, inputs: dict[Expression, torch.Tensor]) -> torch.Tensor:
    """Gives what the call would have given when it was made, whatever modes are on now."""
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
