"""`Series.resume`: what it falls back from, what it stops at, and what the next save does."""

import logging
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import fmesh
from fmesh import CheckpointDamaged, CheckpointError, Keep, Series
from fmesh._formats import suppliers
from fmesh._storage.posix import Directory

from compare import assert_same, damage_last_array, data_files
from harness import DIED, alone, bound_run, grid, message_of, put, same_on_all

MANIFEST = "fmesh-manifest.json"


@pytest.fixture(autouse=True)
def no_patience(monkeypatch):
    monkeypatch.setattr(suppliers, "cache_patience", lambda timeout: 0)


def state(step):
    return {"a": grid(3) + step, "z": grid(2) - step, "step": step}


def saved(root, *steps, **options):
    """Saves in a process of its own, so that this one has not written the steps."""
    alone(lambda: [Series(root).save(step, state(step), metrics={"loss": step}) for step in steps])
    return Series(root, **options)


def damage_data(folder):
    damage_last_array(data_files(folder)[-1])


def damage_header(folder):
    file = data_files(folder)[0]
    file.write_bytes(file.read_bytes().replace(b"F32", b"I32", 1))


def damage_manifest(folder):
    (folder / MANIFEST).write_text((folder / MANIFEST).read_text().replace("float32", "float64"))


def steps(root):
    return [each.step for each in Series(root).list()]


def test_it_gives_the_newest_step_or_none_for_a_fresh_start(tmp_path):
    target = state(0)
    (tmp_path / "train.log").write_text("starting")
    assert Series(tmp_path).resume(target) is None and Series(tmp_path / "new").resume(target) is None
    assert_same(target, state(0))
    assert saved(tmp_path, 9, 10).resume(target) == Series(tmp_path).latest()
    assert_same(target, state(10))
    (tmp_path / "step-10").rename(tmp_path / "checkpoint-10")
    shutil.rmtree(tmp_path / "step-9")
    assert "no fresh start" in message_of(CheckpointError, Series(tmp_path).resume, target)


def test_skip_partial_and_cast_work_as_in_restore_into(tmp_path):
    target = {"a": torch.zeros(3, dtype=torch.float64), "step": 0}
    saved(tmp_path, 1).resume(target, skip=["step"], partial=True, cast=True)
    assert_same(target, {"a": grid(3).double() + 1, "step": 0})


@pytest.mark.parametrize("damage", [damage_data, damage_header, damage_manifest])
@pytest.mark.parametrize("next_step", [25, 30, 40, 50])
def test_it_falls_back_from_damage_and_the_next_save_keeps_only_intact_steps(tmp_path, caplog, damage, next_step):
    series, target = saved(tmp_path, 10, 20, 30, 40, keep=Keep(last=3)), state(0)
    damage(tmp_path / "step-40")
    damage_data(tmp_path / "step-30")
    assert series.resume(target).step == 20
    assert_same(target, state(20))
    (warning,) = caplog.records
    assert warning.levelno == logging.WARNING and all(f"step-{n}" in warning.message for n in (30, 40))
    assert steps(tmp_path) == [10, 20, 30, 40]
    series.save(next_step, state(next_step))
    assert sorted(os.listdir(tmp_path)) == ["step-10", "step-20", f"step-{next_step}"]
    assert series.resume(target).metrics == {}
    assert_same(target, state(next_step))


def test_a_step_that_has_been_mended_or_saved_anew_since_is_not_deleted(tmp_path):
    series, target = saved(tmp_path, 10, 20), state(0)
    damage_data(tmp_path / "step-20")
    series.resume(target)
    damage_data(tmp_path / "step-20")  # This flips the bit back.
    assert "steps must not go down" in message_of(CheckpointError, series.save, 15, state(15))
    series.save(30, state(30))
    assert steps(tmp_path) == [10, 20, 30]


