"""The private parts of torch that `fmesh._torch` touches, as protocols.

The package has a name of its own because a `typings/torch` would shadow torch's real annotations. It exists
only for the type checker, so nothing here may appear in a public signature.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
from torch.distributed import ProcessGroup, Store
from torch.distributed.device_mesh import DeviceMesh

class World(Protocol):
    pg_map: dict[ProcessGroup, tuple[str, Store]]
    pg_names: dict[ProcessGroup, str]
    pg_group_ranks: dict[ProcessGroup, dict[int, int]]

class C10d(Protocol):
    _world: World
    def _get_default_store(self) -> Store: ...
    def _get_default_group(self) -> ProcessGroup: ...
    def _resolve_process_group(self, name: str) -> ProcessGroup: ...
    def _unregister_process_group(self, name: str) -> None: ...
    def _new_process_group_helper(
        self,
        group_size: int,
        group_rank: int | None,
        global_ranks_in_group: list[int],
        backend: str,
        store: Store,
        group_name: str,
        *,
        backend_options: object,
        timeout: timedelta,
        device_id: torch.device | None,
        group_desc: str,
    ) -> tuple[ProcessGroup, Store]: ...

class MeshFields(Protocol):
    _layout: Any
    _rank: int
    _rank_map: torch.Tensor
    _root_mesh: MeshFields | None
    _mesh_dim_names: tuple[str, ...] | None
    _coordinate_on_dim: Sequence[int] | None
    _dim_group_names: list[str]
    _pg_registry: dict[str, ProcessGroup]
    _flatten_mapping: dict[str, DeviceMesh]

class TensorMeta(Protocol):
    @property
    def shape(self) -> torch.Size: ...
    @property
    def stride(self) -> tuple[int, ...]: ...

class ShardOrderEntry(Protocol):
    @property
    def tensor_dim(self) -> int: ...
    @property
    def mesh_dims(self) -> tuple[int, ...]: ...

class Spec(Protocol):
    mesh: DeviceMesh
    placements: tuple[Any, ...]
    tensor_meta: TensorMeta
    shard_order: tuple[ShardOrderEntry, ...] | None
    use_strided_shard_as_shard_order: bool
