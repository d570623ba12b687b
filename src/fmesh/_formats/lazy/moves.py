"""A *move* is an operation that only rearranges elements, so a part of its result is made of parts of its inputs."""

import bisect
import collections
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import torch

from fmesh._formats.lazy.deferred import Expression, Given, OpCall
from fmesh._sharding.boxes import Box, Shape, outside_of, row_major_stride, whole
from fmesh._torch.dispatch import CAST, RESHAPES, by_name

aten = torch.ops.aten
INDEXING = (aten.index.Tensor, aten.index_select.default)
Cut: TypeAlias = tuple[range, ...]
"""A part of a tensor: the indices along each dim, ascending. Unlike a box it may have steps. None is empty."""
View: TypeAlias = Callable[[torch.Tensor], torch.Tensor]


def as_cut(box: Box) -> Cut:
    return tuple([range(*span) for span in box])


def bounds_of(cut: Cut) -> Box:
    return tuple([(indices[0], indices[-1] + 1) for indices in cut])


def cut_shape(cut: Cut) -> Shape:
    return tuple(map(len, cut))


def cut_out(cut: Cut, tensor: torch.Tensor) -> torch.Tensor:
    return tensor[tuple([slice(indices.start, indices.stop, indices.step) for indices in cut])]


def shifted(indices: range, offset: int) -> range:
    return range(indices.start + offset, indices.stop + offset, indices.step)


def places_within(indices: range, start: int, stop: int) -> tuple[int, int]:
    """Returns the span of the places in `indices` whose values lie from `start` up to `stop`."""
    return bisect.bisect_left(indices, start), bisect.bisect_left(indices, stop)


def unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class Move(NamedTuple):
    """A cut of an operation's input, and its place in the result."""

    input: Expression
    cut: Cut
    place: View = unchanged
    """A function that takes the tensor for the result's cut, and returns the view of it that `cut` fills."""


class Moves(NamedTuple):
    """All that makes up a cut of an operation's result."""

    moves: Sequence[Move]
    through: Shape | None = None
    """If not None, the moves fill a row-major tensor of this shape, which is then broadcast to the result's cut."""
    arrange: View = unchanged
    """What is done to that tensor before it is broadcast."""


def is_move(expression: Expression) -> bool:
    """Returns whether the elements come straight from the inputs. An empty result has no cut, so it is no move."""
    if not (isinstance(expression, OpCall) and expression.op in _RULES and expression.meta.numel()):
        return False
    rule = _RULES[expression.op]
    if rule is _indexed:
        return _known_index(_arguments(expression)) is not None
    return rule is not _rolled or bool(_arguments(expression)["dims"] and expression.meta.ndim)


def is_index(expression: Expression) -> TypeGuard[Given]:
    """Returns whether an expression is a given vector of integers, whose values may say where elements go."""
    meta = expression.meta
    return isinstance(expression, Given) and meta.ndim == 1 and meta.dtype in (torch.int64, torch.int32)


def keeps_boxes(call: OpCall) -> bool:
    """Returns whether a move makes each box of its result from one box of each input, as a read from files needs."""
    rule, given = _RULES[call.op], _arguments(call)
    if rule is _reshaped:
        before, after = ([size for size in each.meta.shape if size != 1] for each in (given["self"], call))
        return before == after
    return given["step"] == 1 if rule is _sliced else rule in (_same, _permuted, _split, _selected, _joined, _stacked)


def moves_of(call: OpCall, cut: Cut) -> Moves:
    """Returns the inputs' cuts for a cut of a move's result. Their dtypes may differ from the result's."""
    return _RULES[call.op](call, _arguments(call), cut)


def converts_at_most_once(call: OpCall, found: Moves, dtype: torch.dtype) -> bool:
    """Returns whether the inputs may go straight into a tensor of `dtype`. Two conversions in a row may round twice."""
    return dtype == call.meta.dtype or all(move.input.meta.dtype == call.meta.dtype for move in found.moves)


def _arguments(call: OpCall) -> dict[str, Any]:
    return by_name(call.op, call.args, dict(call.kwargs))


def _with(cut: Cut, dim: int, indices: range) -> Cut:
    return (*cut[:dim], indices, *cut[dim + 1 :])


