"""Files that earlier releases of fmesh and of torch wrote. Every later release must open them."""

import collections
import datetime
import json
import pickle
import pickletools
import re
import shutil
import sys
import typing

import pytest
import safetensors
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from xxhash import xxh3_128_hexdigest

import fmesh
from fmesh import BindError, bind, make_mesh, unbind
from fmesh._outline import nodes

from compare import assert_same
from data_loaders import assert_is_refused, endless, streamed, take
from harness import TORCH, alone, bound_run, grid, message_of, run, same_on_all
from models import MLP, parallel, train
from repository import ROOT
from stored import (
    FIXTURES,
    MESH,
    meshes,
    nested,
    newer_tensors,
    newer_values,
    of_classes,
    plain,
    scheduled,
    sharded,
    stepped_run,
    training_run,
    uneven,
    write_torchs,
    zoned_times,
)
from subclasses import Blocks

VERSION_1 = FIXTURES / "version-1"
each_version = pytest.mark.parametrize("folder", [VERSION_1, FIXTURES / "version-2"], ids=lambda folder: folder.name)


def assert_same_state(found, expected):
    assert list(found) == list(expected)
    assert found["tied"][0] is found["tied"][1] and isinstance(found["fsdp over tp"], torch.nn.Parameter)
    for key, value in expected.items():
        is_own = isinstance(value, fmesh.PerRank)
        assert_same(*([each.value, each.over] if is_own else each for each in (found[key], value)))


@each_version
def test_a_checkpoint_opens_in_one_process(folder):
    found = fmesh.load(folder / "checkpoint")
    assert_same(found["plain"], plain())
    assert found["sharded"]["fsdp over tp"].equal(grid(7, 2))
    assert_same(found["sharded"]["along dp"], (grid(3, 2), grid(3, 2) + 1))
    assert found["plain"]["meshes"][0].universe.id == "37ea84db2cc8068cfe2635f1fa0597d2"


def words_in(pickled):
    """Which repeats a pickle spells out depends on the version of Python."""
    return list(dict.fromkeys(word for _, word, _ in pickletools.genops(pickled) if isinstance(word, str)))


def test_a_version_1_structure_rebuilds_its_tree_and_is_still_pickled_the_same():
    stored, (leaves, structure) = (VERSION_1 / "structure.pickle").read_bytes(), fmesh.tree.flatten(nested())
    assert pickle.loads(stored) == structure
    assert_same(fmesh.tree.unflatten(pickle.loads(stored), leaves), nested())
    again = pickle.dumps(structure, protocol=4)
    assert again == stored if sys.version_info[:2] == (3, 11) else words_in(again) == words_in(stored)


def test_version_2_checkpoints_open_in_a_job():
    def job(backend):
        found = fmesh.restore(FIXTURES / "version-2" / "checkpoint", backend)
        assert_same(found["plain"], plain())
        assert_same_state(found["sharded"], sharded(backend))
        found = fmesh.restore(FIXTURES / "version-2" / "uneven", backend)
        assert_same(found, uneven(backend) | {"shared": [grid(n) for n in range(40)]})

    bound_run(4, job)


def test_the_nodes_that_version_2_added_open():
    def job(backend):
        torch.serialization.add_safe_globals([Blocks])
        found = fmesh.restore(FIXTURES / "version-2" / "newer", backend)
        found |= fmesh.load(
            FIXTURES / "version-2" / "newer",
            like={"classes": newer_values()["classes"], "whole parts": Blocks.of(grid(8))},
        )
        assert found.pop("stream").read() == b"bc"
        expected = newer_values() | newer_tensors(backend)
        assert_same(found.pop("packed"), expected["packed"])
        assert_same(vars(found.pop("parts")._local_tensor), vars(expected["parts"]._local_tensor))
        assert_same(vars(found.pop("whole parts")), vars(expected["whole parts"]))
        assert_same(found, {key: expected[key] for key in newer_values() if key != "stream"})

    bound_run(4, job)


def test_version_2_containers_open_with_their_classes_and_without():
    folder = FIXTURES / "version-2" / "classes"
    assert_same(fmesh.load(folder, like=fmesh.tree.map(lambda leaf: None, of_classes())), of_classes())
    assert fmesh.load(folder)["namedtuple"] == (5, 6, 7)
    assert fmesh.load(folder)["fields"] == {"total_tt": 8, "func_profiles": 9}


def test_a_version_2_series_of_objects_from_a_part_of_a_job_opens():
    saved, model = fmesh.Series(FIXTURES / "version-2" / "series").latest(), torch.nn.Linear(2, 1)
    assert (saved.step, saved.metrics, saved.time.year) == (7, {"loss": 0.5, "tokens": 3}, 2026)
    run = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "rng": torch.Generator()}
    fmesh.restore_into(saved.path, run, skip=["rank"])
    for key in ("model", "optimizer"):
        assert_same(
            *(dict(each[key].state_dict().get("state", each[key].state_dict())) for each in (run, stepped_run()))
        )
    assert run["rng"].initial_seed() == 5 and fmesh.load(saved.path)["rank"] == (1, 3)


