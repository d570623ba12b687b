"""Names an optimizer's parameters after the modules in the same tree."""

import collections
import contextlib
import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from fmesh._core.errors import CheckpointError
from fmesh._core.text import dotted, some
from fmesh._objects.members import Member, name_cleaner, tensors_in, without_wrappers
from fmesh._tensors.subclasses import memory_key
from fmesh._torch.modules import loads_as_torch_does
from fmesh._tree.traversal import Path, leaves_with_path, map_leaves

OTHER = "(other)"
"""The key for any state of an optimizer that belongs to no parameter."""
NOT_OPTIONS = ("params", "param_names")
GROUP = "group"
"""The key for the number of a parameter's group. An entry has it only if an earlier group has the same options."""


class NamedParameter(NamedTuple):
    """What one of an optimizer's parameters is called."""

    parameter: torch.Tensor
    name: str
    aliases: Sequence[str] = ()
    """The other names of a tied parameter."""
    path: Path = ()
    """Where the parameter lies in the tree, or () if only its optimizer has named it."""


class NameScope(NamedTuple):
    """What gives parameters their names: a module, the modules of a `merged`, or a container of parameters."""

    path: tuple[Any, ...]
    names: Mapping[int, Sequence[str]]
    """All the names of each parameter, by its id."""


def scope_of(path: tuple[Any, ...], modules: Iterable[torch.nn.Module]) -> NameScope:
    names = collections.defaultdict(list)
    for module in modules:
        clean = name_cleaner(module)
        for name, parameter in module.named_parameters(remove_duplicate=False):
            names[id(parameter)].append(clean(name))
    return NameScope(path, dict(names))


def scopes_by_parameter(scopes: Iterable[NameScope]) -> dict[int, NameScope]:
    """Returns each parameter's scope, by its id. Of several the largest counts, so that the tree's order does not."""
    ranked = sorted(scopes, key=lambda scope: (-len(scope.names), dotted(scope.path)))
    return {key: scope for scope in reversed(ranked) for key in scope.names}


def name_parameters(
    optimizers: Sequence[Any], scopes: Mapping[int, NameScope], is_in_tree: Callable[[torch.Tensor], bool]
) -> dict[int, NamedParameter]:
    """Returns the names of the optimizers' parameters, by id.

    A parameter has the name that its scope gives it. If the parameters come from several scopes, each name starts with
    the part of its scope's path that tells them apart. A parameter in no scope has the name that its optimizer was
    given for it, but its values must still lie in the tree.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    parameters = {id(each): each for group in groups for each in group["params"]}
    homes = {key: scopes.get(key) for key in parameters}
    paths = list({scope.path for scope in homes.values() if scope is not None})
    shared = sum(1 for _ in itertools.takewhile(lambda keys: len(set(keys)) == 1, zip(*paths, strict=False)))
    given = {id(p): name for g in groups for p, name in zip(g["params"], g.get("param_names", ()), strict=False)}
    found = {}
    for key, scope in homes.items():
        if scope is not None:
            first, *others = (dotted((*scope.path[shared:], name)) for name in scope.names[key])
            found[key] = NamedParameter(parameters[key], first, others, (*scope.path, scope.names[key][0]))
        elif key in given:
            found[key] = NamedParameter(parameters[key], without_wrappers(given[key]))
    if foreign := [str(tuple(each.shape)) for key, each in parameters.items() if key not in found]:
        raise ValueError(
            "an optimizer's state goes by parameter name, so the modules that have its parameters must be in the same "
            f"tree, but those of shape {some(foreign)} are in none. Put the model itself there, and make the "
            "optimizer after sharding it"
        )
    if absent := [repr(each.name) for each in found.values() if not each.path and not is_in_tree(each.parameter)]:
        raise ValueError(
            f"an optimizer's state does not hold its parameters, so they must be in the same tree, but {some(absent)} "
            "is not. Put the model there. If the optimizer updates copies of the weights, such as float32 ones, put "
            "those there too, as in {'copies': dict(named_copies)}"
        )
    counts = collections.Counter(each.name for each in found.values())
    if twice := [repr(name) for name, count in counts.items() if count > 1]:
        raise ValueError(f"its parameters must have different names, but {some(twice)} would occur twice")
    return found


def is_packed(optimizer: Any, state: object) -> bool:
    """Whether a state dict is in torch's layout. Containers of optimizers have their own."""
    if not isinstance(state, Mapping) or not isinstance(state.get("state"), Mapping):
        return False
    groups = state.get("param_groups")
    if not isinstance(groups, list) or not all(isinstance(group, Mapping) and "params" in group for group in groups):
        return False
    return [len(group["params"]) for group in groups] == [len(group["params"]) for group in optimizer.param_groups]


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in NOT_OPTIONS}


