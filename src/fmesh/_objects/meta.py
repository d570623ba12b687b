"""Gives memory to the parameters and buffers of modules that were made on the meta device."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path, some
from fmesh._objects.capture import FoundObject
from fmesh._objects.members import name_cleaner, tensors_in, weights_of
from fmesh._tensors.subclasses import memory_key, plain_in, storages_of, with_plain
from fmesh._tensors.views import laid_over
from fmesh._torch import modules
from fmesh._tree.traversal import Path, leaves_with_path


class OnMeta(NamedTuple):
    path: Path
    module: torch.nn.Module | None
    """The outermost module that has the tensor, if any has."""
    tensor: torch.Tensor
    is_read: bool
    """Whether the restore itself fills all of it. If not, that is left to the object's hooks, which may not do it."""


class Marked(NamedTuple):
    """A tensor whose new memory holds a pattern, which shows later whether anything has filled it."""

    on_meta: OnMeta
    writes: int
    """torch's count of the writes to the tensor, just after the pattern was written."""


_PATTERNS = {1: 0x7F, 2: 0x7FA5, 4: 0x7FA5_A5A5, 8: 0x7FF5_A5A5_A5A5_A5A5}
"""The pattern for each element size. It is no valid bool, and as a float of 16 bits or more, a NaN that no op gives."""
_INTS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def would_stay(paths: Sequence[Path], why: str) -> CheckpointError:
    return CheckpointError(
        f"{some(list(map(name_path, paths)))} would stay on the meta device, because {why}. Give it its values on a "
        "real device first.",
        path=paths[0],
    )


