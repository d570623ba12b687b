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
    """That mapping. Its items serve names, and `values`, where torch looks for merges, is kept apart from them."""

    def __init__(self) -> None:
        super().__init__()
        self.merges: dict[Factors, Any] = {}
        """The one-axis DeviceMesh that carries the merged collectives of each layout."""
        self.merges_tag = ""
        """It is pickled, because on torch 2.11 the key of a compiled graph on disk has the root's pickle."""
        self._flattened_by_torch: list[Any] = []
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
        if locals_of("DeviceMesh.abort", within=1) is not None:  # It must miss no group.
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