def test_a_failed_save_after_a_fallback_deletes_nothing(tmp_path):
    series = saved(tmp_path, 10, 20)
    damage_data(tmp_path / "step-20")
    series.resume(state(0))
    message_of(CheckpointError, series.save, 15, {"odd": object()})
    assert steps(tmp_path) == [10, 20]


def test_a_wrong_target_or_a_file_out_of_reach_stops_it(tmp_path):
    series, target = saved(tmp_path, 10, 20), state(0)
    series.save(30, state(30) | {"new": 1})
    with pytest.raises(CheckpointError, match="new") as caught:
        series.resume(target)
    assert type(caught.value) is CheckpointError
    assert_same(target, state(0))
    fmesh.delete(tmp_path / "step-30")

    file, manifest = data_files(tmp_path / "step-20")[0], tmp_path / "step-20" / MANIFEST
    for each, whole in [(file, file.read_bytes()), (manifest, manifest.read_bytes())]:
        for spoil in (each.unlink, lambda each=each, whole=whole: each.write_bytes(whole[:-20])):
            spoil()
            assert "may be out of reach" in message_of(CheckpointError, series.resume, target)
            assert "may be out of reach" in message_of(CheckpointError, series.latest)
            each.write_bytes(whole)
    assert_same(target, state(0))


def test_a_step_out_of_reach_behind_a_damaged_one_stops_it_too_and_nothing_damaged_stays(tmp_path):
    series, target = saved(tmp_path, 10, 20, 30), state(0)
    damage_data(tmp_path / "step-30")
    (tmp_path / "step-20" / MANIFEST).unlink()
    assert "step-20" in message_of(CheckpointError, series.resume, target)
    assert target["a"].isnan().all() and target["z"].isnan().all() and target["step"] == 0


def test_with_no_whole_step_it_raises_and_no_save_deletes_them(tmp_path):
    series, target = saved(tmp_path, 10, 20), state(0)
    damage_manifest(tmp_path / "step-10")
    damage_data(tmp_path / "step-20")
    text = message_of(CheckpointDamaged, series.resume, target)
    assert "no step" in text and "step-10" in text and "step-20" in text and target["a"].isnan().all()
    assert "steps must not go down" in message_of(CheckpointError, series.save, 1, state(1))


def test_state_that_only_the_damaged_step_has_does_not_stay(tmp_path):
    def new_run():
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "losses": []}

    def train(run, layers):
        sum(run["model"][each](torch.ones(2)).sum() for each in layers).backward()
        run["optimizer"].step()
        run["losses"].append(len(layers))

    series, run, expected, target = Series(tmp_path), new_run(), new_run(), new_run()
    for step, layers in enumerate([[0], [0, 1]]):
        train(run, layers)
        series.save(step, run)
    damage_data(tmp_path / "step-1")
    train(expected, [0])
    train(target, [0, 1])
    series.resume(target)
    assert target["losses"] == [1]
    for key in ("model", "optimizer"):
        assert_same(target[key].state_dict(), expected[key].state_dict())


def test_a_meta_tensor_that_a_hook_leaves_unfilled_is_still_found_after_a_fallback(tmp_path):
    class Forgetful(nn.Linear):
        def state_dict(self, *args, **options):
            return {name: each.clone() for name, each in super().state_dict(*args, **options).items()}

        def load_state_dict(self, state):
            self.weight.detach().copy_(state["weight"])

    series = Series(tmp_path)
    for step in (1, 2):
        series.save(step, nn.Linear(2, 2))
    damage_data(tmp_path / "step-2")
    assert "did not fill it" in message_of(CheckpointError, series.resume, Forgetful(2, 2, device="meta"))
    assert series.resume(model := nn.Linear(2, 2, device="meta")).step == 1
    assert torch.equal(model.bias, fmesh.load(tmp_path / "step-1")["bias"])


