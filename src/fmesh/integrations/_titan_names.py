"""Gives the weights that torchtitan 0.3 saved, and their optimizer state, the names and the fused layouts of 0.4."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import fmesh

NAME_OF_0_3 = re.compile(r"\.(wq|w1|moe)\.")
_RENAMED_IN_0_4 = {
    r"\.moe\.": ".feed_forward.",
    r"\.inner_experts\.(w[123])_E(FD|DF)\b": r".\1.weight",
}
_FUSED = re.compile(r"(?P<prefix>(state\.|param_groups\.)?(?P<module>.*)\.)(?P<name>w13|wqkv)(?P<suffix>\..*)")
_PARTS = {"w13": ("w1", "w3"), "wqkv": ("wq", "wk", "wv")}


def with_names_of_0_4(saved: Mapping[str, Any], names: set[str], head_dims: Mapping[str, int]) -> dict[str, Any]:
    """Converts the flat state of a model or an optimizer. What no rule covers stays, and the restore refuses it."""
    state = {}
    for name, value in saved.items():
        for old, new in () if name in names else _RENAMED_IN_0_4.items():
            name = re.sub(old, new, name)
        if name in names or not name.endswith(".capturable"):  # 0.4 chooses that option at each start.
            state[name] = value
    for fused in filter(None, map(_FUSED.fullmatch, sorted(names - state.keys()))):
        keys = [fused["prefix"] + part + fused["suffix"] for part in _PARTS[fused["name"]]]
        if not all(key in state for key in keys):
            continue
        parts = [state.pop(key) for key in keys]
        if not getattr(parts[0], "ndim", 0):
            state[fused[0]] = _common_value(keys, parts)
        elif fused["name"] == "w13":
            state[fused[0]] = torch.stack(parts, dim=1 if fused["module"].endswith(".routed_experts") else 0)
        else:  # Each key head comes with its query heads before it, and its value head after it.
            groups, rest = parts[1].shape[0] // head_dims[fused["module"]], parts[0].shape[1:]
            state[fused[0]] = torch.cat([each.reshape(groups, -1, *rest) for each in parts], dim=1).reshape(-1, *rest)
    return state


def _common_value(keys: Sequence[str], parts: Sequence[Any]) -> object:
    """Returns an optimizer's option or count for a fused weight, which its parts must agree on."""
    values = [fmesh.load(each).item() if torch.is_tensor(each) else each for each in parts]
    if any(each != values[0] for each in values):
        raise fmesh.CheckpointError(
            f"torchtitan 0.4 has one weight for {keys}, but they were saved as {values}. To go on with the model "
            "alone, add 'optimizer' and 'lr_scheduler' to checkpointer.exclude_from_loading for one start."
        )
    return parts[0]
