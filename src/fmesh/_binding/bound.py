"""A mesh together with the Backend that holds its groups."""

import operator
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, NoReturn, final

import attrs
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from fmesh._binding.backend import Backend
from fmesh._binding.live import Live
from fmesh._core.errors import AxisError, BindError
from fmesh._core.value import Opaque
from fmesh._mesh.mesh import A, HasMesh, Mesh
from fmesh._mesh.queries import axis_number, mesh_text, plain_names
from fmesh._torch.dispatch import is_simulating_ranks


def _check_is_one_rank(ours: str, torchs: str) -> None:
    if is_simulating_ranks():
        raise BindError(
            f"`{ours}` is one rank's, but under LocalTensorMode this process plays them all. Use torch's "
            f"`device_mesh.{torchs}` there."
        )


@final
@attrs.frozen(init=False, repr=False, match_args=False)
class BoundMesh(Live, Opaque, HasMesh, Generic[A]):
    """What `bind` makes of a mesh: this rank's copy of it, with live groups.

    All its methods are local, slicing too. There is no flatten, which would hide a collective: bind the flattened mesh.
    """

    mesh: Mesh[A]
    backend: Backend
    # Slices stay with their parent's DeviceMesh, adopted or ours, so that torch can concatenate them.
    _adopted: bool = attrs.field(default=False, alias="_adopted", kw_only=True)
    # This rank's coordinates, or None if it is outside the mesh. Compiled code reads these, and so is not guarded on
    # the ranks of the whole universe.
    _place: tuple[int, ...] | None = attrs.field(init=False, eq=False)

    def __init__(self, mesh: Mesh[A], backend: Backend, *, _adopted: bool = False) -> None:
        coordinate = mesh.coordinate(backend.rank)
        self._assign(mesh, backend, _adopted, None if coordinate is None else tuple(coordinate.values()))

    def _assign(self, mesh: Mesh[A], backend: Backend, adopted: bool, place: tuple[int, ...] | None) -> None:
        object.__setattr__(self, "mesh", mesh)
        object.__setattr__(self, "backend", backend)
        object.__setattr__(self, "_adopted", adopted)
        object.__setattr__(self, "_place", place)

    @property
    def coordinate(self) -> Mapping[A, int] | None:
        """This rank's place along each axis, or None if it is outside the mesh."""
        _check_is_one_rank("coordinate", "get_coordinate()")
        if self._place is None:
            return None
        return dict(zip(self.mesh.axis_names, map(operator.index, self._place), strict=True))

    @property
    def shape(self) -> Mapping[A, int]:
        """The size of each axis."""
        return self.mesh.shape

    def __contains__(self, axis: str) -> bool:
        return axis in self.mesh

    def axis_index(self, axis: A) -> int:
        """This rank's coordinate along `axis`. Outside the mesh that is a BindError, so the result is never None."""
        number = axis_number(self.mesh, axis)
        place = self._check_member()
        _check_is_one_rank("axis_index", "get_local_rank(axis)")
        # `torch.compile` takes an int that has changed between calls for a symbol. `index` makes it a number again.
        return operator.index(place[number])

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
        mesh, own, place = self.mesh[axes], self.mesh.axis_names, self._place
        if place is not None:
            place = tuple([place[own.index(name)] for name in mesh.axis_names])
        sliced: BoundMesh[A] = object.__new__(BoundMesh)
        sliced._assign(mesh, self.backend, self._adopted, place)
        return sliced

    __iter__ = None

    if not TYPE_CHECKING:  # If mypy saw this method, it would accept any attribute name.

        def __getattr__(self, name: str) -> NoReturn:
            hint = " torch takes its `.device_mesh`." if hasattr(DeviceMesh, name) else ""
            hint += f" Its Mesh has: use `.mesh.{name}`." if hasattr(Mesh, name) else ""
            raise AttributeError(f"a BoundMesh has no attribute {name!r}.{hint}")

    def _check_member(self) -> tuple[int, ...]:
        """Returns this rank's coordinates. Outside the mesh it raises a BindError."""
        if self._place is None:
            raise BindError(
                f"rank {self.backend.rank} is outside mesh {mesh_text(self.mesh)}, so it has no place and no group "
                "there. Check `coordinate is not None` first."
            )
        return self._place

    def __repr__(self) -> str:
        return f"BoundMesh({self.mesh}, {self.backend})"


def bound_mesh(mesh: Mesh[A], backend: Backend) -> BoundMesh[A]:
    """Wraps a mesh that the ranks have just agreed to bind."""
    return BoundMesh(mesh, backend, _adopted=backend._is_adopted(mesh))


def index_along(bound: BoundMesh[Any], axes: Iterable[str]) -> int:
    """Returns this rank's coordinate along several axes that count as one, major first. Compiled code can call it."""
    index = 0
    for axis in axes:
        index = index * bound.mesh.axis_sizes[axis_number(bound.mesh, axis)] + bound.axis_index(axis)
    return index


def device_mesh_for(mesh: Mesh[Any], backend: Backend) -> DeviceMesh:
    """Returns the mesh's DeviceMesh, even on a rank outside the mesh, whose DTensors are empty as they are in torch."""
    return backend._device_mesh(mesh, backend._is_adopted(mesh))
