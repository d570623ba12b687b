"""A learner and two inference engines, each a job of its own. One engine crashes and is launched again.

python examples/learner_and_engines.py   # launches all three, with two CPU ranks each

To launch them yourself, the learner first, since it hosts the store:

torchrun --standalone --nproc-per-node 2 examples/learner_and_engines.py learner --port 29600
torchrun --standalone --nproc-per-node 2 examples/learner_and_engines.py engine-0 --port 29600   # and engine-1
"""

import argparse
import os
import socket
import subprocess
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import fmesh

from common import launch

ENGINES, TOKENS, BATCH, STEPS = ("engine-0", "engine-1"), 8, 64, 30
PATIENCE = timedelta(minutes=2)


def shared_store(port: int, *, hosts: bool) -> dist.Store:
    """A store asks for no password, so this one listens on loopback alone."""
    listener = socket.create_server(("127.0.0.1", port)).detach() if hosts else None
    return dist.TCPStore("127.0.0.1", port, None, hosts, PATIENCE, wait_for_workers=False, master_listen_fd=listener)


def learner(device_type: str, port: int) -> None:
    """The policy learns to answer each token with the next one."""
    with fmesh.Backend(device_type) as backend:
        store = shared_store(port, hosts=backend.rank == 0)
        bound = fmesh.bind(fmesh.make_mesh((backend.world_size,), ("dp",)), backend)
        torch.manual_seed(0)
        policy = fully_shard(torch.nn.Linear(TOKENS, TOKENS, bias=False), mesh=bound.device_mesh)
        optimizer = torch.optim.Adam(policy.parameters(), lr=0.2)
        links = {name: fmesh.Link(store, name, backend, timeout=PATIENCE) for name in ENGINES}
        zeros = torch.zeros(BATCH, dtype=torch.int64)
        rollouts = fmesh.device_put({"tokens": zeros, "answers": zeros + 0}, bound.mesh.sharding("dp"), backend)
        for step in range(1, STEPS + 1):
            for name, link in links.items():
                try:
                    link.send({"policy": policy, "is_last": step == STEPS})
                    link.receive_into(rollouts)
                except fmesh.CheckpointError as error:
                    if link.is_open:  # The two sides do not fit, and a new engine would not either.
                        raise
                    if backend.rank == 0:
                        print(f"step {step}: {error}", flush=True)
                    links[name] = fmesh.Link(store, name, backend, timeout=PATIENCE)
                    continue
                tokens, answers = (rollouts[key].to_local() for key in ("tokens", "answers"))
                rewards = (answers == (tokens + 1) % TOKENS).float()
                logits = policy(torch.eye(TOKENS, device=backend.device)[tokens])
                torch.autograd.backward(torch.nn.functional.cross_entropy(logits, answers, reduction="none") @ rewards)
                optimizer.step()
                optimizer.zero_grad()
            if backend.rank == 0 and step % 10 == 0:
                print(f"step {step}: reward {rewards.mean():.2f}", flush=True)


def engine(device_type: str, port: int, name: str, crash_after: int | None) -> None:
    with fmesh.Backend(device_type) as backend:
        bound = fmesh.bind(fmesh.make_mesh((backend.world_size,), ("tp",)), backend)
        policy = torch.nn.Linear(TOKENS, TOKENS, bias=False, dtype=torch.bfloat16)
        parallelize_module(policy, bound.device_mesh, ColwiseParallel(output_layouts=Replicate()))
        state: dict[str, Any] = {"policy": policy, "is_last": False}
        torch.manual_seed(ENGINES.index(name))
        with fmesh.Link(shared_store(port, hosts=False), name, backend, timeout=PATIENCE) as link, torch.no_grad():
            for done in range(STEPS):
                if done == crash_after:
                    os._exit(1)
                link.receive_into(state, cast=True)
                tokens = torch.randint(TOKENS, (BATCH,)).to(backend.device)
                logits = policy(torch.eye(TOKENS, device=backend.device, dtype=torch.bfloat16)[tokens])
                link.send({"tokens": tokens, "answers": torch.multinomial(logits.float().softmax(-1), 1)[:, 0]})
                if state["is_last"]:
                    break


def launch_all() -> None:
    """Stands in for a scheduler, which launches an engine again when it has crashed."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def start(*arguments: str, **options: Any) -> subprocess.Popen[bytes]:
        return subprocess.Popen([sys.executable, __file__, *arguments, f"--port={port}"], **options)

    jobs = [start("learner"), start("engine-0")]
    start("engine-1", "--crash-after=12", stderr=subprocess.DEVNULL).wait()
    jobs.append(start("engine-1"))
    sys.exit(max(abs(job.wait()) for job in jobs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", nargs="?", choices=["learner", *ENGINES])
    parser.add_argument("--port", type=int, default=29600, help="of the store that all three jobs reach")
    parser.add_argument("--crash-after", type=int, help="so many steps, for an engine")
    given = parser.parse_args()
    if given.role is None:
        launch_all()
    elif given.role == "learner":
        launch(learner, 2, given.port)
    else:
        launch(engine, 2, given.port, given.role, given.crash_after)
