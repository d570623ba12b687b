"""No call's work grows faster than its input. These tests count function calls, bytes read and requests."""

import os
import random
import weakref
from unittest import mock

import attrs
import pytest
import torch
import torch._dynamo  # Optimizers import it, and here that happens once for all forks.
from growth_cases import CASES, Input, cat_then_split, experts, function_calls, next_step, series, shards

import fmesh
from fmesh import CheckpointError, Keep, Series, load
from fmesh._checkpoint import exported_tensors, retention
from fmesh._formats.lazy import evaluation

from compare import assert_same, data_files
from harness import alone, bound_run, bytes_read, grid, message_of
from mock_store import MockStore, in_a_process


@pytest.mark.parametrize("case", [case for case in CASES if case.unit != "MB"], ids=lambda case: case.name)
def test_each_further_item_takes_as_many_function_calls_as_an_early_one(case, tmp_path):
    """The first size only fills caches. The slack is for threads that poll while they wait."""
    _, few, more, most = case.measure(function_calls, [2, 4, 20, 68], tmp_path)
    slack = 100 if case.launch is alone else 3000
    assert most - more <= 1.15 * 3 * max(more - few, 0) + slack + 0.05 * more, (few, more, most)


@pytest.mark.parametrize("name", ["save", "save-every", "save-again", "save-local", "latest", "resume"])
def test_a_series_opens_as_many_files_beside_many_steps_as_beside_few(name, tmp_path):
    def opened(call):
        with mock.patch.object(os, "open", wraps=os.open) as opens, mock.patch.object(os, "lstat", wraps=os.lstat) as s:
            call()
        return opens.call_count + s.call_count

    (case,) = [case for case in CASES if case.name == f"Series.{name}"]
    few, many = case.measure(opened, [20, 100], tmp_path)
    assert many <= 1.1 * few


@in_a_process
def test_a_series_makes_as_many_requests_beside_many_steps_as_beside_few():
    store, counts = MockStore().start(), []
    for count in (20, 200):
        root = f"{store.url}/{count}"
        Series(root).save(2, grid(2))
        first = {key: blob for key, blob in store.blobs.items() if key.startswith(f"{count}/step-2/")}
        for step in range(4, 2 * count, 2):
            store.blobs |= {key.replace("step-2", f"step-{step}"): blob for key, blob in first.items()}
        before, steps = len(store.log), Series(root, keep=Keep(last=1, every=2))
        for step in (1001, 1002):
            steps.save(step, grid(2))
        assert steps.latest().step == steps.resume(grid(2)).step == 1002
        counts.append(len(store.log) - before)
        assert len({key.split("/")[1] for key in store.blobs if key.startswith(f"{count}/")}) == count
    assert counts[1] <= 1.1 * counts[0]


def test_what_a_kill_left_among_many_steps_goes(tmp_path):
    steps = series(x := Input(40, tmp_path), keep=Keep(every=2))
    for number in (3, 79, 81):  # That of a killed pruning, and of two killed saves.
        (x.out / f"step-{number}").mkdir()
    steps.save(82, 1)
    assert len(os.listdir(x.out)) == 41
    (x.out / "step-1").mkdir()
    state = random.getstate()
    for _ in range(200):  # Each save has one chance in five to draw it.
        if (x.out / "step-1").exists():
            Series(x.out).save(82, 1)
    assert len(os.listdir(x.out)) == 41 and random.getstate() == state


def test_a_folder_that_could_not_be_swept_is_tried_again_however_old(tmp_path):
    (tmp_path / "step-0").mkdir()
    with mock.patch.object(retention, "sweep") as sweep, mock.patch.object(retention, "_SPOT_CHECKS", 1):
        for step in range(1, 13):
            Series(tmp_path).save(step, 1)
    assert sweep.call_count == 12


