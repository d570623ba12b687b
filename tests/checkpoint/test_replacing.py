"""Whatever interrupts an export, its folder loads as the old weights or the new. tests/storage has the buckets."""

import errno
import itertools
import json
import os
import shutil
import signal
from unittest import mock

import pytest
import safetensors.torch
import torch
from loaders import INDEX, MODEL, as_transformers_reads, as_vllm_reads, files_in

import fmesh
from fmesh import CheckpointError, export_pretrained, load
from fmesh._storage import posix_hold, writers
from fmesh._storage.posix import Directory

from harness import DIED, FILE_CALLS, alone, at_file_call, message_of
from pretrained import from_pretrained, logits, write_folder, write_tiny_llama

SIZES = {"one file": 99, "two shards": 32, "three shards": 16}
OLD_LAYOUTS = ["one file", "two shards", "both", "no index", "other names"]


def weights(version):
    return {name: torch.full((4,), float(version)) for name in "abc"}


def version_of(found):
    assert found.keys() == set("abc")
    (version,) = torch.cat(list(found.values())).unique().tolist()
    return version


def lay_out(folder, layout):
    old = weights(1)
    if layout != "one file":
        write_folder(folder, {"a": old["a"], "b": old["b"]}, {"c": old["c"]})
    if layout in ("one file", "both"):
        write_folder(folder, old)
    if layout == "no index":
        (folder / INDEX).unlink()
    if layout == "other names":
        (folder / INDEX).write_text((folder / INDEX).read_text().replace("model-0", "part-0"))
        for file in list(folder.glob("model-*")):
            file.rename(folder / file.name.replace("model", "part"))
    return folder


def versions_in(folder, layout):
    files = files_in(folder)
    found = [load(folder), as_vllm_reads(files)]
    if layout != "no index" or files.keys() & {MODEL, INDEX}:
        found.append(as_transformers_reads(files))
    return [version_of(each) for each in found]


def assert_tidy(folder, version):
    files = files_in(folder)
    assert files.keys() == ({INDEX, *json.loads(files[INDEX])["weight_map"].values()} if INDEX in files else {MODEL})
    assert set(versions_in(folder, "")) == {version}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("new", SIZES)
@pytest.mark.parametrize("old", OLD_LAYOUTS)
def test_at_every_moment_each_loader_finds_whole_weights_and_the_next_export_tidies_up(old, new, tmp_path):
    """What lies in the folder before a file call is what a kill there would leave."""
    folder, moments = lay_out(tmp_path / "out", old), []

    def recording(call):
        return lambda *args, **options: moments.append(files_in(folder)) or call(*args, **options)

    with mock.patch.multiple(os, **{name: recording(getattr(os, name)) for name in FILE_CALLS}):
        export_pretrained(weights(2), folder, max_shard_size=SIZES[new])
    assert_tidy(folder, 2)
    seen = []
    for number, (files, _) in enumerate(itertools.groupby(moments)):
        (left := tmp_path / str(number)).mkdir()
        for name, data in files.items():
            (left / name).write_bytes(data)
        seen.append(versions_in(left, old)[:2])
        export_pretrained(weights(3), left, max_shard_size=(99, 32)[number % 2])
        assert_tidy(left, 3)
    for one_loader in zip(*seen, strict=True):
        assert list(one_loader) == sorted(one_loader) and set(one_loader) == {1, 2}


@pytest.mark.parametrize(("old", "new"), list(itertools.product(["one file", "two shards"], repeat=2)))
def test_any_failing_file_call_leaves_whole_weights(old, new, tmp_path):
    for stage in itertools.count():
        folder, fail = lay_out(tmp_path / str(stage), old), mock.Mock(side_effect=OSError(errno.EIO, "Bad disk"))
        try:
            with at_file_call(stage, fail):
                export_pretrained(weights(2), folder, max_shard_size=SIZES[new])
            assert set(versions_in(folder, old)) == {2}
        except CheckpointError as error:
            assert "Bad disk" in str(error) and set(versions_in(folder, old)) <= {1, 2}
        if not fail.called:
            break
    assert stage > 8


@pytest.mark.parametrize("is_one_file", [False, True])
def test_the_drafts_of_a_killed_export_go_with_the_next_and_those_of_a_running_one_stay(is_one_file, tmp_path):
    def export(version, name=MODEL):
        if is_one_file:
            return fmesh.export(weights(version), tmp_path / name)
        return export_pretrained(weights(version), tmp_path, max_shard_size=32)

    def killed():
        with mock.patch.object(os, "replace", lambda *args: os.kill(os.getpid(), signal.SIGKILL)):
            export(2)

    def with_another_before(*args):
        with mock.patch.object(os, "replace", replace):
            alone(lambda: fmesh.export(weights(4), tmp_path / "other"))
            (tmp_path / "other").unlink()
        replace(*args)

    export(1)
    assert alone(killed, may_die=[0]) == DIED and list(tmp_path.glob(".*.tmp"))
    replace = os.replace
    with mock.patch.object(os, "replace", with_another_before):
        export(3)
    assert_tidy(tmp_path, 3)


