"""From a model's name to a published folder: FSDP2, compiled blocks, and no rank that holds the whole model.

python examples/finetune.py HuggingFaceTB/SmolLM2-135M my-model             # starts CPU ranks; it needs transformers
torchrun --nproc-per-node 4 examples/finetune.py a/local/folder my-model    # on GPUs, where there is one for each rank
"""

import argparse

import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import fmesh
from fmesh.integrations.transformers import load_pretrained, save_pretrained

from common import launch

TEXT = "A mesh is a value. A backend owns the groups, and one call binds the two. "


def shard(model: nn.Module, mesh: DeviceMesh) -> None:
    blocks = max((each for each in model.modules() if isinstance(each, nn.ModuleList)), key=len)
    for number, block in enumerate(blocks):
        # On the CPU, inductor would take minutes.
        blocks[number] = torch.compile(block, backend="inductor" if mesh.device_type == "cuda" else "eager")
        fully_shard(blocks[number], mesh=mesh)
    fully_shard(model, mesh=mesh)


def main(device_type: str, name: str, out: str, steps: int) -> None:
    config = transformers.AutoConfig.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    with fmesh.Backend(device_type) as backend:
        bound = fmesh.bind(fmesh.make_mesh((backend.world_size,), ("dp",)), backend)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        shard(model, bound.device_mesh)
        load_pretrained(name, model, backend)  # Each rank reads its own rows.
        model.train()

        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        text = tokenizer(TEXT * (2 + backend.world_size), return_tensors="pt").input_ids
        tokens = text[:, bound.axis_index("dp") :][:, :32].to(backend.device)
        for step in range(1, steps + 1):
            loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if backend.rank == 0:
                print(f"step {step}: loss {loss.item():.4f}", flush=True)

        save_pretrained(model, out, backend, dtype=torch.bfloat16)

    if backend.rank == 0:
        tokenizer.save_pretrained(out)
        print(f"Published to {out}.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a causal language model's name on the Hugging Face Hub, or a folder")
    parser.add_argument("out", help="the folder to publish to")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=2, help="ignored under torchrun")
    given = parser.parse_args()
    launch(main, given.ranks, given.model, given.out, given.steps)
