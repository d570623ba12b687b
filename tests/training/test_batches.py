"""`batches`, against the rules that each epoch is a permutation and that no mesh changes the global batches."""

import collections
import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import fmesh
from fmesh import BindError, CheckpointError, LayoutError, batches, bind, make_mesh

from harness import alone, bound_run, message_of


def first(count, sampler):
    return list(itertools.islice(sampler, count))


def on_one_rank(job):
    return alone(lambda: job(bind(make_mesh((1,), ("dp",)), fmesh.Backend("cpu"))))


@pytest.mark.parametrize("seed", [None, 3])
def test_the_global_batches_are_the_same_on_any_mesh_and_from_any_start(seed):
    whole = on_one_rank(lambda bound: first(9, batches(50, 12, bound, seed=seed)))
    mesh = make_mesh((2, 3), ("a", "b"), ranks=[4, 1, 3, 0, 5, 2])
    slices = [mesh["a"], mesh["b"], mesh["b", "a"]]

    def job(backend):
        return [first(7, batches(50, 12, bound, start=2, seed=seed)) for bound in bind(slices, backend)]

    found = bound_run(6, job)
    for number, part in enumerate(slices):
        for ranks in part.copies():
            shares = [found[rank][number] for rank in ranks]
            assert [list(itertools.chain(*batch)) for batch in zip(*shares, strict=True)] == whole[2:]


def test_without_a_seed_the_samples_come_in_order_and_an_incomplete_batch_is_dropped():
    assert on_one_rank(lambda bound: first(3, batches(5, 2, bound))) == [[0, 1], [2, 3], [0, 1]]


def test_each_epoch_is_another_permutation_and_all_orders_are_about_as_likely():
    def job(bound):
        for size in (1, 2, 255, 256, 257, 1025):
            epochs = [*first(2, batches(size, size, bound, seed=0)), *first(1, batches(size, size, bound, seed=-1))]
            assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
            assert size < 3 or len(set(map(tuple, epochs))) == 3
        assert abs(np.corrcoef(epochs[0], range(1025))[0, 1]) < 0.1
        return collections.Counter(map(tuple, first(120, batches(3, 3, bound, seed=0))))

    counts = on_one_rank(job)
    assert len(counts) == 6 and min(counts.values()) >= 10


def test_a_billion_samples_and_a_late_start_take_no_memory():
    def job(bound):
        tracemalloc.start()
        found = first(2, batches(10**9, 512, bound, start=10**12, seed=0))
        return tracemalloc.get_traced_memory()[1], list(itertools.chain(*found))

    peak, samples = on_one_rank(job)
    assert peak < 1 << 20 and len(set(samples)) == 1024 and 0.99e9 < max(samples) < 1e9


def test_the_order_of_a_seed_never_changes():
    """A run that resumes under a later release must not repeat samples."""
    found = on_one_rank(lambda bound: first(2, batches(1000, 4, bound, start=249, seed=7)))
    assert found == [[697, 114, 866, 886], [82, 896, 17, 75]]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_gives_those_samples_each_time_that_it_is_iterated(workers):
    def job(bound):
        sampler = batches(10, 4, bound, start=1, seed=0)
        loader = torch.utils.data.DataLoader(torch.arange(10), batch_sampler=sampler, num_workers=workers)
        for _ in range(2):
            assert [batch.tolist() for batch in first(5, loader)] == first(5, sampler)

    on_one_rank(job)


def test_mistakes():
    def job(backend):
        bound = bind(make_mesh((2,), ("dp",)), backend)
        assert "does not divide by 2" in message_of(LayoutError, batches, 10, 3, bound)
        assert "from 1 to size" in message_of(ValueError, batches, 10, 12, bound)
        assert "from 1 to size" in message_of(ValueError, batches, 10, 0, bound)
        assert "cannot be -1" in message_of(ValueError, batches, 10, 2, bound, start=-1)
        assert "seed must be an int" in message_of(TypeError, batches, 10, 2, bound, seed=True)
        assert "BoundMesh" in message_of(TypeError, batches, 10, 2, bound.mesh)
        assert backend.rank < 2 or "outside mesh" in message_of(BindError, batches, 10, 2, bound)

    bound_run(3, job)


