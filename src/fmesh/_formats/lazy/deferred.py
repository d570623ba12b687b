"""Tensors that have not been read. Each operation on one runs on meta tensors, and is recorded as an expression."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Protocol, TypeAlias

import attrs
import torch

from fmesh._core.errors import CheckpointError
from fmesh._formats.source import Source
from fmesh._outline.nodes import ArrayNode
from fmesh._torch import dispatch
from fmesh._tree.containers import entries, saved_kind_of
from fmesh._tree.traversal import MAX_DEPTH, Path

aten = torch.ops.aten
_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.isin, aten.bucketize, aten.searchsorted}
_TO_READ = "To read it, call fmesh.load on it or on its tree."


@attrs.frozen(eq=False)
class Stored:
    meta: torch.Tensor
    source: Source
    array: ArrayNode
    path: Path


@attrs.frozen(eq=False)
class Given:
    """A real tensor that an operation was given."""

    meta: torch.Tensor
    tensor: torch.Tensor


@attrs.frozen(eq=False)
class LiveLeaf:
    """A tensor in a tree that was passed to `defer`. Each use looks it up again."""

    meta: torch.Tensor
    origin: "Origin"
    path: Path


class Origin(Protocol):
    """A tree that was passed to `defer`."""

    number: int
    """Its place among all such trees of this process."""

    def leaves_now(self, used: object) -> Mapping[Path, Any]: ...


@attrs.frozen(eq=False)
class HeldLeaf:
    """An array that some ranks hold, by its number in the union of their trees."""

    meta: torch.Tensor
    number: int


@attrs.frozen(eq=False)
class OpCall:
    meta: torch.Tensor
    op: Any
    args: tuple[Any, ...]
    """The arguments, with an expression in the place of each tensor. The same holds for `kwargs`."""
    kwargs: Mapping[str, Any]
    output: int | None
    """The number of the result that this stands for, if the operation has several."""
    default_dtype: torch.dtype
    """torch's default dtype when the call was made."""
    depth: int
    """The number of calls in the longest chain that ends with this one."""


Expression: TypeAlias = Stored | Given | LiveLeaf | HeldLeaf | OpCall
"""The way in which a deferred tensor comes about. Its `meta` tensor stands for the result."""


