"""What filling a module in place needs of its wrappers, of FSDP2 and of RNNs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""The attributes in which torch.compile, activation checkpointing and FSDP1 hold a module."""


def is_extra_state(key: object) -> bool:
    return isinstance(key, str) and key.rpartition(".")[2] == "_extra_state"


def versions_of(state: object) -> dict[str, Any]:
    """What a state dict records of each module, by the module's name."""
    return dict(getattr(state, "_metadata", None) or {})


def set_versions(state: Any, versions: dict[str, Any]) -> None:
    state._metadata = versions


def is_persistent(module: Any, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def resized_on_load(root: torch.nn.Module) -> list[torch.Tensor]:
    """The buffers of quantization's observers, which get their shape from the first batch or from a state dict."""
    observers = [each for each in root.modules() if hasattr(each, "calculate_qparams")]
    return [buffer for each in observers for buffer in each.buffers(recurse=False) if not buffer.is_meta]


def _fsdp_parameters(root: torch.nn.Module) -> list[Any]:
    found: dict[int, Any] = {}
    for module in root.modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            # torch 2.11 has one group for each module, or None.
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            found |= {id(each): each for group in groups if group is not None for each in group.fsdp_params}
    return list(found.values())


def offloaded_parameters(root: torch.nn.Module) -> set[int]:
    """The ids of those that FSDP2 wants on the CPU."""
    return {id(each.sharded_param) for each in _fsdp_parameters(root) if each.offload_to_cpu}


@contextlib.contextmanager
def swapping_tensors(root: torch.nn.Module) -> Iterator[None]:
    """Within this, `torch.utils.swap_tensors` may give the module's parameters other memory."""
    recurrent: list[Any] = [module for module in root.modules() if isinstance(module, torch.nn.RNNBase)]
    for module in recurrent:
        module._flat_weight_refs = []  # A tensor with a weak reference cannot be swapped.
    for module in root.modules():  # The old `weight_norm` keeps a result, whose graph holds the parameters.
        results = [
            name for name, each in vars(module).items() if torch.is_tensor(each) and each.is_meta and each.grad_fn
        ]
        vars(module).update({name: vars(module)[name].detach() for name in results})
    yield
    for module in recurrent:
        module._init_flat_weights()
    with torch.no_grad():
        for parameter in _fsdp_parameters(root):
            parameter.reset_sharded_param()  # It pads an uneven shard, and notes where the memory is.
