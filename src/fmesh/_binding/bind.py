"""Attaches values to the running job."""

from typing import Any, TypeVar, overload

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fmesh._binding.backend import Backend, check_backend_argument
from fmesh._binding.bound import BoundMesh, bound_mesh, device_mesh_for
from fmesh._binding.calls import call_to_bind
from fmesh._binding.claims import Binds, check_fits
from fmesh._binding.unbind import Unbinder, map_state
from fmesh._core.errors import BindError
from fmesh._mesh.mesh import A, Mesh
from fmesh._tensors.hints import Placed
from fmesh._tensors.shard import LocalShard, global_stride
from fmesh._tensors.views import flagged_like, view_key
from fmesh._torch.dtensor import DTensorMaker
from fmesh._tree.hints import StateTree
from fmesh._tree.traversal import Path

K = TypeVar("K")
B = TypeVar("B", bound=str)
C = TypeVar("C", bound=str)


class _Binder:
    """Binds one tree. All that can fail on one rank happens in `collect`, before the ranks agree."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._unbind = Unbinder()
        self._maker = DTensorMaker()
        self._meshes: dict[Mesh[Any], None] = {}
        self._moved: dict[tuple[Any, ...], torch.Tensor] = {}
        self._locals: dict[LocalShard, torch.Tensor] = {}
        self._tensors: dict[LocalShard, DTensor] = {}
        self._tree: object = None

    def collect(self, value: object) -> list[Binds]:
        self._tree = map_state(self._note, value)
        return [Binds(mesh) for mesh in self._meshes]

    def _note(self, path: Path, given: object) -> object:
        leaf = self._unbind(path, given)
        if isinstance(leaf, Mesh | LocalShard):
            mesh = leaf if isinstance(leaf, Mesh) else leaf.sharding.mesh
            if mesh not in self._meshes:
                check_fits(mesh, self._backend.world_size)
                self._meshes[mesh] = None
        if isinstance(given, DeviceMesh) and (rank := self._unbind.reader.read(given)[1]) != self._backend.rank:
            raise BindError(
                f"this DeviceMesh was made by rank {rank}, but rank {self._backend.rank} was given it. Load each "
                "rank's own file; if only the mesh is shared, bind fmesh.unbind(device_mesh)."
            )
        if isinstance(leaf, LocalShard):
            if leaf.rank != self._backend.rank:
                raise BindError(
                    f"a shard binds only on the rank that held it, but rank {self._backend.rank} was given one of "
                    f"rank {leaf.rank}. Load each rank's own file, or reshard with fmesh.save and fmesh.restore."
                )
            self._locals[leaf] = self._on_device(leaf.data.detach())
        return leaf

    def _on_device(self, data: torch.Tensor) -> torch.Tensor:
        if data.is_meta or data.device == self._backend.device:
            return data
        key = view_key(data)
        if key not in self._moved:
            self._moved[key] = data.to(self._backend.device)
        return self._moved[key]

    def finish(self) -> Any:
        return map_state(self._attach, self._tree)

    def _attach(self, path: Path, leaf: object) -> object:
        if isinstance(leaf, Mesh):
            return bound_mesh(leaf, self._backend)
        if not isinstance(leaf, LocalShard):
            return leaf
        if leaf not in self._tensors:
            device_mesh = device_mesh_for(leaf.sharding.mesh, self._backend)
            tensor = self._maker.make(self._locals[leaf], device_mesh, leaf.sharding, leaf.shape, global_stride(leaf))
            self._tensors[leaf] = flagged_like(tensor, leaf.data)
        return self._tensors[leaf]


@overload
def bind(value: Mesh[A], backend: Backend) -> BoundMesh[A]: ...
@overload
def bind(value: BoundMesh[A], backend: Backend) -> BoundMesh[A]: ...
@overload
def bind(value: DeviceMesh, backend: Backend) -> BoundMesh[str]: ...
@overload
def bind(value: LocalShard | DTensor, backend: Backend) -> DTensor: ...
@overload
def bind(value: tuple[Mesh[A], Mesh[B]], backend: Backend) -> tuple[BoundMesh[A], BoundMesh[B]]: ...
@overload
def bind(
    value: tuple[Mesh[A], Mesh[B], Mesh[C]], backend: Backend
) -> tuple[BoundMesh[A], BoundMesh[B], BoundMesh[C]]: ...
@overload
def bind(value: tuple[Mesh[A], ...], backend: Backend) -> tuple[BoundMesh[A], ...]: ...
@overload
def bind(value: list[Mesh[A]], backend: Backend) -> list[BoundMesh[A]]: ...
@overload
def bind(value: dict[K, Mesh[A]], backend: Backend) -> dict[K, BoundMesh[A]]: ...
@overload
def bind(value: tuple[LocalShard, ...], backend: Backend) -> tuple[DTensor, ...]: ...
@overload
def bind(value: list[LocalShard], backend: Backend) -> list[Placed]: ...
@overload
def bind(value: dict[K, LocalShard], backend: Backend) -> dict[K, Placed]: ...
@overload
def bind(value: StateTree, backend: Backend) -> StateTree: ...
@overload
def bind(value: dict[K, Any], backend: Backend) -> dict[K, Any]: ...
@overload
def bind(value: object, backend: Backend) -> Any: ...
def bind(value: object, backend: Backend) -> Any:
    """The same tree with each Mesh as a BoundMesh and each LocalShard as a DTensor on the Backend's device.

    Collective: every rank of the job calls it, once whatever the tree holds, and it blocks until all have.
    Ranks may pass different trees, but all the ranks in a copy of a mesh must pass that mesh. DTensors and
    DeviceMeshes, also ones loaded from a plain `torch.save` file, move to this Backend's groups.

    Raises:
        BindError: on every rank, if any disagrees, is late, or holds another rank's shard.
    """
    check_backend_argument(backend)
    binder = _Binder(backend)
    call_to_bind(backend, "bind", lambda: binder.collect(value))
    return binder.finish()
