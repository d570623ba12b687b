"""A *member* is one object with its state, and knows how to load a state back into that kind of object.

A module's state has names without wrappers, so that torch.compile, activation checkpointing and DDP may come and go.
"""

import collections
import contextlib
import functools
import gc
import inspect
import itertools
import random
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np
import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from fmesh._core.text import name_path, some
from fmesh._outline.nodes import ContainerNode
from fmesh._tensors.memory import IS_CHECKPOINTABLE, is_checkpointable
from fmesh._tensors.subclasses import drop_caches, memory_key, storages_in, storages_of
from fmesh._torch import modules
from fmesh._torch.modules import WRAPPER_NAMES
from fmesh._tree.containers import saved_kind_of
from fmesh._tree.traversal import Path, leaves_with_path

T = TypeVar("T")

OWN_MODULE = "fmesh_own_module"
"""A key in the root's entry of a state's `_metadata`, which says that a `module` in the state's names is not DDP's."""
# An object may hold a whole data set. What lies beyond these bounds only costs a copy.
_DEPTH, _BREADTH = 6, 100_000
_CLOSED = (torch.Tensor, torch.nn.Module, type, types.ModuleType, types.FunctionType)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)


def _unwrapped(name: str) -> list[str]:
    return [part for part in name.split(".") if part not in WRAPPER_NAMES]


def without_wrappers(name: str) -> str:
    """Removes the wrappers' parts from a name. DDP's "module" stays, since only the model can tell whose it is."""
    return ".".join(_unwrapped(name))


def name_cleaner(root: torch.nn.Module) -> Callable[[str], str]:
    """Returns a function that removes wrappers from the names in `root`, and "module" only where DDP put it."""
    modules = root.named_modules(remove_duplicate=False)
    parallel = {
        without_wrappers(name) for name, each in modules if isinstance(each, DistributedDataParallel | DataParallel)
    }

    def clean(name: str) -> str:
        parts = _unwrapped(name)
        if parallel:
            parts = [part for at, part in enumerate(parts) if part != "module" or ".".join(parts[:at]) not in parallel]
        return ".".join(parts)

    return clean


def bare(name: str) -> str:
    """Removes every part that may be a wrapper's, from a name whose model is not at hand."""
    return ".".join([part for part in _unwrapped(name) if part != "module"])


def _by_bare_name(names: Iterable[Any]) -> dict[str, str]:
    """Maps each bare name to its full name, unless several names have the same bare one."""
    found = collections.defaultdict(list)
    for name in names:
        if isinstance(name, str):
            found[bare(name)].append(name)
    return {key: same[0] for key, same in found.items() if len(same) == 1}


def with_names(node: ContainerNode, live: Iterable[Any], aliases: Mapping[str, str] | None = None) -> ContainerNode:
    """Renames each saved child to the live name that differs only in wrappers. `aliases` lead to live names too."""
    wanted, saved = set(live), node.children
    if not node.form.is_mapping or wanted <= saved.keys():
        return node
    missing = {name: name for name in wanted - saved.keys()}
    missing |= {alias: name for alias, name in (aliases or {}).items() if name in missing}
    spare = _by_bare_name(saved.keys() - wanted)
    renamed: dict[str, str] = {}
    for key, name in _by_bare_name(missing).items():
        if key in spare:
            renamed.setdefault(missing[name], spare[key])
    new_names = {old: new for new, old in renamed.items()}
    return attrs.evolve(node, children={new_names.get(key, key): child for key, child in saved.items()})


def near(given: Any) -> Iterator[Any]:
    """Yields what an object or its `state_dict` refers to, nearest first. It opens no module or optimizer state."""
    level, seen = [given], set[int]()
    # A Generator has no such method. Another object's may be a builtin, or name a variable that is unset.
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        variables = inspect.getclosurevars(given.state_dict)
        level += [*variables.nonlocals.values(), *variables.globals.values()]
    for _ in range(_DEPTH):
        level = list({id(each): each for each in level if id(each) not in seen}.values())
        seen.update(map(id, level))
        yield from level
        for each in level:
            if issubclass(type(each), torch.optim.Optimizer):
                seen.update(id(getattr(each, name, None)) for name in ("state", "param_groups"))
        # Unlike `vars`, this runs none of the objects' code, and it sees into containers and slots alike.
        referred = gc.get_referents(*[each for each in level if not issubclass(type(each), _CLOSED)])
        level = list(itertools.islice(filter(gc.is_tracked, referred), _BREADTH))


def loose_tensors(given: object) -> list[torch.Tensor]:
    """Returns the tensors that an object holds outside any module and any optimizer's state."""
    return [each for each in near(given) if issubclass(type(each), torch.Tensor)]


