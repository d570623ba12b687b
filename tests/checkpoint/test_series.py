"""A Series, and the mistakes that others have made with one."""

import contextlib
import datetime
import json
import logging
import math
import os
import shutil
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import fmesh
from fmesh import CheckpointDamaged, CheckpointError, CheckpointNotFound, Keep, Series, load
from fmesh._checkpoint import retention
from fmesh._cli import main
from fmesh._formats.native import data_file

from compare import damage_last_array, data_files
from harness import alone, bound_run, grid, message_of, run, same_on_all

MANIFEST = "fmesh-manifest.json"


def steps(root):
    return [each.step for each in Series(root).list()]


def fill(series, numbers, **metrics):
    for at, number in enumerate(numbers):
        series.save(number, {"w": grid(2) + number}, metrics={name: each[at] for name, each in metrics.items()})


def test_a_series_is_a_value_that_touches_no_file(tmp_path):
    series = Series(tmp_path / "new", keep=Keep(last=2, lowest={"loss": 1}))
    assert {series} == {Series(str(tmp_path / "new"), keep=Keep(last=2, lowest={"loss": 1}))}
    assert series.list() == () and series.latest() is None and not os.listdir(tmp_path)


def test_steps_are_sorted_as_numbers(tmp_path):
    fill(Series(tmp_path, keep=Keep(last=3)), [0, 2, 9, 10, 100])
    assert steps(tmp_path) == [9, 10, 100] and Series(tmp_path).latest().path == str(tmp_path / "step-100")


def test_a_step_stays_if_any_rule_keeps_it(tmp_path):
    keep = Keep(last=1, every=4, lowest={"loss": 2}, highest={"score": 1})
    fill(Series(tmp_path, keep=keep), range(1, 9), loss=[5, 1, 5, 5, 2, 5, 5, 5], score=[0, 0, 9, 0, 0, 0, 0, 0])
    assert steps(tmp_path) == [2, 3, 4, 5, 8]
    fill(Series(tmp_path, keep=lambda saved: [saved[0], 5]), [9])
    assert steps(tmp_path) == [2, 5, 9]


def test_a_best_rule_spares_the_newest_and_never_takes_nan_for_the_best(tmp_path):
    for number, keep in enumerate([Keep(lowest={"x": 1}), Keep(highest={"x": 1})]):
        fill(Series(tmp_path / str(number), keep=keep), [1, 2, 3, 4], x=[math.nan, 1.0, math.nan, math.nan])
        assert steps(tmp_path / str(number)) == [2, 4]


def test_a_misspelt_metric_deletes_nothing(tmp_path, caplog):
    fill(Series(tmp_path, keep=Keep(last=1, lowest={"los": 1})), [1, 2], loss=[1, 2])
    assert steps(tmp_path) == [1, 2] and "Did you mean 'loss'" in caplog.text
    fill(Series(tmp_path / "forgotten", keep=Keep(lowest={"loss": 1})), [1, 2])
    assert steps(tmp_path / "forgotten") == [1, 2]


def test_only_fmeshs_own_files_are_deleted(tmp_path):
    root = tmp_path / "run"
    fill(Series(root), [1, 100, 101])
    shutil.copytree(root / "step-100", root / "step-100.backup")
    (root / "step-100" / "notes.txt").write_text("mine")
    (root / "step-50").write_text("a file")
    (root / "step-1").rename(tmp_path / "archived")
    (root / "step-1").symlink_to(tmp_path / "archived")
    (root / "step-101" / MANIFEST).rename(tmp_path / "mislaid")
    dcp.save({"w": grid(2)}, checkpoint_id=root / "step-7", no_dist=True)
    fill(Series(root, keep=Keep(last=1)), [200])
    assert steps(root) == [1, 7, 200] and os.listdir(root / "step-100") == ["notes.txt"]
    assert data_files(root / "step-101") and (root / "step-50").is_file()
    assert load(root / "step-100.backup")["w"][0] == 100


