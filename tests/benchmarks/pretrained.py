"""Safetensors into an FSDP2 model on four real gloo ranks, beside torch's HuggingFaceStorageReader."""

import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard

import fmesh

from checkpoints import over_ranks
from measure import best, heading, speedup

# isort: split
from harness import bound_run

LARGE, SMALL = [(1000, 1000)] * 100, [(64, 16), (16, 64), (32, 4), (8, 8)] * 500


def weight(number, shape):
    return torch.arange(shape[0] * shape[1], dtype=torch.float32).view(shape) + number


def compare(backend, folder, shapes, rounds):
    """Into the model, both sides call its `state_dict` and `load_state_dict`. Into a state dict, they only read."""
    layers = [torch.nn.Linear(shape[1], shape[0], bias=False) for shape in shapes]
    model = torch.nn.Sequential(*[torch.nn.Sequential(*layers[at : at + 10]) for at in range(0, len(layers), 10)])
    fully_shard(model, mesh=fmesh.bind(fmesh.make_mesh((4,), ("dp",)), backend).device_mesh)

    state = model.state_dict()

    def theirs(state):
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
        return state

    def timed(read):
        def call():
            shards = [each.to_local().detach().zero_() for each in model.parameters()]
            seconds = over_ranks(read)[0]
            for number, (shard, shape) in enumerate(zip(shards, shapes, strict=True)):
                assert shard.equal(weight(number, shape).chunk(4)[backend.rank])
            return seconds

        return call

    reads = [
        lambda: fmesh.restore_into(folder, model, backend),
        lambda: model.load_state_dict(theirs(model.state_dict())),
        lambda: fmesh.restore(folder, backend, like=state, donate=True),
        lambda: theirs(state),
    ]
    return best(list(map(timed, reads)), rounds)


if __name__ == "__main__":
    heading("Work, CPU time", "fmesh", "torch's reader", "Speed-up")
    for title, shapes, rounds in (("400 MB", LARGE, 7), ("2,000 small tensors", SMALL, 3)):
        with tempfile.TemporaryDirectory() as name:
            tensors = {f"{n // 10}.{n % 10}.weight": weight(n, shape) for n, shape in enumerate(shapes)}
            save_file(tensors, Path(name) / "model.safetensors")
            del tensors
            times = bound_run(4, lambda backend, s=shapes, r=rounds: compare(backend, Path(name), s, r), limit=900)[0]
        speedup(f"{title}: into the model", *times[:2])
        speedup(f"{title}: into a state dict", *times[2:])
