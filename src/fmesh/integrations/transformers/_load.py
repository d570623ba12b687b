"""`load_pretrained`. Every rank plans the whole load from the files' headers, and `restore_into` carries it out."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

import fmesh
from fmesh.integrations.transformers import _adapters as adapters
from fmesh.integrations.transformers._base_weights import BaseWeights, plan_base
from fmesh.integrations.transformers._fitting import Fitted, fit, ties_among
from fmesh.integrations.transformers._folders import ADAPTER_CONFIG, find_folder, has_weights, read_json
from fmesh.integrations.transformers._internals import has_been_loaded, remember_rules, set_initialised
from fmesh.integrations.transformers._names import Skip, selected_by, some
from fmesh.integrations.transformers._ranks import check_backend, from_first, is_first, together
from fmesh.integrations.transformers._skeleton import Skeleton, Slot, has_adapter, skeletons_of

_log = logging.getLogger("fmesh")


def load_pretrained(
    name_or_folder: str | os.PathLike[str], model: nn.Module, backend: fmesh.Backend | None = None, *, skip: Skip = ()
) -> None:
    """Fills a model with what transformers' `from_pretrained` would give. Each rank reads only its own shards.

    Collective with a backend. The model may be on the meta device, and under FSDP2, tensor parallelism, DDP,
    `torch.compile` or activation checkpointing. It gets the weights in its own dtype, the buffers that no file holds,
    and the generation config. As after `from_pretrained`, it is in eval mode. Make the optimizer afterwards: where the
    files hold different values for tied weights, the model gets one more parameter.

    Args:
        name_or_folder: a model's name on the Hub, or a folder with safetensors files. A PEFT model also takes an
            adapter's, and if it is on the meta device, the base model that the adapter names is loaded too.
        skip: new weights, such as a classifier's head, as dotted names or compiled patterns. They are initialised as
            transformers does it, with the first rank's default generator.

    Raises:
        CheckpointError: on every rank, if anything fails on any. A weight that no file holds is an error unless `skip`
            names it. Names and shapes are checked before anything changes.
    """
    check_backend(backend)
    with _drawing_as_first_rank(backend):
        plan = together(lambda: _plan(name_or_folder, model, skip), backend)
    together(lambda: plan.prepare(torch.device("cpu") if backend is None else backend.device), backend)
    fmesh.restore_into(dict(plan.fitted.values), model, backend, skip=plan.staying)
    plan.finish(should_log=is_first(backend))
    set_initialised([*model.modules(), *model.parameters(), *model.buffers()], True)
    model.eval()


@contextlib.contextmanager
def _drawing_as_first_rank(backend: fmesh.Backend | None) -> Iterator[None]:
    """Makes all ranks draw the same numbers. A rank that was seeded differently has its own generator back after."""
    own = torch.get_rng_state()
    first = from_first(own.numpy().tobytes(), backend)
    state = torch.frombuffer(bytearray(first), dtype=torch.uint8)
    with torch.random.fork_rng(devices=[], enabled=not state.equal(own)):
        torch.set_rng_state(state)
        yield


@attrs.frozen
class _BaseLoad:
    """The part of a load that concerns the base model. An adapter that goes into a filled model has none."""

    name: str
    weights: BaseWeights
    generation_config: Any


@attrs.frozen
class _LoadPlan:
    skeleton: Skeleton
    """The skeleton of the base model."""
    base: _BaseLoad | None
    fitted: Fitted
    staying: list[str]
    """The names in the live model's state that keep their values."""

    def prepare(self, device: torch.device) -> None:
        """Changes what `restore_into` cannot: ties, dtypes, and the buffers that are in no state dict."""
        for replacement in reversed(self.fitted.replacements):
            replacement.apply()
        for name, value in self.base.weights.buffers.items() if self.base else ():
            slot = self.skeleton.slots[name]
            old = slot.tensor
            value = value.to(device if old.is_meta else old.device)
            if isinstance(old, DTensor):
                value = distribute_tensor(value, old.device_mesh, old.placements, src_data_rank=None)
            setattr(slot.module, slot.attribute, value)

    def finish(self, *, should_log: bool) -> None:
        if self.base is None:
            return
        model: Any = self.skeleton.live[""]
        remember_rules(model, self.base.weights.rules)
        model.name_or_path = model.config.name_or_path = self.base.name
        if self.base.generation_config is not None:
            model.generation_config = self.base.generation_config
        parted = [each.slots[0].name for each in self.fitted.replacements if each.unties]
        if parted:
            tensors = {name: slot.tensor for name, slot in self.skeleton.slots.items()}
            ties = model.all_tied_weights_keys.items()
            model.all_tied_weights_keys = {one: other for one, other in ties if tensors.get(one) is tensors.get(other)}
        if should_log and parted:
            _log.info("%s has values of its own for %s, which is no longer tied.", self.base.name, some(parted))
        if should_log and (redrawn := self.base.weights.redrawn):
            _log.warning("%s holds %s, but `skip` has had that initialised anew.", self.base.name, some(redrawn))
        if should_log and self.base.weights.unused:
            _log.warning("%s also holds %s, which the model lacks.", self.base.name, some(self.base.weights.unused))


def _plan(name_or_folder: str | os.PathLike[str], live: nn.Module, skip: Skip) -> _LoadPlan:
    planner = _LoadPlanner(live, skip)
    folder = find_folder(name_or_folder, planner.base.model.config)
    if (folder / ADAPTER_CONFIG).exists():
        return planner.with_adapter(os.fspath(name_or_folder), folder)
    return planner.without_adapter(os.fspath(name_or_folder), folder)


