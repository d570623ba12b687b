"""A tensor that has not been read. Each operation on it runs on meta tensors, and is recorded."""

from typing import Any, NoReturn

import torch

from fmesh._core.errors import CheckpointError
from fmesh._formats.lazy.expressions import Call, Expression, Given, depth_of, flat_arguments, map_arguments
from fmesh._torch import dispatch

aten = torch.ops.aten
_TO_READ = "To read it, call fmesh.load on it or on its tree."


def _needs_values(what: object) -> CheckpointError:
    return CheckpointError(f"a deferred tensor has no values yet, but {what} needs them. {_TO_READ}")


class Deferred(dispatch.DatalessTensor):
    expression: Expression
    why_not_stored = f"a deferred tensor has no values yet. {_TO_READ}"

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
        depth = 1 + max(map(depth_of, flat_arguments(args, kwargs)))

        def recorded(meta: torch.Tensor, output: int | None) -> Deferred:
            return cls.of(Call(meta, func, args, kwargs, output, torch.get_default_dtype(), depth))

        if isinstance(result, torch.Tensor):
            return recorded(result, None)
        if not (isinstance(result, list | tuple) and all(isinstance(each, torch.Tensor) for each in result)):
            return result  # It asked for no more than a shape.
        return type(result)([recorded(each, number) for number, each in enumerate(result)])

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