def _wrapped_tensors(given: object, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns those tensors of an object's state that belong to a module or an optimizer that the object wraps."""
    owned: dict[int, torch.Tensor] = {}
    attributes: list[torch.Tensor] = []
    for each in near(given) if tensors else ():
        if issubclass(type(each), torch.nn.Module):
            owned |= {id(weight): weight for weight in weights_of(each)}
        elif issubclass(type(each), torch.optim.Optimizer):
            owned |= {id(leaf): leaf for leaf in tensors_in(getattr(each, "state", None))}
        elif issubclass(type(each), torch.Tensor):
            attributes.append(each)
    # What the object keeps for itself, such as the best weights so far, may start as a view of the model's.
    in_state = set(map(id, tensors))
    kept = storages_of(each for each in attributes if id(each) in in_state or id(each) not in owned)
    keys = set(map(memory_key, owned.values()))
    return [each for each in tensors if memory_key(each) in keys and kept.isdisjoint(storages_in(each))]


class ObjectGroup:
    """The objects that were passed to `merged`."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self.objects = tuple(objects)


def shares_of(
    whole: T,
    states: Sequence[object],
    children: Callable[[T], Mapping[Any, T] | None],
    rebuild: Callable[[T, dict[Any, T]], T],
    heirs: Sequence[int] | None = None,
) -> list[T]:
    """Returns what each of several merged objects gets of `whole`: all but the keys that only the others have.

    `states` are the objects' live states, in which anything but a mapping is a leaf. `children` returns a level of
    `whole`, or None for a leaf, and `rebuild` makes that level anew from the children that are kept. `heirs` numbers
    the objects that get the top level's keys which none of them has. By default all do.
    """
    mappings = {at: state for at, state in enumerate(states) if isinstance(state, Mapping)}
    if len(mappings) < 2 or (level := children(whole)) is None:
        return [whole] * len(states)
    owners = collections.defaultdict(list)
    for at, state in mappings.items():
        for key in state:
            owners[key].append(at)
    kept: dict[int, dict[Any, T]] = {at: {} for at in mappings}
    takers = list(mappings) if heirs is None else [at for at in heirs if at in mappings]
    for key, child in level.items():
        if key in owners:
            inner = shares_of(child, [mappings[at][key] for at in owners[key]], children, rebuild)
        else:
            inner = [child] * len(takers)
        for at, share in zip(owners.get(key, takers), inner, strict=True):
            kept[at][key] = share
    return [rebuild(whole, kept[at]) if at in kept else whole for at in range(len(states))]


def has_state_dict(given: object) -> bool:
    return callable(getattr(given, "state_dict", None)) and callable(getattr(given, "load_state_dict", None))


def is_generator(given: object) -> bool:
    """Whether something is a generator of random numbers, or one of the two modules that have a global one."""
    return isinstance(given, _GENERATORS) or given is random or given is np.random


def is_object(given: object) -> bool:
    """Whether something is saved by its state. A container never is, not even a dataclass with a `state_dict`."""
    if isinstance(given, torch.nn.Module | torch.optim.Optimizer | torch.Generator):
        return True
    if saved_kind_of(given) is not None or isinstance(given, type):
        return False
    return has_state_dict(given) or is_generator(given)


def tensors_in(state: object) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves_with_path(state) if isinstance(leaf, torch.Tensor)]


def weights_of(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


class Member:
    """Any object with `state_dict` and `load_state_dict`. It gets the saved state, whatever keys it has now."""

    order = 2
    """Members are loaded in ascending `order`."""
    is_closed = False
    """Whether its state has fixed keys."""
    loader_paths: Sequence[Path] = ()
    """Where in its state a data loader's lies, which is the empty path if it is one. Only a target's are looked for."""

    def __init__(self, given: Any, state: object) -> None:
        self.given, self.state = given, state

    @functools.cached_property
    def modules(self) -> Mapping[tuple[Any, ...], torch.nn.Module]:
        """The modules whose weights are in its state, by where they lie in it. Such an object wraps a model."""
        found = dict(_modules_near(getattr(self.given, "__dict__", {}), ()))
        stored = storages_of(tensors_in(self.state)) if found else set()
        return {path: each for path, each in found.items() if not stored.isdisjoint(storages_of(weights_of(each)))}

    @functools.cached_property
    def held(self) -> list[torch.Tensor]:
        """The parameters and buffers of `modules`."""
        return [each for module in self.modules.values() for each in weights_of(module)]

    @functools.cached_property
    def weights(self) -> list[torch.Tensor]:
        """The tensors of its state that must have been saved, in this very shape and dtype."""
        own = storages_of(self.held)
        return [each for each in tensors_in(self.state) if not own.isdisjoint(storages_in(each))] if own else []

    def in_place(self) -> list[torch.Tensor]:
        """Returns the tensors of its state that are filled in place. Any other may be a view of unrelated data."""
        return _wrapped_tensors(self.given, tensors_in(self.state))

    def aliases(self) -> Mapping[str, str]:
        """Maps the other names under which keys of its state may have been saved to those keys."""
        return {}

    @property
    def has_own_loading(self) -> bool:
        """Whether `load` runs code that is not torch's, and so may do anything to its tensors."""
        return True

    def writing_mode(self) -> contextlib.AbstractContextManager[object]:
        """Returns the mode to load in. Weights that were made in inference mode may be written to only in that mode.

        Other tensors do not count, since a model that is being trained may have a cache from its last evaluation.
        """
        parameters = [each for each in self.held if isinstance(each, torch.nn.Parameter)]
        is_for_inference = any(each.is_inference() for each in (*parameters, *self.weights))
        return torch.inference_mode() if is_for_inference else contextlib.nullcontext()

    def load(self, state: Any) -> None:
        with self.writing_mode():
            self.given.load_state_dict(state)
        self._drop_caches()

    def _drop_caches(self) -> None:
        for tensor in self.held:
            drop_caches(tensor)


def _modules_near(given: object, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], torch.nn.Module]]:
    """Yields the modules that are attributes of an object, or lie in a list or a dict that is one."""
    if isinstance(given, torch.nn.Module):
        yield path, given
    elif isinstance(given, dict | list | tuple) and len(path) < 2:
        for key, item in given.items() if isinstance(given, dict) else enumerate(given):
            yield from _modules_near(item, (*path, key))


