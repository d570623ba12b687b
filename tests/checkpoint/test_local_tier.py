"""`Series(local=...)`: what it resumes after hosts are lost, moved or damaged, and what it never brings back."""

import json
import os
import random
import shutil
import stat
from unittest import mock

import pytest
import torch

import fmesh
from fmesh import CheckpointDamaged, CheckpointError, PerRank, Series
from fmesh._checkpoint.local import partners
from fmesh._formats import suppliers
from fmesh._formats.once import plan
from fmesh._formats.once.together import SharedReading

from compare import assert_same, damage_last_array, data_files
from harness import alone, bound_run, bytes_read, grid, message_of, same_on_all
from tiers import Cluster, Warnings, checked_resume, state


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(suppliers, "cache_patience", lambda timeout: 0)
    monkeypatch.setattr(partners, "CELL", 1000)
    monkeypatch.setattr(plan, "CELL", 1000)
    return Cluster(tmp_path)


def test_each_host_has_two_private_steps_of_its_own_files_and_its_partners(cluster):
    assert cluster.train("aabcc", range(1, 6), durable=[2]) == (None, "")
    assert [each.step for each in Series(cluster.root).list()] == [2] and cluster.series("a").latest().step == 2
    assert [cluster.steps_on(host) for host in "abc"] == [[4, 5]] * 3
    files = {host: {file.name: file.read_bytes() for file in cluster.files_on(host, 5)} for host in "abc"}
    assert [[int(name[5:10]) for name in files[host]] for host in "abc"] == [[0, 1, 2], [2, 3, 4], [0, 1, 3, 4]]
    assert all(data == files[other].get(name, data) for other in "bc" for name, data in files["a"].items())
    everything = [cluster.folder / "a", *(cluster.folder / "a").rglob("*")]
    assert len(everything) == 2 + 2 * 6 and not any(stat.S_IMODE(each.stat().st_mode) & 0o077 for each in everything)


@pytest.mark.parametrize("lost", "abc")
def test_it_survives_the_loss_of_any_host_on_any_ranks(cluster, lost):
    cluster.train("abbc", range(1, 4), durable=[1])
    cluster.lose(lost)
    first, second = sorted(set("abc") - {lost})
    for hosts in ("abbc", second + first, "x" + first * 3 + second * 2):
        assert cluster.resume(hosts) == (3, "")
    assert cluster.train(f"{second}y{first}", [4]) == (3, "")
    cluster.lose(second)
    assert cluster.resume(f"{first}y") == (4, "")


def test_objects_per_rank_values_ties_and_columns_come_from_other_hosts(cluster):
    def new_run(backend, seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        own = PerRank({"rng": random.Random(seed + backend.rank), "seen": grid(2) + seed + backend.rank})
        return {"model": model, "optimizer": optimizer, "own": own, "apart": [grid(5) + seed, grid(5) + seed]}

    def save(series, backend):
        series.save(1, new_run(backend, 1) | state(backend, 1), backend, durable=False, metrics={"loss": 0.5})

    def resume(series, backend):
        target, expected = (new_run(backend, n) | state(backend, n, spec=(None, "dp")) for n in (7, 1))
        target["apart"][1] = target["apart"][0]
        saved = series.resume(target, backend)
        for run in (target, expected):
            run |= {key: run[key].state_dict() for key in ("model", "optimizer")}
            run["own"] = run["own"].value | {"rng": run["own"].value["rng"].random()}
        assert_same(target, expected)
        return saved

    cluster.run("abc", save)
    saved = same_on_all(cluster.run("xca", resume))
    assert (saved.step, saved.metrics) == (1, {"loss": 0.5}) and saved.time is not None


def test_ranks_that_have_not_moved_read_their_own_files_alone(cluster):
    def job(series, backend):
        with mock.patch.object(plan, "cells_for", side_effect=AssertionError), bytes_read() as counts:
            return checked_resume(series, backend), bool(counts)

    cluster.train("aabb", [1])
    assert cluster.run("aabb", job) == [(1, True)] * 4


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-9])