def test_the_ranks_of_one_copy_of_the_mesh_must_pass_the_same():
    def job(backend):
        bound, refusals = bind(make_mesh((2, 2), ("model", "dp")), backend)["dp"], []
        if backend.rank == 0:
            batches(10, 2, bound, start=5, seed=9)  # No other rank makes this call, and none is waited for.
        for seed in (0, 1, None, backend.rank // 2):
            batches(10, 4, bound, seed=seed)
        for name in ("size", "start", "seed"):
            try:
                batches(**{"size": 10, "batch_size": 4, "bound": bound, name: 10 + backend.rank})
            except BindError as error:
                assert "the same calls" in str(error)
                refusals.append((name, error.ranks))
        return refusals

    expected = [(name, ranks) for name in ("seed", "size", "start") for ranks in [(0, 1), (2, 3)]]
    assert sorted(itertools.chain(*bound_run(4, job))) == expected


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_does_not_count_the_start_twice(workers):
    def job(bound):
        samplers = [batches(40, 2, bound, start=start) for start in (0, 2)]
        old, new = (StatefulDataLoader(range(40), batch_sampler=each, num_workers=workers) for each in samplers)
        first(2, old)
        new.load_state_dict(old.state_dict())
        return first(1, new)[0].tolist()

    assert on_one_rank(job) == [4, 5]


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_stateful_loader_does_not_go_on_in_another_order():
    def job(bound):
        old, new = (StatefulDataLoader(range(40), batch_sampler=batches(40, size, bound)) for size in (2, 4))
        first(2, old)
        new.load_state_dict(old.state_dict())
        return message_of(CheckpointError, first, 1, new)

    assert "batch_size=2" in on_one_rank(job)


def on_all(ranks, job):
    return bound_run(ranks, lambda backend: job(bind(make_mesh((ranks,), ("dp",)), backend), backend))


def restore_lazily(series, run, backend):
    fmesh.restore_into(fmesh.load(series.latest().path, lazy=True), run, backend)


RESUMES = {
    "resume": lambda series, run, backend: series.resume(run, backend),
    "restore": lambda series, run, backend: fmesh.restore(series.latest().path, backend, like=run),
    "lazy": restore_lazily,
    "without a backend": lambda series, run, backend: fmesh.restore_into(series.latest().path, run),
}


@pytest.mark.parametrize(("way", "is_local"), [*((way, False) for way in RESUMES), ("resume", True)])
def test_a_resumed_run_must_keep_its_order_of_samples(way, is_local, tmp_path):
    series = fmesh.Series(tmp_path / "root", local=tmp_path / "host" if is_local else None)

    def train(bound, backend):
        batches(96, 6 * backend.world_size, bound, seed=0)
        series.save_async(3, {"step": 3, "w": torch.ones(1)}, backend, durable=not is_local).result()
        return first(1, batches(96, 12, bound, start=3, seed=0))[0]

    def resume(bound, backend):
        RESUMES[way](series, {"step": 0, "w": torch.ones(1)}, backend)
        for size, batch_size, seed in [(96, 6 * backend.world_size, 0), (97, 12, 0), (96, 12, 1), (96, 12, None)]:
            text = message_of(CheckpointError, batches, size, batch_size, bound, start=3, seed=seed)
            assert "with size=96, batch_size=12, seed=0, but" in text and "may_change=True" in text
        return first(1, batches(96, 12, bound, start=3, seed=0))[0]

    expected = list(itertools.chain(*on_all(2, train)))
    assert list(itertools.chain(*on_all(3, resume))) == expected


def test_a_run_may_change_its_order_on_purpose(tmp_path):
    series = fmesh.Series(tmp_path)

    def begin(bound, backend):
        batches(96, 12, bound)
        series.save(1, {"step": 1}, backend)

    def save_without_training(bound, backend):
        series.resume({"step": 0}, backend)
        series.save(2, {"step": 2}, backend)
        message_of(CheckpointError, batches, 96, 24, bound, start=2)

    def change(bound, backend):
        series.resume({"step": 0}, backend)
        message_of(CheckpointError, batches, 96, 24, bound, start=2)
        batches(50, 10, bound)
        batches(96, 24, bound, start=1, may_change=True)
        series.save(3, {"step": 3}, backend)
        assert first(1, batches(96, 2, bound, start=3)) == [[6, 7]]

    def go_on(bound, backend):
        fmesh.load(series.list()[0].path)
        series.resume({"step": 0}, backend)
        message_of(CheckpointError, batches, 96, 12, bound, start=3)
        return first(1, batches(50, 10, bound, start=1))[0][0], first(1, batches(96, 24, bound, start=2))[0][0]

    for job in (begin, save_without_training, change):
        on_all(1, job)
    assert on_all(1, go_on) == [(10, 48)]


def test_other_samplers_saves_and_runs_neither_hide_a_mistake_nor_cause_a_refusal(tmp_path):
    series = fmesh.Series(tmp_path / "run")

    def teacher(bound, backend):
        batches(96, 12, bound)
        fmesh.save(tmp_path / "teacher", {"w": torch.ones(1), "step": 9}, backend)

    def mistaken(bound, backend):
        batches(96, 12, bound)
        series.resume({"step": 0}, backend)
        fmesh.restore_into(tmp_path / "teacher", {"w": torch.ones(1)}, backend, partial=True)
        message_of(CheckpointError, batches, 96, 12, bound, start=1)

    def begin(bound, backend):
        batches(96, 24, bound), batches(40, 8, bound)
        series.save(1, {"step": 1}, backend)

    def only_evaluate(bound, backend):
        series.resume({"step": 0}, backend)
        batches(10, 5, bound)
        series.save(2, {"step": 2}, backend)
        message_of(CheckpointError, batches, 96, 12, bound, start=2)

    def go_on(bound, backend):
        series.resume({"step": 0}, backend)
        known = [batches(96, 24, bound, start=2), batches(40, 8, bound, start=1), batches(10, 5, bound)]
        return [first(1, each)[0][0] for each in (*known, batches(96, 48, bound, start=1))]

    for each in (teacher, begin, mistaken, only_evaluate):
        on_all(1, each)
    assert on_all(1, go_on) == [[48, 8, 0, 48]]


def test_each_ranks_order_is_recorded(tmp_path):
    """Rank 0 is a stage without data, and the others train with seeds of their own."""

    def job(start, backend):
        bound = bind(make_mesh((3, 1), ("model", "dp")), backend)["dp"]
        fmesh.Series(tmp_path).resume({"step": 0}, backend)
        text = message_of(CheckpointError, batches, 10, 2, bound, start=start, seed=0) if start else None
        if backend.rank:
            batches(10, 2, bound, start=start, seed=backend.rank)
        fmesh.Series(tmp_path).save(start + 1, {"step": 1}, backend)
        return text

    bound_run(3, lambda backend: job(0, backend))
    assert all("seed=1 and with size=10" in text for text in bound_run(3, lambda backend: job(1, backend)))
