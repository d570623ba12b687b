"""PEFT's adapters. PEFT names their weights, on a skeleton. It is imported only for a model that has an adapter."""

import copy
import types
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fmesh
from fmesh.integrations._versions import require
from fmesh.integrations.transformers._folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from fmesh.integrations.transformers._initial import put_blank, value_if_set
from fmesh.integrations.transformers._names import some
from fmesh.integrations.transformers._skeleton import Skeleton

_PREFIX = "base_model.model."
_MAY_DIFFER = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern"),
}
"""Settings that do not change what given weights compute, or whose effect shows in the names of the weights."""
_PLAIN_STARTS = (True, False, "gaussian")
"""The values of `init_lora_weights` with which an adapter neither reads nor changes the base model's weights."""


def _peft(model: Any) -> types.ModuleType:
    """Imports PEFT, and raises unless the weights of the model's adapters are all in its state dict."""
    require("peft", at_least="0.22", below="0.23", extra="transformers")
    import peft

    for name, config in model.peft_config.items():
        if config.is_prompt_learning:
            raise fmesh.CheckpointError(
                f"fmesh takes adapters that are layers of the model, as LoRA's are, but {name!r} learns a prompt. Use "
                "PEFT's own from_pretrained and save_pretrained, or fmesh.save and fmesh.restore_into."
            )
    module: types.ModuleType = peft
    return module


def _active(model: Any) -> str:
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise fmesh.CheckpointError(f"one adapter must be active, but got {some(active)}. Call set_adapter first.")
    return str(active[0])


def plan_adapter(folder: Path, live: nn.Module, skipped: Collection[str]) -> dict[str, torch.Tensor]:
    """Returns the deferred weights of the adapter in a folder, under the names that they have in the active one."""
    model = Skeleton(live).model
    peft, adapter, state = _peft(model), _active(model), model.state_dict()
    _check_same_settings(model.peft_config[adapter], folder)
    model.peft_config[adapter] = config = copy.copy(model.peft_config[adapter])
    config.peft_version = read_json(folder / ADAPTER_CONFIG).get("peft_version") or "0.0"  # PEFT mends older files.

    def in_model_names(stored: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """PEFT renames the tensors and hands them to `load_state_dict`, which here only keeps them."""
        kept: dict[str, torch.Tensor] = {}
        model.load_state_dict = lambda renamed, strict: kept.update(renamed)
        peft.set_peft_model_state_dict(model, dict(stored), adapter)
        return kept

    needed = peft.get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False)
    stored = fmesh.load(folder / ADAPTER_WEIGHTS, lazy=True)
    try:
        found = in_model_names(stored)
    except KeyError:  # PEFT looks up the modules that are saved whole. The check below names the absent ones.
        found = {name: each for name, each in in_model_names(needed | stored).items() if not each.is_meta}
    if absent := [name for name in in_model_names(needed) if name not in found and name not in skipped]:
        raise _not_this_adapter(folder, f"it lacks {some(absent)}", absent[0])
    if trained := [name for name in found if name in skipped and ".modules_to_save." not in name]:
        raise fmesh.CheckpointError(
            f"`skip` is for new weights, but the adapter in {folder} has trained values for {some(trained)}. Leave "
            "them out of `skip`. For a new adapter, pass the base model's folder.",
            path=(trained[0],),
        )
    found = {name: tensor for name, tensor in found.items() if name not in skipped}
    if misfits := [name for name in found if name not in state or found[name].shape != state[name].shape]:
        raise _not_this_adapter(folder, f"the model has no place of the right shape for {some(misfits)}", misfits[0])
    return {name: tensor.to(state[name].dtype) for name, tensor in found.items()}


def _not_this_adapter(folder: Path, why: str, name: str) -> fmesh.CheckpointError:
    return fmesh.CheckpointError(
        f"the adapter in {folder} must be the model's, but {why}. Build the model with "
        "peft.get_peft_model(base, peft.PeftConfig.from_pretrained(folder)).",
        path=(name,),
    )


