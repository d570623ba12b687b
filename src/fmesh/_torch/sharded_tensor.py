"""torch's older ShardedTensor, which fmesh can describe but not store."""

import sys
from typing import Any

import torch

ADVICE = (
    "a ShardedTensor holds a process group and has no mesh, so it cannot be stored. To get DTensors instead, "
    "use FSDP2's `fully_shard`, or give FSDP1 a `device_mesh`."
)


def is_sharded_tensor(value: object) -> bool:
    # If torch has not imported the module then no instance exists, and importing it would warn.
    module = sys.modules.get("torch.distributed._shard.sharded_tensor.api")
    return module is not None and isinstance(value, module.ShardedTensorBase)


def global_info(tensor: Any) -> tuple[tuple[int, ...], torch.dtype]:
    metadata = tensor.metadata()
    return tuple(metadata.size), metadata.tensor_properties.dtype


def local_pieces(tensor: Any) -> list[tuple[tuple[int, ...], torch.Tensor]]:
    """Returns the offset and the tensor of each piece on this rank. A piece may be sharded again."""
    return [(tuple(shard.metadata.shard_offsets), shard.tensor) for shard in tensor.local_shards()]
