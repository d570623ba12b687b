"""Fills a box of a deferred tensor, straight from the files where that can be done, and else by computing it whole."""

import collections
import functools
from collections.abc import Container, Generator, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._formats.lazy.deferred import (
    Expression,
    Given,
    LiveLeaf,
    OpCall,
    Stored,
    all_within,
    depth_of,
    inputs_of,
    map_arguments,
    promoted_dtype,
)
from fmesh._formats.lazy.moves import as_cut, bounds_of, converts_at_most_once, is_move, keeps_boxes, moves_of
from fmesh._formats.source import Read, run_reads
from fmesh._plan.plan import Wanted
from fmesh._sharding.boxes import Box, Region, as_region, box_shape, boxes_in, slices, whole
from fmesh._storage.interface import ReadLimits
from fmesh._torch.dispatch import RESHAPES
from fmesh._tree.traversal import Path

aten = torch.ops.aten
_NEED_NO_VALUES = {aten.new_zeros, aten.new_ones, aten.new_full, aten.zeros_like, aten.ones_like, aten.full_like}
LastComputed: TypeAlias = dict[Expression, torch.Tensor]
"""A cache of the one result that was computed last. The slices of one tensor are usually wanted in a row."""
Step: TypeAlias = Generator["Step", Any, Any]
"""Work that yields each step that it needs, and is sent that step's result."""


class LazyPart(NamedTuple):
    expression: Expression
    region: Region
    path: Path
    last: LastComputed
    live: Mapping[Expression, torch.Tensor]
    """The tensor that each expression from `defer` stands for."""

    def apart_from(self, overwritten: Container[torch.UntypedStorage]) -> "LazyPart":
        """Returns a part that reads a copy of each live tensor whose memory is about to be overwritten."""
        if not self.live:
            return self
        used = {each: self.live[each] for each in all_within([self.expression]) if each in self.live}
        return self._replace(live={e: t.clone() if t.untyped_storage() in overwritten else t for e, t in used.items()})

    def reads(self, out: torch.Tensor, limits: ReadLimits) -> Iterable[Read]:
        """Computes at once what must be computed, so that only one such tensor is in memory, and returns the rest."""
        evaluation = _Evaluation(self.expression, limits, self.last, self.live)
        reads: list[Read] = []
        try:
            for box, place in boxes_in(self.region):
                run_step(evaluation.fill(self.expression, box, out[slices(place)], reads))
        except CheckpointError:
            raise
        except Exception as error:
            raise cannot_compute(self.path, error) from error
        return reads


def cannot_compute(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(f"cannot compute {name_path(path)}: {type(error).__name__}: {error}", path=path)


def needs_values(call: OpCall) -> bool:
    """Returns whether a call looks at more than the shapes of its inputs."""
    return call.op.overloadpacket not in _NEED_NO_VALUES


def run_step(first: Step) -> None:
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
    def __init__(
        self, root: Expression, limits: ReadLimits, last: LastComputed, live: Mapping[Expression, torch.Tensor]
    ) -> None:
        self._root, self._limits, self._last, self._live = root, limits, last, live

    @functools.cached_property
    def _kept(self) -> _Kept:
        return _Kept(self._root)

    def fill(self, expression: Expression, box: Box, out: torch.Tensor, reads: list[Read]) -> Step:
        """Computes into `out` what must be computed, and adds the reads for the rest. `out` may have another dtype."""
        if 0 in box_shape(box):
            return
        if isinstance(expression, Stored):
            wanted = Wanted(expression.array, as_region(box), box_shape(box), out.device, expression.path)
            for part in expression.source.locate([wanted])[0]:
                reads += part.reads(out, self._limits)
        elif isinstance(expression, LiveLeaf):
            out.copy_(self._live[expression][slices(box)])
        elif not (isinstance(expression, OpCall) and _is_move(expression)):
            if expression not in self._last:
                self._last.clear()
                result = yield self._whole(expression)
                self._last.clear()
                self._last[expression] = result
            out.copy_(self._last[expression][slices(box)])
        elif converts_at_most_once(expression, found := moves_of(expression, as_cut(box)), out.dtype):
            for move in found.moves:
                yield self.fill(move.input, bounds_of(move.cut), move.place(out), reads)
        else:
            between = torch.empty(out.shape, dtype=expression.meta.dtype, device="cpu")
            out.copy_((yield self._filled(expression, box, between)))

    def _filled(self, expression: Expression, box: Box, out: torch.Tensor) -> Step:
        reads: list[Read] = []
        yield self.fill(expression, box, out, reads)
        run_reads(reads, self._limits)
        return out

    def _whole(self, expression: Expression) -> Step:
        if isinstance(expression, Given):
            return expression.tensor
        if (found := self._kept.results.get(expression)) is not None:
            return found
        if isinstance(expression, OpCall) and expression.meta.numel() and not _is_move(expression):
            found = computed(expression, (yield self._inputs(expression)))
        else:  # The strides must be the real tensor's, since they decide how a product or a sum is rounded.
            out = torch.empty_like(expression.meta, device="cpu")
            found = yield self._filled(expression, whole(out.shape), out)
        self._kept.add(expression, found)
        return found

    def _inputs(self, call: OpCall) -> Step:
        """Computes a call's inputs, the deepest first, so that the others do not wait in memory during its chain."""
        inputs = {}
        for each in sorted(inputs_of(call), key=depth_of, reverse=True):
            if not needs_values(call):
                inputs[each] = torch.empty_like(each.meta, device="cpu")
            else:
                inputs[each] = yield self._whole(each)
        return inputs


def computed(call: OpCall, inputs: dict[Expression, torch.Tensor]) -> torch.Tensor:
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


def _is_move(expression: Expression) -> bool:
    """Returns whether a box of the result can be read as boxes of the inputs."""
    return isinstance(expression, OpCall) and is_move(expression) and keeps_boxes(expression)