def damage_header(file):
    file.write_bytes(file.read_bytes().replace(b"F32", b"I32", 1))


@pytest.mark.parametrize("damage", [damage_last_array, damage_header, cut_short])
def test_after_damage_it_takes_the_other_copy_then_an_older_step_then_the_root(cluster, damage):
    cluster.train("ab", range(1, 4), durable=[1])
    damage(cluster.files_on("a", 3)[0])
    damage(cluster.files_on("b", 3)[1])
    for hosts in ("ab", "xab"):
        step, warned = cluster.resume(hosts)
        assert step == 3 and "rank-0000" in warned
    damage(cluster.files_on("b", 3)[0])
    step, warned = cluster.resume("ab")
    assert step == 2 and "sound copy of some file of the local step 3" in warned
    for host in "ab":
        cluster.files_on(host, 2)[1].unlink()
    assert cluster.train("ab", [2])[0] == 1
    assert cluster.resume("ab") == (2, "")


def test_a_damaged_or_missing_manifest_comes_from_another_host_and_is_put_back(cluster):
    cluster.train("abc", [1])
    first, second, _ = sorted(cluster.folder.glob("?/*/step-1-*/fmesh-manifest.json"))
    whole = first.read_bytes()
    first.write_bytes(whole.replace(b"float32", b"float16"))
    second.unlink()
    assert cluster.resume("abc") == (1, "")
    assert first.read_bytes() == second.read_bytes() == whole


def test_with_both_copies_gone_it_takes_the_root_and_an_empty_tier_is_no_fresh_start(cluster):
    def refusal(series, backend):
        return message_of(CheckpointError, series.resume, state(backend, 0), backend)

    cluster.train("abc", [1, 2])
    assert "no fresh start" in same_on_all(cluster.run("ax", refusal))
    assert "None of these hosts" in same_on_all(cluster.run("xy", refusal))
    assert "has no `local`" in message_of(CheckpointError, Series(cluster.root).resume, {})
    cluster.train("abc", [3, 4, 5], durable=[3])
    for hosts in ("ax", "xy"):
        step, warned = cluster.resume(hosts)
        assert step == 3 and "resumed from step 3" in warned


def test_a_wrong_target_stops_it_and_with_no_whole_step_it_raises(cluster):
    def job(series, backend, kind, extra):
        with pytest.raises(CheckpointError) as caught:
            series.resume(state(backend, 0) | extra, backend)
        assert type(caught.value) is kind

    cluster.train("ab", [1])
    cluster.run("ab", lambda *args: job(*args, CheckpointError, {"new": 1}))
    for host in "ab":
        damage_last_array(cluster.files_on(host, 1)[1])
    cluster.run("ab", lambda *args: job(*args, CheckpointDamaged, {}))


def test_a_newer_durable_step_beats_a_local_one(cluster):
    cluster.train("ab", [1, 2])
    shutil.copytree(cluster.folder / "a", cluster.folder / "a-then")
    cluster.train("ab", [3], durable=[3])
    cluster.lose("a")
    (cluster.folder / "a-then").rename(cluster.folder / "a")
    assert cluster.resume("ax")[0] == 3


def test_hosts_that_return_with_an_abandoned_attempt_do_not_bring_it_back(cluster):
    cluster.train("ab", range(1, 10), durable=[2])
    assert cluster.train("xy", [3, 4])[0] == 2
    assert cluster.resume("abx") == (4, "")
    assert cluster.train("ab", [3])[0] == 2
    assert cluster.steps_on("a") == [3]


