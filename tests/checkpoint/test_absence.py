"""A run starts afresh, falls back, or saves over a step only on proof."""

import math
import os
import shutil
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate

import fmesh
from fmesh import CheckpointDamaged, CheckpointError, CheckpointNotFound, Keep, Series, load
from fmesh._checkpoint import series_root
from fmesh._cli import main
from fmesh._formats.native import data_file

from compare import damage_last_array, data_files
from harness import alone, bound_run, grid, message_of, put, run, same_on_all

MANIFEST = "fmesh-manifest.json"


def fill(root, *numbers, keep=None):
    """In a job of its own."""
    alone(lambda: [Series(root, keep=keep).save(number, {"w": grid(2) + number}) for number in numbers])
    return Series(root)


def steps(root):
    return [each.step for each in Series(root).list()]


def contents(root):
    return {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}


def write(file, text="x"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def plain_error(call, *args, **options):
    """The text of an error that makes nobody start afresh or fall back."""
    with pytest.raises(CheckpointError) as caught:
        call(*args, **options)
    assert not isinstance(caught.value, CheckpointDamaged | CheckpointNotFound), caught.value
    return str(caught.value)


def without_manifest(folder):
    fmesh.save(folder, grid(2))
    (folder / MANIFEST).unlink()


def with_safetensors(folder):
    folder.mkdir(parents=True)
    safetensors.torch.save_file({"w": grid(2)}, folder / "model.safetensors")


STRAYS = {
    "step_100": lambda path: fmesh.save(path, 1),
    "checkpoint-100": with_safetensors,
    "checkpoint-7/pytorch_model.bin": write,
    "step-500": with_safetensors,
    "step-500/model.pt": write,
    "step-9": without_manifest,
    "global_step9": without_manifest,
    "checkpoints/step-3": lambda path: fmesh.save(path, 1),
    "iter_0000100": lambda path: dcp.save({"w": grid(2)}, checkpoint_id=path, no_dist=True),
    "step-4/__0_0.distcp": write,
    "lightning_logs/version_0/checkpoints/last.ckpt": write,
    "latest.pt": write,
    "checkpoint.pth.tar": write,
    "checkpoint.bin": write,
    "step-6": lambda path: path.symlink_to(path.parent / "not mounted"),
}


@pytest.mark.parametrize("name", STRAYS)
def test_a_root_with_any_checkpoint_is_no_fresh_start(name, tmp_path, capsys):
    STRAYS[name](tmp_path / name)
    assert name.split("/")[0] in plain_error(Series(tmp_path).latest) == plain_error(Series(tmp_path).list)
    assert main(["list", str(tmp_path)]) == 1 and name.split("/")[0] in capsys.readouterr().err


def test_a_first_run_starts_where_there_are_only_logs_and_a_config(tmp_path):
    for name in ("config.yaml", "train.log", "tb/events.out.tfevents.1", "args.pt", "training_args.bin", "step-1/log"):
        write(tmp_path / "logs" / name)
    write(tmp_path / "logs" / "vocab_32k.pt"), write(tmp_path / "logs" / "data" / "train_0.pt")
    (tmp_path / "empty").mkdir()
    for name in ("logs", "empty", "missing/too"):
        series = Series(tmp_path / name, keep=Keep(last=1))
        assert series.latest() is None and series.list() == ()
        series.save(1, 1)
        assert series.latest().step == 1


def test_a_run_may_keep_files_of_its_own_in_its_steps_and_beside_them(tmp_path):
    series = fill(tmp_path, 1)
    with_safetensors(tmp_path / "best"), with_safetensors(tmp_path / "step-2")
    series.save(2, 2)
    assert series.latest().step == 2 and (tmp_path / "step-2" / "model.safetensors").exists()


def test_a_root_behind_a_dangling_link_is_out_of_reach(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "not mounted")
    for series in (Series(tmp_path / "link"), Series(tmp_path / "link" / "run")):
        assert "is a link to" in plain_error(series.latest) and "is a link to" in plain_error(series.save, 1, 1)
        assert "is a link to" in plain_error(load, series.root)
    assert os.listdir(tmp_path) == ["link"]


@pytest.mark.parametrize("lack", ["manifest", "end of the manifest", "data file", "end of a data file"])
def test_nothing_falls_back_from_a_half_copied_step_or_saves_over_it(lack, tmp_path, capsys):
    series = fill(tmp_path, 1, 2)
    file = tmp_path / "step-2" / MANIFEST if "manifest" in lack else data_files(tmp_path / "step-2")[0]
    whole = file.read_bytes()
    file.write_bytes(whole[:-20]) if lack.startswith("end") else file.unlink()
    before = contents(tmp_path)
    assert "step-2" in message_of(CheckpointError, series.latest)
    for read in (load, lambda path: fmesh.restore_into(path, {"w": grid(2)})):
        assert "still being copied" in plain_error(read, tmp_path / "step-2")
    plain_error(series.save, 2, 0), plain_error(series.save, 1, 0), plain_error(fmesh.save, tmp_path / "step-2", 0)
    assert contents(tmp_path) == before
    assert "data file" not in lack or (main(["list", str(tmp_path)]) == 0 and "INCOMPLETE" in capsys.readouterr().out)

    file.write_bytes(whole)
    assert load(series.latest())["w"][0] == 2
    file.unlink()
    series.save(1, "asked for", rewind=True)
    assert load(series.latest()) == "asked for" and os.listdir(tmp_path) == ["step-1"]


@pytest.mark.parametrize("spoil", [os.unlink, lambda file: os.truncate(file, 10)], ids=["missing", "short"])
def test_a_step_that_lacks_files_is_not_kept_in_the_place_of_a_whole_one(spoil, tmp_path):
    fill(tmp_path, 1, 2, 3)
    spoil(data_files(tmp_path / "step-3")[0])
    Series(tmp_path, keep=Keep(last=2, every=3)).save(4, 4)
    assert steps(tmp_path) == [2, 3, 4]


def test_a_rank_that_writes_after_the_save_was_given_up_leaves_nothing(tmp_path):
    def job(rank):
        backend, real = fmesh.Backend("cpu", timeout=timedelta(seconds=0.5)), data_file.write
        if rank:
            data_file.write = lambda *args: dist.barrier() or real(*args)
        plain_error(Series(tmp_path).save, 1, fmesh.PerRank(grid(2)), backend)
        return rank or dist.barrier()

    run(2, job)
    assert Series(tmp_path).latest() is None


def test_only_a_job_that_knows_a_step_may_save_it_again(tmp_path):
    for name in ("stranger", "resumes", "loads", "damaged", "asks"):
        fill(tmp_path / name, 5)
    damage_last_array(data_files(tmp_path / "damaged" / "step-5")[0])

    def job(backend):
        series = {name: Series(tmp_path / name) for name in os.listdir(tmp_path)}
        stranger = series["stranger"].latest(backend)
        fmesh.metadata(stranger), fmesh.verify(stranger), load(stranger, lazy=True)
        plain_error(fmesh.restore_into, stranger, {"w": grid(3)}, backend)
        texts = [plain_error(series[name].save, 5, "new", backend) for name in ("stranger", "damaged")]
        fmesh.restore_into(series["resumes"].latest(backend), {"w": grid(2)}, backend)
        load(load(series["loads"].latest(backend), lazy=True))
        with pytest.raises(CheckpointDamaged):  # Only rank 1 reads the damage.
            fmesh.restore_into(series["damaged"].latest(backend), {"w": grid(2)} if backend.rank else {}, backend)
        for name in ("resumes", "loads", "damaged", "asks"):
            series[name].save(5, "first", backend, rewind=name == "asks")
            series[name].save_async(5, "new", backend).result()
        return texts

    assert all("neither written nor restored" in text for text in same_on_all(bound_run(2, job)))
    assert [name for name in os.listdir(tmp_path) if load(tmp_path / name / "step-5") != "new"] == ["stranger"]


def test_of_two_ranks_that_save_without_the_backend_one_gets_an_error(tmp_path):
    def job(rank):
        outcomes, look = [], series_root.step_folders
        for step, is_at_once in enumerate([False, True]):
            # At once, both find no step. Then they take turns, so that no lock turns the second away.
            with mock.patch.object(series_root, "step_folders", (lambda root: []) if is_at_once else look):
                rank and dist.barrier()
                try:
                    outcomes.append(Series(tmp_path).save(step, rank))
                except CheckpointError:
                    outcomes.append("refused")
                rank or dist.barrier()
            dist.barrier()
        return outcomes

    assert run(2, job) == [[None, None], ["refused", "refused"]] and load(Series(tmp_path).latest()) == 0


@pytest.mark.parametrize("keep", [Keep(last=1), Keep(last=1, every=100)])
def test_latest_lists_again_when_a_step_has_gone(keep, tmp_path):
    (trainer := Series(tmp_path, keep=keep)).save(100, 0), trainer.save(101, 0)
    look, saves = series_root.step_folders, [103, 102]

    def overtaken(root):
        found = look(root)
        with mock.patch.object(series_root, "step_folders", look):
            saves and trainer.save(saves.pop(), 0)
        return found

    with mock.patch.object(series_root, "step_folders", overtaken):
        assert Series(tmp_path).latest().step == 103


@pytest.mark.parametrize("moment", ["open", "get"])
def test_a_step_that_is_pruned_while_it_is_read_is_not_found(moment, tmp_path):
    calls = [load, fmesh.verify, lambda path: fmesh.restore_into(path, {"w": grid(2)})]
    for number, call in enumerate([*calls, lambda path: fmesh.export(path, tmp_path / "out")]):
        Series(tmp_path).save(number, {"w": grid(2)})
        path, real = tmp_path / f"step-{number}", getattr(data_file.DataFiles, moment)

        def pruning(*args, path=path, real=real):
            path.exists() and fmesh.delete(path)
            return real(*args)

        with mock.patch.object(data_file.DataFiles, moment, pruning), pytest.raises(CheckpointNotFound):
            call(path)


def test_what_a_link_leads_to_stays_whole(tmp_path):
    series = fill(tmp_path, 0, 1, 3, 4)
    (tmp_path / "step-2").symlink_to("step-1"), (tmp_path / "best").symlink_to(tmp_path / "step-3")
    (tmp_path / "step-5").mkdir()
    shutil.copy(tmp_path / "step-4" / MANIFEST, tmp_path / "step-5")
    (tmp_path / "step-5" / (data := data_files(tmp_path / "step-4")[0].parent).name).symlink_to(data)
    Series(tmp_path, keep=Keep(last=2)).save(6, 6)
    assert steps(tmp_path) == [1, 2, 3, 4, 5, 6]
    assert [load(tmp_path / name)["w"][0] for name in ("step-2", "best", "step-5")] == [1, 3, 4]

    (tmp_path / "step-7").symlink_to("step-6")
    assert "one folder" in plain_error(series.save, 7, 7) and load(tmp_path / "step-6") == 6
    (tmp_path / "step-7").unlink(), (tmp_path / "step-2").unlink(), (tmp_path / "step-2").symlink_to("step-6")
    assert "one folder" in plain_error(series.save, 5, 5, rewind=True)


def test_a_metric_that_decides_pruning_is_equal_on_the_ranks_that_pass_it(tmp_path):
    def job(backend):
        series, is_last = Series(tmp_path, keep=Keep(lowest={"loss": 1})), backend.rank == 1
        for step, loss in enumerate([0.5, 0.1, 0.7]):
            series.save(step, step, backend, metrics={"seconds": backend.rank} | ({"loss": loss} if is_last else {}))
        series.save(3, 3, backend, metrics={"loss": math.nan})
        series.save(4, 4, backend, metrics={"loss": 1 if is_last else 1.0})
        placeholder = {"loss": 0.9 if is_last else -1}
        return [
            plain_error(series.save, 5, 5, backend, metrics=placeholder),
            str(series.save_async(5, 5, backend, metrics=placeholder, on_mismatch="first").exception()),
            plain_error(Series(tmp_path, keep=lambda saved: saved[:1]).save, 5, 5, backend, metrics=placeholder),
        ]

    assert all("'loss' is -1 on rank 0 and 0.9 on rank 1" in text for text in same_on_all(bound_run(2, job)))
    assert steps(tmp_path) == [1, 4] and Series(tmp_path).list()[0].metrics == {"seconds": 0, "loss": 0.1}


def test_odd_metrics_work(tmp_path, capsys):
    def job(backend):
        series = Series(tmp_path, keep=Keep(highest={"$": 1}))
        for step, value in enumerate([1.5, 10**400, math.inf * -1, 2]):
            series.save(step, step, backend, metrics={"$": value})
        return [each.metrics for each in series.list(backend)]

    assert same_on_all(bound_run(2, job)) == [{"$": 10**400}, {"$": 2}]
    assert main(["list", str(tmp_path)]) == 0 and "$=1000" in capsys.readouterr().out


def test_hosts_may_mount_a_series_at_different_paths(tmp_path):
    fill(tmp_path / "other", 7)

    def job(backend):
        # A link would be resolved, so a second copy stands for the other mount.
        found = [
            Series(tmp_path / path).latest(backend).path for path in (f"host {backend.rank}/run", f"{backend.rank}")
        ]
        return found, plain_error(Series(tmp_path / ("other" if backend.rank else "0")).latest, backend)

    fill(tmp_path / "0", 1, 2)
    for name in ("1", "host 0/run", "host 1/run"):
        shutil.copytree(tmp_path / "0", tmp_path / name)
    for rank, (found, text) in enumerate(bound_run(2, job)):
        assert found == [f"{tmp_path}/host {rank}/run/step-2", f"{tmp_path}/{rank}/step-2"] and "same series" in text


def test_a_file_url_names_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = (root := tmp_path / "my run").as_uri()
    for step, spelling in enumerate([url, Path(url), url.replace("file://", "file://localhost")]):
        Series(spelling).save(step, torch.tensor(step))
    assert os.listdir(tmp_path) == ["my run"] and steps(root) == [0, 1, 2]
    assert "file://" in plain_error(fmesh.save, "file://another-host/x", 1)


def test_a_newer_folder_with_another_checkpoint_stops_a_resume_but_no_save(tmp_path):
    series = fill(tmp_path, 1)
    fmesh.save(tmp_path / "step-500" / "model", 1)
    assert "step-500/model" in plain_error(series.latest)
    series.save(2, 2)
    assert load(tmp_path / "step-500" / "model") == 1


def test_a_look_at_a_plain_value_is_no_restore(tmp_path):
    alone(lambda: Series(tmp_path).save(1, {"w": grid(2), "step": 1}))
    assert load(tmp_path / "step-1", like={"step": 0})["step"] == 1
    assert "neither written nor restored" in plain_error(Series(tmp_path).save, 1, 0)


def test_a_step_that_is_saved_again_keeps_its_metrics(tmp_path):
    series = Series(tmp_path, keep=Keep(lowest={"loss": 1}))
    series.save(2, 0, metrics={"loss": 0.1, "rate": 1}), series.save(2, 0, metrics={"rate": 2})
    series.save(3, 0, metrics={"loss": 0.5})
    assert [each.metrics for each in series.list()] == [{"loss": 0.1, "rate": 2}, {"loss": 0.5}]
    series.save(3, 0, rewind=True)
    assert series.latest().metrics == {}


def test_a_metric_starts_no_collective(tmp_path):
    def job(backend):
        loss = put(grid(4), fmesh.make_mesh((2,), ("x",)), backend, "x").mean()
        error = Series(tmp_path).save_async(1, 0, backend, metrics=None if backend.rank else {"loss": loss}).exception()
        loss = loss.redistribute(placements=[Replicate()])
        Series(tmp_path).save(1, 0, backend, metrics=None if backend.rank else {"loss": loss})
        return str(error)

    assert all("full_tensor()" in text for text in bound_run(2, job))
    assert Series(tmp_path).latest().metrics == {"loss": 1.5}
