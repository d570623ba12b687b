"""Finds the objects in a tree, and asks each for its state, once."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._state import values
from fmesh._state.objects.members import GeneratorMember, Group, Member, ModuleMember, is_object
from fmesh._state.objects.optimizers import OptimizerMember, is_packed
from fmesh._state.objects.parameter_names import Scope, name_parameters, scope_of
from fmesh._state.objects.uniting import union_of
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import LocalShard
from fmesh._tensors.subclasses import storages_in, storages_of
from fmesh._tree.containers import Kind, entries, saved_kind_of
from fmesh._tree.traversal import MAX_DEPTH, Path

T = TypeVar("T")


class Found(NamedTuple):
    given: object
    path: Path
    members: Sequence[Member]
    """The object, or those that are merged in it."""


def about_object(path: Path, given: object, failing: str, action: Callable[[], T]) -> T:
    """Runs code of the user's, or checks on it, and says which object it failed for."""
    try:
        return action()
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError | CheckpointError) else f"{type(error).__name__}: {error}"
        text = f"{failing} the {type(given).__name__} at {name_path(path)}: {cause.rstrip('.')}."
        raise CheckpointError(text, path=path) from error


def _members(given: Any) -> list[Member]:
    if isinstance(given, Group):
        found = [member for each in given.objects for member in _members(each)]
        if odd := [member.given for member in found if not isinstance(member.state, Mapping)]:
            raise ValueError(f"only objects whose state is a mapping can be merged, not a {type(odd[0]).__name__}")
        return found
    if isinstance(given, torch.Generator):
        return [GeneratorMember(given, given.get_state())]
    if isinstance(given, torch.nn.Module):
        return [ModuleMember(given)]
    state = given.state_dict()
    is_optimizer = isinstance(given, torch.optim.Optimizer) and is_packed(given, state)
    return [OptimizerMember(given, state) if is_optimizer else Member(given, state)]


class _Search:
    def __init__(self) -> None:
        self.found: dict[int, Found] = {}
        self.loose: dict[Path, dict[int, list[str]]] = collections.defaultdict(dict)
        """The parameters that lie in each container of the tree itself."""
        self.failures: list[CheckpointError] = []
        self._open: set[int] = set()
        self._tensors: list[torch.Tensor] = []

    def visit(self, given: Any, path: Path, depth: int) -> None:
        """Cycles and too great a depth are left to the walk that follows."""
        if depth > MAX_DEPTH or id(given) in self._open or id(given) in self.found:
            return
        if isinstance(given, torch.Tensor):
            self._tensors.append(given)
        elif type(given) is LocalShard:
            self._tensors.append(given.data)
        elif type(given) is PerRank:
            self.visit(given.value, path, depth + 1)
        elif is_object(given):
            try:
                members = about_object(path, given, "cannot take the state of", lambda: _members(given))
            except CheckpointError as error:  # The other ranks may be waiting in a collective of the next object.
                self.failures.append(error)
                members = []
            self.found[id(given)] = Found(given, path, members)
            for member in members:
                self.visit(member.state, path, depth + 1)
        elif (kind := saved_kind_of(given)) is not None:
            self._open.add(id(given))
            inner = []
            for key, child in zip(*entries(given, kind), strict=True):
                if type(child) in values.SCALARS:
                    continue
                if not isinstance(child, torch.Tensor):
                    inner.append((key, child))
                    continue
                self._tensors.append(child)
                if child.requires_grad:
                    self.loose[path].setdefault(id(child), []).append(str(key))
            # Ranks may have their keys in different orders, and the objects' collectives must pair.
            for key, child in sorted(inner, key=lambda pair: str(pair[0])) if kind is Kind.MAPPING else inner:
                self.visit(child, path + (key,), depth + 1)
            self._open.remove(id(given))

    @functools.cached_property
    def _storages(self) -> set[torch.UntypedStorage]:
        return storages_of(self._tensors)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the tree has the memory of a tensor, as a state dict has that of a parameter."""
        return self._storages.issuperset(storages_in(tensor))

    def scopes(self) -> list[Scope]:
        scopes = [Scope(path, names) for path, names in self.loose.items()]
        for _, path, members in self.found.values():
            found = [(inner, module) for member in members for inner, module in member.modules.items()]
            joint = scope_of(path, [module for _, module in found])
            # The parts of a pipeline have different names. A generator and its discriminator may not.
            is_clear = len({names[0] for names in joint.names.values()}) == len(joint.names)
            scopes += [joint] if is_clear else [scope_of(path + inner, [module]) for inner, module in found]
        return scopes


def find_objects(tree: object) -> Mapping[int, Found]:
    """By the object's id. Optimizers are named last: FSDP2 reshards a module when it is asked for its state."""
    search, scopes = _Search(), None
    search.visit(tree, (), 0)
    if search.failures:
        raise search.failures[0]
    for given, path, members in search.found.values():
        if optimizers := [member for member in members if isinstance(member, OptimizerMember)]:
            scopes = search.scopes() if scopes is None else scopes
            name = functools.partial(_name, optimizers, scopes, search.holds)
            about_object(path, given, "cannot take the state of", name)
    return search.found


def _name(
    optimizers: Sequence[OptimizerMember], scopes: Sequence[Scope], is_in_tree: Callable[[torch.Tensor], bool]
) -> None:
    owners = collections.Counter(key for each in optimizers for key in set(map(id, each.parameters())))
    names = name_parameters([each.given for each in optimizers], scopes, is_in_tree)
    if shared := [key for key, count in owners.items() if count > 1]:
        raise ValueError(f"merged optimizers must not share a parameter, but two have {names[shared[0]].name!r}")
    for optimizer in optimizers:
        optimizer.take_names(names)


def states_in(tree: object) -> dict[int, object]:
    """What is saved for each object, by its id."""
    states: dict[int, object] = {}
    for key, (given, path, members) in find_objects(tree).items():
        united = functools.partial(union_of, [member.state for member in members])
        states[key] = about_object(path, given, "cannot take the state of", united)
    return states