def test_a_step_that_the_run_went_back_on_is_not_brought_back(cluster):
    def rewind(series, backend):
        assert checked_resume(series, backend) == 9
        for options in ({"durable": False}, {}):
            assert "must not go down" in message_of(CheckpointError, series.save, 8, {}, backend, **options)
        assert "must be durable" in message_of(CheckpointError, series.save, 3, {}, backend, rewind=True, durable=False)
        series.save_async(3, state(backend, 3), backend, rewind=True)
        series.save_async(4, state(backend, 4), backend, durable=False)

    cluster.train("ab", range(1, 10), durable=[2, 6])
    shutil.copytree(cluster.folder / "a", cluster.folder / "away")
    cluster.run("ab", rewind)
    assert cluster.resume("ab") == (4, "") and cluster.resume(["away", "x"])[0] == 3


@pytest.mark.parametrize("change", ["root deleted", "steps deleted", "newest deleted", "saved without local"])
def test_once_the_root_has_gone_on_without_them_local_steps_do_not_count(cluster, change):
    cluster.train("ab", range(1, 6), durable=[1, 4])
    if change == "saved without local":
        bound_run(2, lambda backend: Series(cluster.root).save(2, state(backend, 2), backend, rewind=True))
    else:
        doomed = {"root deleted": [""], "steps deleted": ["step-1", "step-4"], "newest deleted": ["step-4"]}[change]
        for name in doomed:
            shutil.rmtree(cluster.root / name)
    step, warned = cluster.train("ab", [3])
    assert step == {"newest deleted": 1, "saved without local": 2}.get(change)
    assert change == "root deleted" or "local step 5 is not used" in warned
    assert cluster.resume("ab") == (3, "")


def test_two_series_share_a_local_folder_and_a_copy_may_replace_the_roots_step(cluster):
    other = Cluster(cluster.folder, cluster.folder / "other")
    cluster.train("ab", [1, 2], durable=[1])
    assert other.train("ab", [7, 8, 9]) == (None, "")
    (cluster.root / "step-1").rename(cluster.folder / "backup")
    fmesh.copy(cluster.folder / "backup", cluster.root / "step-1")
    assert (cluster.resume("ab"), other.resume("ab")) == ((2, ""), (9, ""))


def test_a_job_that_has_not_resumed_does_not_save_over_the_run(cluster):
    def job(series, backend, steps, durable):
        for step in steps:
            assert "Call `resume` first" in message_of(CheckpointError, series.save, step, {}, backend, durable=durable)

    cluster.train("ab", [4, 5, 6], durable=[4])
    cluster.run("ab", lambda *args: job(*args, [1, 5, 6], False))
    cluster.run("ab", lambda *args: job(*args, [5, 6], True))
    cluster.run("xy", lambda *args: job(*args, [1, 4], False))
    assert cluster.resume("ab") == (6, "") and cluster.steps_on("a") == [5, 6]


def test_the_step_that_a_job_resumed_from_is_there_to_fall_back_to(cluster):
    cluster.train("ab", [1, 2, 3], durable=[1])
    cluster.train("ab", [4])
    for host in "ab":
        cluster.files_on(host, 4)[0].unlink()
    assert cluster.resume("ab")[0] == 3


def test_a_step_may_be_saved_again_in_either_tier_and_keeps_its_metrics(cluster):
    def first(series, backend):
        series.save(5, state(backend, 5), backend, durable=False, metrics={"loss": 1})
        series.save(5, state(backend, 5), backend)
        series.save(5, state(backend, 5), backend, durable=False)
        assert series.latest(backend).metrics == {"loss": 1}
        assert "must pass that" in message_of(CheckpointError, Series(cluster.root).save, 6, {}, backend)

    def second(series, backend):
        assert series.resume(state(backend, 0), backend).metrics == {"loss": 1}
        for durable in (False, True):
            series.save(5, state(backend, 5), backend, durable=durable)
        series.save_async(9, state(backend, 9), backend, durable=False)
        assert "must not go down" in str(series.save_async(7, state(backend, 7), backend).exception())

    cluster.run("ab", first)
    cluster.run("ab", second)
    assert cluster.resume("ab") == (9, "")


