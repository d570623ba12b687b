"""A Trigger on real ranks, with real signals and with clocks that each rank sets for itself."""

import multiprocessing
import os
import signal
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fmesh
from fmesh import BindError, Trigger
from fmesh._formats.native import data_file
from fmesh._job import channel
from fmesh._job.exchange import StorePeers
from fmesh._mesh.rank_order import first_ranks
from fmesh._training import trigger as module

from harness import DIED, alone, bound_run, message_of, run, same_on_all, start_fake

TERM = [signal.SIGTERM]


def due_steps(trigger, count, before=lambda step: None):
    """The steps at which it is due, each with whether it is stopping then."""
    return [(step, trigger.stopping) for step in range(1, count + 1) if before(step) or trigger.is_due(step)]


@pytest.mark.parametrize("ranks", [1, 4])
def test_steps_clocks_and_signals_of_any_one_rank_are_due_alike_on_all(ranks):
    def job(backend):
        found, clock = [], [1e6 * backend.rank]
        with mock.patch.object(module, "monotonic", lambda: clock[0]), mock.patch.object(channel, "_FAN_OUT", 2):
            for odd in range(ranks):

                def tick(step, odd=odd):
                    clock[0] += 25 if backend.rank == odd else 1
                    if step == 12 and backend.rank == odd:
                        os.kill(os.getpid(), signal.SIGTERM)

                with Trigger(backend, steps=7, time=timedelta(seconds=100), signals=TERM) as trigger:
                    found.append(due_steps(trigger, 20, tick))
        return same_on_all(found)

    # The fast clock needs four steps, and is heard one later. Whatever is due sets the clocks back.
    expected = [(5, False), (7, False), (12, False), (13, True), (14, True), (19, True)]
    assert same_on_all(bound_run(ranks, job)) == expected


def test_a_step_uses_neither_the_store_nor_a_group_of_torchs():
    def job(backend):
        with (
            Trigger(backend, steps=2, signals=TERM) as trigger,
            mock.patch.object(StorePeers, "exchange", side_effect=AssertionError),
        ):
            store, before = dist.distributed_c10d._get_default_store(), dist.get_pg_count()
            dist.barrier()
            keys = store.num_keys()
            assert due_steps(trigger, 50) == [(step, False) for step in range(2, 51, 2)]
            assert store.num_keys() <= keys and dist.get_pg_count() == before
            dist.barrier()

    bound_run(3, job)


def test_handlers_are_put_back_after_the_last_save_and_a_late_signal_is_not_lost(tmp_path):
    def job(backend):
        heard, write = [], data_file.write
        signal.signal(signal.SIGTERM, own := lambda *args: heard.append(args))

        def slow_write(*args):
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.2)
            return write(*args)

        with mock.patch.object(data_file, "write", slow_write), Trigger(backend, signals=TERM) as trigger:
            assert not trigger.is_due(1)
            saved = fmesh.Series(tmp_path).save_async(1, {"w": torch.ones(2)}, backend)
        assert saved.done() and trigger.stopping and not heard and signal.getsignal(signal.SIGTERM) is own
        assert "is closed" in message_of(BindError, trigger.is_due, 2)
        with pytest.raises(KeyError), Trigger(backend, signals=TERM):
            raise KeyError
        assert signal.getsignal(signal.SIGTERM) is own
        assert "fmesh-trigger" not in [thread.name for thread in threading.enumerate()]

    bound_run(2, job)


def test_two_triggers_both_hear_a_signal_and_close_in_any_order():
    def job():
        backend = fmesh.Backend("cpu")
        triggers = [Trigger(backend, signals=TERM) for _ in range(2)]
        signal.raise_signal(signal.SIGTERM)
        assert [due_steps(each, 2) for each in triggers] == [[(2, True)]] * 2
        triggers[0].close()
        signal.raise_signal(signal.SIGTERM)
        triggers[1].close()
        return signal.getsignal(signal.SIGTERM)

    assert alone(job) == signal.SIG_DFL


def test_a_part_of_a_job_agrees_alone():
    def job(backend):
        part = fmesh.bind(fmesh.make_mesh((2,), ("dp",), ranks=[2, 1]), backend)
        if part.coordinate is not None:
            with Trigger(part, signals=[signal.SIGUSR1]) as trigger:
                if backend.rank == 2:
                    signal.raise_signal(signal.SIGUSR1)
                return due_steps(trigger, 3)

    assert bound_run(3, job) == [None, [(2, True)], [(2, True)]]