def _check_same_settings(config: Any, folder: Path) -> None:
    """Raises if the same weights would compute something else, as they do under another `lora_alpha`."""
    own, stored = config.to_dict(), type(config).from_pretrained(str(folder)).to_dict()
    for key in sorted(own.keys() - _MAY_DIFFER):
        is_plain_start = key.startswith("init_") and all(each.get(key) in _PLAIN_STARTS for each in (own, stored))
        if _as_stored(own[key]) != _as_stored(stored.get(key)) and "dropout" not in key and not is_plain_start:
            raise _not_this_adapter(folder, f"its {key} is {stored.get(key)!r}, and the model's is {own[key]!r}", key)


def _as_stored(setting: object) -> object:
    """JSON has only lists, and PEFT keeps some of them as sets."""
    return sorted(map(repr, setting)) if isinstance(setting, set | list | tuple) else setting


def check_base_can_be_loaded(skeleton: Skeleton) -> None:
    """Raises if making an adapter changed the base model's weights, which a load would undo."""
    _peft(skeleton.model)
    for name, config in skeleton.model.peft_config.items():
        if (start := getattr(config, "init_lora_weights", True)) not in _PLAIN_STARTS:
            raise fmesh.CheckpointError(
                f"the adapter {name!r} has init_lora_weights={start!r}, which starts from the base model's weights. "
                "Load the base model first, and add the adapter then."
            )


def copies_of_base(skeleton: Skeleton, names: Collection[str]) -> dict[str, str]:
    """Maps those names that lie in `modules_to_save` to the base model's names that PEFT copied them from."""
    parts = {name: name.partition(".modules_to_save.") for name in names}
    found = {name: f"{path}.original_module.{rest.partition('.')[2]}" for name, (path, _, rest) in parts.items()}
    return {name: original for name, original in found.items() if original in skeleton.slots}


def new_adapter_weights(live: nn.Module, names: Collection[str]) -> dict[str, torch.Tensor]:
    """Returns LoRA's initial values for these names, drawn from the default generator."""
    if not names:
        return {}
    model = Skeleton(live).model
    for name in names:
        put_blank(model, name)
    for module in model.modules():
        for adapter, config in model.peft_config.items() if hasattr(type(module), "reset_lora_parameters") else ():
            module.reset_lora_parameters(adapter, config.init_lora_weights)
    values = {name: value for name in names if (value := value_if_set(model, name)) is not None}
    if unset := [name for name in names if name not in values]:
        raise fmesh.CheckpointError(
            f"only plain LoRA can be initialised in a load, but `skip` names {some(unset)}, which PEFT makes in "
            "another way. Load the base model first, and add the adapter then.",
            path=(unset[0],),
        )
    return values


def adapters_to_save(
    skeleton: Skeleton, weights: Mapping[str, torch.Tensor]
) -> dict[str, tuple[dict[str, torch.Tensor], Any]]:
    """Returns each adapter's deferred weights and its config, by the subfolder in which PEFT would put them."""
    model = skeleton.model
    peft = _peft(model)
    is_pefts = isinstance(model, peft.PeftModel)  # If not, transformers' `add_adapter` made it.
    base = model.get_base_model() if is_pefts else model
    found = {}
    for name in model.peft_config if is_pefts else [_active(model)]:
        tensors = peft.get_peft_model_state_dict(model, dict(weights), name)
        config = copy.deepcopy(model.peft_config[name])
        if is_pefts:
            config.inference_mode = True
            config.base_model_name_or_path = config.base_model_name_or_path or base.name_or_path or None
            if config.task_type is None:
                config.auto_mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        named = {key if is_pefts else _PREFIX + key: tensor for key, tensor in tensors.items()}
        found[name if is_pefts and name != "default" else ""] = named, config
    return found
