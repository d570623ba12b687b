"""Which cuts of the ranks' arrays a receiver needs for the boxes that it wants, and what it then does with them.

It knows nothing of who holds an array, or of what carries the bytes. A *pull* is one such cut, with its place in the
receiver's memory. Pulls come in *waves*: a wave's scratch tensors are freed before the next one begins.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import attrs
import torch

from fmesh._formats.lazy.deferred import Expression, Given, HeldLeaf, OpCall, all_within, inputs_of
from fmesh._formats.lazy.evaluation import Step, cannot_compute, computed, needs_values, run_step
from fmesh._formats.lazy.moves import (
    Cut,
    View,
    as_cut,
    converts_at_most_once,
    cut_out,
    cut_shape,
    is_move,
    moves_of,
)
from fmesh._formats.streaming import cut_into_slabs
from fmesh._sharding.boxes import Region, Shape, box_shape, boxes_in, moved_into, relative, whole
from fmesh._tree.traversal import Path


class Spot(NamedTuple):
    """A view of one of the receiver's tensors. Those that it wants are numbered first, and then its scratch tensors."""

    tensor: int
    dtype: torch.dtype
    views: tuple[View, ...] = ()

    def then(self, view: View) -> "Spot":
        return Spot(self.tensor, self.dtype, (*self.views, view))

    def among(self, tensors: Mapping[int, torch.Tensor]) -> torch.Tensor:
        return functools.reduce(lambda tensor, view: view(tensor), self.views, tensors[self.tensor])


class Pull(NamedTuple):
    array: int
    cut: Cut
    spot: Spot


class Paste(NamedTuple):
    source: Spot
    target: Spot


class Compute(NamedTuple):
    call: OpCall
    inputs: Mapping[Expression, int]
    """The number of the tensor for each input whose values the call needs."""
    result: int
    purpose: int
    """The number of the wanted tensor that first needs it."""


class Scratch(NamedTuple):
    meta: torch.Tensor
    is_for_computing: bool
    """Whether an operation takes it, so that it lies on the CPU."""


@attrs.define(eq=False)
class Wave:
    scratch: dict[int, Scratch] = attrs.Factory(dict)
    given: dict[int, torch.Tensor] = attrs.Factory(dict)
    """The constants of the recipes, which every rank has."""
    pulls: list[Pull] = attrs.Factory(list)
    actions: list[Paste | Compute] = attrs.Factory(list)
    """What the receiver does, in order, once the pulls have arrived."""

    def allocate(self, device: torch.device) -> dict[int, torch.Tensor]:
        return self.given | {
            number: torch.empty_like(meta, device="cpu" if is_for_computing else device)
            for number, (meta, is_for_computing) in self.scratch.items()
        }

    def finish(self, tensors: dict[int, torch.Tensor], paths: Sequence[Path]) -> None:
        """Carries out the actions, and drops each of the tensors after its last use."""
        uses = collections.Counter([number for action in self.actions for number in _used_by(action)])
        for action in self.actions:
            if isinstance(action, Paste):
                action.target.among(tensors).copy_(action.source.among(tensors))
            else:
                tensors[action.result] = _result_of(action, tensors, paths[action.purpose])
            for number in _used_by(action):
                uses[number] -= 1
                if not uses[number]:
                    del tensors[number]


def _used_by(action: Paste | Compute) -> Iterable[int]:
    return (action.source.tensor, action.target.tensor) if isinstance(action, Paste) else action.inputs.values()


def _result_of(action: Compute, tensors: Mapping[int, torch.Tensor], path: Path) -> torch.Tensor:
    inputs = {each: tensors[number] for each, number in action.inputs.items()}
    blanks = {each: torch.empty_like(each.meta, device="cpu") for each in inputs_of(action.call) if each not in inputs}
    try:
        return computed(action.call, inputs | blanks)
    except Exception as error:
        raise cannot_compute(path, error) from error


class WantedCuts(NamedTuple):
    """A region of an expression's result, for one tensor of the receiver's."""

    expression: Expression
    region: Region
    dtype: torch.dtype