def test_unfinished_folders_do_not_count_and_a_failed_save_is_never_the_latest(tmp_path):
    series = Series(tmp_path, keep=Keep(last=2))
    fill(series, [1, 2])
    (tmp_path / "step-3" / f"fmesh-data-{'0' * 16}").mkdir(parents=True)
    with mock.patch.object(data_file, "write", side_effect=CheckpointError("full.")), pytest.raises(CheckpointError):
        fill(series, [4])
    assert series.latest().step == 2
    fill(series, [5])
    assert steps(tmp_path) == [2, 5]


def test_saving_the_latest_again_replaces_it_only_once_that_has_worked(tmp_path):
    (series := Series(tmp_path)).save(1, "old")
    with mock.patch.object(data_file, "write", side_effect=CheckpointError("full.")), pytest.raises(CheckpointError):
        series.save(1, grid(2))
    assert load(series.latest().path) == "old"
    series.save(np.int64(1), "new")
    assert load(series.latest().path) == "new"


def test_a_lower_step_is_an_error_unless_it_rewinds(tmp_path):
    fill(series := Series(tmp_path), [1, 5, 9])
    assert "pass rewind=True" in message_of(CheckpointError, series.save, 4, "new")
    assert sorted(os.listdir(tmp_path)) == ["step-1", "step-5", "step-9"]
    series.save(4, "new", rewind=True)
    assert sorted(os.listdir(tmp_path)) == ["step-1", "step-4"]
    dcp.save({"w": grid(2)}, checkpoint_id=tmp_path / "step-7", no_dist=True)
    assert "never deletes" in message_of(CheckpointError, series.save, 2, "new", rewind=True)
    assert steps(tmp_path) == [1, 4, 7] and series.latest().time is None


def test_steps_with_leading_zeros_count(tmp_path):
    fmesh.save(tmp_path / "step-000100", 1)
    assert Series(tmp_path).latest().path.endswith("step-000100")
    assert "Rename it" in message_of(CheckpointError, Series(tmp_path).save, 100, 1)
    fmesh.save(tmp_path / "step-100", 1)
    assert "step 100 twice" in message_of(CheckpointError, Series(tmp_path).list)


def test_neither_a_reader_nor_a_later_prune_touches_a_running_save(tmp_path):
    series, begun, go, write = (
        Series(tmp_path, keep=Keep(last=1)),
        threading.Event(),
        threading.Event(),
        data_file.write,
    )

    def slow(*args):
        record = write(*args)
        begun.set(), go.wait(30)
        return record

    with mock.patch.object(data_file, "write", slow):
        thread = threading.Thread(target=fmesh.save, args=(tmp_path / "step-1", grid(2)))
        thread.start(), begun.wait(30)
        assert series.latest() is None
        series.save(2, "no arrays")
        go.set(), thread.join()
    assert load(tmp_path / "step-1").equal(grid(2))


def test_a_failure_to_prune_is_only_logged(tmp_path, caplog):
    with mock.patch.object(retention, "delete_checkpoint", side_effect=CheckpointError("read-only")):
        fill(Series(tmp_path, keep=Keep(last=1)), [1, 2])
    fill(Series(tmp_path, keep=lambda saved: 1 / 0), [3])
    assert steps(tmp_path) == [1, 2, 3]
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2 and "read-only" in caplog.text


def test_time_and_metrics_survive_a_copy(tmp_path):
    before = datetime.datetime.now(datetime.UTC)
    Series(tmp_path / "a").save(1, 1, metrics={"loss": torch.tensor(0.5), "tokens": 2**60, "rate": np.float32(2)})
    after = datetime.datetime.now(datetime.UTC)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    os.utime(tmp_path / "b" / "step-1" / MANIFEST, (0, 0))
    saved = Series(tmp_path / "b").latest()
    assert before <= saved.time <= after and saved.metrics == {"loss": 0.5, "tokens": 2**60, "rate": 2.0}


def test_a_listing_that_fails_is_an_error(tmp_path):
    fill(Series(tmp_path), [1])
    with mock.patch.object(os, "listdir", side_effect=PermissionError(13, "Permission denied")):
        assert "Permission denied" in message_of(CheckpointError, Series(tmp_path).latest)
    assert "is itself a checkpoint" in message_of(CheckpointError, Series(tmp_path / "step-1").latest)
    assert "not a directory" in message_of(CheckpointError, Series(tmp_path / "step-1" / MANIFEST).list)