def test_a_version_3_copy_of_torchs_format_opens():
    target = {"w": torch.zeros(6, 2), "scheduler": scheduled()}
    target["scheduler"].milestones = collections.Counter([4])
    fmesh.restore_into(FIXTURES / "version-3" / "copy", target)
    assert target["w"].equal(grid(6, 2)) and target["scheduler"].milestones == {3: 1, 5: 1}


def test_a_local_tier_resumes(tmp_path):
    shutil.copytree(FIXTURES / "local-tier", tmp_path, dirs_exist_ok=True)
    (folder,) = (tmp_path / "host-1").iterdir()
    # The folder is named for the root's path, which differs here. That rule must stay as it is, too.
    folder.rename(folder.with_name(f"series-{xxh3_128_hexdigest(json.dumps(str(tmp_path / 'root')).encode())[:16]}"))
    series, target = fmesh.Series(tmp_path / "root", local=tmp_path / "host-1"), {"w": torch.zeros(6, 2)}
    assert series.resume(target).step == 3 and target["w"].equal(grid(6, 2) + 3)


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_training_run_resumes_with_all_its_objects_and_its_order_of_samples():
    def what_follows(run):
        run["model"](grid(1, 2)).sum().backward()
        run["zero"].step()
        draws = [generator.random() for generator in run["rng"].value]
        return run["model"].weight.tolist(), draws, run["total"].full_tensor().item()

    def job(backend):
        fmesh.Series(FIXTURES / "training-run" / "series").resume(resumed := training_run(backend, steps=0), backend)
        bound = bind(make_mesh((4,), ("dp",)), backend)
        assert "batch_size=8" in message_of(fmesh.CheckpointError, fmesh.batches, 48, 4, bound, start=2, seed=3)
        fmesh.batches(48, 8, bound, start=2, seed=3)
        (unbroken := training_run(backend, steps=2))["model"].zero_grad()
        assert what_follows(resumed) == what_follows(unbroken)
        assert take(endless(resumed["loader"]), 8) == take(endless(unbroken["loader"]), 10)[2:]

    bound_run(4, job)


def test_a_stored_loader_resumes_on_the_meshes_that_its_job_had_bound():
    def job(backend):
        mesh, share = make_mesh((2, 2), ("dp", "tp")), backend.rank // 2
        bind([mesh, mesh["tp", "dp"].flatten(name="columns")], backend)
        fmesh.restore_into(FIXTURES / "bound-axes", run := {"data": streamed(share, 2)}, backend)
        assert take(endless(run["data"]), 8) == take(endless(streamed(share, 2)), 11)[3:]
        bind(make_mesh((4,), ("dp",)), backend)
        assert "dp=2 (stride 2)" in assert_is_refused(FIXTURES / "bound-axes", run, backend)

    bound_run(4, job)


def test_a_copy_in_torchs_format_opens_with_fmesh_and_with_torch():
    folder, theirs = FIXTURES / "training-run" / "for-torch", {"w": torch.zeros(6, 2)}
    fmesh.restore_into(folder, ours := stepped_run() | {"w": torch.zeros(6, 2), "rng": torch.Generator()})
    assert ours["w"].equal(grid(6, 2)) and ours["rng"].initial_seed() == 5
    assert alone(lambda: dcp.load(theirs, checkpoint_id=folder) or theirs["w"]).equal(grid(6, 2))


def test_version_3_checkpoints_open():
    folder, (first, second) = FIXTURES / "version-3", zoned_times()
    assert repr(fmesh.load(folder / "zones")) == repr({"times": [first, second], first: {second}})
    assert repr(fmesh.load(folder / "per-rank")) == repr((first, second) * 2)
    assert fmesh.Series(folder / "series").latest().time == datetime.datetime(1969, 12, 31, tzinfo=datetime.UTC)
    assert {json.loads(file.read_text())["version"] for file in folder.rglob("fmesh-manifest.json")} == {3}


def test_a_version_1_run_restores_into_objects():
    def job(backend):
        model = parallel(MLP(1), bind(make_mesh((3,), ("dp",)), backend).device_mesh)
        run = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), foreach=False), "step": 0}
        fmesh.restore_into(VERSION_1 / "run", run, backend)
        return train(model, range(run["step"], 4), optimizer=run["optimizer"], part=(backend.rank, 3))

    torch.testing.assert_close(bound_run(3, job)[0], train(MLP(), range(4))[2:], rtol=1e-4, atol=1e-6)


