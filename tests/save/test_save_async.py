import gc
import itertools
import queue
import sys
import threading
import time
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import fmesh
from fmesh import CheckpointError, PerRank, bind, load, make_mesh, restore, save_async
from fmesh._formats.native import data_file
from fmesh._job import connections
from fmesh._tensors import staging

from compare import assert_same
from harness import alone, bound_run, grid, put, run, run_python, same_on_all
from models import MLP, parallel, train


def held_back():
    """Keeps this process's saves from writing until the event is set."""
    event, write = threading.Event(), data_file.write
    mock.patch.object(data_file, "write", lambda *args: event.wait(30) and write(*args)).start()
    return event


def test_training_goes_on_while_the_copy_is_written(tmp_path):
    def job(backend):
        model = parallel(MLP(), bind(make_mesh((2,), ("dp",)), backend).device_mesh)
        history, array, own, release = [1], np.zeros(2), grid(2) + backend.rank, held_back()
        future = save_async(tmp_path, [model.state_dict(), history, array, PerRank(own)], backend)
        train(model, part=(backend.rank, 2))
        bind(make_mesh((2,), ("other",), ranks=[1, 0]), backend)
        history.append(2)
        array += 1
        own += 1
        assert not future.done() and not future.cancel()
        release.set()
        assert future.result() is None

    bound_run(2, job)
    assert_same(load(tmp_path), [MLP().state_dict(), [1], np.zeros(2), (grid(2), grid(2) + 1)])


def test_a_series_does_not_wait_for_other_ranks(tmp_path):
    def job(backend):
        if backend.rank:
            dist.barrier()
        future = fmesh.Series(tmp_path).save_async(1, 1, backend)
        if not backend.rank:
            dist.barrier()
        return future.result()

    assert bound_run(2, job) == [None, None] and load(tmp_path / "step-1") == 1


def test_errors_arrive_through_the_future_on_every_rank(tmp_path):
    def job(backend):
        error = save_async(tmp_path, {"x": object() if backend.rank else 1}, backend).exception()
        return type(error), str(error)

    kind, text = same_on_all(bound_run(2, job))
    assert kind is CheckpointError and "rank 1: cannot save 'x'" in text


def test_calls_take_effect_in_order_and_close_waits(tmp_path):
    def job(backend):
        for step in range(3):
            save_async(tmp_path, [step, grid(2)], backend, overwrite=True)
        assert restore(tmp_path, backend)[0] == 2
        with fmesh.Backend("cpu") as second:
            threading.Timer(0.3, held_back().set).start()
            future = save_async(tmp_path, [3, grid(2)], second, overwrite=True)
        return future.done()

    assert bound_run(2, job) == [True, True] and load(tmp_path)[0] == 3


def test_one_process_needs_no_backend(tmp_path):
    def job():
        threading.Timer(0.3, held_back().set).start()
        save_async(tmp_path, grid(2))
        return load(tmp_path).tolist()

    assert alone(job) == [0, 1]


@pytest.mark.slow
def test_a_script_that_ends_at_once_still_saves(tmp_path):
    run_python("-c", f"import fmesh, torch; fmesh.save_async({str(tmp_path)!r}, torch.ones(1 << 22))")
    assert load(tmp_path).sum() == 1 << 22


def test_the_copy_is_freed_as_soon_as_it_is_written(tmp_path):
    def job():
        gc.disable()
        copies, write = [], data_file.write

        def watched(storage, generation, rank, items, *rest):
            copies.extend(weakref.ref(item.data) for item in items)
            return write(storage, generation, rank, items, *rest)

        data_file.write = watched
        future = save_async(tmp_path, {"w": grid(2), "own": PerRank(grid(3))})
        return future.result(), [copy() for copy in copies]

    assert alone(job) == (None, [None, None])


def test_a_callback_may_read_the_checkpoint(tmp_path):
    def job():
        release, found = held_back(), queue.Queue()
        future = save_async(tmp_path / "a", [7, grid(1)])
        future.add_done_callback(lambda _: found.put(fmesh.metadata(tmp_path / "a")[0]))
        save_async(tmp_path / "b", grid(1))
        release.set()
        return found.get(timeout=20), load(tmp_path / "b").tolist()

    assert alone(job) == (7, [0])


