"""A link fails alone: when the other job dies or freezes, and without leaking anything."""

import contextlib
import gc
import itertools
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fmesh
from fmesh import CheckpointError, Link, make_mesh
from fmesh._link import door, talk
from fmesh._link.wire import Wire
from fmesh._transfer.schedule import Limits

from harness import DIED, grid, message_of, put, same_on_all
from jobs import SHORT, run_jobs

MESH = make_mesh((2,), ("x",))


@pytest.fixture(autouse=True)
def several_rounds(monkeypatch):
    monkeypatch.setattr(talk, "LIMITS", Limits(round=64))


def weights(backend, version):
    return {"w": put(grid(16, 4) + version, make_mesh((backend.world_size,), ("x",)), backend, "x")}


def holds(tree, backend, version):
    return tree["w"].to_local().equal(weights(backend, version)["w"].to_local())


def meet(fate, store):
    """A frozen rank's process lives on, with its sockets open, until another job wakes it to end."""
    if dist.get_rank() == 0:  # It hosts its job's store, which the other rank needs until it gets here.
        store.wait(["last rank is doomed"])
    store.set("last rank is doomed", "")
    store.check(["last rank is doomed"])
    if fate == "frozen":
        store.append("frozen", f"{os.getpid()} ")
        store.check(["frozen"])
        os.kill(os.getpid(), signal.SIGSTOP)
    os._exit(0)


def end_the_frozen(store):
    for pid in store.get("frozen").split() if store.check(["frozen"]) else ():
        os.kill(int(pid), signal.SIGKILL)


def in_the_second_round(action):
    post, rounds = Wire._post_on_gloo, itertools.count()
    return mock.patch.object(Wire, "_post_on_gloo", lambda *args: action() if next(rounds) == 1 else post(*args))


@pytest.mark.parametrize("when", ["before", "during", "after"])
@pytest.mark.parametrize("fate", ["killed", pytest.param("frozen", marks=pytest.mark.slow)])
def test_a_learner_outlives_an_engine_and_a_new_one_joins_under_its_name(fate, when, tmp_path):
    timeout = SHORT if fate == "frozen" else 10 * SHORT

    def learner(backend, store):
        other = Link(store, "other", backend)
        store.wait(["ready"])
        link = Link(store, "engine", backend, timeout=timeout)
        link.send(weights(backend, 1))
        if when == "after":
            link.send(weights(backend, 2))
        text = message_of(CheckpointError, link.send, weights(backend, 2))
        assert not link.is_open and "new Link" in message_of(CheckpointError, link.send, {})
        dist.all_reduce(torch.ones(1))
        fmesh.save(tmp_path, weights(backend, 3), backend)
        other.send(weights(backend, 3))
        store.set("lost", "")
        with Link(store, "engine", backend) as link:
            link.send(weights(backend, 4))
        if backend.rank == 0:
            end_the_frozen(store)
        return text

    def engine(backend, store):
        target = weights(backend, 0)
        store.set("ready", "")
        link = Link(store, "engine", backend, timeout=10 * SHORT)
        link.receive_into(target)
        if when != "before":
            with in_the_second_round(lambda: meet(fate, store)) if when == "during" else mock.MagicMock():
                link.receive_into(target)
        meet(fate, store)

    def later(name, version):
        def job(backend, store):
            store.wait(["lost"] if name == "engine" else [])
            with Link(store, name, backend) as link:
                link.receive_into(target := weights(backend, 0))
            return holds(target, backend, version)

        return job

    texts, *rest = run_jobs((2, learner), (2, engine), (1, later("other", 3)), (1, later("engine", 4)), may_die=[1])
    assert ("not answered within 3 s" if fate == "frozen" else "has died") in same_on_all(texts)
    assert rest == [[DIED] * 2, [True], [True]]


@pytest.mark.parametrize("when", ["before", "during"])
def test_all_ranks_of_an_engine_learn_whether_a_learners_death_has_left_them_half_updated(when):
    def engine(backend, store):
        with Link(store, "engine", backend) as link:
            link.receive_into(target := weights(backend, 0))
            with pytest.raises(CheckpointError, match="has died") as caught:
                link.receive_into(target)
        dist.barrier()
        assert link.is_half_updated or holds(target, backend, 1)
        return link.is_half_updated, "half updated" in str(getattr(caught.value, "__notes__", ""))

    def learner(backend, store):
        link = Link(store, "engine", backend)
        link.send(weights(backend, 1))
        if when == "during":  # Only rank 1 dies, so the engine's rank 0 gets all that it wants.
            with in_the_second_round(lambda: os._exit(0)) if backend.rank else mock.MagicMock():
                threading.Timer(3, os._exit, [0]).start()
                link.send(weights(backend, 2))
        os._exit(0)

    assert run_jobs((2, engine), (2, learner), may_die=[1])[0] == [(when == "during",) * 2] * 2


