import gc
import queue
import threading
import time
import weakref
from unittest import mock

import numpy as np
import torch.distributed as dist

import fmesh
from fmesh import CheckpointError, PerRank, bind, load, make_mesh, restore, save_async
from fmesh._checkpoint.formats.native import writer

from compare import assert_same
from harness import alone, bound_run, grid, run_python, same_on_all
from models import MLP, parallel, train


def held_back():
    """Keeps this process's saves from writing until the event is set."""
    event, write = threading.Event(), writer.write
    mock.patch.object(writer, "write", lambda *args: event.wait(30) and write(*args)).start()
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


def test_it_does_not_wait_for_other_ranks(tmp_path):
    def job(backend):
        if backend.rank:
            dist.barrier()
        future = save_async(tmp_path, 1, backend)
        if not backend.rank:
            dist.barrier()
        return future.result()

    assert bound_run(2, job) == [None, None] and load(tmp_path) == 1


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


def test_a_script_that_ends_at_once_still_saves(tmp_path):
    run_python("-c", f"import fmesh, torch; fmesh.save_async({str(tmp_path)!r}, torch.ones(1 << 22))")
    assert load(tmp_path).sum() == 1 << 22


def test_the_copy_is_freed_as_soon_as_it_is_written(tmp_path):
    def job():
        gc.disable()
        copies, write = [], writer.write

        def watched(storage, generation, rank, items, *rest):
            copies.extend(weakref.ref(item.data) for item in items)
            return write(storage, generation, rank, items, *rest)

        writer.write = watched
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
