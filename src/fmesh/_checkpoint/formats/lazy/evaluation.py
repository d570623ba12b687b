"""Fills a box of a deferred tensor: through moves straight from the files, and otherwise by computing it whole."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch

from fmesh._checkpoint.formats.filling import run_reads
from fmesh._checkpoint.formats.lazy.expressions import (
    Call,
    Expression,
    Given,
    Stored,
    all_within,
    inputs_of,
    map_arguments,
)
from fmesh._checkpoint.formats.lazy.moves import Move, moves_of
from fmesh._checkpoint.formats.source import Read
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._sharding.boxes import Box, Region, as_region, box_shape, boxes_in, slices, whole
from fmesh._state.plan import Wanted
from fmesh._storage.interface import ReadLimits
from fmesh._torch.dispatch import RESHAPES
from fmesh._tree.traversal import Path

aten = torch.ops.aten
_NEED_NO_VALUES = {aten.new_zeros, aten.new_ones, aten.new_full, aten.zeros_like, aten.ones_like, aten.full_like}


LastComputed: TypeAlias = dict[Expression, torch.Tensor]
"""At most one result, which goes when the next is computed. The slices of one tensor usually come in a row."""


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
                reads += evaluation.reads(self.expression, box, out[slices(place)])
        except CheckpointError:
            raise
        except Exception as error:
            text = f"cannot compute {name_path(self.path)}: {type(error).__name__}: {error}"
            raise CheckpointError(text, path=self.path) from error
        return reads


def _converts_at_most_once(call: Call, moves: Iterable[Move], out: torch.Tensor) -> bool:
    return out.dtype == call.meta.dtype or all(move.input.meta.dtype == call.meta.dtype for move in moves)


class _Evaluation:
    def __init__(self, root: Expression, limits: ReadLimits, last: LastComputed) -> None:
        self._root, self._limits, self._last = root, limits, last
        self._uses: collections.Counter[Expression] | None = None
        self._kept: dict[Expression, torch.Tensor] = {}

    def reads(self, expression: Expression, box: Box, out: torch.Tensor) -> Iterator[Read]:
        """Computes into `out` what must be computed, and gives the reads for the rest. `out` may have another dtype."""
        if 0 in box_shape(box):
            return
        if isinstance(expression, Stored):
            wanted = Wanted(expression.array, as_region(box), box_shape(box), out.device, expression.path)
            for part in expression.source.locate([wanted])[0]:
                yield from part.reads(out, self._limits)
        elif isinstance(expression, Given) or (moves := moves_of(expression, box)) is None:
            if expression not in self._last:
                self._last.clear()
                computed = self._whole(expression)
                self._last.clear()
                self._last[expression] = computed
            out.copy_(self._last[expression][slices(box)])
        elif _converts_at_most_once(expression, moves, out):
            for move in moves:
                yield from self.reads(move.input, move.box, move.place(out))
        else:  # Two conversions in a row may round twice.
            out.copy_(self._filled(expression, box, torch.empty(out.shape, dtype=expression.meta.dtype, device="cpu")))

    def _filled(self, expression: Expression, box: Box, out: torch.Tensor) -> torch.Tensor:
        run_reads(list(self.reads(expression, box, out)), self._limits)
        return out

    def _whole(self, expression: Expression) -> torch.Tensor:
        if isinstance(expression, Given):
            return expression.tensor
        if (found := self._kept.get(expression)) is not None:
            return found
        box = whole(expression.meta.shape)
        if isinstance(expression, Call) and expression.meta.numel() and moves_of(expression, box) is None:
            found = self._computed(expression)
        else:  # In the real tensor's memory order, which decides how a product or a sum is rounded.
            found = self._filled(expression, box, torch.empty_like(expression.meta, device="cpu"))
        if self._uses is None:
            self._uses = collections.Counter(each for user in all_within([self._root]) for each in inputs_of(user))
        if self._uses[expression] > 1:
            self._kept[expression] = found
        return found

    def _computed(self, call: Call) -> torch.Tensor:
        def real(value: Any) -> Any:
            if not isinstance(value, Expression):
                return value
            needs_none = call.op.overloadpacket in _NEED_NO_VALUES
            return torch.empty_like(value.meta, device="cpu") if needs_none else self._whole(value)

        args, kwargs = map_arguments(real, call.args, call.kwargs)
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            result = (torch.reshape if call.op in RESHAPES else call.op)(*args, **kwargs)
        found: torch.Tensor = result if call.output is None else result[call.output]
        if (found.shape, found.dtype) != (call.meta.shape, call.meta.dtype):
            raise ValueError(
                f"{call.op} gave {found.dtype} {tuple(found.shape)}, and not what it gave on the meta device"
            )
        return found
