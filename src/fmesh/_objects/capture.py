"""Finds the objects in a tree, and asks each for its state, once."""

import collections
import concurrent.futures
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, name_path, some
from fmesh._job.session import Session
from fmesh._objects.generators import GeneratorMember
from fmesh._objects.joint import TakenStates, find_partials
from fmesh._objects.loaders import LoaderMember, only_looking
from fmesh._objects.members import Member, ModuleMember, ObjectGroup, has_state_dict, is_object, shares_of, tensors_in
from fmesh._objects.optimizers import (
    NameScope,
    OptimizerMember,
    is_packed,
    name_parameters,
    scope_of,
    scopes_by_parameter,
)
from fmesh._objects.other_loaders import with_loader_paths
from fmesh._objects.zero import ZeroMember
from fmesh._outline import values
from fmesh._outline.scan import OwnState, States
from fmesh._tensors.memory import bytes_of
from fmesh._tensors.partials import is_partial
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import LocalShard
from fmesh._tensors.subclasses import contents, local_part, plain_tensors, storages_in, storages_of, tie_key
from fmesh._torch import loaders, modules
from fmesh._torch.zero import zero_behind
from fmesh._tree.containers import Kind, entries, saved_kind_of
from fmesh._tree.traversal import MAX_DEPTH, Path, flatten

T = TypeVar("T")


class FoundObject(NamedTuple):
    given: object
    path: Path
    members: Sequence[Member]
    """One member for the object itself, or one for each object that is merged in it."""


def about_object(path: Path, given: object, failing: str, action: Callable[[], T]) -> T:
    """Runs `action`, and turns its failure into a CheckpointError that starts with `failing` and names the object."""
    try:
        return action()
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError | CheckpointError) else f"{type(error).__name__}: {error}"
        text = f"{failing} the {type(given).__name__} at {name_path(path)}: {cause.rstrip('.')}."
        raise CheckpointError(text, path=path) from error


def _members(given: Any, *, is_target: bool) -> list[Member]:
    if isinstance(given, ObjectGroup):
        found = [member for each in given.objects for member in _members(each, is_target=is_target)]
        if odd := [member.given for member in found if not isinstance(member.state, Mapping)]:
            raise ValueError(f"only objects whose state is a mapping can be merged, not a {type(odd[0]).__name__}")
        return found
    if not has_state_dict(given):
        return [GeneratorMember(given)]
    if not is_target or isinstance(given, torch.optim.Optimizer):
        return [_member(given)]
    with only_looking(given):
        return [_member(given) if loaders.is_torchdatas(given) else with_loader_paths(given, lambda: _member(given))]


def _member(given: Any) -> Member:
    if isinstance(given, torch.nn.Module):
        return ModuleMember(given)
    if isinstance(given, torch.optim.Optimizer) and (zero := zero_behind(given)) is not None:
        return ZeroMember(zero)
    if loaders.is_torchdatas(given):
        return LoaderMember(given)
    state = given.state_dict()
    is_optimizer = isinstance(given, torch.optim.Optimizer) and is_packed(given, state)
    return OptimizerMember(given, state) if is_optimizer else Member(given, state)