def test_a_damaged_step_is_marked_and_neither_pruned_nor_counted(tmp_path):
    fill(series := Series(tmp_path, keep=Keep(last=2)), [1, 2])
    (tmp_path / "step-2" / MANIFEST).write_text("garbage")
    assert [each.damaged for each in series.list()] == [False, True]
    assert "step-2" in message_of(CheckpointDamaged, series.latest)
    fill(series, [3])
    assert steps(tmp_path) == [1, 2, 3]
    fill(series, [4])
    assert steps(tmp_path) == [2, 3, 4]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda s: s.save(-1, 1), CheckpointError, "a step must be from 0"),
        (lambda s: s.save(1.0, 1), TypeError, "the step must be an int"),
        (lambda s: s.save(1, 1, metrics={"loss": grid(2)}), TypeError, "single numbers"),
        (lambda s: s.save(1, 1, metrics={"loss": "0.5"}), TypeError, "single numbers"),
        (lambda s: Series(s.root, keep=3), TypeError, "such as fmesh.Keep"),
        (lambda s: Keep(last=0), ValueError, "at least 1"),
        (lambda s: Keep(lowest="loss"), TypeError, "maps metrics"),
    ],
)
def test_bad_arguments(call, error, text, tmp_path):
    assert text in message_of(error, call, Series(tmp_path)) and not os.listdir(tmp_path)


def test_all_ranks_get_the_first_ranks_view_and_must_pass_one_step(tmp_path):
    def job(backend):
        series = Series(tmp_path)
        series.save(1, 1, backend, metrics={"loss": backend.rank})
        with mock.patch.object(os, "listdir", os.listdir if backend.rank == 0 else lambda path: []):
            found = series.latest(backend), series.list(backend)
        return found, message_of(CheckpointError, series.save, 2 + backend.rank, 1, backend)

    (latest, listed), text = same_on_all(bound_run(2, job))
    assert (latest.step, latest.metrics) == (1, {"loss": 0}) and listed == (latest,)
    assert "rank 0 passed step 2" in text and "rank 1 passed step 3" in text and steps(tmp_path) == [1]


def test_not_found_damaged_and_a_wrong_target_are_three_kinds_of_error_on_every_rank(tmp_path):
    fill(Series(tmp_path), [1, 2])
    damage_last_array(data_files(tmp_path / "step-2")[0])

    def job(backend):
        kinds = []
        for step, size in [(3, 2), (2, 2), (1, 3)]:
            with pytest.raises(CheckpointError) as caught:
                fmesh.restore_into(tmp_path / f"step-{step}", {"w": grid(size)} if backend.rank else {}, backend)
            kinds.append(type(caught.value))
        return kinds

    assert same_on_all(bound_run(2, job)) == [CheckpointNotFound, CheckpointDamaged, CheckpointError]


def test_one_background_save_runs_at_a_time_and_its_failure_is_never_lost(tmp_path):
    def job(rank):
        series, write = Series(tmp_path), data_file.write
        bad = {"w": object() if rank else 1}
        with fmesh.Backend("cpu") as backend:
            with mock.patch.object(data_file, "write", lambda *args: time.sleep(0.3) or write(*args)):
                first = series.save_async(1, grid(2), backend)
                series.save_async(2, bad, backend)
                assert first.result(0) is None
            texts = [message_of(CheckpointError, series.save_async, 3, 1, backend)]
            assert series.save_async(4, bad, backend).exception()
        backend = fmesh.Backend("cpu")
        series.save_async(5, bad, backend)
        texts.append(message_of(CheckpointError, backend.close))
        backend.close()
        return texts

    at_save, at_close = same_on_all(run(2, job))
    assert "an earlier save_async failed" in at_save and "started all the same" in at_save
    assert "cannot save 'w'" in at_save and "cannot save 'w'" in at_close and steps(tmp_path) == [1, 3]


