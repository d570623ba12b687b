"""Type variables for the overloads of calls that change the class of the leaves of a dict, a list or a tuple."""

import torch
from torch.distributed.tensor import DTensor
from typing_extensions import TypeVar

from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.shard import LocalShard

Sharded = TypeVar("Sharded", bound=NamedSharding | LocalShard)
"""A leaf of `like` that asks for a DTensor, and is none."""

Unbound = TypeVar("Unbound", bound=NamedSharding | LocalShard | DTensor)
"""A leaf of `like` for which `load` gives a LocalShard."""

Placed = TypeVar("Placed", DTensor, torch.Tensor, object, default=DTensor)
"""DTensor, unless the result is assigned to something wider: a `dict[str, DTensor]` is no `dict[str, Tensor]`."""
