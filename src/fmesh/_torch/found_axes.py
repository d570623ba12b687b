"""The bound axes of a universe, as torch looks for them on its root DeviceMesh.

Beyond the root's own axes, torch looks in one mapping: by name for `root[name]`, `get_group` and `_flatten`, and by
layout when it merges collectives. `get_group` prefers that mapping even to a mesh's own axis. So a name that has two
meanings must not be a key there.
"""

import collections
import math
import sys
from types import FrameType
from typing import Any

from fmesh._mesh import factors as algebra
from fmesh._mesh.factors import Factors

UNBOUND = "<an axis that has no group: use fmesh.bind(mesh.root, backend).device_mesh>"
"""torch quotes a group's name when it cannot find the group, so the name is our message."""
_FRAMES_TO_THE_MERGE = 3


class FoundAxes(dict[str, Any]):
    """That mapping. torch's merges look through `values`, which therefore leaves out what would give wrong data."""

    def __init__(self) -> None:
        super().__init__()
        self.by_name_only: set[str] = set()
        """The groups of axes with a backend of their own, which may be slow or fake."""

    def values(self) -> Any:
        if _is_merging_an_uneven_gather():
            return []
        return [mesh for mesh in super().values() if self.by_name_only.isdisjoint(mesh._dim_group_names)]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return collections.OrderedDict, ()  # A loaded mesh has no groups to find, and `weights_only` knows this class.


def _is_merging_an_uneven_gather() -> bool:
    """torch 2.11 to 2.16 then take nested chunks for flat ones: of 5 rows on 2 x 2, one is lost and one is zeros."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_FRAMES_TO_THE_MERGE):
        if frame is None:
            break
        if frame.f_code.co_name == "try_create_flattened":
            found = frame.f_locals
            if found["comm_type"] != "all_gather":
                return False
            dim = found["first_placements"][0].dim
            size = max(info.logical_shape[dim] for info in found["infos"])
            return bool(size % math.prod(map(found["device_mesh"].size, found["mesh_dims"])))
        frame = frame.f_back
    return False


class Meanings:
    """What each axis name stands for in the DeviceMeshes of one universe, ours and those that torch derives."""

    def __init__(self) -> None:
        self._factors: dict[str, set[Factors]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._factors

    def note(self, name: str, factors: Factors, mapping: dict[str, Any]) -> bool:
        """Whether the name has no other meaning. If it has, its entry moves to a spare key."""
        known = self._factors.setdefault(name, set())
        known.add(algebra.merge(factors))
        if len(known) > 1 and name in mapping:
            mapping[spare_key(name, mapping)] = mapping.pop(name)
        return len(known) == 1


def spare_key(name: str, mapping: dict[str, Any]) -> str:
    """For an entry that only merges can find."""
    return next(key for number in range(len(mapping) + 1) if (key := f"{name} ({number + 1})") not in mapping)