class ModuleMember(Member):
    """A module, whose state has names without wrappers."""

    order = 0
    is_closed = True

    def __init__(self, module: torch.nn.Module) -> None:
        raw, self._clean = module.state_dict(), name_cleaner(module)
        self._raw_names: dict[Any, Any] = {}
        state: Any = collections.OrderedDict()
        for raw_name, value in raw.items():
            name = self._clean(raw_name) if isinstance(raw_name, str) else raw_name
            if self._raw_names.setdefault(name, raw_name) != raw_name:
                raise ValueError(f"without wrappers, {raw_name!r} and {self._raw_names[name]!r} are one name")
            state[name] = value
        self._raw_versions = modules.versions_of(raw)
        if self._raw_versions:
            cleaned = {self._clean(name): version for name, version in self._raw_versions.items()}
            if any(name.rpartition(".")[2] == "module" for name in cleaned):
                cleaned[""] = {**cleaned.get("", {}), OWN_MODULE: True}
            modules.set_versions(state, collections.OrderedDict(cleaned))
        super().__init__(module, state)
        self._check_parameters_are_whole()

    def _check_parameters_are_whole(self) -> None:
        """Raises for a weight whose attributes mark it as a shard. A state dict drops those, so the module is asked."""
        if marked := storages_of(filter(is_checkpointable, self.held)):
            for path, leaf in leaves_with_path(self.state):
                if type(leaf) is torch.Tensor and not marked.isdisjoint(storages_in(leaf)):
                    raise ValueError(f"{name_path(path)} {IS_CHECKPOINTABLE}")

    @functools.cached_property
    def modules(self) -> Mapping[tuple[Any, ...], torch.nn.Module]:
        return {(): self.given}

    @functools.cached_property
    def weights(self) -> list[torch.Tensor]:
        """The parameters and buffers in the state. If a hook hides a parameter, the tensors that it adds count too."""
        state: Any = self.state
        tensors = [value for key, value in state.items() if torch.is_tensor(value) and not modules.is_extra_state(key)]
        parameters = storages_of(each for each in self.held if isinstance(each, torch.nn.Parameter))
        if (stored := storages_of(tensors)) == parameters:
            return tensors
        extra = {id(each) for key, value in state.items() if modules.is_extra_state(key) for each in tensors_in(value)}
        found = tensors if parameters - stored else [each for each in super().weights if id(each) not in extra]
        resized = storages_of(modules.resized_on_load(self.given))
        return [each for each in found if resized.isdisjoint(storages_in(each))]

    def in_place(self) -> list[torch.Tensor]:
        """Returns the weights and the copies that hooks made of them, but no view of a plain attribute."""
        attributes = [value for each in self.given.modules() for value in vars(each).values() if torch.is_tensor(value)]
        if not (attributes and (foreign := storages_of(attributes) - storages_of(self.held))):
            return self.weights
        return [each for each in self.weights if foreign.isdisjoint(storages_in(each))]

    def aliases(self) -> Mapping[str, str]:
        return {self._clean(old): self._clean(new) for old, new in modules.old_weight_norm_names(self.given).items()}

    @property
    def has_own_loading(self) -> bool:
        return not modules.loads_as_torch_does(self.given)

    def load(self, state: Any) -> None:
        raw = collections.OrderedDict([(self._raw_names[name], value) for name, value in state.items()])
        saved = modules.versions_of(state)
        modules.set_versions(raw, {name: saved.get(self._clean(name), own) for name, own in self._raw_versions.items()})
        # The keys are the module's own, so any that it misses were left out by its own hook, as frozen weights may be.
        lenient = {"strict": False} if "strict" in inspect.signature(self.given.load_state_dict).parameters else {}
        with self.writing_mode():
            outcome = self.given.load_state_dict(raw, **lenient)
        if unexpected := getattr(outcome, "unexpected_keys", None):
            raise ValueError(
                f"it does not take back its own keys {some(list(map(repr, unexpected)))}, so it lacks a load hook"
            )
        self._drop_caches()