class _LoadPlanner:
    """Collects a value for each of the live model's names. In a PEFT model, those differ from the base model's."""

    def __init__(self, live: nn.Module, skip: Skip) -> None:
        (self._whole, self.base), self._live = skeletons_of(live), live
        self._slots = {
            name: self._whole.slots[name] for name in self._whole.model.state_dict() if name in self._whole.slots
        }
        self._base_names = {slot.name: name for name, slot in self.base.slots.items()}
        self._skipped = selected_by(skip, {name: {name, self._base_names.get(name, name)} for name in self._slots})
        self._values: dict[str, torch.Tensor] = {}

    def without_adapter(self, name: str, folder: Path) -> _LoadPlan:
        base = self._add_base(name, folder, replaced=())
        if absent := [each for each in self._adapter_names_left() if each not in self._skipped]:
            raise fmesh.CheckpointError(
                f"every weight must come from a file, but {folder} holds a base model, without the adapter's "
                f"{some(absent)}. Pass the adapter's folder. For a new adapter, pass skip=re.compile('lora_').",
                path=(absent[0],),
            )
        return self._finished(base)

    def with_adapter(self, name: str, folder: Path) -> _LoadPlan:
        _check_takes_adapter(self._whole, folder)
        adapter, base = adapters.plan_adapter(folder, self._live, self._skipped), None
        if has_weights(folder):
            base = self._add_base(name, folder, adapter)
        elif (base_name := _base_for(folder, self.base)) is not None:
            base = self._add_base(base_name, find_folder(base_name, self.base.model.config), adapter)
        self._values |= _with_ties(adapter, self._slots)
        return self._finished(base)

    def _add_base(self, name: str, folder: Path, replaced: Iterable[str]) -> _BaseLoad:
        if has_adapter(self._whole):
            adapters.check_base_can_be_loaded(self._whole)
        copies = adapters.copies_of_base(self._whole, self._slots)

        def in_base(names: Iterable[str]) -> set[str]:
            originals = {copies.get(each, each) for each in names}
            return {self._base_names[each] for each in originals & self._base_names.keys()}

        weights = plan_base(folder, self._live, in_base(self._skipped), in_base(replaced))
        values = {self.base.slots[each].name: value for each, value in weights.state.items()}
        self._values |= values | {copy: values[original] for copy, original in copies.items() if original in values}
        return _BaseLoad(name, weights, _generation_config(folder, self.base.model))

    def _adapter_names_left(self) -> list[str]:
        return [name for name in self._slots if name not in self._values and name not in self._base_names]

    def _finished(self, base: _BaseLoad | None) -> _LoadPlan:
        new = [name for name in self._adapter_names_left() if name in self._skipped]
        values = self._values | adapters.new_adapter_weights(self._live, new)
        staying = [name for name in self._slots if name not in values]
        if stuck := [name for name in staying if self._slots[name].tensor.is_meta]:
            raise fmesh.CheckpointError(
                f"{some(stuck)} would stay on the meta device, since they are neither the base model's nor the active "
                "adapter's. Add further adapters after the load.",
                path=(stuck[0],),
            )
        fitted = fit({slot: values[name] for name, slot in self._slots.items() if name in values})
        return _LoadPlan(self.base, base, fitted, staying)


def _with_ties(values: Mapping[str, torch.Tensor], slots: Mapping[str, Slot]) -> dict[str, torch.Tensor]:
    """Adds the names that are tied to those of `values`."""
    ties = [[slot.name for slot in tie] for tie in ties_among(slots.values())]
    return {other: values.get(other, values[name]) for tie in ties for name in tie if name in values for other in tie}


def _check_takes_adapter(whole: Skeleton, folder: Path) -> None:
    if not has_adapter(whole):
        raise fmesh.CheckpointError(
            f"{folder} holds a PEFT adapter, but the {type(whole.model).__name__} has none to fill. Before you shard "
            "it, wrap it with peft.get_peft_model(model, peft.PeftConfig.from_pretrained(folder))."
        )


def _base_for(adapter: Path, base: Skeleton) -> str | None:
    """Returns the base model that an adapter names, or None if the live one has its weights already."""
    if not any(slot.tensor.is_meta for slot in base.slots.values()):
        if has_been_loaded(base.live[""]):
            return None
        raise fmesh.CheckpointError(
            f"{adapter} holds only an adapter, and the base model has memory but no pretrained weights, as after "
            "to_empty or from_config. Leave it on the meta device, or call load_pretrained with the base model's name "
            "first. If you have filled it in another way, load the adapter with PEFT's load_adapter."
        )
    settings = read_json(adapter / ADAPTER_CONFIG)
    if not (name := settings.get("base_model_name_or_path")) or settings.get("revision"):
        raise fmesh.CheckpointError(
            f"the base model is on the meta device, and the adapter in {adapter} names "
            f"{'a revision of it' if name else 'none'}. Load the base model's folder first."
        )
    return str(name)


def _generation_config(folder: Path, model: Any) -> Any:
    """Returns the folder's settings for `generate`, which older models keep in their config, or None."""
    if not model.can_generate():
        return None
    if (folder / GENERATION_CONFIG_NAME).exists():
        return type(model.generation_config).from_pretrained(folder)
    if (folder / CONFIG_NAME).exists():
        return type(model.generation_config).from_model_config(read_json(folder / CONFIG_NAME))
    return None
