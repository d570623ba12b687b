"""A *skeleton* is a model as transformers built it: whole tensors on the meta device, and no wrappers or hooks.

transformers' and PEFT's code runs on the skeleton, where it cannot disturb the live model or gather its shards.
"""

import collections
import weakref
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

import fmesh

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
"""The children in which torch.compile and activation checkpointing hold a module."""
_ADAPTED = ("base_layer", "original_module", "token_adapter")
"""The children in which PEFT holds a module of the base model."""
_HOOKS = frozenset(name for name, value in vars(nn.Module()).items() if "hook" in name and value is not None)
"""The attributes in which a module keeps its hooks."""


@attrs.frozen(eq=False)
class Slot:
    """The place of a parameter or a buffer in the live model. The slots of a tie hold one tensor."""

    module: nn.Module
    attribute: str
    name: str
    """The name that fmesh knows it by, which is free of torch's wrappers but not of PEFT's."""
    around: tuple[nn.Module, ...]
    """The modules that it lies in, wrappers included."""

    @property
    def tensor(self) -> torch.Tensor:
        found: torch.Tensor = getattr(self.module, self.attribute)
        return found

    def is_under(self, kind: type) -> bool:
        return any(isinstance(each, kind) for each in self.around)


class Skeleton:
    """The skeleton of a live model. With `without_adapters`, that of a PEFT model is its base model's."""

    def __init__(self, live: nn.Module, *, without_adapters: bool = False) -> None:
        self.slots: dict[str, Slot] = {}
        """The live place of each of the skeleton's parameters and buffers, by its name in the skeleton."""
        self.live: dict[str, nn.Module] = {}
        """The live module for each of the skeleton's, by name."""
        self._without_adapters = without_adapters
        self._children = _children_by_parent(live)
        self._modules: dict[nn.Module, nn.Module] = {}
        self._tensors: dict[int, torch.Tensor] = {}
        self.model: Any = self._copy(live, (), (), ())

    def _copy(
        self, module: nn.Module, path: tuple[str, ...], live_path: tuple[str, ...], around: tuple[nn.Module, ...]
    ) -> nn.Module:
        children, around = self._children[module], (*around, module)
        wrapped = ("module",) if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) else _WRAPPED
        for name in children.keys() & wrapped:
            return self._copy(children[name], path, live_path, around)
        if self._without_adapters and (inner := _toward_base(module, children, is_root=not path)):
            return self._copy(children[inner], path, (*live_path, inner), around)

        if module not in self._modules:
            self._modules[module] = self._bare_copy(module)
        twin, self.live[".".join(path)] = self._modules[module], module
        own = [*module.named_parameters("", False, False), *module.named_buffers("", False, False)]
        for name, tensor in own:
            self.slots[".".join((*path, name))] = Slot(module, name, ".".join((*live_path, name)), around)
            setattr(twin, name, self._on_meta(tensor))
        for name, child in children.items():
            setattr(twin, name, self._copy(child, (*path, name), (*live_path, name), around))
        return twin

    def _bare_copy(self, module: nn.Module) -> nn.Module:
        """Copies a module without its hooks, and as the class that it had before FSDP2, which refuses a deep copy."""
        cls: Any = next(each for each in type(module).__mro__ if not issubclass(each, FSDPModule))
        twin: nn.Module = object.__new__(cls)
        own = vars(twin)
        for name, value in vars(module).items():
            if name in _HOOKS:
                own[name] = collections.OrderedDict()
            else:
                own[name] = value.copy() if isinstance(value, (dict, list, set)) else value
        if isinstance(module, nn.RNNBase):  # Its weak references would keep the live weights from getting memory.
            for each in [value for value in own.values() if isinstance(value, list)]:
                each[:] = [None if isinstance(item, weakref.ref) else item for item in each]
        return twin

    def _on_meta(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._tensors:
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            is_parameter = isinstance(tensor, nn.Parameter)
            self._tensors[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
        return self._tensors[id(tensor)]


def _children_by_parent(root: nn.Module) -> Mapping[nn.Module, dict[str, nn.Module]]:
    """Lists every module's children. Unlike `named_children`, it has each name of a child that has several."""
    by_path = dict(root.named_modules(remove_duplicate=False))
    children: dict[nn.Module, dict[str, nn.Module]] = {module: {} for module in by_path.values()}
    for path, module in by_path.items():
        if path:
            parent, _, name = path.rpartition(".")
            children[by_path[parent]][name] = module
    return children


def _toward_base(module: nn.Module, children: Mapping[str, nn.Module], *, is_root: bool) -> str | None:
    """Returns the child that leads to the base model, if the module is one of PEFT's."""
    if not any(cls.__module__.startswith("peft.") for cls in type(module).__mro__):
        return None
    return next((name for name in (("base_model", "model") if is_root else _ADAPTED) if name in children), None)


def skeletons_of(live: object) -> tuple[Skeleton, Skeleton]:
    """Returns the skeletons of a whole model and of its base model, which are one unless it has an adapter."""
    if not isinstance(live, nn.Module):
        raise TypeError(f"the model must be a torch module, but got a {type(live).__name__}.")
    _reshard_all(live)
    whole = Skeleton(live)
    base = Skeleton(live, without_adapters=True) if has_adapter(whole) else whole
    _check_is_supported(base.model)
    return whole, base


def has_adapter(skeleton: Skeleton) -> bool:
    return bool(getattr(skeleton.model, "peft_config", None))


def _check_is_supported(model: nn.Module) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"the model must be one of transformers' or PEFT's, but got a {type(model).__name__}. If it holds such a "
            "model, pass that. For any other module, use fmesh.restore_into and fmesh.export_pretrained."
        )
    if getattr(model, "hf_quantizer", None) is not None:
        raise fmesh.CheckpointError(
            f"fmesh does not convert quantised weights, but this {type(model).__name__} has some. Use transformers' "
            "own from_pretrained and save_pretrained."
        )


def _reshard_all(live: nn.Module) -> None:
    """Makes FSDP2 put its shards back into the modules, where a forward pass leaves gathered copies."""
    for module in live.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def main_dtype(model: nn.Module) -> torch.dtype:
    """Returns the dtype that the model was built in: the narrowest floating one, since the exceptions are wider."""
    dtypes = [each.dtype for each in model.parameters() if each.is_floating_point()]
    return min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.get_default_dtype())
