"""The bound axes of a universe, as torch looks for them on its root DeviceMesh.

Beyond the root's own axes, torch looks in one mapping: by name for `root[name]`, `get_group` and `_flatten`, and by
layout when it merges collectives. `get_group` prefers that mapping even to a mesh's own axis. So a name that has two
meanings must not be a key there.
"""

import collections
from typing import Any

from fmesh._core.errors import AxisError
from fmesh._mesh import factors as algebra
from fmesh._mesh.factors import Factors
from fmesh._torch.frames import locals_of
from fmesh._torch.merges import Merging, merging_now

UNBOUND = "<an axis that has no group: use fmesh.bind(mesh.root, backend).device_mesh>"
"""torch quotes a group's name when it cannot find the group, so the name is our message."""


class FoundAxes(dict[str, Any]):
    """The root's `_flatten_mapping`. Its items serve lookups by name, and `values` separately serves merges."""

    def __init__(self) -> None:
        super().__init__()
        self.merges: dict[Factors, Any] = {}
        """The one-axis DeviceMesh that carries the merged collectives of each layout."""
        self.merges_tag = ""
        """A digest of the merges. It is pickled, since torch 2.11 keys its cached graphs on the root's pickle."""
        self._flattened_by_torch: list[Any] = []
        self._meanings: dict[str, set[Factors]] = {}
        """The axes that each name stands for in the universe's DeviceMeshes, both ours and those that torch derives."""

    def has_heard_of(self, name: str) -> bool:
        return name in self._meanings

    def note(self, name: str, factors: Factors) -> bool:
        """Records a meaning of `name` and returns whether it is the only one. If not, the name stops being a key."""
        known = self._meanings.setdefault(name, set())
        known.add(algebra.merge(factors))
        if len(known) > 1:
            self.pop(name, None)
        return len(known) == 1

    def enter(self, name: str, device_mesh: Any) -> None:
        super().__setitem__(name, device_mesh)

    def __setitem__(self, name: str, device_mesh: Any) -> None:
        """Receives a mesh from torch's `_flatten`, and refuses it if its name has several meanings."""
        if len(self._meanings.get(name, ())) > 1:
            raise AxisError(f"{name!r} already stands for another axis over these ranks. Flatten under another name.")
        self.enter(name, device_mesh)
        self._flattened_by_torch.append(device_mesh)

    def every_mesh(self) -> list[Any]:
        return [*self.merges.values(), *self._flattened_by_torch, *super().values()]

    def values(self) -> Any:
        if locals_of("DeviceMesh.abort", within=1) is not None:  # An abort must reach every group.
            return self.every_mesh()
        match merging_now():
            case Merging.ALLOWED:
                return [*self.merges.values(), *self._flattened_by_torch]
            case Merging.REQUIRED:
                return self.every_mesh()
            case Merging.FORBIDDEN:
                return []

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # A loaded mesh has no groups to find, and `weights_only` knows this class.
        return collections.OrderedDict, (), {"merges_tag": self.merges_tag}
