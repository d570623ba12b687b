"""A reinforcement-learning loop in one job: float32 learners under FSDP2, and bfloat16 actors under tensor parallelism.

python examples/actor_learner.py [directory]

The policy must answer each token with the next one. Actors sample answers and score them, learners train on those, and
one `reshard_into` gives the actors the new weights. Only the learners save, and a second run resumes from that.
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import fmesh
from fmesh import BoundMesh, LocalShard, NamedSharding, P

from common import launch

TOKENS, WIDTH, HIDDEN, BATCH, STEPS = 8, 16, 32, 256, 60


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, TOKENS, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Engine:
    """The same policy as an inference engine keeps it: local tensors, with gate and up fused into one."""

    def __init__(self, tp: BoundMesh[str]) -> None:
        self.tp, own = tp, HIDDEN // tp.mesh.size
        self.embedding, self.gate_up, self.down = (
            torch.empty(shape, dtype=torch.bfloat16, device=tp.backend.device)
            for shape in ((TOKENS, WIDTH), (2 * own, WIDTH), (TOKENS, own))
        )

    def weights(self) -> dict[str, torch.Tensor | LocalShard]:
        """Its memory under the learners' names. Two of these are views into the fused weight."""
        rows, columns = NamedSharding(self.tp.mesh, P("tp")), NamedSharding(self.tp.mesh, P(None, "tp"))
        (gate, up), rank = self.gate_up.chunk(2), self.tp.backend.rank
        return {
            "embedding.weight": self.embedding,
            "gate.weight": LocalShard(gate, rows, (HIDDEN, WIDTH), rank),
            "up.weight": LocalShard(up, rows, (HIDDEN, WIDTH), rank),
            "down.weight": LocalShard(self.down, columns, (TOKENS, HIDDEN), rank),
        }

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        gate, up = F.linear(self.embedding[tokens], self.gate_up).chunk(2, dim=-1)
        logits = F.linear(F.silu(gate) * up, self.down).float()
        dist.all_reduce(logits, group=self.tp.group())
        return logits


def act(tp: BoundMesh[str]) -> None:
    backend, engine = tp.backend, Engine(tp)
    target = {"policy": engine.weights(), "step": 0}
    while True:
        fmesh.reshard_into({}, target, backend, cast=True)
        if (step := target["step"]) >= STEPS:
            break
        torch.manual_seed(step)  # The ranks of one engine must sample alike.
        tokens = torch.randint(TOKENS, (BATCH,), device=backend.device)
        answers = torch.multinomial(engine.logits(tokens).softmax(-1), 1).squeeze(1)
        rewards = (answers == (tokens + 1) % TOKENS).float()
        fmesh.reshard({"tokens": tokens, "answers": answers, "rewards": rewards}, backend, like={})


def learn(dp: BoundMesh[str], root: str) -> None:
    backend, series = dp.backend, fmesh.Series(root, keep=fmesh.Keep(last=2))
    torch.manual_seed(0)
    policy = Policy().to(backend.device)
    fully_shard(policy, mesh=dp.device_mesh)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=0.01)
    progress = {"step": 0}
    run = {"policy": policy, "optimizer": optimizer, "progress": progress}
    series.resume(run, dp)  # With a mesh in the Backend's place, the learners make this call alone.

    split = dict.fromkeys(("tokens", "answers", "rewards"), NamedSharding(dp.mesh, P("dp")))
    while True:
        fmesh.reshard_into({"policy": policy, "step": progress["step"]}, {}, backend)
        if progress["step"] >= STEPS:
            break
        batch = fmesh.reshard({}, backend, like=split)
        tokens, answers, rewards = (batch[name].to_local() for name in split)
        surprise = F.cross_entropy(policy(tokens), answers, reduction="none")
        (surprise * (rewards - rewards.mean())).mean().backward()
        fmesh.clip_grad_norm_(policy.parameters(), 1.0, dp)
        optimizer.step()
        optimizer.zero_grad()
        progress["step"] += 1
        if progress["step"] % 10 == 0:
            reward = batch["rewards"].full_tensor().mean().item()
            series.save_async(progress["step"], run, dp, metrics={"reward": reward})
            if dp.axis_index("dp") == 0:
                print(f"step {progress['step']}: reward {reward:.2f}")


def main(device_type: str, root: str) -> None:
    with fmesh.Backend(device_type) as backend:
        half = backend.world_size // 2
        learners = fmesh.make_mesh((half,), ("dp",), ranks=range(half))
        actors = fmesh.make_mesh((-1,), ("tp",), ranks=range(half, backend.world_size))
        if backend.rank < half:
            learn(fmesh.bind(learners, backend), root)
        else:
            act(fmesh.bind(actors, backend))


if __name__ == "__main__":
    launch(main, 4, sys.argv[1] if sys.argv[1:] else "actor-learner-run")
