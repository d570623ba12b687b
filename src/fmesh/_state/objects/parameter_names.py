"""Names an optimizer's parameters after the modules in the same tree."""

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fmesh._core.text import dotted, some
from fmesh._state.objects.names import name_cleaner, without_wrappers
from fmesh._tree.traversal import Path


class Named(NamedTuple):
    """What one of an optimizer's parameters is called."""

    parameter: torch.Tensor
    name: str
    aliases: Sequence[str] = ()
    """The other names of a tied one."""
    path: Path = ()
    """Where it lies in the tree, if it does."""


class Scope(NamedTuple):
    """A module, the modules of a `merged`, or a container with parameters of its own."""

    path: tuple[Any, ...]
    names: Mapping[int, Sequence[str]]
    """By the parameter's id."""


def scope_of(path: tuple[Any, ...], modules: Iterable[torch.nn.Module]) -> Scope:
    names = collections.defaultdict(list)
    for module in modules:
        clean = name_cleaner(module)
        for name, parameter in module.named_parameters(remove_duplicate=False):
            names[id(parameter)].append(clean(name))
    return Scope(path, dict(names))


def name_parameters(
    optimizers: Sequence[Any], scopes: Sequence[Scope], is_in_tree: Callable[[torch.Tensor], bool]
) -> dict[int, Named]:
    """By id. Those of one scope have the names that they have there. Those of several also say which it is.

    Where a parameter is in several scopes the largest counts, so that the order of the tree does not. One in no scope
    has the name that its optimizer was given for it, but its values must still lie in the tree.
    """
    ranked = sorted(scopes, key=lambda scope: (-len(scope.names), dotted(scope.path)))
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    parameters = {id(each): each for group in groups for each in group["params"]}
    homes = {key: next((scope for scope in ranked if key in scope.names), None) for key in parameters}
    paths = list({scope.path for scope in homes.values() if scope is not None})
    shared = sum(1 for _ in itertools.takewhile(lambda keys: len(set(keys)) == 1, zip(*paths, strict=False)))
    given = {id(p): name for g in groups for p, name in zip(g["params"], g.get("param_names", ()), strict=False)}
    found = {}
    for key, scope in homes.items():
        if scope is not None:
            first, *others = (dotted((*scope.path[shared:], name)) for name in scope.names[key])
            found[key] = Named(parameters[key], first, others, (*scope.path, scope.names[key][0]))
        elif key in given:
            found[key] = Named(parameters[key], without_wrappers(given[key]))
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