class _Search:
    def __init__(self, *, is_target: bool) -> None:
        self._members = functools.partial(_members, is_target=is_target)
        self.found: dict[int, FoundObject] = {}
        self.loose: dict[Path, dict[int, list[str]]] = collections.defaultdict(dict)
        """The names, by id, of the parameters that lie directly in each container of the tree."""
        self.failures: list[CheckpointError] = []
        self._open: set[int] = set()
        self._tensors: list[torch.Tensor] = []

    def visit(self, given: Any, path: Path, depth: int) -> None:
        """Finds the objects below `given`. It stops at cycles and at too great a depth, which a later walk reports."""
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
                members = about_object(path, given, "cannot take the state of", lambda: self._members(given))
            except CheckpointError as error:  # The other ranks may be waiting in a collective of the next object.
                self.failures.append(error)
                members = []
            self.found[id(given)] = FoundObject(given, path, members)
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

    def has_partial(self) -> bool:
        return any(map(is_partial, self._tensors))

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the tree has the memory of a tensor, as a state dict has that of a parameter."""
        return self._storages.issuperset(storages_in(tensor))

    def scopes(self) -> list[NameScope]:
        scopes = [NameScope(path, names) for path, names in self.loose.items()]
        for _, path, members in self.found.values():
            found = [(inner, module) for member in members for inner, module in member.modules.items()]
            joint = scope_of(path, [module for _, module in found])
            # The parts of a pipeline have different names. A generator and its discriminator may not.
            is_clear = len({names[0] for names in joint.names.values()}) == len(joint.names)
            scopes += [joint] if is_clear else [scope_of(path + inner, [module]) for inner, module in found]
        return scopes


def find_objects(tree: object, *, is_target: bool = False) -> Mapping[int, FoundObject]:
    """Returns the objects in a tree, by id."""
    return _search(tree, is_target=is_target).found


def _search(tree: object, *, is_target: bool) -> _Search:
    """Names optimizers' parameters last, because FSDP2 swaps a module's parameters when it is asked for its state."""
    search, scopes = _Search(is_target=is_target), None
    search.visit(tree, (), 0)
    if search.failures:
        raise search.failures[0]
    for given, path, members in search.found.values():
        for member in members:
            if isinstance(member, GeneratorMember):
                member.refresh()
        if optimizers := [member for member in members if isinstance(member, OptimizerMember)]:
            scopes = scopes_by_parameter(search.scopes()) if scopes is None else scopes
            name = functools.partial(_name, optimizers, scopes, search.holds)
            about_object(path, given, "cannot take the state of", name)
    return search


def _name(
    optimizers: Sequence[OptimizerMember], scopes: Mapping[int, NameScope], is_in_tree: Callable[[torch.Tensor], bool]
) -> None:
    owners = collections.Counter(key for each in optimizers for key in set(map(id, each.parameters())))
    names = name_parameters([each.given for each in optimizers], scopes, is_in_tree)
    if shared := [key for key, count in owners.items() if count > 1]:
        raise ValueError(f"merged optimizers must not share a parameter, but two have {names[shared[0]].name!r}")
    for optimizer in optimizers:
        optimizer.take_names(names)


def take_states(tree: object) -> TakenStates:
    """Takes the state to save of each object in a tree."""
    if torch.is_inference_mode_enabled():  # In that mode torch cannot detach a DTensor that was made outside it.
        with torch.inference_mode(False), torch.no_grad():
            return take_states(tree)
    search, states, zeros = _search(tree, is_target=False), dict[int, object](), list[tuple[Path, ZeroMember]]()
    for key, (given, path, members) in search.found.items():
        zeros += [(path, member) for member in members if isinstance(member, ZeroMember)]
        united = functools.partial(_union_of, [member.state for member in members])
        states[key] = about_object(path, given, "cannot take the state of", united)
        if isinstance(first := next(iter(members), None), LoaderMember) and first.given is given and first.is_per_rank:
            states[key] = OwnState(states[key])
    return TakenStates(states, find_partials(tree, states) if search.has_partial() else (), zeros)


def _union_of(states: Sequence[Any], path: Path = ()) -> Any:
    """Unites the states of merged objects: dicts key by key, while anything else that several have must be equal."""
    if len(states) == 1:
        return states[0]
    if not all(isinstance(state, dict) for state in states):
        if not all(is_same(states[0], other) for other in states[1:]):
            raise ValueError(
                f"merged objects must agree on what they share, but {name_path(path)} differs. The parts of a "
                "pipeline must keep the names that their layers have in the whole model, and other objects need "
                "a key each"
            )
        return states[0]
    by_key: dict[Any, list[Any]] = {}
    versions: dict[str, Any] = collections.OrderedDict()
    for state in states:
        versions |= modules.versions_of(state)
        for key, value in state.items():
            by_key.setdefault(key, []).append(value)
    united: Mapping[Any, Any] = {key: _union_of(each, (*path, key)) for key, each in by_key.items()}
    if versions:
        modules.set_versions(united := collections.OrderedDict(united), versions)
    elif states and isinstance(states[0], collections.Counter):
        united = collections.Counter(united)
    return united


def is_same(first: object, second: object) -> bool:
    (ours, structure), (theirs, other_structure) = flatten(first), flatten(second)
    return structure == other_structure and all(map(_is_same_leaf, ours, theirs))


def _is_same_leaf(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        ours, theirs = contents(local_part(first)), contents(local_part(second))
        if tie_key(ours) == tie_key(theirs):
            return True
        pairs = zip(plain_tensors(ours), plain_tensors(theirs), strict=False)
        is_alike = (first.shape, first.dtype) == (second.shape, second.dtype) and not (first.is_meta or second.is_meta)
        return is_alike and all(bytes_of(a) == bytes_of(b) for a, b in pairs)
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray):
        return (first.shape, first.dtype, first.tobytes()) == (second.shape, second.dtype, second.tobytes())
    return first is second or bool(first == second) or (isinstance(first, float) and repr(first) == repr(second))


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def _shares(state: object, live: Sequence[object]) -> list[Any]:
    """Divides a merged state among its objects. No two get the same plain value, since either might change it."""
    handed_out: set[int] = set()

    def unshared(value: object) -> object:
        is_shared = id(value) in handed_out
        handed_out.add(id(value))
        return copy.deepcopy(value) if is_shared and not tensors_in(value) else value

    def children(value: object) -> Mapping[Any, object] | None:
        return value if isinstance(value, Mapping) else None

    def rebuild(_: object, kept: dict[Any, object]) -> object:
        return {key: unshared(value) for key, value in kept.items()}

    return shares_of(state, live, children, rebuild)


class Merged(ObjectGroup):
    def state_dict(self) -> Any:
        return take_states(self).states[id(self)]

    def load_state_dict(self, state: Mapping[Any, Any], /) -> None:
        members = find_objects(self, is_target=True)[id(self)].members
        states: list[Any] = [member.state for member in members]
        if missing := [
            key for m, own in zip(members, states, strict=True) if m.is_closed for key in own if key not in state
        ]:
            raise CheckpointError(f"the state lacks {some(list(map(repr, missing)))}.")
        known = {key for each in states for key in each}
        extra = [key for key in state if key not in known]
        if extra and all(member.is_closed for member in members):
            raise CheckpointError(f"the state has {some(list(map(repr, extra)))}, which none of these objects has.")
        loads = zip(members, states, _shares(state, states), strict=True)
        for member, own, share in sorted(loads, key=lambda load: load[0].order):
            if member.is_closed:
                share = collections.OrderedDict({key: share[key] for key in own})
                modules.set_versions(share, modules.versions_of(state))
            member.load(share)

    def __repr__(self) -> str:
        return f"merged({', '.join(type(each).__name__ for each in self.objects)})"


def merged(*objects: Stateful | Sequence[Stateful]) -> Stateful:
    """One object whose state is the union of theirs: the parts of a pipeline, or Muon beside AdamW. Local.

    A checkpoint then does not depend on how they are split. What several have under one name must be equal.

    >>> first, second = torch.nn.ModuleDict({"0": torch.nn.Linear(1, 1)}), torch.nn.ModuleDict({"1": torch.nn.PReLU()})
    >>> list(fmesh.merged(first, second).state_dict())
    ['0.weight', '0.bias', '1.weight']
    """
    given = [each for item in objects for each in (item if isinstance(item, list | tuple) else [item])]
    for each in given:
        if not is_object(each):
            raise TypeError(f"merged takes objects with state_dict and load_state_dict, but got {brief(each)}.")
    return Merged(given)


def states_or_error(tree: object) -> Callable[[Session], States]:
    """Asks the objects for their states before a call begins, since they may make collective calls of their own.

    Returns a function that gives the states or raises the failure, so that the call can report that in its own way.
    Call it once the session has begun, and between its steps.
    """
    outcome: concurrent.futures.Future[TakenStates] = concurrent.futures.Future()
    try:
        outcome.set_result(take_states(tree))
    except Exception as error:
        outcome.set_exception(error)
    return lambda session: outcome.result().completed(session)
