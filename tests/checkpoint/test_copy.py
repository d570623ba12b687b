"""`copy` to fmesh's own format: from every source, whole or not at all, and over nothing."""

import collections
import itertools
import json
import os
import shutil
import signal
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import fmesh
from fmesh import CheckpointDamaged, CheckpointError, CheckpointNotFound, PerRank, Series, copy, load, make_mesh, save
from fmesh._formats import streaming
from fmesh._formats.native import data_file

from compare import assert_same, damage_last_array, data_files, split_file
from harness import DIED, alone, at_file_call, bound_run, bytes_read, grid, message_of, put, run
from models import MLP, adamw, parallel, train
from stored import FIXTURES, scheduled

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
each_format = pytest.mark.parametrize("format", ["fmesh", "torch"])
STORED = sorted(file.parent for file in FIXTURES.rglob("fmesh-manifest.json"))


def files_under(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def contents(folder):
    """The manifest and each rank's arrays and PerRank values, read without fmesh."""
    found = json.loads((folder / "fmesh-manifest.json").read_text())
    found = {key: value for key, value in found.items() if key not in ("generation", "files", "checksum")}
    for file in data_files(folder):
        header, data = split_file(file)
        found[file.name, "per_rank"] = json.loads(header.pop("__metadata__").get("per_rank", "null"))
        for name, entry in header.items():
            if name != "@checksums":
                found[file.name, name] = entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])]
    return found


def without_order(per_rank):
    return per_rank and (len(per_rank["nodes"]), sorted(map(str, per_rank["forms"])))


@pytest.mark.parametrize("original", STORED, ids=lambda path: str(path.relative_to(FIXTURES)))
def test_a_copy_of_any_version_has_the_same_tree_and_shards(original, tmp_path):
    copy(original, tmp_path)
    fmesh.verify(tmp_path)
    expected, found = contents(original), contents(tmp_path)
    if expected["version"] == 1:
        assert found["version"] == 2
        assert_same(load(tmp_path), load(original))
        del expected["version"], expected["tree"]
    for key, value in expected.items():
        if key[1] == "per_rank":
            assert without_order(found.get(key)) == without_order(value), key
        else:
            assert found[key] == value, key


def test_a_step_copied_to_another_root_resumes_there(tmp_path):
    def job(backend):
        def start():
            model = parallel(MLP(), fmesh.bind(make_mesh((2,), ("dp",)), backend).device_mesh)
            tied = put(grid(4, 2), make_mesh((2,), ("dp",)), backend, "dp")
            own = PerRank({"cursor": backend.rank, "noise": grid(3) + backend.rank})
            return {"model": model, "optimizer": adamw(model), "own": own, "tied": [tied, tied]}

        def go_on(state, steps):
            return train(state["model"], steps, optimizer=state["optimizer"], part=(backend.rank, 2))

        go_on(first := start(), range(2))
        Series(tmp_path / "run").save(2, first, backend, metrics={"loss": 0.25})
        if backend.rank == 0:
            copy(Series(tmp_path / "run").latest(), tmp_path / "backup" / "step-2")
        original, saved = (Series(tmp_path / root).latest(backend) for root in ("run", "backup"))
        assert (saved.step, saved.time, saved.metrics) == (2, original.time, {"loss": 0.25})
        second = start() | {"own": PerRank({"cursor": -1, "noise": torch.zeros(3)})}
        fmesh.restore_into(saved, second, backend)
        assert_same(second["own"].value, first["own"].value)
        Series(tmp_path / "backup").save(2, second, backend)  # It has restored this step, so it may save it again.
        assert go_on(second, range(2, 4)) == go_on(first, range(2, 4))

        # Each host may have its own copy.
        copy(original, own := tmp_path / f"host-{backend.rank}")
        tied = fmesh.restore(own, backend)["tied"]
        assert tied[0] is tied[1] and tied[0].full_tensor().equal(grid(4, 2))

    bound_run(2, job)


