"""The union of the states of merged objects."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fmesh._core.text import name_path
from fmesh._tensors.memory import bytes_of
from fmesh._tensors.subclasses import contents, local_part, plain_tensors, tie_key
from fmesh._torch import modules
from fmesh._tree.traversal import Path, flatten


def union_of(states: Sequence[Any], path: Path = ()) -> Any:
    """Mappings are united key by key. Anything else that several have must be equal."""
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
    united: Mapping[Any, Any] = {key: union_of(each, (*path, key)) for key, each in by_key.items()}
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
