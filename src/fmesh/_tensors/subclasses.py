"""Tensor subclasses, through `__tensor_flatten__`.

A *wrapper* only holds a plain tensor of its own shape and dtype, and is stored as that. Any other is stored in *parts*.
"""

import enum
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch.distributed.tensor import DTensor

from fmesh._sharding.boxes import row_major_stride
from fmesh._tensors.memory import Data, check_plain
from fmesh._tensors.views import flagged_like, view_key
from fmesh._torch.dtensor import local_of, waited, with_local
from fmesh._tree.containers import entries, kind_of
from fmesh._tree.traversal import leaves_with_path

Plain = TypeVar("Plain", bound=Data)
Recipe: TypeAlias = dict[str, Any]
"""How parts make a tensor, as a plain value. docs/format.md describes it."""
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Parts(NamedTuple):
    recipe: Recipe
    tensors: Mapping[str, torch.Tensor]
    """The plain tensors inside, by their dotted attribute names."""
    nbytes: int
    """The bytes that the tensor would take if it were plain."""


def _can_flatten(tensor: object) -> bool:
    return hasattr(tensor, "__tensor_flatten__") and hasattr(tensor, "__tensor_unflatten__")


def _is_subclass(tensor: torch.Tensor) -> bool:
    kind = type(tensor)
    return kind not in _PLAIN and _can_flatten(kind) and not (isinstance(tensor, DTensor) or tensor.is_nested)


def _as_wrapper(tensor: Any) -> tuple[str, Any] | None:
    """Returns the attribute that holds a wrapper's tensor, and its context, or None if this is no wrapper."""
    names, context = tensor.__tensor_flatten__()
    may_have_caches = len(names) > 1 and any(_is_alike(getattr(tensor, name), tensor) for name in names)
    # What `detach` drops is a cache and not state, as a float8 weight's scale is.
    if may_have_caches and _can_flatten(detached := tensor.detach()):
        names, context = detached.__tensor_flatten__()
    if len(names) != 1 or not _is_alike(getattr(tensor, names[0]), tensor):
        return None
    has_numbers = any(type(leaf) in (int, float) for _, leaf in leaves_with_path(context))
    return None if has_numbers and not _shows_its_tensor(tensor, names[0], context) else (names[0], context)


def _shows_its_tensor(tensor: Any, name: str, context: Any) -> bool:
    """Tests on a small probe that the subclass shows its tensor unchanged. A number in the context may be a scale."""
    try:
        shape = (2,) * tensor.ndim
        inner = torch.full(shape, 3, dtype=tensor.dtype, device="cpu")
        probe = type(tensor).__tensor_unflatten__({name: inner.clone()}, context, inner.shape, inner.stride())
        return torch.zeros_like(inner).copy_(probe).equal(inner)
    except Exception:  # A subclass need not support any of that, and storing its parts is always right.
        return False


def _is_alike(inner: object, outer: torch.Tensor) -> bool:
    return isinstance(inner, torch.Tensor) and (inner.shape, inner.dtype) == (outer.shape, outer.dtype)


def contents(tensor: torch.Tensor) -> torch.Tensor | Parts:
    """Returns what is stored of a local tensor, or raises a ValueError if it cannot be stored."""
    inner = tensor
    while _is_subclass(inner):
        if (wrapper := _as_wrapper(inner)) is None:
            tensors: dict[str, torch.Tensor] = {}
            return Parts(_take_apart(tensor, "", tensors), tensors, tensor.numel() * tensor.dtype.itemsize)
        inner = getattr(inner, wrapper[0])
    check_plain(inner)
    return inner


def plain_tensors(found: Plain | Parts) -> list[Plain | torch.Tensor]:
    return list(found.tensors.values()) if isinstance(found, Parts) else [found]


def tie_key(found: torch.Tensor | Parts) -> tuple[Hashable, ...]:
    return (repr(found.recipe), *map(view_key, found.tensors.values())) if isinstance(found, Parts) else view_key(found)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return local_of(tensor) if isinstance(tensor, DTensor) else waited(tensor)


