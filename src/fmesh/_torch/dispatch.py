"""What a tensor without data needs of torch's dispatcher, and which of its modes are on."""

import sys
from typing import TYPE_CHECKING, Any, Self

import torch

CAST = torch.ops.aten._to_copy.default
LINALG_CHECK = torch.ops.aten._linalg_check_errors.default
"""`torch.linalg.inv` and its like call their `_ex` variant, and then this on the status that it returns."""
RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


class DatalessTensor(torch.Tensor):
    """A tensor with a shape, strides and a dtype, but no memory. A subclass handles its `__torch_dispatch__`."""

    if not TYPE_CHECKING:
        __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def like(cls, meta: torch.Tensor) -> Self:
        base: Any = torch.Tensor
        # An inference tensor could not be a view of one that was made outside that mode.
        with torch.inference_mode(False):
            made: Self = base._make_wrapper_subclass(
                cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
            )
        return made


def changes_its_arguments(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def operation_on_tensors(name: str) -> Any:
    """Returns the overload of this name. Another job may have sent it, so anything that takes a file is a KeyError."""
    namespace, packet, overload = [*name.split(".", 2), "", ""][:3]
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    if not isinstance(op, torch._ops.OpOverload) or any("file" in each.name for each in op._schema.arguments):
        raise KeyError(name)
    return op


def by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns all the arguments of a call by name, defaults included."""
    declared = op._schema.arguments
    defaults = {each.name: each.default_value for each in declared if each.has_default_value()}
    return defaults | dict(zip([each.name for each in declared], args, strict=False)) | kwargs


def is_simulating_ranks() -> bool:
    """Returns whether LocalTensorMode is on, under which one process plays every rank."""
    module = sys.modules.get("torch.distributed._local_tensor")
    return module is not None and module.enabled_local_tensor_mode() is not None