def test_an_older_save_never_replaces_a_newer_one_whatever_their_backends(tmp_path):
    def job(backend):
        for later in (fmesh.save, save_async):
            backend._background.start([], lambda: time.sleep(0.3))
            older = save_async(tmp_path, 1, backend, overwrite=True)
            later(tmp_path, 2, overwrite=True)
            older.result()
            assert load(tmp_path) == 2

    bound_run(1, job)


def written_from(addresses):
    write = data_file.write

    def watched(storage, generation, rank, items, *rest):
        addresses.append(items[0].data.data_ptr())
        return write(storage, generation, rank, items, *rest)

    mock.patch.object(data_file, "write", watched).start()


def test_a_backend_reuses_two_sets_of_buffers_and_frees_them(tmp_path):
    def job(rank):
        made, addresses, init = [], [], staging.BufferSet.__init__
        staging.BufferSet.__init__ = lambda self, *a, **k: made.append(weakref.ref(self)) or init(self, *a, **k)
        gc.disable()
        written_from(addresses)
        with fmesh.Backend("cpu") as backend:
            for step in range(3):
                with torch.inference_mode(step == 0):
                    save_async(tmp_path / "a", [grid(300, 1000) + step, grid(3, 2).T], backend, overwrite=True).result()
            assert len(made) == 1 and len(set(addresses)) == 1 and load(tmp_path / "a")[0].equal(grid(300, 1000) + 2)
            release, weight = held_back(), grid(1000)
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                futures = [save_async(tmp_path / str(n), weight.add_(1), backend) for n in range(8)]
                release.set()
                assert [future.result() for future in futures] == [None] * 8
            assert len(warned) == 6 and "2 earlier calls of save_async have not finished" in str(warned[0].message)
            assert all(load(tmp_path / str(n)).equal(grid(1000) + n + 1) for n in range(8))
            assert save_async(tmp_path / "0", grid(5), backend).exception()
            assert sum(each() is not None for each in made) == 2
        save_async(tmp_path / f"own {rank}", grid(5)).result()
        assert not any(each() for each in made)

    run(1, job)


def test_background_saves_share_one_connection(tmp_path):
    def job(backend):
        with mock.patch.object(connections, "connect", wraps=connections.connect) as connect, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for future in [fmesh.Series(tmp_path / str(n)).save_async(1, n, backend) for n in range(8)]:
                future.result()
            in_series = connect.call_count
            for future in [save_async(tmp_path / f"plain {n}", n, backend) for n in range(8)]:
                future.result()
        assert connect.call_count <= 2  # The second is for the caller, who waits for the other ranks meanwhile.
        return in_series

    assert bound_run(2, job) == [1, 1]


@pytest.mark.parametrize("on_mismatch", ["error", "first"])
def test_replicas_that_a_rank_neither_writes_nor_compares_are_not_copied(on_mismatch, tmp_path):
    mesh, whole = make_mesh((2, 2), ("dp", "tp"), ranks=[2, 0, 3, 1]), {f"w{n}": grid(1 << 18) + n for n in range(6)}
    whole |= {"tied": whole["w0"], "small": grid(4), "outside": grid(1 << 18)}

    def job(backend):
        state = {name: put(tensor, mesh, backend, "tp") for name, tensor in whole.items()}
        state |= {"tied": state["w0"], "outside": put(whole["outside"], mesh.select("dp", 0), backend, "tp")}
        with mock.patch.object(staging.BufferSet, "copy", autospec=True, side_effect=staging.BufferSet.copy) as copy:
            save_async(tmp_path, state, backend, on_mismatch=on_mismatch).result()
        return sum(tensor.nbytes for tensor in copy.call_args.args[1])

    # Seven arrays of 1 MiB, and the tied one again if its two names fall to different replicas.
    assert sum(bound_run(4, job)) >> 20 in (7, 8)
    assert all(tensor.equal(whole[name]) for name, tensor in load(tmp_path).items())


def test_a_set_of_buffers_is_never_lent_twice_whatever_line_another_borrower_comes_at():
    for line in range(12):
        pool, tensors, lent, lines = staging.BufferPool(2), [grid(4)], [], itertools.count()
        pool.take_back(pool.lend(tensors))

        def trace(frame, event, argument, pool=pool, tensors=tensors, lent=lent, lines=lines, line=line):
            if event == "line" and next(lines) == line:
                lent.append(pool.lend(tensors))
            return trace

        sys.settrace(trace)
        try:
            lent.append(pool.lend(tensors))
        finally:
            sys.settrace(None)
        assert len(set(lent)) == len(lent)
