import collections
import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

import fmesh
from fmesh import Backend, BindError, GroupOptions, bind, make_mesh
from fmesh._binding.calls import team_of

from harness import DIED, bound_run, grid, group_calls, message_of, put, run, same_on_all

SQUARE = make_mesh((2, 2), ("dp", "tp"))


def works(backend):
    return put(grid(4, 2), SQUARE, backend, "dp", "tp").full_tensor().equal(grid(4, 2))


@pytest.mark.parametrize(
    ("odd_one", "shown"),
    [
        (make_mesh((4, 1), ("dp", "tp")), "(dp=4, tp=1)"),
        (make_mesh((2, 2), ("tp", "dp")), "(tp=2, dp=2)"),
        (make_mesh((2, 2), ("dp", "tp"), ranks=[3, 2, 1, 0]), "(dp=2, tp=2, ranks=[3, 2, 1, 0])"),
        ({}, "no mesh"),
    ],
)
def test_a_disagreement_is_one_error_on_every_rank_and_the_next_bind_works(odd_one, shown):
    def job(backend):
        with group_calls() as calls:
            message = message_of(BindError, bind, odd_one if backend.rank == 3 else SQUARE, backend)
        assert not calls
        assert works(backend)
        return message

    assert same_on_all(bound_run(4, job)) == (
        f"every rank in a mesh must bind it. Ranks 0-2 asked for (dp=2, tp=2); rank 3 asked for {shown}."
    )


def test_other_things_that_ranks_must_agree_on():
    def job(backend):
        odd = backend.rank == 1
        messages = [message_of(BindError, put, grid(6 if odd else 4), SQUARE, backend, "dp")]
        messages.append(message_of(BindError, lambda: bind(SQUARE, backend) if odd else works(backend)))
        with Backend("cpu", options={"tp": GroupOptions(dedicated=odd)}) as other:
            messages.append(message_of(BindError, bind, SQUARE, other))
        with mock.patch("fmesh._binding.pool.__version__", "9.9" if odd else "9.8"), Backend("cpu") as other:
            messages.append(message_of(BindError, bind, SQUARE, other))
        return messages

    shapes, calls, options, versions = same_on_all(bound_run(4, job))
    assert "ranks 0, 2-3 put a torch.float32 tensor of shape (4,) as P('dp'), and rank 1 did not" in shapes
    assert "Ranks 0, 2-3 called device_put; rank 1 called bind" in calls
    assert "same arguments" in options and "rank 1 made" in options
    assert "same fmesh" in versions and "rank 1 made fmesh 9.9's Backend" in versions


def test_one_ranks_own_mistake_does_not_leave_the_others_waiting():
    def job(backend):
        cyclic = []
        cyclic.append(cyclic)
        if backend.rank == 2:
            return message_of(fmesh.TreeError, bind, cyclic, backend)
        return message_of(BindError, bind, SQUARE, backend)

    messages = bound_run(4, job)
    assert messages[0] == f"bind failed on rank 2: {messages[2]}"


@pytest.mark.parametrize("slow", [0, 2])
def test_a_late_rank_gets_the_same_error_and_the_next_bind_works(slow):
    def job(rank):
        with Backend("cpu", timeout=timedelta(seconds=2)) as backend:
            if rank == slow:
                dist.barrier()  # The others enter this only once they have given up.
            message = message_of(BindError, bind, SQUARE, backend)
            if rank != slow:
                dist.barrier()
            dist.barrier()
            assert works(backend)
            return message

    assert f"but rank {slow} did not arrive within 2 s" in same_on_all(run(4, job))


def test_ranks_that_never_arrive_are_named():
    def job(rank):
        dist.barrier()  # Making the Backend has the short timeout too.
        backend = Backend("cpu", timeout=timedelta(seconds=2))
        dist.barrier()
        return None if rank in (1, 2) else message_of(BindError, bind, SQUARE, backend)

    messages = run(4, job)
    assert "ranks 1-2 did not arrive" in same_on_all([messages[0], messages[3]])


