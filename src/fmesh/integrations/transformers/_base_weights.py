"""Plans where each tensor of a base model gets its values: from the files, from a tie, or from its initialisation."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn

import fmesh
from fmesh.integrations.transformers._fitting import ties_among
from fmesh.integrations.transformers._folders import open_weights
from fmesh.integrations.transformers._initial import drawn_at_random, initial_values
from fmesh.integrations.transformers._internals import Converted, to_model_layout
from fmesh.integrations.transformers._names import some
from fmesh.integrations.transformers._skeleton import Skeleton, main_dtype


@attrs.frozen
class BaseWeights:
    """The values for a base model, by their names in its skeleton."""

    state: Mapping[str, torch.Tensor]
    buffers: Mapping[str, torch.Tensor]
    """The buffers that are in no state dict, such as the rotary frequencies."""
    unused: list[str]
    redrawn: list[str]
    """The skipped weights that the files hold in the right shape."""
    rules: list[Any]


def plan_base(folder: Path, live: nn.Module, skipped: set[str], replaced: set[str]) -> BaseWeights:
    """Reads only the files' headers. New weights are drawn from the default generator.

    An adapter has weights of its own for those in `replaced`, such as a classifier's head, so the files may lack them.
    """
    skeleton = Skeleton(live, without_adapters=True)
    model, names = skeleton.model, list(skeleton.model.state_dict())
    converted = to_model_layout(model, open_weights(folder, model.config), main_dtype(model))
    skipped = skipped | (replaced - converted.weights.keys())
    _check_shapes(converted, skeleton, skipped, folder)

    state = {name: tensor for name, tensor in converted.weights.items() if name not in skipped}
    ties = _ties(skeleton, names)
    _share(state, ties)
    lacking = [tie for tie in ties if tie[0] not in state]
    unasked = [tie for tie in lacking if not any(name in skipped for name in tie)]
    excused = [tie[0] for tie in unasked if converted.may_be_absent.issuperset(tie)]
    if absent := [tie[0] for tie in unasked if tie[0] not in excused] or drawn_at_random(live, excused):
        raise _absent(absent, converted.unused, folder)

    buffers = sorted(skeleton.slots.keys() - set(names))
    new = [tie[0] for tie in lacking]
    made = initial_values(live, [*new, *buffers])
    if unset := [name for name in [*new, *buffers] if name not in made and skeleton.slots[name].tensor.is_meta]:
        raise fmesh.CheckpointError(
            f"{some(unset)} would stay on the meta device: no file gives the values, and the model's _init_weights "
            "does not set them. Give them their values on a real device first.",
            path=(unset[0],),
        )
    state |= {name: made[name] for name in new if name in made}
    _share(state, ties)
    computed = {name: made[name] for name in buffers if name in made}
    redrawn = [name for name in new if name in converted.weights]
    return BaseWeights(state, computed, converted.unused, redrawn, converted.rules)


def _ties(skeleton: Skeleton, names: list[str]) -> list[list[str]]:
    """Groups the names that the config ties or that hold one tensor. Tensor parallelism undoes the config's ties."""
    by_slot = {skeleton.slots[name]: name for name in names if name in skeleton.slots}
    pairs = [(by_slot[slot], by_slot[tie[0]]) for tie in ties_among(by_slot) for slot in tie[1:]]
    groups = {name: [name] for name in by_slot.values()}
    # The name that the others are tied to comes first, since transformers prefers its values.
    for target, source in [*skeleton.model.all_tied_weights_keys.items(), *pairs]:
        if target in groups and source in groups and groups[target] is not groups[source]:
            united = groups[source] + groups[target]
            groups |= dict.fromkeys(united, united)
    return list({id(group): group for group in groups.values()}.values())


def _share(state: dict[str, torch.Tensor], ties: list[list[str]]) -> None:
    """Gives each name that has no values those of the first name in its tie that has some."""
    for tie in ties:
        if known := [state[name] for name in tie if name in state]:
            state |= {name: known[0] for name in tie if name not in state}


def _check_shapes(converted: Converted, skeleton: Skeleton, skipped: Collection[str], folder: Path) -> None:
    if misfits := sorted(name for name in converted.misfits if name not in skipped):
        stored, wanted = converted.misfits[misfits[0]], skeleton.slots[misfits[0]].tensor.shape
        raise fmesh.CheckpointError(
            f"the weights in {folder} must have the model's shapes, but {some(misfits)} do not: the first is "
            f"{tuple(stored)} there, and {tuple(wanted)} in the model. Build the model from that folder's config. If "
            "they are a new head, name them in `skip`.",
            path=(misfits[0],),
        )


def _absent(names: list[str], unused: list[str], folder: Path) -> fmesh.CheckpointError:
    spare = f" The files have {some(unused, 3)}, which the model lacks." if unused else ""
    return fmesh.CheckpointError(
        f"every weight must come from a file, but none in {folder} holds {some(names)}.{spare} If they are new, as a "
        "classifier's head is, name them in `skip`, and they are initialised as transformers does it.",
        path=(names[0],),
    )
