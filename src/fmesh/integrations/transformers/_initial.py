"""Makes the values that no file holds, with transformers' own initialisation: buffers, and new weights."""

from collections.abc import Collection

import torch
from torch import nn

from fmesh.integrations.transformers._internals import set_initialised
from fmesh.integrations.transformers._skeleton import Skeleton

_BLANK = 0xA5
"""The byte that fills a tensor which cannot hold NaN, until something sets it."""


def initial_values(live: nn.Module, names: Collection[str]) -> dict[str, torch.Tensor]:
    """Returns whole tensors on the CPU for these names of the base model, drawn from the default generator.

    A tensor that transformers does not set is left out. `from_pretrained` would give whatever was in its memory.
    """
    if not names:
        return {}
    model = Skeleton(live, without_adapters=True).model
    set_initialised([*model.parameters(), *model.buffers()], True)
    set_initialised(model.modules(), False)
    for name in names:
        put_blank(model, name)
    with torch.device("cpu"):
        model.initialize_weights()
    return {name: tensor for name in names if (tensor := value_if_set(model, name)) is not None}


def put_blank(skeleton: nn.Module, name: str) -> None:
    """Gives one of a skeleton's tensors memory, with a filling that shows later whether anything has set it."""
    path, _, attribute = name.rpartition(".")
    old = getattr(module := skeleton.get_submodule(path), attribute)
    blank = torch.empty(old.shape, dtype=old.dtype, device="cpu")
    if blank.is_floating_point() or blank.is_complex():
        blank.fill_(torch.nan)
    else:
        blank.view(-1).view(torch.uint8).fill_(_BLANK)
    setattr(module, attribute, nn.Parameter(blank, old.requires_grad) if isinstance(old, nn.Parameter) else blank)


def value_if_set(skeleton: nn.Module, name: str) -> torch.Tensor | None:
    path, _, attribute = name.rpartition(".")
    tensor: torch.Tensor = getattr(skeleton.get_submodule(path), attribute).detach()
    if tensor.is_meta:
        return None
    if tensor.is_floating_point() or tensor.is_complex():
        return None if tensor.isnan().any() else tensor
    return None if tensor.numel() and tensor.reshape(-1).view(torch.uint8).eq(_BLANK).all() else tensor


def drawn_at_random(live: nn.Module, names: Collection[str]) -> list[str]:
    """Returns those of the names whose initial values are not the same each time."""
    with torch.random.fork_rng(devices=[]):
        first, second = initial_values(live, names), initial_values(live, names)
    return [name for name in names if name not in first or not first[name].equal(second[name])]