def test_other_peoples_weights_and_lazy_trees(tmp_path):
    weights = {"@w": grid(4, 3), "b": grid(3, dtype=torch.bfloat16), "none": grid(0, 2), "one": grid(dtype=torch.int8)}
    safetensors.torch.save_file(weights, tmp_path / "file.safetensors")
    fmesh.export_pretrained(weights, tmp_path / "folder", max_shard_size=10)
    for name in ("file.safetensors", "folder"):
        copy(tmp_path / name, tmp_path / f"{name}-copy")
        assert_same(dict(sorted(load(tmp_path / f"{name}-copy").items())), weights)
    lazy = load(tmp_path / "folder", lazy=True)
    copy({"t": lazy["@w"].T * 2, "more": [lazy["b"], np.arange(3), b"ab", 7]}, tmp_path / "lazy")
    assert_same(load(tmp_path / "lazy"), {"t": grid(4, 3).T * 2, "more": [weights["b"], np.arange(3), b"ab", 7]})


def test_a_copy_of_torchs_format_restores_as_that_does(tmp_path):
    def job(rank):
        columns = distribute_tensor(grid(6, 5), init_device_mesh("cpu", (2,)), [Shard(1)])
        state = {"w": columns, "scheduler": scheduled(), "pair": (grid(2), np.arange(3)), "pair/0": grid(2) + 9}
        dcp.save(state | {"tied": [grid(2)] * 2, "empty": {}}, checkpoint_id=tmp_path / "torch")

    run(2, job)
    with mock.patch.object(streaming, "SLAB", 1):
        copy(tmp_path / "torch", tmp_path / "copy")
    assert_same(load(tmp_path / "copy"), load(tmp_path / "torch"))
    assert load(tmp_path / "copy")["w"].equal(grid(6, 5))
    # torch's format has lost the keys' types, the empty dict and the tie, and a restore must go on allowing for that.
    target = {"scheduler": scheduled(), "tied": [torch.zeros(2)] * 2, "empty": {}}
    target["scheduler"].milestones = collections.Counter([4])
    fmesh.restore_into(tmp_path / "copy", target, partial=True)
    assert target["scheduler"].milestones == {3: 1, 5: 1} and target["tied"][1].equal(grid(2))


@each_format
@pytest.mark.parametrize("slab", [1000, 100_001, 262_144, 300_000])
def test_slabs_need_not_end_where_rows_or_blocks_do(format, slab, tmp_path):
    tree = {"a": grid(3, 70_001), "b": grid(7, 11, 1001, dtype=torch.int16), "c": grid(4, 32768, dtype=torch.float64)}
    save(tmp_path / "a", tree)
    with mock.patch.object(streaming, "SLAB", slab):
        copy(tmp_path / "a", tmp_path / "b", format=format)
    torch.testing.assert_close(load(tmp_path / "b"), tree, rtol=0, atol=0)


@each_format
def test_a_tied_tensor_is_read_and_written_once(format, tmp_path):
    save(tmp_path / "a", dict.fromkeys("xyz", grid(100_000)))
    with bytes_read() as counts:
        copy(tmp_path / "a", tmp_path / "b", format=format)
    assert 400_000 < sum(counts) < 420_000 and sum(map(len, files_under(tmp_path / "b").values())) < 420_000
    assert all(each.equal(grid(100_000)) for each in load(tmp_path / "b").values())


@each_format
def test_damage_is_not_copied(format, tmp_path):
    save(tmp_path / "a", {"v": grid(5), "w": grid(5)})
    damage_last_array(data_files(tmp_path / "a")[0])
    assert "'w' fails its checksum" in message_of(
        CheckpointDamaged, copy, tmp_path / "a", tmp_path / "b", format=format
    )
    assert not (tmp_path / "b").exists()


def test_a_source_that_changes_meanwhile_is_not_committed(tmp_path):
    source, write = tmp_path / "w.safetensors", data_file.write
    safetensors.torch.save_file({"w": grid(4)}, source)

    def write_and_replace(*args, **options):
        record = write(*args, **options)
        safetensors.torch.save_file({"w": grid(5)}, source)
        return record

    with mock.patch.object(data_file, "write", write_and_replace):
        assert "changed or replaced" in message_of(CheckpointError, copy, source, tmp_path / "b")
    assert not (tmp_path / "b").exists()


