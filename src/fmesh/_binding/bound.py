"""A mesh together with the Backend that holds its groups."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, NoReturn, final

import attrs
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from fmesh._binding.backend import Backend
from fmesh._binding.live import Live
from fmesh._core.errors import AxisError, BindError
from fmesh._core.value import Opaque
from fmesh._mesh import factors as algebra
from fmesh._mesh.mesh import A, HasMesh, Mesh
from fmesh._mesh.queries import axis_factors, axis_number, holds, mesh_text, plain_names, position_of
from fmesh._torch.dispatch import is_simulating_ranks


def _check_is_one_rank(ours: str, torchs: str) -> None:
    if is_simulating_ranks():
        raise BindError(
            f"`{ours}` is one rank's, but under LocalTensorMode this process plays them all. Use torch's "
            f"`device_mesh.{torchs}` there."
        )


@final
@attrs.frozen(repr=False)
class BoundMesh(Live, Opaque, HasMesh, Generic[A]):
    """What `bind` makes of a mesh: this rank's copy of it, with live groups.

    All its methods are local, slicing too. There is no flatten, which would hide a collective: bind the flattened mesh.
    """

    mesh: Mesh[A]
    backend: Backend
    # Slices stay with their parent's DeviceMesh, adopted or ours, so that torch can concatenate them.
    _adopted: bool = attrs.field(default=False, alias="_adopted", kw_only=True)

    @property
    def coordinate(self) -> Mapping[A, int] | None:
        """This rank's place along each axis, or None if it is outside the mesh."""
        _check_is_one_rank("coordinate", "get_coordinate()")
        return self.mesh.coordinate(self.backend.rank)

    @property
    def shape(self) -> Mapping[A, int]:
        """The size of each axis."""
        return self.mesh.shape

    def __contains__(self, axis: str) -> bool:
        return axis in self.mesh

    def axis_index(self, axis: A) -> int:
        """This rank's coordinate along `axis`. Outside the mesh that is a BindError, so the result is never None."""
        number = axis_number(self.mesh, axis)
        self._check_member()
        _check_is_one_rank("axis_index", "get_local_rank(axis)")
        return algebra.index_of(axis_factors(self.mesh)[number], position_of(self.mesh, self.backend.rank))

    @property
    def device_mesh(self) -> DeviceMesh:
        """torch's DeviceMesh over the same groups, for FSDP2, tensor parallelism and the rest."""
        self._check_member()
        return self.backend._device_mesh(self.mesh, self._adopted)

    def group(self, axis: A | None = None) -> ProcessGroup:
        """This rank's group along `axis`, which a one-axis mesh need not name. Its ranks are in mesh order."""
        if axis is None and len(self.mesh.axis_names) > 1:
            raise AxisError(
                f"mesh {mesh_text(self.mesh)} has a group for each axis, so name one, as in "
                f"group({plain_names(self.mesh)[0]!r}). For one group over all, bind mesh.flatten()."
            )
        name = self.mesh.axis_names[0 if axis is None else axis_number(self.mesh, axis)]
        self._check_member()
        return self.backend._group(self.mesh[name], self._adopted)

    def __getitem__(self, axes: A | tuple[A, ...] | list[A]) -> "BoundMesh[A]":
        return BoundMesh(self.mesh[axes], self.backend, _adopted=self._adopted)

    __iter__ = None

    if not TYPE_CHECKING:  # If mypy saw this method, it would accept any attribute name.

        def __getattr__(self, name: str) -> NoReturn:
            hint = " torch takes its `.device_mesh`." if hasattr(DeviceMesh, name) else ""
            hint += f" Its Mesh has: use `.mesh.{name}`." if hasattr(Mesh, name) else ""
            raise AttributeError(f"a BoundMesh has no attribute {name!r}.{hint}")

    def _check_member(self) -> None:
        if not holds(self.mesh, self.backend.rank):
            raise BindError(
                f"rank {self.backend.rank} is outside mesh {mesh_text(self.mesh)}, so it has no place and no group "
                "there. Check `coordinate is not None` first."
            )

    def __repr__(self) -> str:
        return f"BoundMesh({self.mesh}, {self.backend})"


def bound_mesh(mesh: Mesh[A], backend: Backend) -> BoundMesh[A]:
    """Wraps a mesh that the ranks have just agreed to bind."""
    return BoundMesh(mesh, backend, _adopted=backend._is_adopted(mesh))


def device_mesh_for(mesh: Mesh[Any], backend: Backend) -> DeviceMesh:
    """Returns the mesh's DeviceMesh, even on a rank outside the mesh, whose DTensors are empty as they are in torch."""
    return backend._device_mesh(mesh, backend._is_adopted(mesh))