@pytest.mark.parametrize("died", ["waiting", "joined"])
def test_a_name_that_dead_jobs_have_left_behind_is_free(died, monkeypatch):
    monkeypatch.setattr(door, "_SILENCE", 1)

    def dead(backend, store):
        if died == "waiting":
            threading.Timer(0.5, lambda: store.add("dead", 2) and store.check(["dead"]) and os._exit(0)).start()
        Link(store, "engine", backend)
        store.add("dead", 1)
        os._exit(0)

    def alive(verb):
        def job(backend, store):
            while store.add("dead", 0) < 2:
                time.sleep(0.05)
            time.sleep(0.2)
            with Link(store, "engine", backend) as link:
                getattr(link, verb)(tree := weights(backend, verb == "send"))
            store.add("closed", 1)
            while store.add("closed", 0) < 2:
                time.sleep(0.05)
            return holds(tree, backend, 1), store.num_keys()

        return job

    doomed = [(1, dead)] * (1 if died == "waiting" else 2)
    found = run_jobs((1, alive("send")), (1, alive("receive_into")), *doomed, may_die=[2, 3])
    assert found[:2] == [[(True, 2)]] * 2


def test_closing_the_backend_closes_its_links():
    def first(backend, store):
        link = Link(store, "engine", backend)
        backend.close()
        return link.is_open

    def second(backend, store):
        return message_of(CheckpointError, Link(store, "engine", backend).receive_into, {})

    (is_open,), (text,) = run_jobs((1, first), (1, second))
    assert not is_open and "closed its end" in text


@pytest.mark.parametrize("rounds", [5, pytest.param(200, marks=pytest.mark.slow)])
def test_joining_and_leaving_leaks_no_thread_socket_or_key(rounds):
    def side(verb):
        def job(backend, store):
            def counts(name):
                for phase in ("before", "after"):
                    if store.add(f"{phase} {name}", 1) == 3:
                        store.set(f"all {phase} {name}", "")
                    store.wait([f"all {phase} {name}"])
                    if phase == "before":
                        gc.collect()
                        time.sleep(0.5)  # The stores' servers close their ends a moment later.
                        own_keys = dist.distributed_c10d._get_default_store().num_keys()
                        shared = [key for key in store.list_keys() if "fmesh" in key]
                        found = len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), own_keys, shared
                return found

            tree, found = weights(backend, 0), []
            for name, count in [("first", 1), ("last", rounds)]:
                for _ in range(count):
                    with Link(store, "engine", backend) as link:
                        getattr(link, verb)(tree)
                found.append(counts(name))
            return found

        return job

    for before, after in itertools.chain(*run_jobs((2, side("send")), (1, side("receive_into")))):
        assert before == after and not after[3]


@pytest.mark.slow
def test_a_store_that_freezes_before_the_ranks_have_connected_is_an_error(tmp_path):
    def host(backend, store):
        store.set("host", str(os.getpid()))
        time.sleep(100)

    def job(verb):
        def run(backend, store):
            link, pid = Link(store, "engine", backend, timeout=SHORT), int(store.get("host"))
            store.set(f"{verb} {backend.rank}", "")
            if verb == "send" and backend.rank == 0:
                store.wait(["send 1", "receive_into 0", "receive_into 1"])
                time.sleep(0.5)
                os.kill(pid, signal.SIGSTOP)
            text = message_of(CheckpointError, getattr(link, verb), weights(backend, 1))
            fmesh.save(tmp_path / verb, weights(backend, 1), backend)
            (tmp_path / f"{verb}-{backend.rank}.done").touch()
            if len(list(tmp_path.glob("*.done"))) == 4:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return text

        return run

    _, learners, engines = run_jobs((1, host), (2, job("send")), (2, job("receive_into")), may_die=[0])
    assert "new Link" in same_on_all(learners) and "new Link" in same_on_all(engines)