@each_format
def test_nothing_at_the_destination_is_replaced_or_hidden(format, tmp_path):
    for name in ("ours", "no manifest", "series/step-1"):
        save(tmp_path / name, {"w": grid(2)})
    for name in ("torch", "no metadata"):
        dcp.save({"w": grid(2)}, checkpoint_id=tmp_path / name)
    (tmp_path / "no manifest" / "fmesh-manifest.json").unlink()
    copy(tmp_path / "ours", tmp_path / "copy without metadata", format="torch")
    for name in ("no metadata", "copy without metadata"):
        (tmp_path / name / ".metadata").unlink()
    fmesh.export_pretrained({"w": grid(2)}, tmp_path / "weights")
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "out.txt").write_text("kept")
    before = files_under(tmp_path)
    for name, cause in {
        "ours": "already holds",
        "torch": "already holds",
        "no manifest": "another checkpoint",
        "no metadata": "another checkpoint",
        "copy without metadata": "another checkpoint",
        "weights": "model.safetensors",
        "series": "step-<n>",
        "logs/out.txt": "is a file",
        data_files(tmp_path / "ours")[0].parent: "part of a checkpoint",
    }.items():
        assert cause in message_of(CheckpointError, copy, tmp_path / "ours", tmp_path / name, format=format), name
    assert files_under(tmp_path) == before
    copy(tmp_path / "ours", tmp_path / "logs", format=format)
    assert (tmp_path / "logs" / "out.txt").read_text() == "kept" and load(tmp_path / "logs")["w"].equal(grid(2))


@each_format
def test_a_checkpoint_that_appears_meanwhile_stays(format, tmp_path):
    save(tmp_path / "a", {"w": grid(2)})
    copy({"rival": 1}, tmp_path / "rival", format=format)
    fill = streaming.fill

    def fill_and_be_overtaken(*args):
        shutil.copytree(tmp_path / "rival", tmp_path / "b", dirs_exist_ok=True)
        fill(*args)

    with mock.patch.object(streaming, "fill", fill_and_be_overtaken):
        assert "another path" in message_of(CheckpointError, copy, tmp_path / "a", tmp_path / "b", format=format)
    assert load(tmp_path / "b") == {"rival": 1} and len(files_under(tmp_path / "b")) == len(
        files_under(tmp_path / "rival")
    )


def test_wrong_arguments(tmp_path):
    assert "fmesh.export" in message_of(ValueError, copy, {}, tmp_path / "b", format="safetensors")
    assert "does not exist" in message_of(CheckpointNotFound, copy, tmp_path / "a", tmp_path / "b")
    assert "must be a str or a Path" in message_of(TypeError, copy, {}, None)
    assert not os.listdir(tmp_path)


@pytest.mark.slow
@each_format
def test_a_kill_at_every_file_operation_leaves_all_or_nothing_and_a_second_try_works(format, tmp_path):
    source = tmp_path / "source"
    bound_run(2, lambda backend: save(source, {"w": put(grid(4), make_mesh((2,), ("x",)), backend, "x")}, backend))
    copy(source, tmp_path / "unbroken", format=format)
    outcomes = []
    for stage in itertools.count():
        destination = tmp_path / str(stage)

        def killed(stage=stage, destination=destination):
            with at_file_call(stage, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                copy(source, destination, format=format)

        if alone(killed, may_die=[0]) != DIED:
            break
        try:
            load(destination)
            outcomes.append("whole")
        except CheckpointNotFound:
            outcomes.append("none")
            copy(source, destination, format=format)
            assert len(files_under(destination)) == len(files_under(tmp_path / "unbroken")), stage
        assert load(destination)["w"].equal(grid(4))
    assert [key for key, _ in itertools.groupby(outcomes)] == ["none", "whole"] and len(outcomes) > 10