def map_arguments(f: Callable[[Any], Any], args: Iterable[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """Applies `f` to each argument of an operation, and to each item of one that is a list. None nests deeper."""

    def each(value: Any) -> Any:
        return [f(item) for item in value] if isinstance(value, list | tuple) else f(value)

    return tuple(map(each, args)), {name: each(value) for name, value in kwargs.items()}


def _flat_arguments(args: Iterable[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    found: list[Any] = []
    map_arguments(found.append, args, kwargs)
    return found


def inputs_of(expression: Expression) -> list[Expression]:
    if not isinstance(expression, OpCall):
        return []
    return [each for each in _flat_arguments(expression.args, expression.kwargs) if isinstance(each, Expression)]


def depth_of(value: object) -> int:
    return value.depth if isinstance(value, OpCall) else 0


def all_within(roots: Iterable[Expression]) -> list[Expression]:
    """Returns the roots and every expression that they are made from, each once and after its inputs."""
    found: dict[Expression, None] = {}
    stack = list(roots)
    while stack:
        if (expression := stack.pop()) not in found:
            found[expression] = None
            stack += inputs_of(expression)
    return sorted(found, key=depth_of)


def promoted_dtype(call: OpCall) -> torch.dtype | None:
    """Returns the floating dtype in which the call works on integers, if torch took that from its default dtype."""
    given = _flat_arguments(call.args, call.kwargs)
    tensors = [each.meta for each in given if isinstance(each, Expression)]
    if any(map(_is_inexact, tensors)) or any(isinstance(each, torch.dtype) for each in given):
        return None
    if _is_inexact(call.meta):
        return call.meta.dtype.to_real()
    compares_with_float = call.op.overloadpacket in _COMPARISONS and any(type(each) is float for each in given)
    return call.default_dtype if compares_with_float else None


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class Deferred(dispatch.DatalessTensor):
    expression: Expression
    why_not_stored = (
        f"a deferred tensor has no values yet. {_TO_READ} If it is from fmesh.defer, pass the live tensor itself, or "
        "what fmesh.reshard makes of the deferred one"
    )

    @classmethod
    def of(cls, expression: Expression) -> "Deferred":
        made = cls.like(expression.meta)
        made.expression = expression
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        _check_can_defer(func)
        # In inference mode an operation such as `reshape` arrives whole, and not as the simpler ones that make it.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        args, kwargs = map_arguments(_as_expression, args, kwargs)
        meta_args, meta_kwargs = map_arguments(lambda each: _on_meta(func, each), args, kwargs)
        try:
            result = func(*meta_args, **meta_kwargs)
        except NotImplementedError as error:
            raise _needs_values(func) from error
        depth = 1 + max(map(depth_of, _flat_arguments(args, kwargs)))

        def recorded(meta: torch.Tensor, output: int | None) -> Deferred:
            return cls.of(OpCall(meta, func, args, kwargs, output, torch.get_default_dtype(), depth))

        if isinstance(result, torch.Tensor):
            return recorded(result, None)
        if func is dispatch.LINALG_CHECK and dispatch.by_name(args[0].op, (), {}).get("check_errors") is False:
            args[0].kwargs["check_errors"] = True  # All the results of that call share these arguments.
        elif result is None:  # The operation only checks values, and would be lost.
            raise _needs_values(func)
        if func is aten.split_with_sizes.default:
            given = dispatch.by_name(func, args, kwargs)
            return list(map(cls.of, _as_slices(given["self"], result, given["dim"])))
        if not (isinstance(result, list | tuple) and all(isinstance(each, torch.Tensor) for each in result)):
            return result  # The operation asked for no more than a shape.
        return type(result)([recorded(each, number) for number, each in enumerate(result)])

    def split(self, split_size: Any, dim: int = 0) -> tuple[torch.Tensor, ...]:
        """Goes past torch's dispatcher, which gives each part of a subclass its own copy of a list of sizes."""
        metas = self.expression.meta.split(split_size, dim)
        return tuple(map(self.of, _as_slices(self.expression, metas, dim)))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<deferred {str(self.dtype).removeprefix('torch.')} tensor of shape {tuple(self.shape)}>"

    def __deepcopy__(self, memo: object) -> "Deferred":
        return self.of(self.expression)

    def __copy__(self) -> "Deferred":
        return self.of(self.expression)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":  # torch would change the shape here, and nothing would record it.
            _check_can_defer(aten.set_.source_Tensor)
        super().__setattr__(name, value)

    def tolist(self) -> NoReturn:
        raise _needs_values("tolist")

    def numpy(self, *, force: bool = False) -> NoReturn:
        raise _needs_values("numpy")

    def data_ptr(self) -> NoReturn:
        raise _needs_values("data_ptr")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise _needs_values("pickling")


def _as_slices(source: Expression, metas: Sequence[torch.Tensor], dim: int) -> list[OpCall]:
    """Records the parts of a split so that none refers to all the others' sizes, or to all the inputs of a `cat`."""
    dim, default_dtype = dim % source.meta.ndim, torch.get_default_dtype()
    inputs: list[Expression] = []
    if isinstance(source, OpCall) and source.op is aten.cat.default:
        given = dispatch.by_name(source.op, source.args, dict(source.kwargs))
        inputs = [each for each in given["tensors"] if each.meta.numel() and given["dim"] % source.meta.ndim == dim]
    starts = list(itertools.accumulate([each.meta.shape[dim] for each in inputs], initial=0))
    spans = itertools.pairwise(itertools.accumulate([meta.shape[dim] for meta in metas], initial=0))

    def call(meta: torch.Tensor, op: Any, *args: Any) -> OpCall:
        return OpCall(meta, op, args, {}, None, default_dtype, depth_of(source) + (op is aten.slice.Tensor))

    def sliced(meta: torch.Tensor, span: tuple[int, int]) -> OpCall:
        if not (inputs and meta.numel()):
            return call(meta, aten.slice.Tensor, source, dim, *span)
        first, last = bisect.bisect_right(starts, span[0]) - 1, bisect.bisect_left(starts, span[1])
        cover = source.meta.narrow(dim, starts[first], starts[last] - starts[first])
        joined = call(cover, aten.cat.default, inputs[first:last], dim)
        return call(meta, aten.slice.Tensor, joined, dim, *[end - starts[first] for end in span])

    return list(map(sliced, metas, spans))


def deferred_in(tree: object) -> Iterator[Deferred]:
    """Yields a tree's deferred tensors. It leaves a cycle or too great a depth for the scan to report."""
    seen: dict[int, object] = {}
    level = [tree]
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for node in level:
            if isinstance(node, Deferred):
                yield node
            elif id(node) not in seen and (kind := saved_kind_of(node)) is not None:
                seen[id(node)] = node
                below += entries(node, kind)[1]
        level = below


def _needs_values(what: object) -> CheckpointError:
    return CheckpointError(f"a deferred tensor has no values yet, but {what} needs them. {_TO_READ}")


def _check_can_defer(op: Any) -> None:
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise CheckpointError(
            f"a deferred tensor takes no part in random operations, since each rank would draw its own, but got {op}. "
            f"Draw a real tensor with a seeded generator, and use that. {_TO_READ}"
        )
    if dispatch.changes_its_arguments(op):
        raise CheckpointError(
            f"a deferred tensor takes no part in operations in place, but got {op}. Write `w = w + x` for `w += x`, "
            f"and fill a model with fmesh.restore_into. {_TO_READ}"
        )
    if torch.Tag.data_dependent_output in op.tags:
        raise _needs_values(op)
    if op.overloadpacket in (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter):
        raise _needs_values(f"{op}, which looks at memory,")


def _as_expression(value: Any) -> Any:
    if isinstance(value, Deferred):
        return value.expression
    if not isinstance(value, torch.Tensor):
        return torch.device("cpu") if isinstance(value, torch.device) else value  # A restore chooses the device.
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_meta:
        kind = "one on the meta device" if value.is_meta else f"a {type(value).__name__}"
        raise CheckpointError(f"a deferred tensor combines with plain tensors that have values, but got {kind}.")
    copy = value.detach().to("cpu", copy=True)  # The program may change its own later.
    return Given(copy.to("meta"), copy)


def _on_meta(op: Any, value: Any) -> Any:
    if isinstance(value, Given) and op is aten.index.Tensor and value.tensor.dtype is torch.bool:
        return value.tensor  # A mask's values decide the shape.
    if isinstance(value, Expression):
        return value.meta
    return torch.device("meta") if isinstance(value, torch.device) else value
