"""The bound axes of a universe, as torch looks for them on its root DeviceMesh.

Beyond the root's own axes, torch looks in one mapping: by name for `root[name]`, `get_group` and `_flatten`, and by
layout when it merges collectives. `get_group` prefers that mapping even to a mesh's own axis. So a name that has two
meanings must not be a key there.
"""

import collections
import math
import sys
import traceback
from types import FrameType
from typing import Any

from fmesh._core.errors import AxisError
from fmesh._mesh import factors as algebra
from fmesh._mesh.factors import Factors
from fmesh._torch.version import TORCH

UNBOUND = "<an axis that has no group: use fmesh.bind(mesh.root, backend).device_mesh>"
"""torch quotes a group's name when it cannot find the group, so the name is our message."""
_FRAMES_TO_THE_MERGE = 3


class FoundAxes(dict[str, Any]):
    """That mapping. Its items serve names, and `values`, where torch looks for merges, is kept apart from them."""

    def __init__(self) -> None:
        super().__init__()
        self.merges: dict[Factors, Any] = {}
        """The one-axis DeviceMesh that carries the merged collectives of each layout."""
        self.merges_tag = ""
        """It is pickled, because on torch 2.11 the key of a compiled graph on disk has the root's pickle."""
        self._flattened_by_torch: list[Any] = []
        self._for_uneven_gathers: dict[str, Any] = {}
        """The meshes that a gather of uneven chunks may be merged onto. Only `_FoundAxesOnTorch212` has any."""
        self._meanings: dict[str, set[Factors]] = {}
        """What each name stands for in the DeviceMeshes of the universe, ours and those that torch derives."""

    def has_heard_of(self, name: str) -> bool:
        return name in self._meanings

    def note(self, name: str, factors: Factors) -> bool:
        """Whether the name has no other meaning. If it has, it stops being a key."""
        known = self._meanings.setdefault(name, set())
        known.add(algebra.merge(factors))
        if len(known) > 1:
            self.pop(name, None)
        return len(known) == 1

    def enter(self, name: str, device_mesh: Any) -> None:
        super().__setitem__(name, device_mesh)

    def __setitem__(self, name: str, device_mesh: Any) -> None:
        """From torch's `_flatten`."""
        if len(self._meanings.get(name, ())) > 1:
            raise AxisError(f"{name!r} already stands for another axis over these ranks. Flatten under another name.")
        self.enter(name, device_mesh)
        self._flattened_by_torch.append(device_mesh)

    def every_mesh(self) -> list[Any]:
        return [*self.merges.values(), *self._flattened_by_torch, *super().values()]

    def values(self) -> Any:
        if sys._getframe(1).f_code.co_name == "abort":  # `DeviceMesh.abort`, which must miss no group.
            return self.every_mesh()
        if _is_merging_an_uneven_gather():
            return list(self._for_uneven_gathers.values())
        return [*self.merges.values(), *self._flattened_by_torch]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # A loaded mesh has no groups to find, and `weights_only` knows this class.
        return collections.OrderedDict, (), {"merges_tag": self.merges_tag}


class _FoundAxesOnTorch212(FoundAxes):
    """There FSDP2 cuts flat chunks over several `dp_mesh_dims`, but labels them as nested ones.

    Only the merged gather puts uneven ones together again, so it must stay on each axis that FSDP2 has asked for.
    """

    def __getitem__(self, name: str) -> Any:
        self._note_if_for_fsdp(name, device_mesh := super().__getitem__(name))
        return device_mesh

    def __setitem__(self, name: str, device_mesh: Any) -> None:
        super().__setitem__(name, device_mesh)
        self._note_if_for_fsdp(name, device_mesh)

    def _note_if_for_fsdp(self, name: str, device_mesh: Any) -> None:
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        if "_get_mesh_info_from_named_dims" in callers:
            self._for_uneven_gathers[name] = device_mesh


def new_found_axes() -> FoundAxes:
    return _FoundAxesOnTorch212() if TORCH == (2, 12) else FoundAxes()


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
