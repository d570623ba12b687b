"""Optimizer state by parameter name, so that it survives another order, grouping or mesh."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, some
from fmesh._objects.optimizers import OTHER, as_entries, load_entries
from fmesh._tensors.shard import LocalShard


def _names_by_group(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> list[list[str]]:
    if not isinstance(model, torch.nn.Module) or not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"expected a module and an optimizer, but got a {type(model).__name__} and a {type(optimizer).__name__}."
        )
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = [group["params"] for group in optimizer.param_groups]
    if foreign := [str(tuple(each.shape)) for group in groups for each in group if id(each) not in names]:
        raise CheckpointError(
            f"the optimizer's parameters must be the model's, but those of shape {some(foreign)} are not. Make the "
            "optimizer after sharding the model; for several modules, pass a torch.nn.ModuleDict of them. Under FSDP2, "
            "a forward without a backward leaves parameters unsharded: call model.reshard() first."
        )
    return [[names[id(each)] for each in group] for group in groups]


def optimizer_state(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """`{name: {"shape", "state", "options"}}` for each of `model.named_parameters()`. It changes nothing. Local.

    "options" are those of the parameter's group, or None if the optimizer does not have the parameter. The
    tensors are the optimizer's own, not copies. Restore it with `like=dict(model.named_parameters())`.
    """
    groups, packed = _names_by_group(model, optimizer), optimizer.state_dict()
    entries: dict[str, Any] = {
        name: {"shape": tuple(parameter.shape), "state": {}, "options": None}
        for name, parameter in model.named_parameters()
    }
    entries |= as_entries(optimizer, packed, groups)
    if other := entries.get(OTHER):
        unnamed = [*other.pop("state", ()), *other]
        raise CheckpointError(
            f"this optimizer has state that belongs to no parameter ({some([repr(key) for key in unnamed])}). "
            "Save the optimizer itself, beside its model."
        )
    return entries


def _check_state(name: str, parameter: torch.Tensor, entry: Mapping[str, Any]) -> None:
    if entry["state"] and tuple(entry["shape"]) != parameter.shape:
        raise CheckpointError(
            f"the state of {name!r} is for a parameter of shape {tuple(entry['shape'])}, but this one has "
            f"{tuple(parameter.shape)}. To start it afresh, set that entry's 'state' to {{}}."
        )
    has_shards = any(isinstance(each, DTensor) and each.shape == parameter.shape for each in entry["state"].values())
    for key, value in entry["state"].items():
        if isinstance(value, LocalShard):
            raise CheckpointError(f"the state of {name!r} is unbound. Call fmesh.bind(state, backend) first.")
        if isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape:
            found, needed = (
                (each.device_mesh, each.placements) if isinstance(each, DTensor) else "whole"
                for each in (value, parameter)
            )
            if found != needed and not (has_shards and found == "whole"):
                raise CheckpointError(
                    f"{key!r} of {name!r} must be sharded like its parameter, {needed}, but is {found}. "
                    "Restore the state with like=dict(model.named_parameters())."
                )


def load_optimizer_state(model: torch.nn.Module, optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
    """Gives each parameter the state and each group the options that `optimizer_state` recorded under its name.

    Local. The optimizer need not have stepped, and may list or group its parameters in another order.
    """
    groups, parameters = _names_by_group(model, optimizer), dict(model.named_parameters())
    if not isinstance(state, Mapping) or not all(
        isinstance(e, Mapping) and e.keys() == {"shape", "state", "options"} for e in state.values()
    ):
        raise TypeError(f"expected what fmesh.optimizer_state returns, but got {brief(state)}.")
    optimized = {name for names in groups for name in names}
    if missing := sorted(optimized - state.keys()):
        raise CheckpointError(f"the state has no entry for the parameters {some([repr(name) for name in missing])}.")
    if lost := [repr(name) for name, entry in state.items() if entry["state"] and name not in optimized]:
        raise CheckpointError(
            f"the optimizer does not have {some(lost)}, whose state would be lost. Remove those entries."
        )
    for name in itertools.chain(*groups):
        _check_state(name, parameters[name], state[name])
    load_entries(optimizer, groups, state)