def test_a_step_that_is_pruned_while_it_is_read_gives_way_to_the_next(tmp_path):
    series, target, fill = saved(tmp_path, 1), state(0), suppliers.fill

    def overtaken(*args):
        if steps(tmp_path) == [1]:
            Series(tmp_path, keep=Keep(last=1)).save(2, state(2))
        fill(*args)

    with mock.patch.object(suppliers, "fill", overtaken):
        assert series.resume(target).step == 2
    assert_same(target, state(2))


def test_a_damaged_step_in_torchs_format_is_left_and_does_not_stop_the_run(tmp_path):
    series, target = saved(tmp_path, 10, keep=Keep(last=2)), state(0)
    dcp.save(state(20), checkpoint_id=tmp_path / "step-20", no_dist=True)
    assert series.resume(target).step == 20
    for file in (tmp_path / "step-20").iterdir():
        whole = file.read_bytes()
        file.write_bytes(whole[:-20])
        assert "may be out of reach" in message_of(CheckpointError, series.resume, target)
        file.write_bytes(whole)
    (metadata := tmp_path / "step-20" / ".metadata").write_bytes(b"\x80\x04garbage" + metadata.read_bytes())
    assert series.resume(target).step == 10
    series.save(15, state(15))
    assert steps(tmp_path) == [10, 15, 20] and series.resume(target).step == 15


def test_damage_that_one_rank_finds_makes_all_fall_back(tmp_path):
    def job(backend, steps=()):
        mesh = fmesh.make_mesh((backend.world_size,), ("dp",))
        series = Series(tmp_path, keep=Keep(last=2))
        target = {"w": put(torch.zeros(6, 2), mesh, backend, "dp"), "step": 0}
        found = series.resume(target, backend)
        assert torch.equal(target["w"].full_tensor(), grid(6, 2) * target["step"])
        for step in steps:
            series.save_async(step, {"w": put(grid(6, 2) * step, mesh, backend, "dp"), "step": step}, backend)
        return found and found.step

    assert same_on_all(bound_run(3, lambda backend: job(backend, [2, 4]))) is None
    damage_data(tmp_path / "step-4")
    assert same_on_all(bound_run(2, lambda backend: (job(backend, [3]), job(backend)))) == (2, 3)
    assert steps(tmp_path) == [2, 3]


def test_each_log_record_carries_its_figures(tmp_path, caplog):
    def job():
        caplog.set_level(logging.INFO, "fmesh")
        with fmesh.Backend("cpu") as backend:
            Series(tmp_path).save(1, state(1), backend)
            Series(tmp_path).resume(state(0), backend)
            fmesh.reshard(state(1), backend, like=None)
        names = "call", "location", "nbytes", "seconds", "phases", "slowest_rank", "slowest_seconds", "message"
        return [{name: getattr(record, name) for name in names} for record in caplog.records]

    save, restore, reshard = records = alone(job)
    assert [each["call"] for each in records] == ["save", "restore", "reshard"]
    assert save["location"] == restore["location"] == str(tmp_path / "step-1") and reshard["location"] is None
    assert save["nbytes"] == sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file())
    assert restore["nbytes"] == 20 and "read" in restore["phases"]
    for each in records:
        assert each["seconds"] == sum(each["phases"].values()) and f"{each['seconds']:.3f} s" in each["message"]


@pytest.mark.parametrize("format", ["fmesh", "torch"])
def test_a_copy_that_was_killed_is_no_fresh_start(tmp_path, format):
    def killed():
        with mock.patch.object(Directory, "publish", lambda *args, **options: os._exit(0)):
            fmesh.copy(tmp_path / "old/step-9", tmp_path / "new/step-9", format=format)

    saved(tmp_path / "old", 9)
    assert alone(killed, may_die=[0]) == DIED
    assert "try again" in message_of(CheckpointError, Series(tmp_path / "new").resume, state(0))
    fmesh.copy(tmp_path / "old/step-9", tmp_path / "new/step-9", format=format)
    assert Series(tmp_path / "new").resume(state(0)).step == 9
