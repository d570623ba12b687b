"""`merged`."""

import collections
import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, some
from fmesh._state.objects.capture import find_objects, states_in
from fmesh._state.objects.members import Group, is_object, tensors_in
from fmesh._torch import modules


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def _share(state: Mapping[Any, Any], own: Mapping[Any, Any], others: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    """All but what only the others have."""
    found = {}
    for key, value in state.items():
        theirs = [other[key] for other in others if key in other]
        if key in own and theirs and all(isinstance(each, Mapping) for each in (value, own[key], *theirs)):
            found[key] = _share(value, own[key], theirs)
        elif key in own or not theirs:
            found[key] = copy.deepcopy(value) if theirs and not tensors_in(value) else value
    return found


class Merged(Group):
    def state_dict(self) -> Any:
        return states_in(self)[id(self)]

    def load_state_dict(self, state: Mapping[Any, Any], /) -> None:
        members = find_objects(self)[id(self)].members
        states: list[Any] = [member.state for member in members]
        if missing := [
            key for m, own in zip(members, states, strict=True) if m.is_closed for key in own if key not in state
        ]:
            raise CheckpointError(f"the state lacks {some(list(map(repr, missing)))}.")
        extra = [key for key in state if not any(key in each for each in states)]
        if extra and all(member.is_closed for member in members):
            raise CheckpointError(f"the state has {some(list(map(repr, extra)))}, which none of these objects has.")
        for member, own in sorted(zip(members, states, strict=True), key=lambda pair: pair[0].order):
            share = _share(state, own, [each for each in states if each is not own])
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