def test_ranks_that_are_out_of_step_all_get_an_error():
    def job(backend):
        def loop(count, offset):
            with Trigger(backend, steps=2) as trigger:
                for step in range(count):
                    trigger.is_due(step + offset)

        return message_of(BindError, loop, 3, backend.rank), message_of(BindError, loop, 3 + backend.rank, 0)

    for shifted, longer in bound_run(2, job):
        assert "one passed 1 where another passed 0" in shifted
        assert "one passed 3 where another closed its Trigger" in longer


@pytest.mark.parametrize("fate", ["dies", "raises", "freezes"])
def test_a_lost_rank_is_an_error_on_the_others(fate):
    def job(rank):
        backend = fmesh.Backend("cpu", timeout=timedelta(seconds=2 if fate == "freezes" else 40))

        def meet_fate(step):
            if step == 3 and rank == 1:
                {"dies": lambda: os._exit(0), "raises": lambda: 1 / 0, "freezes": lambda: time.sleep(3)}[fate]()

        try:
            with Trigger(backend, steps=2) as trigger:
                due_steps(trigger, 10, meet_fate)
        except (BindError, ZeroDivisionError) as error:
            return str(error)

    found = run(3, job, may_die=[1], limit=30)
    assert all("every rank must call is_due" in found[rank] for rank in (0, 2))
    assert fate == "freezes" or "rank 1" in found[0]
    assert (found[1] == DIED) == (fate == "dies")


def test_mistakes_are_refused_on_all_ranks_and_leave_the_handlers_alone():
    def job(backend):
        assert "never be due" in message_of(BindError, Trigger, backend)
        assert "must be positive" in message_of(BindError, Trigger, backend, steps=0)
        assert "must be a timedelta" in message_of(TypeError, Trigger, backend, time=30)
        assert "a list such as" in message_of(TypeError, Trigger, backend, signals=signal.SIGTERM)
        assert "can catch" in message_of(BindError, Trigger, backend, signals=[signal.SIGKILL])
        text = message_of(BindError, Trigger, backend, steps=1 + backend.rank, signals=TERM)
        assert "rank 0 passed steps=1" in text and "rank 1 passed steps=2" in text
        texts = []
        thread = threading.Thread(target=lambda: texts.append(message_of(BindError, Trigger, backend, signals=TERM)))
        thread.start()
        thread.join()
        assert "main thread" in texts[0] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    bound_run(2, job)


def test_a_loaders_workers_outlive_a_signal_to_the_whole_group_but_other_children_do_not():
    def job():
        os.setpgid(0, 0)
        with fmesh.Backend("cpu") as backend, Trigger(backend, signals=TERM) as trigger:
            fork = multiprocessing.get_context("fork")
            loader = torch.utils.data.DataLoader(range(30), num_workers=1, multiprocessing_context=fork)
            samples, started = iter(loader), fork.Event()
            other = fork.Process(target=lambda: started.set() or time.sleep(60))
            other.start()
            assert next(samples) == 0 and started.wait(30)
            if not (sender := os.fork()):
                os.killpg(0, signal.SIGTERM)
                os._exit(0)
            os.waitpid(sender, 0)
            other.join(30)
            assert other.exitcode == -signal.SIGTERM and due_steps(trigger, 2) == [(2, True)]
            assert [int(next(samples)) for _ in range(10)] == list(range(1, 11))
            (worker,) = samples._workers
            worker.terminate()
            worker.join(30)
            return worker.exitcode

    assert alone(job) == 0


def test_the_fake_backend_needs_no_other_rank():
    def job():
        start_fake(8)
        with fmesh.Backend("cpu") as backend, Trigger(backend, steps=2) as trigger:
            return due_steps(trigger, 4)

    assert alone(job) == [(2, False), (4, False)]


def test_the_tree_of_a_large_job_is_shallow_and_has_every_rank_once():
    ranks = first_ranks(16_384)
    tree = [channel.neighbours_of(rank, ranks) for rank in range(len(ranks))]
    assert all(tree[child].parents == [rank] for rank, each in enumerate(tree) for child in each.children)
    levels = [[0]]
    while below := [child for rank in levels[-1] for child in tree[rank].children]:
        levels.append(below)
    assert len(levels) == 6 and sum(map(len, levels)) == len(ranks)