def plan_waves(wanted: Sequence[WantedCuts], most: int) -> list[Wave]:
    """A wave ends once it has `most` bytes of scratch, unless the next tensor is cut from what it has computed."""
    planners: list[_WavePlanner] = []
    calls_of = [
        [each for each in all_within([expression]) if isinstance(each, OpCall) and not is_move(each)]
        for expression, _, _ in wanted
    ]
    # The tensors that are cut from one computed result come in a row, so that one wave serves them all.
    groups: dict[Expression | int, list[int]] = {}
    for number, calls in enumerate(calls_of):
        groups.setdefault(calls[-1] if calls else number, []).append(number)
    for number in itertools.chain.from_iterable(groups.values()):
        (expression, region, dtype), calls = wanted[number], calls_of[number]
        for box, place in boxes_in(region):
            if 0 in box_shape(box):
                continue
            for slab in [box] if calls else cut_into_slabs(box, max(most // dtype.itemsize, 1)):
                if not planners or (planners[-1].size >= most and not planners[-1].has_computed(calls)):
                    planners.append(_WavePlanner(len(wanted)))
                view = functools.partial(cut_out, as_cut(moved_into(relative(slab, box), place)))
                planners[-1].purpose = number
                run_step(planners[-1].fill(expression, as_cut(slab), Spot(number, dtype, (view,))))
    return [each.wave for each in planners]


class _WavePlanner:
    def __init__(self, first_number: int) -> None:
        self.wave, self.size, self.purpose = Wave(), 0, 0
        self._next_number = first_number
        self._wholes: dict[Expression, int] = {}
        self._pulled: dict[tuple[int, Cut, torch.dtype], Spot] = {}

    def has_computed(self, calls: Sequence[Expression]) -> bool:
        return bool(calls) and all(each in self._wholes for each in calls)

    def fill(self, expression: Expression, cut: Cut, spot: Spot) -> Step:
        if isinstance(expression, HeldLeaf):
            if (first := self._pulled.setdefault((expression.number, cut, spot.dtype), spot)) is spot:
                self.wave.pulls.append(Pull(expression.number, cut, spot))
            else:
                self.wave.actions.append(Paste(first, spot))
        elif not (isinstance(expression, OpCall) and is_move(expression)):
            result = Spot((yield self._whole(expression)), expression.meta.dtype)
            self.wave.actions.append(Paste(result.then(functools.partial(cut_out, cut)), spot))
        else:
            found, target = moves_of(expression, cut), spot
            is_direct = converts_at_most_once(expression, found, spot.dtype)
            if found.through is not None or not is_direct:
                shape = cut_shape(cut) if found.through is None else found.through
                target = self._between(shape, spot.dtype if is_direct else expression.meta.dtype)
            for move in found.moves:
                yield self.fill(move.input, move.cut, target.then(move.place))
            if target is not spot:
                self.wave.actions.append(Paste(target.then(found.arrange), spot))

    def _new_tensor(self, meta: torch.Tensor) -> int:
        self.size += meta.nbytes
        self._next_number += 1
        return self._next_number - 1

    def _between(self, shape: Shape, dtype: torch.dtype) -> Spot:
        number = self._new_tensor(meta := torch.empty(shape, dtype=dtype, device="meta"))
        self.wave.scratch[number] = Scratch(meta, is_for_computing=False)
        return Spot(number, dtype)

    def _whole(self, expression: Expression) -> Step:
        if expression in self._wholes:
            return self._wholes[expression]
        meta = expression.meta
        number = self._wholes[expression] = self._new_tensor(meta)
        if isinstance(expression, Given):
            self.wave.given[number] = expression.tensor
        elif isinstance(expression, OpCall) and meta.numel() and not is_move(expression):
            inputs = {}
            for each in inputs_of(expression) if needs_values(expression) else ():
                inputs[each] = yield self._whole(each)
            self.wave.actions.append(Compute(expression, inputs, number, self.purpose))
        else:  # The strides must be the real tensor's, since they decide how a product or a sum is rounded.
            self.wave.scratch[number] = Scratch(meta, is_for_computing=True)
            if meta.numel():
                yield self.fill(expression, as_cut(whole(meta.shape)), Spot(number, meta.dtype))
        return number
