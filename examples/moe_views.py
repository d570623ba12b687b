"""Dense, data-loading and expert views of one world, and one training step of a mixture of experts.

python examples/moe_views.py
"""

from typing import Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import fmesh

from common import launch

Axis = Literal["world", "dp", "cp", "fsdp", "expert_fsdp", "ep"]


def main(device_type: str) -> None:
    with fmesh.Backend(device_type) as backend:
        world: fmesh.Mesh[Axis] = fmesh.make_mesh((backend.world_size,), ("world",))
        loading = world.unflatten("world", (-1, 2), ("dp", "cp"))  # Context-parallel ranks share a batch.
        dense = loading.flatten(("dp", "cp"), "fsdp")  # Dense weights are sharded over every rank.
        experts = world.unflatten("world", (-1, 2), ("expert_fsdp", "ep"))
        views = fmesh.bind({"loading": loading, "dense": dense, "experts": experts}, backend)

        torch.manual_seed(0)
        shared = nn.Linear(8, 8, device=backend.device)
        fully_shard(shared, mesh=views["dense"].device_mesh)
        torch.manual_seed(1 + views["experts"].coordinate["ep"])
        expert = nn.Linear(8, 8, device=backend.device)
        fully_shard(expert, mesh=views["experts"]["expert_fsdp"].device_mesh)

        place = views["loading"].coordinate
        batch = torch.randn(16, 8, generator=torch.Generator().manual_seed(place["dp"]))
        tokens = shared(batch.chunk(2)[place["cp"]].to(backend.device))
        # Each rank's first half of the tokens goes to expert 0 and its second half to expert 1.
        by_expert = DTensor.from_local(tokens.view(2, -1, 8), views["experts"]["ep"].device_mesh, [Shard(1)])
        routed = by_expert.redistribute(placements=[Shard(0)]).to_local().flatten(0, 1)
        expert(routed).square().mean().backward()
        norms = [layer.weight.grad.full_tensor().norm().item() for layer in (shared, expert)]

        groups = {view.group(axis) for view in views.values() for axis in view.mesh.axis_names}
        if backend.rank == 0:
            for name, view in views.items():
                for axis in view.mesh.axis_names:
                    print(f"{name:8} {axis:12} {view.mesh[axis].copies()}")
            print(f"Gradient norms: dense {norms[0]:.4f}, expert 0 {norms[1]:.4f}")
            print(f"Three views took {len(groups - {dist.group.WORLD})} new groups on each rank.")


if __name__ == "__main__":
    launch(main, 4)