def test_pruning_spares_what_an_unread_step_links_to(tmp_path):
    save = next_step(x := Input(30, tmp_path), keep=Keep(last=1, every=2))
    generation = data_files(x.out / "step-4")[0].parent
    generation.rename(moved := x.out / "step-61" / generation.name)
    generation.symlink_to(moved)
    save()
    assert load(x.out / "step-61") == 1 and load(x.out / "step-4")["w"].tolist() == [1, 1]


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("verb", ["load", "export", "copy"])
def test_the_slices_of_computed_tensors_read_their_input_once(verb, count, tmp_path):
    x = Input(16, tmp_path)
    tree, calls = experts(x.lazy(), count), mock.Mock(wraps=evaluation.computed)
    call = {"load": load, "export": lambda t: fmesh.export_pretrained(t, x.out, max_shard_size=64)}.get(verb)
    singly = mock.patch("fmesh._formats.streaming.in_batches", lambda wanted, most: ([each] for each in wanted))
    with mock.patch.multiple(evaluation, _SMALL=0, computed=calls), singly, bytes_read() as sizes:
        found = call(tree) if call else fmesh.copy(tree, x.out)
    assert sum(sizes) <= count * 16 * 64 + 8192 and calls.call_count == count * 17
    assert_same(dict(sorted((found or load(x.out)).items())), dict(sorted(experts(x.tensors, count).items())))


@pytest.mark.parametrize("is_stacked", [False, True])
def test_many_interleaved_tensors_are_right_in_bounded_memory(is_stacked, tmp_path):
    def slices(tensors):
        doubled = [(each + 1) * 2 for each in tensors.values()]
        rows = [[each[row] for each in doubled] for row in range(4)]
        return list(map(torch.stack, rows)) if is_stacked else rows

    x, alive, counts, computed = Input(20, tmp_path), weakref.WeakValueDictionary(), [], evaluation.computed

    def counting(call, inputs):
        result = alive[call] = computed(call, inputs)
        counts.append(len(alive))
        return result

    with mock.patch.multiple(evaluation, _SMALL=0, computed=counting):
        assert_same(load(slices(x.lazy())), slices(x.tensors))
    assert max(counts) <= 7


def test_ranks_compute_interleaved_tensors_once(tmp_path):
    def job(backend):
        x = Input(8, tmp_path, backend)
        expected, tree = experts(x.tensors, 2), experts(fmesh.defer(x.sharded()), 2)
        target = fmesh.tree.map(torch.zeros_like, expected)
        limits = fmesh._transfer.supplier.LIMITS
        with (
            mock.patch("fmesh._transfer.pulls.computed", wraps=evaluation.computed) as calls,
            mock.patch("fmesh._transfer.supplier.LIMITS", attrs.evolve(limits, round=64)),
        ):
            fmesh.reshard_into(tree, target, backend)
        assert_same(target, expected)
        return calls.call_count

    assert bound_run(2, job) == [2, 2]


def test_a_split_may_cross_the_parts_of_a_cat(tmp_path):
    def cut(tensors):
        parts = list(tensors.values())
        joined = torch.cat([parts[0], parts[1][:0], torch.empty(0), *parts[1:]], -2)
        mixed = torch.cat([parts[0].half(), parts[1].T / 3, parts[2].long()]).split_with_sizes([4, 1, 3, 4])
        return [
            *mixed,
            *torch.split(joined, 5),
            *joined.split([0, 3, 1, 0, 9, 3], -2),
            *joined.split([1, 3], 1),
            *cat_then_split(tensors).values(),
        ]

    x = Input(4, tmp_path)
    assert_same(load(cut(x.lazy())), [each.contiguous() for each in cut(x.tensors)])


def test_an_export_of_many_shards_notices_a_change_to_a_file_that_it_has_read(tmp_path):
    folder, reads, fill = shards(Input(4, tmp_path)), [], exported_tensors.fill

    def changing(*args):
        reads.append(fill(*args))
        if len(reads) == 2:
            os.utime(min(folder.glob("*.safetensors")), (0, 0))

    with mock.patch.object(exported_tensors, "fill", changing):
        text = message_of(CheckpointError, fmesh.export_pretrained, folder, tmp_path / "new", max_shard_size=64)
    assert "changed or replaced" in text and not (tmp_path / "new").exists()
