"""Actors and learners as two universes in one job. The learners train, and send their weights to the actors.

python examples/actor_learner.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import fmesh

from common import launch


def main(device_type: str) -> None:
    with fmesh.Backend(device_type) as backend:
        world = fmesh.make_mesh((2, -1), ("role", "shard"), ranks=range(backend.world_size))
        learners, actors = world.select("role", 0), world.select("role", 1)
        is_learner = learners.coordinate(backend.rank) is not None
        # Each rank binds its own universe, and the pairs that link a learner with an actor.
        own, link = fmesh.bind((learners if is_learner else actors, world["role"]), backend)

        torch.manual_seed(int(is_learner))
        policy = nn.Linear(4, 6, bias=False, device=backend.device)
        fully_shard(policy, mesh=own.device_mesh, reshard_after_forward=True)
        optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)

        for episode in range(3):
            observations = torch.randn(8, 4, device=backend.device)
            dist.broadcast(observations, group=link.group(), group_src=1)
            if is_learner:
                loss = policy(observations).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                if backend.rank == 0:
                    print(f"episode {episode}: loss {loss.item():.4f}")
            dist.broadcast(policy.weight.detach().to_local(), group=link.group(), group_src=0)

        weights = [torch.empty(6, 4, device=backend.device) for _ in range(2)]
        dist.all_gather(weights, policy.weight.detach().full_tensor(), group=link.group())
        if not torch.equal(*weights):
            raise SystemExit("The actors' weights differ from the learners'.")
        try:
            fmesh.concatenate(actors, world["role"])
        except fmesh.LayoutError as error:
            if backend.rank == 0:
                print(f"{learners} and {actors}\nLayoutError: {error}")
                print("Actors and learners hold the same weights, in universes that do not mix.")


if __name__ == "__main__":
    launch(main, 4)
