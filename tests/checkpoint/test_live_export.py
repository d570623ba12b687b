"""The exports with a Backend: from a live tree, and with the files shared between the ranks."""

import itertools
import json
import os
from datetime import timedelta
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import fmesh
from fmesh import CheckpointError, bind, defer, export_pretrained, make_mesh
from fmesh._checkpoint.exported_tensors import OutputFile

from harness import DIED, at_file_call, bound_run, grid, message_of, put, run
from pretrained import INDEX

WHOLE = {f"layers.{n}.weight": grid(rows, 4) + n for n, rows in enumerate([3, 30, 5, 4, 7, 2, 6])}
PAIR = make_mesh((2,), ("dp",))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def converted(w):
    return {name: each.T.bfloat16() if "1" in name else each for name, each in w.items()}


def test_stages_write_what_one_process_would_and_share_the_files(tmp_path):
    options = {"max_shard_size": 130, "index_metadata": {"total_parameters": 228}}
    export_pretrained(converted(WHOLE), tmp_path / "alone", **options)
    export_pretrained(WHOLE, tmp_path / "one alone", dtype="bf16")
    fmesh.export(converted(WHOLE), tmp_path / "alone.safetensors")

    def job(backend):
        mesh = make_mesh((2, 2), ("pp", "dp"))
        stage = mesh.select("pp", backend.rank // 2)
        names = list(WHOLE)[:3] if backend.rank < 2 else list(WHOLE)[3:]
        placed = fmesh.device_put([WHOLE[name] for name in names], stage.sharding("dp"), backend)
        live = dict(zip(names, placed, strict=True))
        with mock.patch.object(OutputFile, "write", autospec=True, side_effect=OutputFile.write) as write:
            export_pretrained(converted(defer(live)), tmp_path / "live", backend, **options)
        assert contents(tmp_path / "live") == contents(tmp_path / "alone")
        export_pretrained(live, tmp_path / "one", backend, dtype="bf16")
        assert contents(tmp_path / "one") == contents(tmp_path / "one alone")
        export_pretrained(converted(fmesh.load(tmp_path / "one", lazy=True)), tmp_path / "files", backend, **options)
        torch.testing.assert_close(fmesh.load(tmp_path / "files"), converted(fmesh.load(tmp_path / "one")))
        fmesh.export(converted(defer(live)), tmp_path / "adapter_model.safetensors", backend)
        assert (tmp_path / "adapter_model.safetensors").read_bytes() == (tmp_path / "alone.safetensors").read_bytes()
        return write.call_count

    counts = bound_run(4, job)
    assert sum(counts) == len(contents(tmp_path / "live")) - 1
    assert min(counts) >= 1


def test_the_shards_and_the_index_are_those_of_the_hub(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    export_pretrained(WHOLE, tmp_path, max_shard_size="0.13KB", index_metadata={"total_parameters": 228})
    theirs = hub.split_torch_state_dict_into_shards(WHOLE, max_shard_size="0.13KB")
    index = json.loads((tmp_path / INDEX).read_text())
    assert index == {"metadata": {"total_parameters": 228, **theirs.metadata}, "weight_map": theirs.tensor_to_filename}


def test_a_module_is_exported_with_or_without_a_backend_and_mistakes_change_nothing(tmp_path):
    torch.manual_seed(0)
    plain = nn.Linear(4, 6)
    export_pretrained(plain, tmp_path / "alone")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "alone/model.safetensors"), plain.state_dict())

    def job(backend):
        model, folder = fully_shard(plain, mesh=bind(PAIR, backend).device_mesh), tmp_path / "live"
        export_pretrained({"model": model, "step": 3}, folder, backend, key="model")
        mistakes = {
            "the same arguments": lambda: export_pretrained(model, tmp_path / str(backend.rank), backend),
            "differs between rank 0 and rank 1": lambda: export_pretrained(
                {"w": grid(2) + backend.rank}, folder, backend
            ),
            "pass its key": lambda: export_pretrained({"model": model}, folder, backend),
            "with a Backend": lambda: export_pretrained(model, folder),
            "cannot compute": lambda: export_pretrained(
                {"a": grid(9), "b": defer(model)["bias"][torch.tensor([9] * 9)]}, folder, backend, max_shard_size=36
            ),
        }
        for phrase, call in mistakes.items():
            assert phrase in (text := message_of(CheckpointError, call)), text

    bound_run(2, job)
    assert contents(tmp_path / "live") == contents(tmp_path / "alone")


def full_disk():
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_failure_at_any_file_call_of_one_rank_leaves_the_old_weights_or_the_new(tmp_path, victim):
    old = {name: -each for name, each in WHOLE.items()}

    def job(backend):
        live = {name: put(each, PAIR, backend, "dp") for name, each in WHOLE.items()}
        for number in itertools.count():
            export_pretrained(old, folder := tmp_path / str(number), backend, max_shard_size=500)
            fault = mock.Mock(side_effect=full_disk)
            with at_file_call(number if backend.rank == victim else -1, fault):
                try:
                    export_pretrained(live, folder, backend, max_shard_size=500)
                    choices = [WHOLE]
                except CheckpointError:
                    choices = [old, WHOLE]
            torch.distributed.all_reduce(struck := torch.tensor(fault.call_count))
            found = fmesh.load(folder)
            assert any(all(found[name].equal(each[name]) for name in each) for each in choices)
            assert victim == 0 or not list(folder.glob(".fmesh-export-*"))
            if not struck:
                return number

    assert bound_run(2, job)[0] >= 3


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_while_it_writes_leaves_the_old_weights(tmp_path, victim):
    export_pretrained(old := {name: -each for name, each in WHOLE.items()}, tmp_path, max_shard_size=500)

    def job(rank):
        backend = fmesh.Backend("cpu", timeout=timedelta(seconds=4))
        live = {name: put(each, PAIR, backend, "dp") for name, each in WHOLE.items()}
        with at_file_call(2 if rank == victim else -1, lambda: os._exit(1)):
            return message_of(CheckpointError, export_pretrained, live, tmp_path, backend, max_shard_size=500)

    assert run(2, job, may_die=[victim])[victim] == DIED
    torch.testing.assert_close(fmesh.load(tmp_path), old)
    export_pretrained(WHOLE, tmp_path)
    assert list(contents(tmp_path)) == ["model.safetensors"]