def plain_in(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the plain tensors behind a tensor, a DTensor or a subclass. One that cannot be saved may have none."""
    local = local_part(tensor)
    if type(local) in _PLAIN and local.layout is torch.strided:
        return [local]
    try:
        return plain_tensors(contents(local))
    except ValueError:
        return []


def memory_key(tensor: torch.Tensor) -> Hashable:
    """Returns a key that is equal for tensors, DTensors or subclasses that are the same view of the same memory."""
    return tuple(map(view_key, plain_in(tensor))) or id(tensor)


def storages_in(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in plain_in(tensor)]


def storages_of(tensors: Iterable[torch.Tensor]) -> set[torch.UntypedStorage]:
    return {storage for tensor in tensors for storage in storages_in(tensor)}


def rewrapped(wrapper: Any, plain: torch.Tensor) -> torch.Tensor:
    """Wraps `plain` in the same wrappers as `wrapper` has, if it has any."""
    if not _is_subclass(wrapper) or (found := _as_wrapper(wrapper)) is None:
        return plain
    inner = {found[0]: rewrapped(getattr(wrapper, found[0]), plain)}
    made: torch.Tensor = type(wrapper).__tensor_unflatten__(inner, found[1], plain.shape, plain.stride())
    return made


def with_plain(tensor: torch.Tensor, replace: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Returns a tensor of the same class, sharding, flags and attributes, with each plain tensor in it replaced."""
    local = local_part(tensor)
    if isinstance(stored := contents(local), Parts):
        new = put_together(stored.recipe, {name: replace(part) for name, part in stored.tensors.items()}, local)
    else:
        new = rewrapped(local, replace(stored))
    new = flagged_like(with_local(tensor, new) if isinstance(tensor, DTensor) else new, tensor)
    vars(new).update({name: value for name, value in vars(tensor).items() if name not in vars(new)})
    return new


def drop_caches(tensor: torch.Tensor) -> None:
    """Clears a wrapper's cached tensors, such as a float8 weight's scale, before its values change."""
    local: Any = local_part(tensor)
    while _is_subclass(local) and (found := _as_wrapper(local)) is not None:
        for name in set(local.__tensor_flatten__()[0]) - {found[0]}:
            setattr(local, name, None)
        local = getattr(local, found[0])


def _class_name(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _plain_context(context: Any, lost: list[object]) -> Any:
    """Converts a context to plain containers and values. `lost` collects what cannot be rebuilt from those."""
    if (kind := kind_of(context)) is not None:
        keys, items = entries(context, kind)
        plain = [_plain_context(item, lost) for item in items]
        if type(context) is list or type(context) is tuple:
            return type(context)(plain)
        lost += [] if type(context) is dict else [context]
        return {_plain_context(key, lost): item for key, item in zip(keys, plain, strict=True)}
    if isinstance(context, enum.Enum):
        lost.append(context)
        return context.name
    if callable(context) and hasattr(context, "__qualname__"):
        lost.append(context)
        return _class_name(context)
    return context


def _take_apart(tensor: Any, prefix: str, tensors: dict[str, torch.Tensor]) -> Recipe:
    names, context = tensor.__tensor_flatten__()
    parts: dict[str, Recipe | None] = {}
    for name in names:
        if _is_subclass(part := getattr(tensor, name)):
            parts[name] = _take_apart(part, f"{prefix}{name}.", tensors)
        else:
            check_plain(part)
            parts[name], tensors[prefix + name] = None, part
    lost: list[object] = []
    plain = _plain_context(context, lost)
    shape = tuple(tensor.shape)
    return {"class": _class_name(type(tensor)), "shape": shape, "context": plain, "exact": not lost, "parts": parts}


def _safe_class(recipe: Recipe) -> Any:
    name = recipe["class"]
    allowed = [each if isinstance(each, tuple) else (each, None) for each in torch.serialization.get_safe_globals()]
    classes = [(cls, alias) for cls, alias in allowed if isinstance(cls, type) and issubclass(cls, torch.Tensor)]
    cls = next((cls for cls, alias in classes if name in (alias, _class_name(cls))), None)
    if cls is None or cls is DTensor or not _can_flatten(cls):
        raise ValueError(
            f"it is a {name}, and fmesh imports nothing. Import its package, and if that does not do it, pass the "
            "class to torch.serialization.add_safe_globals. Or put a tensor of that class there"
        )
    if not recipe["exact"]:
        raise ValueError(f"the settings of a {name} are not plain values. Put such a tensor there")
    return cls


def check_can_make(recipe: Recipe) -> None:
    """Raises a ValueError unless `put_together` can do without a `like`."""
    _safe_class(recipe)
    for part in recipe["parts"].values():
        if part is not None:
            check_can_make(part)


def put_together(recipe: Recipe, tensors: Mapping[str, torch.Tensor], like: Any, prefix: str = "") -> torch.Tensor:
    """Rebuilds a subclass from its parts. `like` is None, or a tensor with this very recipe."""
    cls = _safe_class(recipe) if like is None else type(like)
    context = recipe["context"] if like is None else like.__tensor_flatten__()[1]
    inner = {
        name: tensors[prefix + name]
        if part is None
        else put_together(part, tensors, None if like is None else getattr(like, name), f"{prefix}{name}.")
        for name, part in recipe["parts"].items()
    }
    shape = torch.Size(recipe["shape"])
    made: torch.Tensor = cls.__tensor_unflatten__(inner, context, shape, row_major_stride(shape))
    return made
