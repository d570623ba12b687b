"""What filling a module in place needs of its wrappers and hooks, of FSDP2 and of RNNs."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils.parametrizations import _WeightNorm
from torch.nn.utils.parametrize import ParametrizationList

WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""The attributes in which torch.compile, activation checkpointing and FSDP1 hold a module."""


def is_extra_state(key: object) -> bool:
    return isinstance(key, str) and key.rpartition(".")[2] == "_extra_state"


def versions_of(state: object) -> dict[str, Any]:
    """Returns the metadata that a state dict records of each module, by the module's name."""
    return dict(getattr(state, "_metadata", None) or {})


def set_versions(state: Any, versions: dict[str, Any]) -> None:
    state._metadata = versions


def is_persistent(module: Any, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def resized_on_load(root: torch.nn.Module) -> list[torch.Tensor]:
    """Returns the buffers of quantization observers, which get their shape from the first batch or a state dict."""
    observers = [each for each in root.modules() if hasattr(each, "calculate_qparams")]
    return [buffer for each in observers for buffer in each.buffers(recurse=False) if not buffer.is_meta]


def _is_torchs(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith("torch.")


def loads_as_torch_does(given: Any) -> bool:
    """Returns whether loading the state of a module or an optimizer runs only torch's own code."""
    if isinstance(given, torch.optim.Optimizer):
        return _is_torchs(given.load_state_dict) and not getattr(given, "_optimizer_load_state_dict_pre_hooks", None)
    code = [given.load_state_dict]
    for each in given.modules():
        code += [each._load_from_state_dict, each.set_extra_state]
        code += [*each._load_state_dict_pre_hooks.values(), *each._load_state_dict_post_hooks.values()]
    return all(map(_is_torchs, code))


def old_weight_norm_names(root: torch.nn.Module) -> dict[str, str]:
    """Maps the older names that the load hook of `parametrizations.weight_norm` also takes to the current ones."""
    found: dict[str, str] = {}
    for name, each in root.named_modules(remove_duplicate=False):
        if isinstance(each, ParametrizationList) and [type(step) for step in each] == [_WeightNorm]:
            layer, _, weight = name.rpartition("parametrizations.")
            found |= {f"{layer}{weight}_g": f"{name}.original0", f"{layer}{weight}_v": f"{name}.original1"}
    return found


def count_of_writes(tensor: torch.Tensor) -> int:
    """Returns a count that grows when torch changes the tensor in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def viewed_by(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns the tensor that autograd takes this one to be a view of."""
    return tensor._base


def _fsdp_groups(modules: Iterable[object]) -> list[Any]:
    states: list[Any] = [module._get_fsdp_state() for module in modules if isinstance(module, FSDPModule)]
    # torch 2.11 has one group for each module, or None.
    lists = [
        each._fsdp_param_groups if hasattr(each, "_fsdp_param_groups") else [each._fsdp_param_group] for each in states
    ]
    return list({id(group): group for groups in lists for group in groups if group is not None}.values())


def _fsdp_parameters(root: torch.nn.Module) -> list[Any]:
    return [each for group in _fsdp_groups(root.modules()) for each in group.fsdp_params]


class GatheredWeights:
    """Parameters of which FSDP2 holds gathered copies. Until it drops them, a forward does not look at the shards."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def shards(self) -> list[torch.Tensor]:
        return [each.sharded_param for each in self._group.fsdp_params]

    def copies(self) -> list[torch.Tensor]:
        """Returns the gathered tensors that the modules now expose as parameters, and those that they are made from."""
        names = ("_unsharded_param", "_sharded_post_forward_param")
        found = [getattr(each, name, None) for each in self._group.fsdp_params for name in names]
        return [each for each in found if each is not None]

    def drop(self) -> None:
        """Frees the copies without a collective, so that the next forward gathers again."""
        self._group.wait_for_unshard()  # A gather that was started ahead of time has the old values too.
        self._group._to_sharded()


def gathered_weights() -> list[GatheredWeights]:
    """Returns all gathered weights in this process. A tensor does not know its module, but torch lists all modules."""
    groups = _fsdp_groups(reference() for reference in _module_state_mapping.keyrefs())
    return [GatheredWeights(each) for each in groups if not each.is_sharded or each._all_gather_result is not None]


def offloaded_parameters(root: torch.nn.Module) -> set[int]:
    """Returns the ids of the parameters that FSDP2 offloads to the CPU."""
    return {id(each.sharded_param) for each in _fsdp_parameters(root) if each.offload_to_cpu}


@contextlib.contextmanager
def swapping_tensors(root: torch.nn.Module) -> Iterator[None]:
    """Prepares a module so that `torch.utils.swap_tensors` can replace its parameters' memory within the block."""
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
        for group in _fsdp_groups(root.modules()):
            if parts := [part for each in group.fsdp_params for part in _split_if_untied(each)]:
                group.fsdp_params += parts
                if group._reset_sharded_params:  # A forward has run, and has drawn up lists of the records.
                    group._init_mp_dtypes()
                    if hasattr(group, "_init_reduce_scatter_param_order"):  # torch 2.16 reduces only those in this one.
                        group._init_reduce_scatter_param_order()
        for parameter in _fsdp_parameters(root):
            parameter.reset_sharded_param()  # This pads an uneven shard, and records the new memory.


def _split_if_untied(record: Any) -> list[Any]:
    """Returns new records of FSDP2's for the modules that shared a parameter, and have since been given their own.

    FSDP2 notes a tie when it shards. Left alone, its next forward pass would put the one parameter into all the
    modules again, and the values that were restored into the others would be lost.
    """
    info = record._module_info
    places: dict[int, list[tuple[Any, str]]] = {}
    for module, name in zip(
        [info.module, *info.shared_modules], [info.param_name, *info.shared_param_names], strict=True
    ):
        places.setdefault(id(getattr(module, name)), []).append((module, name))
    if len(places) == 1:
        return []
    parts = [copy.copy(record) for _ in range(len(places) - 1)]
    for part, ((module, name), *others) in zip([record, *parts], places.values(), strict=True):
        part._module_info = type(info)(module, name, [each for each, _ in others], [each for _, each in others])
    for part in parts:
        part.all_gather_outputs, part._unsharded_inner_tensors = [], []
        if "unsharded_accumulated_grad" in vars(part):  # In torch 2.16 it is a property.
            part.unsharded_accumulated_grad = None
        vars(part).pop("_unsharded_param", None)
        part._orig_param_uid = -id(part)  # FSDP2 refuses two records with one number, and counts up from zero.
        part._module_info.module.register_load_state_dict_post_hook(lambda *_, part=part: part.reset_sharded_param())
    return parts