def _same(call: OpCall, given: dict[str, Any], cut: Cut) -> Moves:
    return Moves([Move(given["self"], cut)])


def _permuted(call: OpCall, given: dict[str, Any], cut: Cut) -> Moves:
    dims = list(range(len(cut)))
    if "dims" in given:
        dims = [dim % len(cut) for dim in given["dims"]]
    elif len(cut) > 1:
        first, second = given.get("dim0", 0), given.get("dim1", 1)
        dims[first], dims[second] = dims[second], dims[first]
    inverse = [dims.index(dim) for dim in range(len(cut))]
    return Moves([Move(given["self"], tuple([cut[dim] for dim in inverse]), lambda out: out.permute(inverse))])


def _dim_groups(before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Pairs the shortest runs of dims, before a reshape and after it, that hold the same elements."""
    old = new = 0
    while old < len(before) or new < len(after):
        old_start, new_start = old, new
        if old < len(before) and before[old] == 1:
            old += 1
        elif new < len(after) and after[new] == 1:
            new += 1
        else:
            old, new = old + 1, new + 1
            while surplus := math.prod(before[old_start:old]) - math.prod(after[new_start:new]):
                old, new = (old, new + 1) if surplus > 0 else (old + 1, new)
        yield slice(old_start, old), slice(new_start, new)


def _flat_runs(shape: Sequence[int], cut: Cut) -> list[range]:
    """Returns the row-major numbers of a cut's elements, in as few ranges as whole dims allow."""
    dims = list(zip(cut, row_major_stride(shape), strict=True))
    first = sum([indices[0] * stride for indices, stride in dims])
    loops = [(len(indices), indices.step * stride) for indices, stride in dims if len(indices) > 1]
    count, step = loops.pop() if loops else (1, 1)
    while loops and loops[-1][1] == count * step:
        count *= loops.pop()[0]
    starts = (first + sum(offsets) for offsets in itertools.product(*[range(0, n * by, by) for n, by in loops]))
    return [range(start, start + count * step, step) for start in starts]


def _cuts_of(shape: Sequence[int], run: range) -> list[Cut]:
    """Returns cuts that hold, one after another, the elements with these row-major numbers."""
    if not shape:
        return [()]
    row, found = math.prod(shape[1:]), list[Cut]()
    while run:
        number, first = divmod(run[0], row)
        within = range(first, row, run.step)[: len(run)]
        inner, rows = _cuts_of(shape[1:], within), range(number, number + 1)
        if run.step % row == 0:
            rows = range(number, run[-1] // row + 1, run.step // row)
        elif row % run.step == 0 and first < run.step and len(inner) == 1:
            rows = range(number, number + len(run) // len(within))
        found += [(rows, *each) for each in inner]
        run = run[len(rows) * len(within) :]
    return found


def _reshaped(call: OpCall, given: dict[str, Any], cut: Cut) -> Moves:
    """Sees the result's cut with one dim for each group of dims, along which the input's cuts lie end to end."""
    before, after = given["self"].meta.shape, call.meta.shape
    sizes, choices, merges_dims = [], [], False
    for old, new in _dim_groups(before, after):
        cuts = [each for run in _flat_runs(after[new], cut[new]) for each in _cuts_of(before[old], run)]
        stops = list(itertools.accumulate([math.prod(cut_shape(each)) for each in cuts], initial=0))
        sizes.append(stops[-1])
        choices.append(list(zip(cuts, itertools.starmap(slice, itertools.pairwise(stops)), strict=True)))
        merges_dims |= sum([len(indices) > 1 for indices in cut[new]]) > 1

    def place(spans: tuple[slice, ...], shape: Shape, out: torch.Tensor) -> torch.Tensor:
        return out.view(sizes)[spans].view(shape)

    moves = []
    for chosen in itertools.product(*choices):
        inner = tuple([indices for part, _ in chosen for indices in part])
        spans = tuple([span for _, span in chosen])
        moves.append(Move(given["self"], inner, functools.partial(place, spans, cut_shape(inner))))
    # A view can split the dims of any tensor, but merge only those of a row-major one.
    return Moves(moves, cut_shape(cut) if merges_dims else None)


def _expanded(call: OpCall, given: dict[str, Any], cut: Cut) -> Moves:
    before = given["self"].meta.shape
    kept = zip(before, cut[len(cut) - len(before) :], strict=True)
    inner = tuple([range(1) if size == 1 else indices for size, indices in kept])
    return Moves([Move(given["self"], inner)], None if cut_shape(inner) == cut_shape(cut) else cut_shape(inner))


def _sliced(call: OpCall, given: dict[str, Any], cut: Cut) -> Moves:
    dim = given["dim"] % len(cut)
    taken = range(given["self"].meta.shape[dim])[given["start"] : given["end"] : given["step"]]
    return Moves([Move(given["self"], _with(cut, dim, taken[cut[dim].start : cut[dim].stop : cut[dim].step]))])


def _split(call: OpCall, given: dict[str, Any], cut: Cut) -> Moves:
    number, dim = call.output or 0, given["dim"] % len(cut)
    offset = given["split_size"] * number
    return Moves([Move(given["self"], _with(cut, dim, shifted(cut[dim], offset)))])


def _selected(call: OpCall, given: dict[str, Any], cut: Cut) -> Moves:
    dim = given["dim"] % (len(cut) + 1)
    index = given.get("index", call.output) % given["self"].meta.shape[dim]
    inner = (*cut[:dim], range(index, index + 1), *cut[dim:])
    return Moves([Move(given["self"], inner, lambda out: out.unsqueeze(dim))])


_starts: weakref.WeakKeyDictionary[OpCall, list[int]] = weakref.WeakKeyDictionary()
"""Where each input of a `cat` starts in its result, and where the last one ends."""


def _joined(call: OpCall, given: dict[str, Any], cut: Cut) -> Moves:
    dim, parts, moves = given["dim"] % len(cut), given["tensors"], []
    if (starts := _starts.get(call)) is None:
        sizes = [each.meta.shape[dim] if each.meta.numel() else 0 for each in parts]
        starts = _starts[call] = list(itertools.accumulate(sizes, initial=0))
    for at in range(bisect.bisect_right(starts, cut[dim][0]) - 1, bisect.bisect_right(starts, cut[dim][-1])):
        part, start = parts[at], starts[at]
        first, last = places_within(cut[dim], start, starts[at + 1])
        if first < last:
            place = functools.partial(torch.narrow, dim=dim, start=first, length=last - first)
            moves.append(Move(part, _with(cut, dim, shifted(cut[dim][first:last], -start)), place))
    return Moves(moves)


def _stacked(call: OpCall, given: dict[str, Any], cut: Cut) -> Moves:
    dim = given["dim"] % len(cut)
    inner, parts = (*cut[:dim], *cut[dim + 1 :]), enumerate([given["tensors"][index] for index in cut[dim]])
    return Moves([Move(part, inner, functools.partial(torch.select, dim=dim, index=at)) for at, part in parts])


def _runs_of(indices: Sequence[int]) -> list[tuple[range, range]]:
    """Divides indices into ascending ranges, and pairs each with its places among them."""
    found, start = [], 0
    while start < len(indices):
        stop, step = start + 1, max(indices[start + 1] - indices[start], 1) if start + 1 < len(indices) else 1
        while stop < len(indices) and indices[stop] - indices[stop - 1] == step:
            stop += 1
        found.append((range(indices[start], indices[stop - 1] + 1, step), range(start, stop)))
        start = stop
    return found


def _gathered(source: Expression, cut: Cut, indices: Mapping[int, Sequence[int]]) -> Moves:
    """`indices` has, for some dims, the input's index for each index of the cut. The input may lack leading dims."""
    runs = [_runs_of(indices[dim]) if dim in indices else [(own, range(len(own)))] for dim, own in enumerate(cut)]
    added = len(cut) - source.meta.ndim

    def place(places: Cut, out: torch.Tensor) -> torch.Tensor:
        return cut_out(places, out)[(0,) * added]

    pairs = [([run for run, _ in chosen], [places for _, places in chosen]) for chosen in itertools.product(*runs)]
    return Moves([Move(source, tuple(own[added:]), functools.partial(place, tuple(places))) for own, places in pairs])


def _known_index(given: dict[str, Any]) -> tuple[int, torch.Tensor] | None:
    """Returns the dim and the values of an index, unless there are several, or computing it would be an error."""
    pairs = enumerate(given["indices"]) if "indices" in given else [(given["dim"], given["index"])]
    found, shape = [(dim, index) for dim, index in pairs if index is not None], given["self"].meta.shape
    if len(found) != 1 or not shape or not is_index(index := found[0][1]):
        return None
    dim = found[0][0] % len(shape)
    lowest = -shape[dim] if "indices" in given else 0
    return (dim, index.tensor) if lowest <= index.tensor.min() and index.tensor.max() < shape[dim] else None


def _indexed(call: OpCall, given: dict[str, Any], cut: Cut) -> Moves:
    if (found := _known_index(given)) is None:
        raise TypeError(f"this {call.op} is no move.")
    dim, index = found
    return _gathered(given["self"], cut, {dim: (cut_out((cut[dim],), index) % given["self"].meta.shape[dim]).tolist()})


def _rolled(call: OpCall, given: dict[str, Any], cut: Cut) -> Moves:
    shifts = collections.Counter[int]()
    for dim, shift in zip(given["dims"], given["shifts"], strict=True):
        shifts[dim % len(cut)] += shift
    shape = call.meta.shape
    return _gathered(given["self"], cut, {d: [(at - by) % shape[d] for at in cut[d]] for d, by in shifts.items()})


def _tiled(call: OpCall, given: dict[str, Any], cut: Cut) -> Moves:
    counts = enumerate(given["repeats"])
    sizes = {dim: call.meta.shape[dim] // count for dim, count in counts if count > 1}
    return _gathered(given["self"], cut, {dim: [at % size for at in cut[dim]] for dim, size in sizes.items()})


def _flipped(call: OpCall, given: dict[str, Any], cut: Cut) -> Moves:
    dims = [dim % len(cut) for dim in given["dims"] if cut]
    for dim in dims:
        size = call.meta.shape[dim]
        cut = _with(cut, dim, range(size - 1 - cut[dim][-1], size - cut[dim][0], cut[dim].step))
    return Moves([Move(given["self"], cut)], cut_shape(cut), lambda tensor: tensor.flip(dims))


def _padded(call: OpCall, given: dict[str, Any], cut: Cut) -> Moves:
    """A pad may be negative. The padding is a given scalar, which is broadcast to its places."""
    before = [0] * (len(cut) - len(given["pad"]) // 2) + list(given["pad"][::2][::-1])
    dims = list(zip(cut, before, given["self"].meta.shape, strict=True))
    inside = tuple([places_within(indices, start, start + size) for indices, start, size in dims])
    inner = tuple([shifted(own[low:high], -start) for (own, start, _), (low, high) in zip(dims, inside, strict=True)])
    value = torch.full((), given["value"], dtype=call.meta.dtype, device="cpu")
    padding = Given(value.to("meta"), value)
    if not all(inner):
        return Moves([Move(padding, ())])
    blanks = outside_of(whole(cut_shape(cut)), inside)
    moves = [Move(padding, (), functools.partial(cut_out, as_cut(box))) for box in blanks]
    return Moves([*moves, Move(given["self"], inner, functools.partial(cut_out, as_cut(inside)))])


_RULES = {
    **dict.fromkeys([aten.alias.default, aten.detach.default, aten.clone.default, CAST], _same),
    **dict.fromkeys([aten.permute.default, aten.transpose.int, aten.t.default], _permuted),
    **dict.fromkeys(
        [*RESHAPES, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims], _reshaped
    ),
    aten.expand.default: _expanded,
    aten.slice.Tensor: _sliced,
    aten.split.Tensor: _split,
    **dict.fromkeys([aten.select.int, aten.unbind.int], _selected),
    aten.cat.default: _joined,
    aten.stack.default: _stacked,
    **dict.fromkeys(INDEXING, _indexed),
    aten.roll.default: _rolled,
    aten.repeat.default: _tiled,
    aten.flip.default: _flipped,
    aten.constant_pad_nd.default: _padded,
}