@pytest.mark.parametrize("trouble", ["argument", "interrupt"])
def test_background_saves_go_on_after_trouble_on_one_rank(trouble, tmp_path):
    class Interrupting:
        def state_dict(self):
            raise KeyboardInterrupt

        load_state_dict = state_dict

    def job(backend):
        for step in range(1, 7):
            is_odd = (step, backend.rank) == (2, 1)
            tree = Interrupting() if is_odd and trouble == "interrupt" else step
            with contextlib.suppress(CheckpointError, KeyboardInterrupt):
                Series(tmp_path).save_async(step, tree, backend, metrics={"loss": None if is_odd else 1})

    bound_run(2, job)
    assert steps(tmp_path) == [1, 3, 4, 5, 6]


def test_a_listing_waits_for_this_threads_background_save(tmp_path):
    def job():
        write = data_file.write
        data_file.write = lambda *args: time.sleep(0.2) or write(*args)
        Series(tmp_path).save_async(1, grid(2))
        return steps(tmp_path)

    assert alone(job) == [1]


def test_delete_and_verify(tmp_path):
    fmesh.save(path := tmp_path / "ours", [grid(2), fmesh.PerRank(grid(3))])
    assert fmesh.verify(path) is None
    file = data_files(path)[0]
    file.write_bytes(file.read_bytes()[:-36] + b"x" * 20 + file.read_bytes()[-16:])
    assert "has 2 problems" in message_of(CheckpointDamaged, fmesh.verify, path)
    fmesh.delete(path)
    assert not path.exists() and "does not exist" in message_of(CheckpointNotFound, fmesh.delete, path)
    dcp.save({"w": grid(2)}, checkpoint_id=path, no_dist=True)
    assert "never deletes" in message_of(CheckpointError, fmesh.delete, path)
    assert "contains the checkpoints" in message_of(CheckpointNotFound, fmesh.delete, tmp_path)


def test_the_list_command(tmp_path, capsys):
    fill(Series(tmp_path), [1, 2, 30], loss=[0.25, 1, math.nan])
    (tmp_path / "step-2" / MANIFEST).write_text("")
    dcp.save({"w": grid(2)}, checkpoint_id=tmp_path / "step-40", no_dist=True)
    size, when = data_files(tmp_path / "step-1")[0].stat().st_size, Series(tmp_path).list()[0].time
    assert main(["list", str(tmp_path)]) == 0
    title, _, first, *rest = capsys.readouterr().out.splitlines()
    assert title.endswith("4 steps") and first.split() == [
        "1",
        when.isoformat(timespec="seconds"),
        "4.1",
        "kB",
        "loss=0.25",
    ]
    assert [row.split()[-1] for row in rest] == ["DAMAGED", "loss=nan", "format)"]
    assert main(["list", str(tmp_path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["steps"]
    assert [(each["step"], each["damaged"], each["format"]) for each in found][1::2] == [
        (2, True, "fmesh"),
        (40, False, "torch"),
    ]
    assert (found[0]["bytes"], found[0]["metrics"], found[2]["metrics"]) == (size, {"loss": 0.25}, {"loss": "nan"})
    assert main(["list", str(tmp_path / "typo")]) == 1 and "does not exist" in capsys.readouterr().err


def test_a_rule_that_gives_places_for_steps_deletes_nothing(tmp_path, caplog):
    series = fmesh.Series(tmp_path, keep=lambda saved: range(len(saved))[-3:])
    for step in (10, 20, 30, 40):
        series.save(step, {"step": step})
    assert [each.step for each in series.list()] == [10, 20, 30, 40] and "not their places" in caplog.text


def test_ranks_with_different_rules_are_refused(tmp_path):
    def job(backend):
        series = fmesh.Series(tmp_path, keep=fmesh.Keep(last=1 + 2 * backend.rank))
        return message_of(CheckpointError, series.save, 1, {"step": 1}, backend)

    assert "rank 1 passed step 1, rewind=False, keep=Keep(last=3" in same_on_all(bound_run(2, job))