def test_losing_the_store_is_an_error():
    def job(backend):
        dist.barrier()
        if backend.rank == 0:
            time.sleep(0.3)
            os._exit(1)
        return [message_of(BindError, bind, make_mesh((2,), ("x",)), backend) for _ in range(3)]

    first, texts = bound_run(2, job, may_die=[0])
    assert first == DIED and all("lost the job's store" in text and "likely ended" in text for text in texts)
    assert "nothing listens at 127.0.0.1" in texts[-1]  # A new connection is not retried until the timeout.


def test_a_group_that_cannot_be_made_fails_on_every_rank():
    def job(backend):
        mesh = make_mesh((2, 1), ("x", "y"))
        if backend.rank == 1:
            mock.patch.object(dist.distributed_c10d, "_new_process_group_helper", side_effect=OSError("no")).start()
        return [message_of(BindError, bind, mesh, backend) for _ in range(2)]

    first, second = same_on_all(bound_run(2, job))
    assert "failed on rank 1: OSError: no" in first and "Make a new Backend" in second


def test_stages_bind_different_trees_and_meshes():
    mesh = make_mesh((2, 2), ("pp", "dp"))

    def job(backend):
        stage = backend.rank // 2
        bind({"only stage 0": mesh["dp"]} if stage == 0 else [], backend)
        own = mesh.select("pp", stage) if stage else mesh["dp"]
        assert put(grid(4) + stage, own, backend, "dp").full_tensor().equal(grid(4) + stage)
        with group_calls() as calls:
            assert put(grid(4) + stage, mesh["dp"], backend, "dp").full_tensor().equal(grid(4) + stage)
        assert not calls

    bound_run(4, job)


def test_agreeing_costs_the_same_store_calls_in_any_world_and_leaves_no_keys():
    def job(backend):
        counts = collections.Counter()

        class Counting:
            def __init__(self, store):
                self.store = store

            def __getattr__(self, name):
                counts[name] += 1
                return getattr(self.store, name)

        mesh, store = make_mesh((backend.world_size // 2, 2), ("dp", "tp")), dist.distributed_c10d._get_default_store()
        bind(mesh, backend)
        keys = store.num_keys()
        dist.barrier()
        (connection,) = backend._sequence.peers._connections._idle
        connection.client.store = Counting(connection.client.store)
        bind(mesh, backend)
        assert backend.rank or store.num_keys() == keys
        del counts["delete_key"], counts["set_timeout"]  # The first is rank 0's, and the second is local.
        return counts.total()

    # Three for the step, and one to leave. A few more fall to rank 0 and to whichever ranks come and leave last.
    totals = {world_size: sum(bound_run(world_size, job)) for world_size in (2, 4, 8)}
    assert totals[4] - totals[2] == 2 * 4
    assert totals[8] - totals[4] == 4 * 4


def test_messages_longer_than_a_store_request():
    def job(backend):
        text = str(backend.rank % 2) * (9 << 20)
        decision = team_of(backend).begin("test").step(lambda: text, lambda votes: [[list(r), m] for r, m in votes])
        assert decision == [[[0, 2], "0" * (9 << 20)], [[1, 3], "1" * (9 << 20)]]

    bound_run(4, job)


def test_a_file_store_serves_too(tmp_path):
    def job(rank):
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=4)
        with Backend("cpu", timeout=timedelta(seconds=3)) as backend:
            dist.barrier()
            assert works(backend)
            return rank == 3 or message_of(BindError, bind, SQUARE, backend)

    assert "rank 3 did not arrive" in same_on_all(run(4, job, backend=None)[:3])


def test_a_timeout_tells_of_the_failure_that_the_others_were_stuck_on():
    def job(rank):
        backend = Backend("cpu", timeout=timedelta(seconds=1))
        trouble = OSError("too many open files") if rank else lambda *args, **options: time.sleep(2) or 1 / 0
        mock.patch.object(dist.distributed_c10d, "_new_process_group_helper", side_effect=trouble).start()
        return message_of(BindError, bind, make_mesh((2,), ("x",), ranks=[1, 0]), backend)

    assert "it failed on rank 1: OSError: too many open files" in same_on_all(run(2, job))