def test_an_export_killed_in_its_turn_on_another_host_blocks_others_for_an_hour(tmp_path):
    def killed():
        writers.socket.gethostname = lambda: "elsewhere"
        os.replace = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
        export_pretrained(weights(2), tmp_path)

    lay_out(tmp_path, "two shards")
    assert alone(killed, may_die=[0]) == DIED
    (turn,) = tmp_path.glob(".*-turn")
    assert f"remove {turn}" in message_of(CheckpointError, export_pretrained, weights(3), tmp_path)
    os.utime(turn, (turn.stat().st_mtime - 3700,) * 2)
    export_pretrained(weights(3), tmp_path)
    assert set(versions_in(tmp_path, "")) == {3}


@pytest.mark.parametrize(("first", "second"), list(itertools.product([99, 32], repeat=2)))
def test_without_locks_an_export_at_any_moment_of_another_mixes_nothing(first, second, tmp_path, monkeypatch):
    def other():
        with mock.patch.object(os, "fsync", lambda descriptor: None):
            try:
                outcomes.append(export_pretrained(weights(3), folder, max_shard_size=second))
            except CheckpointError as error:
                outcomes.append("another export is replacing" in str(error))
        assert set(versions_in(folder, "")) <= {1, 2, 3}

    monkeypatch.setattr(posix_hold.DirectoryHold, "take", lambda self: None)
    folder, outcomes = lay_out(tmp_path, "two shards"), []
    with mock.patch.object(os, "fsync", lambda descriptor: other()):
        export_pretrained(weights(2), folder, max_shard_size=first)
    assert_tidy(folder, 2)
    assert True in outcomes and False not in outcomes


@pytest.mark.parametrize("new", [99, 32])
def test_a_listing_that_is_wrongly_empty_replaces_nothing(new, tmp_path):
    before = files_in(lay_out(tmp_path, "two shards"))
    with mock.patch.object(Directory, "list", return_value=[]):
        text = message_of(CheckpointError, export_pretrained, weights(2), tmp_path, max_shard_size=new)
    assert "lacks a file that was just written" in text and files_in(tmp_path) == before


def test_files_that_only_look_like_shards_stay(tmp_path):
    theirs = ["model-20240101-00001-of-00001.safetensors", "head-00001-of-00001.safetensors"]
    for name in theirs:
        safetensors.torch.save_file({"other": torch.ones(1)}, tmp_path / name)
    for size in (32, 32, 99):
        export_pretrained(weights(1), tmp_path, max_shard_size=size)
    assert files_in(tmp_path).keys() == {MODEL, *theirs}


def test_the_usual_names_come_back_once_they_are_free(tmp_path):
    names = []
    for version in range(3):
        export_pretrained(weights(version), tmp_path, max_shard_size=32)
        names.append(min(file.name for file in tmp_path.glob("*.safetensors")))
    assert names[0] == names[2] == "model-00001-of-00002.safetensors" and names[1].startswith("model-fmesh-")


@pytest.mark.slow
def test_transformers_loads_every_moment_and_its_own_save_removes_our_shards(tmp_path):
    def job():
        write_tiny_llama(folder := tmp_path / "out")
        replace, state = os.replace, load(folder)
        for number, size in enumerate(["4KB", "4KB", "1GB", "4KB", "4KB"]):
            model = from_pretrained(folder, torch.float32)
            state, moments = {name: each * 1.5 for name, each in state.items()}, []

            def copying(*args, number=number, moments=moments):
                replace(*args)
                moments.append(shutil.copytree(folder, tmp_path / f"{number}-{len(moments)}"))

            with mock.patch.object(os, "replace", copying):
                export_pretrained(state, folder, max_shard_size=size)
            old, new = logits(model), logits(from_pretrained(folder, torch.float32))
            assert not old.equal(new)
            for moment in moments:
                assert (found := logits(from_pretrained(moment, torch.float32))).equal(old) or found.equal(new)
        assert list(folder.glob("model-fmesh-*"))
        model.save_pretrained(folder)
        assert [file.name for file in folder.glob("*.safetensors")] == [MODEL]

    alone(job)