def _meta_tensors(root: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Yields each tensor on the meta device, with its name and whether a state dict would usually have it."""
    for prefix, module in root.named_modules():
        found = [(name, each, True) for name, each in module.named_parameters(recurse=False)]
        found += [
            (name, each, modules.is_persistent(module, name)) for name, each in module.named_buffers(recurse=False)
        ]
        # An attribute with a `grad_fn` is worked out anew in each forward pass, as `weight_norm`'s is.
        attributes = [(name, each) for name, each in vars(module).items() if torch.is_tensor(each) and not each.grad_fn]
        found += [(name, each, False) for name, each in attributes if not hasattr(module, f"{name}_g")]
        yield from ((f"{prefix}.{name}".lstrip("."), each, is_state) for name, each, is_state in found if each.is_meta)


def find_on_meta(tree: object, objects: Mapping[int, FoundObject]) -> list[OnMeta]:
    """Returns the tensors of a target that are on the meta device. Raises for one that no state can fill."""
    found: list[OnMeta] = []
    stuck: list[Path] = []
    for _, path, members in objects.values():
        for member, module in [(each, module) for each in members for module in each.modules.values()]:
            attributes = (value for each in module.modules() for value in vars(each).values())
            if not any(isinstance(each, torch.Tensor) and each.is_meta for each in (*member.held, *attributes)):
                continue
            tensors = list(_meta_tensors(module))
            clean, listed = name_cleaner(module), [each for each in tensors_in(member.state) if each.is_meta]
            stored, read = storages_of(listed), set(map(memory_key, member.in_place()))
            has_copies = bool(stored - storages_of(member.held))
            for name, tensor, is_state in tensors:
                is_hidden = stored.isdisjoint(storages_of([tensor]))
                if is_hidden and not (is_state and has_copies):
                    stuck.append((*path, clean(name)))
                found.append(OnMeta((*path, clean(name)), module, tensor, memory_key(tensor) in read))
    if stuck:
        raise would_stay(stuck, "it is not in the state dict, as a buffer with persistent=False is not")
    return found + _others_on_meta(tree, objects)


def _others_on_meta(tree: object, objects: Mapping[int, FoundObject]) -> list[OnMeta]:
    """Returns the meta tensors outside modules: parameters in the tree itself, and the state of other objects."""
    found: list[tuple[Path, torch.Tensor]]
    found = [(path, leaf) for path, leaf in leaves_with_path(tree) if isinstance(leaf, torch.nn.Parameter)]
    for _, prefix, members in objects.values():
        for member in (each for each in members if not each.is_closed):
            leaves = [(prefix + path, leaf) for path, leaf in leaves_with_path(member.state) if torch.is_tensor(leaf)]
            if any(leaf.is_meta for _, leaf in leaves):
                weights = set(map(id, member.weights))
                found += [(path, leaf) for path, leaf in leaves if id(leaf) not in weights]
    return [OnMeta(path, None, tensor, is_read=True) for path, tensor in found if tensor.is_meta]


def allocate(found: Sequence[OnMeta], device: torch.device) -> list[Marked]:
    """Gives each tensor memory. It stays the same object, so ties and optimizers hold, and views still share memory."""
    storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
    by_module: dict[torch.nn.Module | None, list[OnMeta]] = {}
    for each in found:
        by_module.setdefault(each.module, []).append(each)
    with contextlib.ExitStack() as stack, torch.no_grad():
        for module, tensors in by_module.items():
            offloaded = set() if module is None else modules.offloaded_parameters(module)
            stack.enter_context(contextlib.nullcontext() if module is None else modules.swapping_tensors(module))
            for _, _, tensor, _ in tensors:
                if tensor.is_meta:
                    _swap(tensor, torch.device("cpu") if id(tensor) in offloaded else device, storages)
        storages.clear()  # FSDP2 now moves uneven shards one by one, and their old memory must be freed as it goes.
    return [_mark(each) for each in found if not each.is_read]


def _swap(
    tensor: torch.Tensor, device: torch.device, storages: dict[torch.UntypedStorage, torch.UntypedStorage]
) -> None:
    def real(plain: torch.Tensor) -> torch.Tensor:
        old = plain.untyped_storage()
        if old not in storages:
            storages[old] = torch.empty(old.nbytes(), dtype=torch.uint8, device=device).untyped_storage()
        return laid_over(storages[old], plain)

    torch.utils.swap_tensors(tensor, with_plain(tensor, real))


def _as_ints(plain: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(plain.detach()) if plain.is_complex() else plain.detach()
    return real.view(_INTS[real.itemsize])


def wipe(plain: torch.Tensor) -> None:
    """Fills a plain tensor with the pattern that stands for no value."""
    ints = _as_ints(plain.conj() if plain.is_conj() else plain)
    ints.fill_(_PATTERNS[ints.itemsize])


def _mark(on_meta: OnMeta) -> Marked:
    for plain in plain_in(on_meta.tensor):
        wipe(plain)
    return Marked(on_meta, modules.count_of_writes(on_meta.tensor))


def _is_unfilled(marked: Marked) -> bool:
    tensor = marked.on_meta.tensor
    is_written = modules.count_of_writes(tensor) != marked.writes
    for plain in plain_in(tensor):
        ints = _as_ints(plain)
        left = ints == _PATTERNS[ints.itemsize]
        if plain.dtype in (torch.bool, torch.int64) or (plain.itemsize > 1 and plain.is_floating_point()):
            # A hook that computes with the pattern gives another NaN.
            if left.any() or (left.numel() and plain.isnan().all()):
                return True
        elif left.numel() and left.all() and not is_written:  # In these dtypes the pattern may be a real value.
            return True
    return False


def check_filled(marked: Sequence[Marked]) -> None:
    """Raises if a marked tensor that is still in use has its pattern, after the objects have loaded."""
    owners = {each.on_meta.module for each in marked if each.on_meta.module is not None}
    in_use = {id(tensor) for module in owners for tensor in weights_of(module)}
    if unfilled := [each.on_meta.path for each in marked if id(each.on_meta.tensor) in in_use and _is_unfilled(each)]:
        raise CheckpointError(
            f"{some(list(map(name_path, unfilled)))} was on the meta device, and the state dict did not fill it, or "
            "not all of it, so it has no values. Give it its values on a real device first.",
            path=unfilled[0],
        )
