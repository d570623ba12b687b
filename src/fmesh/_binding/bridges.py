"""The DeviceMeshes of a Backend. They are built lazily, one universe at a time, from the meshes bound so far."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fmesh._binding.pool import GroupPool
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import axes_of, holds
from fmesh._mesh.universe import Universe
from fmesh._torch import dtensor
from fmesh._torch.own_bridge import BoundAxis, OwnBridge


class _News(NamedTuple):
    """What one bind added to one universe."""

    meshes: list[Mesh[Any]]
    axes: list[BoundAxis]


class Bridges:
    def __init__(self, pool: GroupPool, device_type: str, rank: int) -> None:
        self._pool, self._device_type, self._rank = pool, device_type, rank
        self._bridges: dict[Universe, OwnBridge] = {}
        self._waiting: dict[Universe, list[_News]] = {}
        self._axes: set[Mesh[Any]] = set()
        self._known: set[Mesh[Any]] = set()
        """The meshes that any rank has bound."""

    def note(self, meshes: Sequence[Mesh[Any]]) -> None:
        """Records meshes that any rank has just bound, and passes them on to the bridge of their universe."""
        found: dict[Universe, _News] = {}
        for mesh in meshes:
            self._known.add(mesh)
            if holds(mesh, self._rank):
                news = found.setdefault(mesh.universe, _News([], []))
                news.meshes.append(mesh)
                for axis in axes_of(mesh):
                    if axis not in self._axes and (bound := self._pool.offer(axis)) is not None:
                        self._axes.add(axis)
                        news.axes.append(bound)
        for universe, news in found.items():
            if universe in self._bridges:
                self._bridges[universe].tell(*news)
            else:
                self._waiting.setdefault(universe, []).append(news)

    def is_new(self, mesh: Mesh[Any]) -> bool:
        """Returns whether no rank has bound the mesh, or others did so on adopted groups that this rank lacks."""
        if mesh not in self._known:
            return True
        return holds(mesh, self._rank) and not self._axes.issuperset(axes_of(mesh))

    def of(self, universe: Universe, owner: Callable[[], str]) -> OwnBridge:
        if universe not in self._bridges:
            bridge = OwnBridge(self._device_type, universe, owner(), self._rank)
            for news in self._waiting.get(universe, ()):
                bridge.tell(*news)
            self._bridges.setdefault(universe, bridge)
            self._waiting.pop(universe, None)
        return self._bridges[universe]

    def close(self) -> None:
        for bridge in self._bridges.values():
            bridge.close()
        if self._bridges:
            dtensor.clear_caches()
        self._bridges.clear()
        self._waiting.clear()
