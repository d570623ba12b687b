"""Other people's weights in a bucket."""

import pytest
import torch

import fmesh
from fmesh import CheckpointError

from harness import alone, bound_run, grid, message_of


@pytest.mark.store("s3")  # Elsewhere each copy has a tag of its own, so ranks must read the same one.
def test_ranks_notice_any_difference_between_two_copies(url):
    changed = grid(4096)
    changed[1000] = -1

    def write():
        for name, tensor in (("base", grid(4096)), ("copy", grid(4096)), ("changed", changed)):
            fmesh.export_pretrained({"w": tensor}, f"{url}/{name}/model")

    def job(backend):
        copy, other = (f"{url}/{name if backend.rank else 'base'}/model" for name in ("copy", "changed"))
        assert torch.equal(fmesh.restore(copy, backend)["w"], grid(4096))
        assert "the same checkpoint" in message_of(CheckpointError, fmesh.restore, other, backend)

    alone(write)
    bound_run(2, job)
