"""Fills a box of a deferred tensor, straight from the files where that can be done, and else by computing it whole."""

import collections
import functools
from collections.abc import Callable, Container, Generator, Iterable, Mapping, Sequence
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
_FEW, _SMALL = 4, 64 << 20
"""Results wait for a later box only while they are so few, or have so many bytes in all."""
Step: TypeAlias = Generator["Step", Any, Any]
"""Work that yields each step that it needs, and is sent that step's result."""


class LazyPart(NamedTuple):
    expression: Expression
    region: Region
    path: Path
    work: "SharedWork"

    def reads(self, out: torch.Tensor, limits: ReadLimits) -> Iterable[Read]:
        """Computes at once what must be computed, so that few such tensors are in memory, and returns the rest."""
        evaluation = _Evaluation(self.expression, self.work, limits)
        reads: list[Read] = []
        try:
            for box, place in boxes_in(self.region):
                run_step(evaluation.fill(self.expression, box, out[slices(place)], reads))
                self.work.end_box(self.expression)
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


def _count_uses(roots: Sequence[Expression]) -> tuple[collections.Counter[Expression], set[Expression]]:
    """Returns how many users each expression has, and the expressions that may be needed more than once."""
    uses = collections.Counter(roots)
    shared = {each for each, count in uses.items() if count > 1}
    for user in reversed(all_within(roots)):
        # A move has no result to keep, so each of its users reaches through to its inputs.
        is_repeated = user in shared and _is_move(user)
        for each in inputs_of(user):
            uses[each] += 1
            if is_repeated or uses[each] > 1:
                shared.add(each)
    return uses, shared


class SharedWork:
    """The results that some wanted boxes need more than once. Each is dropped when its last user is done."""

    def __init__(self, roots: Sequence[Expression], live: Mapping[Expression, torch.Tensor]) -> None:
        """`roots` has the expression of each box, and `live` the tensor that each one from `defer` stands for."""
        self._uses_left, self._shared = _count_uses(roots)
        self.live = {each: live[each] for each in self._uses_left if each in live}
        self._results: collections.OrderedDict[Expression, torch.Tensor] = collections.OrderedDict()
        """The least recently used comes first."""
        self._size = 0
        self._done: set[Expression] = set()
        """The expressions that no longer count as users of their inputs."""

    def keep_apart_from(self, overwritten: Container[torch.UntypedStorage]) -> None:
        """Takes a copy of each live tensor whose memory is about to be overwritten."""
        self.live = {each: t.clone() if t.untyped_storage() in overwritten else t for each, t in self.live.items()}

    def find(self, expression: Expression) -> torch.Tensor | None:
        """Returns the result, if it is kept. One that was dropped to save memory becomes a user of its inputs again."""
        if expression in self._results:
            self._results.move_to_end(expression)
            return self._results[expression]
        needed = [expression]
        while needed:
            if (user := needed.pop()) in self._done and user not in self._results:
                self._done.remove(user)
                self._uses_left.update(inputs := inputs_of(user))
                needed += inputs
        return None

    def add(self, expression: Expression, result: torch.Tensor) -> None:
        if expression in self._shared:
            self._results[expression] = result
            self._size += result.nbytes
        self._release(self._finish(expression))

    def end_box(self, root: Expression) -> None:
        self._release([root])
        self.trim(lambda: ())

    def trim(self, find_spared: Callable[[], Container[Expression]]) -> None:
        """Drops the least recently used results while there are too many."""
        if self._has_too_many():
            spared = find_spared()
            for each in [each for each in self._results if each not in spared]:
                if self._has_too_many():
                    self._drop(each)

    def _has_too_many(self) -> bool:
        return len(self._results) > _FEW and self._size > _SMALL

    def _finish(self, user: Expression) -> list[Expression]:
        """Returns the inputs that it has stopped using."""
        if user in self._done:
            return []
        self._done.add(user)
        return inputs_of(user)

    def _release(self, used: list[Expression]) -> None:
        while used:
            self._uses_left[each := used.pop()] -= 1
            if self._uses_left[each] <= 0:
                self._drop(each)
                used += self._finish(each)

    def _drop(self, expression: Expression) -> None:
        if expression in self._results:
            self._size -= self._results.pop(expression).nbytes


class _Evaluation:
    def __init__(self, root: Expression, work: SharedWork, limits: ReadLimits) -> None:
        self._root, self._work, self._limits = root, work, limits

    @functools.cached_property
    def _repeated(self) -> set[Expression]:
        """What the root itself needs more than once. To compute that anew could take exponential time."""
        return _count_uses([self._root])[1]

    def fill(self, expression: Expression, box: Box, out: torch.Tensor, reads: list[Read]) -> Step:
        """Computes into `out` what must be computed, and adds the reads for the rest. `out` may have another dtype."""
        if 0 in box_shape(box):
            return
        if (result := self._work.find(expression)) is not None:
            out.copy_(result[slices(box)])
        elif isinstance(expression, Stored):
            wanted = Wanted(expression.array, as_region(box), box_shape(box), out.device, expression.path)
            for part in expression.source.locate([wanted])[0]:
                reads += part.reads(out, self._limits)
        elif isinstance(expression, LiveLeaf):
            out.copy_(self._work.live[expression][slices(box)])
        elif not (isinstance(expression, OpCall) and _is_move(expression)):
            out.copy_((yield self._whole(expression))[slices(box)])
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
        if (found := self._work.find(expression)) is not None:
            return found
        if isinstance(expression, OpCall) and expression.meta.numel() and not _is_move(expression):
            found = computed(expression, (yield self._inputs(expression)))
        else:  # The strides must be the real tensor's, since they decide how a product or a sum is rounded.
            out = torch.empty_like(expression.meta, device="cpu")
            found = yield self._filled(expression, whole(out.shape), out)
        self._work.add(expression, found)
        self._work.trim(lambda: self._repeated)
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