def test_version_1_files_open_in_a_job():
    def job(backend):
        found = fmesh.restore(VERSION_1 / "checkpoint", backend)
        assert_same(found["plain"], plain())
        assert_same_state(found["sharded"], sharded(backend))
        pickled = torch.load(VERSION_1 / f"unbound-{backend.rank}.pt", weights_only=True)
        assert pickled["values"] == [*meshes(), MESH.layout, MESH.universe]
        assert_same_state(bind(pickled["sharded"], backend), sharded(backend))
        if TORCH >= (2, 13):  # A raw DTensor also holds torch's own classes, of the version that wrote it.
            raw = torch.load(VERSION_1 / f"raw-{backend.rank}.pt", weights_only=True)
            assert unbind(raw).sharding.mesh == MESH["tp", "dp"] and bind(raw, backend).full_tensor().equal(grid(3, 2))

    bound_run(4, job)


@pytest.fixture(params=[(2, 11), (2, 13), "this torch"], ids=str)
def old_files(request, tmp_path):
    if request.param == "this torch":
        run(4, lambda rank: write_torchs(tmp_path, rank))
        return tmp_path
    if request.param > TORCH:
        pytest.skip("torch cannot read what a newer torch pickled")
    return FIXTURES / "torch-{}.{}".format(*request.param)


def test_plain_torch_save_files_are_attached_to_new_groups(old_files):
    def job(backend):
        for ranks in ([0, 1], [2, 3], [0, 3], [1, 2]):
            dist.new_group(ranks)
        state = bind(torch.load(old_files / f"rank{backend.rank}.pt", weights_only=True), backend)
        assert state.pop("mesh").mesh == make_mesh((2, 2), ("dp", "tp"))["tp"]
        assert len(state) == 4 and all((tensor * 2).full_tensor().equal(grid(6, 2) * 2) for tensor in state.values())
        neighbours = torch.load(old_files / f"rank{backend.rank ^ 1 if backend.rank > 1 else backend.rank}.pt")
        assert "was made by rank" in message_of(BindError, bind, neighbours.pop("mesh"), backend)
        return message_of(BindError, bind, neighbours, backend)

    text = same_on_all(bound_run(4, job))
    assert "'fsdp over tp'" in text and "rank 2 was given one of rank 3" in text


def test_plain_torch_save_files_unbind_without_a_job_and_refuse_a_smaller_world(old_files):
    whole = torch.zeros(6, 2)
    for rank in range(4):
        shard = unbind(torch.load(old_files / f"rank{rank}.pt", weights_only=True))["fsdp over tp"]
        assert (shard.rank, shard.sharding.spec) == (rank, fmesh.P(("tp", "dp")))
        whole[shard.sharding.indices(shard.shape, rank)] = shard.data
    assert whole.equal(grid(6, 2))

    def job(backend):
        return message_of(BindError, bind, torch.load(old_files / f"rank{backend.rank}.pt"), backend)

    assert "the world size is 2" in same_on_all(bound_run(2, job))


def test_the_savers_coordinate_is_checked():
    mesh = torch.load(FIXTURES / "torch-2.11" / "rank1.pt")["mesh"]
    mesh._coordinate_on_dim = (0,)
    with pytest.raises(BindError, match="must agree with itself"):
        unbind(mesh)


def documents(folder):
    for manifest in folder.rglob("fmesh-manifest.json"):
        yield json.loads(manifest.read_text())["tree"]
    for file in folder.rglob("*.safetensors"):
        with safetensors.safe_open(file, "pt") as opened:
            if text := opened.metadata().get("per_rank"):
                yield json.loads(text)


def tags_in(value):
    if isinstance(value, list):
        yield from (each for each in value[:1] if isinstance(each, str))
        for item in value:
            yield from tags_in(item)


def specified(heading):
    """The names in the first column of a table of the format's page."""
    rows = (ROOT / "docs" / "format.md").read_text().split(f"| {heading} |")[1].split("\n\n")[0].splitlines()[2:]
    return {name for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[1])}


def test_the_fixtures_hold_all_that_the_format_specifies():
    found = [*documents(FIXTURES / "version-2"), *documents(FIXTURES / "version-3")]
    rows = [row for document in found for row in document["nodes"]]
    kinds = {form["is"] for document in found for form in document["forms"]}
    assert kinds == specified("`is`") == {*nodes.CONTAINERS, *typing.get_args(nodes.ArrayKind), "per_rank", "value"}
    assert {extra for row in rows for extras in row[4:] for extra in extras} == specified("Extra")
    assert {len(order) for row in rows for extras in row[4:] for order in extras.get("orders", [])} == {2, 3}
    assert {"listed", "strided"} <= {tag for each in found for tag in tags_in(list(each.values()))}
    assert specified("Tag") - {tag for row in rows for tag in tags_in([None, row[0], row[3]])} == set()
