"""Gives memory to the parameters and buffers of modules that were made on the meta device."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path, some
from fmesh._state.objects.capture import Found
from fmesh._state.objects.members import tensors_in, weights_of
from fmesh._state.objects.names import name_cleaner
from fmesh._tensors.subclasses import (
    Parts,
    contents,
    local_part,
    plain_tensors,
    put_together,
    rewrapped,
    storages_of,
)
from fmesh._tensors.views import flagged_like
from fmesh._torch import modules
from fmesh._torch.dtensor import with_local
from fmesh._tree.traversal import Path, leaves_with_path


class OnMeta(NamedTuple):
    path: Path
    module: torch.nn.Module | None
    """The outermost one, if it is a module's."""
    tensor: torch.Tensor
    is_hidden: bool
    """Whether the state dict has only copies that a hook made of it, or so it seems."""


def would_stay(paths: Sequence[Path], why: str) -> CheckpointError:
    return CheckpointError(
        f"{some(list(map(name_path, paths)))} would stay on the meta device, because {why}. Give it its values on a "
        "real device first.",
        path=paths[0],
    )


def _meta_tensors(root: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Each with its name, and whether a state dict would usually have it."""
    for prefix, module in root.named_modules():
        found = [(name, each, True) for name, each in module.named_parameters(recurse=False)]
        found += [
            (name, each, modules.is_persistent(module, name)) for name, each in module.named_buffers(recurse=False)
        ]
        # An attribute with a `grad_fn` is worked out anew in each forward pass, as `weight_norm`'s is.
        attributes = [(name, each) for name, each in vars(module).items() if torch.is_tensor(each) and not each.grad_fn]
        found += [(name, each, False) for name, each in attributes if not hasattr(module, f"{name}_g")]
        yield from ((f"{prefix}.{name}".lstrip("."), each, is_state) for name, each, is_state in found if each.is_meta)


def find_on_meta(tree: object, objects: Mapping[int, Found]) -> list[OnMeta]:
    """Raises for a tensor that no state can fill."""
    found: list[OnMeta] = []
    stuck: list[Path] = []
    for _, path, members in objects.values():
        for member, module in [(each, module) for each in members for module in each.modules.values()]:
            attributes = (value for each in module.modules() for value in vars(each).values())
            if not any(isinstance(each, torch.Tensor) and each.is_meta for each in (*member.held, *attributes)):
                continue
            tensors = list(_meta_tensors(module))
            clean, listed = name_cleaner(module), [each for each in tensors_in(member.state) if each.is_meta]
            stored = storages_of(listed)
            has_copies = bool(stored - storages_of(member.held))
            for name, tensor, is_state in tensors:
                is_hidden = stored.isdisjoint(storages_of([tensor]))
                if is_hidden and not (is_state and has_copies):
                    stuck.append((*path, clean(name)))
                found.append(OnMeta((*path, clean(name)), module, tensor, is_hidden))
    if stuck:
        raise would_stay(stuck, "it is not in the state dict, as a buffer with persistent=False is not")
    return found + _others_on_meta(tree, objects)


def _others_on_meta(tree: object, objects: Mapping[int, Found]) -> list[OnMeta]:
    """Parameters in the tree itself, which an optimizer may hold, and the tensors of objects that are no modules."""
    found: list[tuple[Path, torch.Tensor]]
    found = [(path, leaf) for path, leaf in leaves_with_path(tree) if isinstance(leaf, torch.nn.Parameter)]
    for _, prefix, members in objects.values():
        for member in (each for each in members if not each.is_closed):
            leaves = [(prefix + path, leaf) for path, leaf in leaves_with_path(member.state) if torch.is_tensor(leaf)]
            if any(leaf.is_meta for _, leaf in leaves):
                weights = set(map(id, member.weights()))
                found += [(path, leaf) for path, leaf in leaves if id(leaf) not in weights]
    return [OnMeta(path, None, tensor, is_hidden=False) for path, tensor in found if tensor.is_meta]


def allocate(found: Sequence[OnMeta], device: torch.device) -> None:
    """Each tensor stays the same object, so ties and optimizers hold. Views of one storage stay so."""
    storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
    by_module: dict[torch.nn.Module | None, list[OnMeta]] = {}
    for each in found:
        by_module.setdefault(each.module, []).append(each)
    with contextlib.ExitStack() as stack, torch.no_grad():
        for module, tensors in by_module.items():
            offloaded = set() if module is None else modules.offloaded_parameters(module)
            stack.enter_context(contextlib.nullcontext() if module is None else modules.swapping_tensors(module))
            for _, _, tensor, is_hidden in tensors:
                if tensor.is_meta:
                    _swap(tensor, torch.device("cpu") if id(tensor) in offloaded else device, storages)
                if is_hidden:
                    for plain in _floats_in(tensor):
                        plain.fill_(torch.nan)
        storages.clear()  # FSDP2 now moves uneven shards, one by one.


def _swap(
    tensor: torch.Tensor, device: torch.device, storages: dict[torch.UntypedStorage, torch.UntypedStorage]
) -> None:
    def real(plain: torch.Tensor) -> torch.Tensor:
        old = plain.untyped_storage()
        if old not in storages:
            storages[old] = torch.empty(old.nbytes(), dtype=torch.uint8, device=device).untyped_storage()
        made = torch.empty(0, dtype=plain.dtype, device=device)
        return made.set_(storages[old], plain.storage_offset(), plain.shape, plain.stride())

    local = local_part(tensor)
    if isinstance(stored := contents(local), Parts):
        new = put_together(stored.recipe, {name: real(part) for name, part in stored.tensors.items()}, local)
    else:
        new = rewrapped(local, real(stored))
    new = flagged_like(with_local(tensor, new) if isinstance(tensor, DTensor) else new, tensor)
    vars(new).update({name: value for name, value in vars(tensor).items() if name not in vars(new)})
    torch.utils.swap_tensors(tensor, new)


def _floats_in(tensor: torch.Tensor) -> list[torch.Tensor]:
    plain = plain_tensors(contents(local_part(tensor)))
    return [each for each in plain if each.is_floating_point() and each.itemsize > 1 and each.numel()]


def check_filled(found: Sequence[OnMeta]) -> None:
    """Only a module's hooks can fill a hidden tensor. `allocate` made it NaN, so this can tell whether they did."""
    owners = {each.module for each in found if each.module is not None}
    in_use = {id(tensor) for module in owners for tensor in weights_of(module)}
    hidden = [each for each in found if each.is_hidden and id(each.tensor) in in_use]
    if unfilled := [each.path for each in hidden if any(plain.isnan().all() for plain in _floats_in(each.tensor))]:
        raise CheckpointError(
            f"{some(list(map(name_path, unfilled)))} was on the meta device, and nothing in the state dict filled it. "
            "It is now NaN. Give it its values on a real device first.",
            path=unfilled[0],
        )