def test_an_evaluator_whose_local_step_is_replaced_meanwhile_gets_a_newer_one(cluster):
    def train(*steps):
        series = cluster.series("a")
        series.resume({"w": torch.zeros(2)})
        for step in steps:
            series.save(step, {"w": grid(2) + step}, durable=False)

    def overtaken(reading):
        if os.getpid() == evaluator and cluster.steps_on("a") == [1, 2]:
            alone(lambda: train(3, 4))
        finish(reading)

    alone(lambda: train(1, 2))
    finish, target, evaluator = SharedReading.finish, {"w": torch.zeros(2)}, os.getpid()
    with mock.patch.object(SharedReading, "finish", overtaken):
        assert cluster.series("a").resume(target).step == 4 and target["w"].equal(grid(2) + 4)


def test_a_later_job_still_saves_over_the_damaged_steps_that_an_earlier_one_fell_back_from(cluster):
    cluster.train("ab", [1, 9], durable=[1, 9])
    damage_last_array(data_files(cluster.root / "step-9")[0])
    assert cluster.train("xy", [2, 3])[0] == 1
    assert cluster.train("xy", [4], durable=[4])[0] == 3
    assert [each.step for each in Series(cluster.root).list()] == [1, 4]


def test_one_process_and_a_part_of_a_job(cluster):
    def single():
        warnings, series = Warnings(), cluster.series("a")
        for step in (1, 2, 2, 3):
            series.save_async(step, {"w": grid(2) + step}, durable=step == 1)
        saved = series.resume(target := {"w": torch.zeros(2)})
        assert_same([target, fmesh.load(saved)], [{"w": grid(2) + 3}] * 2)
        return warnings.lines

    (line,) = alone(single)
    assert "no second copy" in line

    def job(series, backend):
        part, target = fmesh.bind(fmesh.make_mesh((2,), ("dp",), ranks=[2, 1]), backend), {"w": torch.zeros(2)}
        if part.coordinate is not None:
            assert series.resume(target, part).step == target["w"][0]
            series.save(int(target["w"][0]) + 1, {"w": target["w"] + 1}, part, durable=False)
        return target["w"][0]

    assert cluster.run("xab", job) == [0, 3, 3] and cluster.run("xyb", job) == [0, 4, 4]


def test_a_folder_of_another_user_or_a_link_is_neither_read_nor_written(cluster):
    def job(series, backend):
        with mock.patch.object(os, "geteuid", return_value=os.geteuid() + 1):
            assert checked_resume(series, backend) == 1
            assert "this user's own" in message_of(CheckpointError, series.save, 5, {}, backend, durable=False)

    cluster.train("ab", [1, 2], durable=[1])
    cluster.run("ab", job)
    (own,) = (cluster.folder / "a").iterdir()
    own.symlink_to(own.rename(cluster.folder / "elsewhere"))
    assert cluster.resume("ax")[0] == 1


def test_mistakes(cluster):
    assert "has no `local`" in message_of(CheckpointError, Series(cluster.root).save, 1, {}, durable=False)
    assert "own memory or disk" in message_of(CheckpointError, Series, cluster.root, local="s3://bucket/run")
    assert "True or False" in message_of(TypeError, cluster.series("a").save, 1, {}, durable="no")

    def job(series, backend):
        series.save_async(1, {"w": grid(2) + backend.rank}, backend, durable=False)
        text = message_of(CheckpointError, series.save_async, 2, state(backend, 2), backend, durable=False)
        assert "nobody had looked" in text and "differ" in text
        text = message_of(CheckpointError, series.save, 3 + backend.rank, {}, backend, durable=False)
        assert "the same step" in text

    cluster.run("ab", job)
    assert cluster.resume("ab") == (2, "")
    record = cluster.root / "fmesh-local.json"
    record.write_text(json.dumps(json.loads(record.read_text()), indent=2), encoding="utf-16")
    assert cluster.resume("ab") == (2, "")
    record.write_text("{")
    assert "Remove it" in alone(lambda: message_of(CheckpointError, cluster.series("a").resume, {}))