def as_entries(optimizer: Any, packed: Mapping[str, Any], names: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Turns torch's layout into an entry for each parameter, without copying tensors. `names` has a list per group."""
    states, entries = dict(packed["state"]), {}
    earlier: list[dict[Path, object]] = []
    for live, group, members in zip(optimizer.param_groups, packed["param_groups"], names, strict=True):
        options = options_of(group)
        # Arrays are left out of the comparison, since reading one may wait for its device.
        plain = {path: leaf for path, leaf in leaves_with_path(options) if not hasattr(leaf, "shape")}
        number = {GROUP: len(earlier)} if plain in earlier else {}
        earlier.append(plain)
        for parameter, index, name in zip(live["params"], group["params"], members, strict=True):
            state = dict(packed["state"].get(index, {}))
            entries[name] = {"shape": tuple(parameter.shape), "state": state, "options": dict(options), **number}
            states.pop(index, None)
    other = {key: value for key, value in packed.items() if key not in ("state", "param_groups")}
    if other or states:
        entries[OTHER] = other | ({"state": states} if states else {})
    return entries


def _as_values(tree: object) -> dict[Path, object]:
    return {path: leaf.tolist() if hasattr(leaf, "tolist") else leaf for path, leaf in leaves_with_path(tree)}


def group_options(entries: Mapping[str, Any], names: Sequence[str]) -> Mapping[str, Any]:
    """Returns a copy of the saved options of the parameters in one group. Raises if they differ."""
    known = [name for name in names if entries[name]["options"] is not None]
    first = entries[known[0]]["options"] if known else {}
    expected = _as_values(first)
    for name in known[1:]:
        if (found := _as_values(entries[name]["options"])) != expected:
            odd = [key for key in expected | found if expected.get(key) != found.get(key)]
            ours, theirs = ({dotted(key): each.get(key) for key in odd} for each in (expected, found))
            raise CheckpointError(
                f"{known[0]!r} and {name!r} are in one group, but come with different options: "
                f"{ours} and {theirs}. Group the parameters as they were."
            )
    options: Mapping[str, Any] = copy.deepcopy(first)
    return options


def check_rates(rates: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> None:
    """An optimizer's options follow its parameters, but a scheduler's `rates` for each option go by group number."""
    for option, listed in rates.items():
        if listed is None or any(group.get(option) is None for group in groups):
            continue
        theirs, ours = list(map(float, listed)), [float(group[option]) for group in groups]
        if len(theirs) != len(ours) or (theirs != ours and sorted(theirs) == sorted(ours)):
            raise ValueError(
                f"it has the rates {theirs}, but the optimizer's groups now have {ours}. Give the optimizer the groups "
                "that it had, in their order"
            )


def load_entries(
    optimizer: Any, names: Sequence[Sequence[str]], entries: Mapping[str, Any], options: Sequence[Mapping[str, Any]]
) -> None:
    """Calls the optimizer's `load_state_dict`, which takes the tensors themselves and makes no copy.

    `names` and `options` have an item for each group.
    """
    packed, other = optimizer.state_dict(), dict(entries.get(OTHER, {}))
    states, parameters = other.pop("state", {}), {}
    for live, group, members, saved in zip(optimizer.param_groups, packed["param_groups"], names, options, strict=True):
        group.update(saved)
        for parameter, index, name in zip(live["params"], group["params"], members, strict=True):
            if entries[name]["state"]:
                states[index], parameters[index] = dict(entries[name]["state"]), (parameter, group)
    before = [{key: each for key, each in group.items() if torch.is_tensor(each)} for group in optimizer.param_groups]
    _load_without_casts(optimizer, {**packed, **other, "state": states}, parameters)
    # A learning rate that is a tensor stays the same tensor, on its device: a captured graph may hold it.
    used: dict[int, torch.Tensor] = {}
    for tensors, group in zip(before, optimizer.param_groups, strict=True):
        for key, tensor in tensors.items():
            if isinstance(group.get(key), torch.Tensor | float) and getattr(group[key], "shape", ()) == tensor.shape:
                value = torch.empty_like(tensor.detach()).copy_(group[key])
                is_free = used.setdefault(id(tensor), value).equal(value)  # Groups may have shared it.
                group[key] = tensor if is_free else value
                group[key].detach().copy_(value)


def _load_without_casts(optimizer: Any, packed: dict[str, Any], parameters: Mapping[Any, tuple[Any, Any]]) -> None:
    """Loads a state as it is. torch would cast tensors to their parameters' dtypes, and garble strings and containers.

    torch leaves alone what is keyed by anything but an index, so a last hook keys the state by the parameters.
    """
    inner, has_run = optimizer, []
    while isinstance(wrapped := getattr(inner, "optimizer", None), torch.optim.Optimizer):
        inner = wrapped
    held = set(map(memory_key, tensors_in(list(inner.state.values()))))

    def placed(index: Any, state: Mapping[str, Any]) -> dict[str, Any]:
        return {key: _placed(key, value, *parameters[index], held) for key, value in state.items()}

    def by_parameter(_: object, given: dict[str, Any]) -> dict[str, Any]:
        has_run.append(True)
        found = {parameters[key][0]: placed(key, state) for key, state in given["state"].items() if key in parameters}
        return given | {"state": {key: state for key, state in given["state"].items() if key not in parameters} | found}

    register = getattr(inner, "register_load_state_dict_pre_hook", None)
    with register(by_parameter) if register else contextlib.nullcontext():
        optimizer.load_state_dict(packed)
    if has_run:
        return
    # The optimizer's own `load_state_dict` has run no hooks, so its casts are undone afterwards.
    for index, (parameter, _) in parameters.items():
        loaded = inner.state.get(parameter, {})
        for key, saved in packed["state"][index].items():
            if key != "step" and torch.is_tensor(saved) and torch.is_tensor(loaded.get(key)):
                loaded[key] = loaded[key] if loaded[key].dtype == saved.dtype else saved.to(loaded[key].device)


def _placed(key: str, value: Any, parameter: torch.Tensor, group: Mapping[str, Any], held: set[Hashable]) -> Any:
    """Moves one item of a parameter's state to where torch would put it, unless the optimizer holds it already."""
    if not isinstance(value, torch.Tensor):
        return map_leaves(lambda x: _placed("", x, parameter, group, held) if torch.is_tensor(x) else x, value)
    if memory_key(value) in held:
        return value
    if key == "step":
        return value.to(parameter.device, torch.float32) if group.get("fused") or group.get("capturable") else value
    stride = stride_for(parameter)
    if stride and type(value) is torch.Tensor and value.shape == parameter.shape and value.stride() != stride:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value if value.device == parameter.device else value.to(parameter.device)


def stride_for(parameter: torch.Tensor) -> tuple[int, ...] | None:
    """Returns the strides that a parameter's state needs, or None for row-major. Fused kernels walk in memory order."""
    if isinstance(parameter, DTensor) or parameter.is_contiguous():
        return None
    return torch.empty_like(parameter, device="meta").stride()


class OptimizerMember(Member):
    """An optimizer. Its state is in torch's layout until `take_names` keys it by parameter name."""

    order = 1
    is_closed = True
    named: Sequence[NamedParameter] = ()

    def parameters(self) -> list[torch.Tensor]:
        return [each for group in self.given.param_groups for each in group["params"]]

    def take_names(self, names: Mapping[int, NamedParameter]) -> None:
        self.named = [names[id(each)] for each in self.parameters()]
        self.groups = [[names[id(each)].name for each in group["params"]] for group in self.given.param_groups]
        self.state = self._entries(self.state, names)

    def _entries(self, packed: Any, names: Mapping[int, NamedParameter]) -> dict[str, Any]:
        return as_entries(self.given, packed, self.groups)

    def owns(self, named: NamedParameter) -> bool:
        """Whether this rank is one that keeps the state of the parameter."""
        return True

    @property
    def modules(self) -> Mapping[Path, torch.nn.Module]:
        return {}

    def in_place(self) -> list[torch.Tensor]:
        entries: Any = self.state
        return tensors_in([entry.get("state") for entry in entries.values()])

    def aliases(self) -> Mapping[str, str]:
        return {alias: each.name for each in self.named for alias in each.aliases}

    @property
    def has_own_loading(self) -> bool:
        return not loads_as_torch_does(self.given)

    def load(self, state: Any) -> None:
        load_entries(self.given, self.groups, state, [group_options(state, names) for names in self.groups])
