"""Marks state that differs between ranks."""

from typing import Any, Generic, final

import attrs
from typing_extensions import TypeVar

from fmesh._core.text import brief
from fmesh._core.value import Value
from fmesh._mesh.mesh import HasMesh, Mesh, check_mesh

T = TypeVar("T", default=Any)


@final
@attrs.frozen(init=False, getstate_setstate=False, match_args=False)
class PerRank(Value, Generic[T]):
    """A subtree that differs along the mesh `over`, or by default on every rank: a data cursor, RNG state. Local.

    `save` keeps each rank's value and `restore` hands each its own. In `like`, write
    `PerRank(None, over=new_mesh)`.
    """

    value: T
    over: Mesh[Any] | None

    def __init__(self, value: T, over: Mesh[Any] | HasMesh | None = None) -> None:
        self._load(value, over.mesh if isinstance(over, HasMesh) else over)

    def _fields(self) -> tuple[Any, ...]:
        return self.value, self.over

    def _load(self, *fields: Any) -> None:
        if len(fields) != 2:
            raise TypeError(f"expected a value and a mesh, but got {brief(fields)}.")
        if fields[1] is not None:
            check_mesh(fields[1], "PerRank's `over`")
        self._set(value=fields[0], over=fields[1])
