"""Names that are free of wrappers, so that torch.compile, activation checkpointing and DDP may come and go."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from fmesh._state.outline import ContainerNode
from fmesh._torch.modules import WRAPPER_NAMES

OWN_MODULE = "fmesh_own_module"
"""Set in the root's entry of a state's `_metadata`. It says that a `module` in its names is not DDP's."""


def _unwrapped(name: str) -> list[str]:
    return [part for part in name.split(".") if part not in WRAPPER_NAMES]


def without_wrappers(name: str) -> str:
    """But for DDP's, which only the module can tell."""
    return ".".join(_unwrapped(name))


def name_cleaner(root: torch.nn.Module) -> Callable[[str], str]:
    """For the names within `root`. DDP's attribute is "module", which any other module may use too."""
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
    """Without all that may be a wrapper, for a name whose module is not at hand."""
    return ".".join([part for part in _unwrapped(name) if part != "module"])


def _by_bare_name(names: Iterable[Any]) -> dict[str, str]:
    """Only where that is unambiguous."""
    found = collections.defaultdict(list)
    for name in names:
        if isinstance(name, str):
            found[bare(name)].append(name)
    return {key: same[0] for key, same in found.items() if len(same) == 1}


def with_names(node: ContainerNode, live: Iterable[Any], aliases: Mapping[str, str] | None = None) -> ContainerNode:
    """Gives a saved child the live name that it had but for wrappers. `aliases` are other names for live ones."""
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
