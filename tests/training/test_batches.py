"""`batches`, against the rules that each epoch is a permutation and that no mesh changes the global batches."""

import collections
import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import fmesh
from fmesh import BindError, LayoutError, batches, bind, make_mesh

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
