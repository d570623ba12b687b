"""`device_put`."""

from collections.abc import Iterator

import torch
from torch.distributed.tensor import DTensor

from fmesh._binding.backend import Backend, check_backend_argument
from fmesh._binding.bound import device_mesh_for
from fmesh._binding.calls import call_to_bind
from fmesh._binding.claims import Binds, Claim, Does
from fmesh._core.text import brief
from fmesh._sharding.boxes import boxes_in, region_shape, slices
from fmesh._sharding.holders import held_region
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.views import flagged_like
from fmesh._torch.dtensor import DTensorMaker


def device_put(tensor: torch.Tensor, sharding: NamedSharding, backend: Backend) -> DTensor:
    """A DTensor made from a whole tensor that every rank has. Each rank copies out its block; none is sent.

    Collective, because it binds the sharding's mesh.
    """
    check_backend_argument(backend)
    blocks: list[torch.Tensor] = []

    def collect() -> Iterator[Claim]:
        if not isinstance(tensor, torch.Tensor) or isinstance(tensor, DTensor):
            hint = " Pass its full_tensor(), or redistribute it." if isinstance(tensor, DTensor) else ""
            raise TypeError(f"device_put takes a whole tensor, but got a {type(tensor).__name__}.{hint}")
        if not isinstance(sharding, NamedSharding):
            raise TypeError(f"device_put takes a NamedSharding(mesh, P(...)), but got {brief(sharding)}.")
        region = held_region(sharding, tuple(tensor.shape), backend.rank)
        device = tensor.device if tensor.is_meta else backend.device
        block = torch.empty(0 if region is None else region_shape(region), dtype=tensor.dtype, device=device)
        for box, place in () if region is None else boxes_in(region):
            block[slices(place)].copy_(tensor.detach()[slices(box)])
        blocks.append(block)
        yield Binds(sharding.mesh)
        yield Does(sharding.mesh, f"put a {tensor.dtype} tensor of shape {tuple(tensor.shape)} as {sharding.spec}")

    call_to_bind(backend, "device_put", collect)
    device_mesh = device_mesh_for(sharding.mesh, backend)
    return flagged_like(DTensorMaker().make(blocks[0], device_mesh, sharding, tuple(tensor.shape)), tensor)
