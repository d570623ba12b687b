"""Ranks pair their calls by counting them. No call loses its place, and ranks that are out of step go no further."""

import resource
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from fmesh import Backend, BindError, CheckpointError, FmeshError, bind, load, make_mesh, save, save_async
from fmesh._job import connections
from fmesh._job.background import BackgroundQueue
from fmesh._save import background as saving

from harness import bound_run, grid, message_of, put, run, same_on_all


def shards(step, backend):
    return put(grid(2) * 0 + step, make_mesh((2,), ("x",)), backend, "x")


def out_of_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def broken(owner, name, error):
    patch = mock.patch.object(owner, name, side_effect=error)
    patch.start()
    return patch.stop


TROUBLES = {
    "no descriptors": out_of_descriptors,
    "no connection": lambda: broken(connections, "connect", RuntimeError("too many open files")),
    "no memory": lambda: broken(saving, "Snapshot", MemoryError()),
    "no thread": lambda: broken(BackgroundQueue, "start", RuntimeError("can't start new thread")),
    "Ctrl-C": lambda: broken(saving, "Snapshot", KeyboardInterrupt()),
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_save_that_fails_on_one_rank_fails_on_all_and_the_next_is_right(trouble, tmp_path):
    def job(backend):
        tensors, outcomes = [shards(step, backend) for step in range(3)], []
        with Backend("cpu") as fresh:
            for step, tensor in enumerate(tensors):
                mend = TROUBLES[trouble]() if (step, backend.rank) == (0, 1) else lambda: None
                try:
                    outcomes.append(save_async(tmp_path, tensor, fresh, overwrite=True).result())
                except (Exception, KeyboardInterrupt):
                    outcomes.append("failed")
                mend()
                assert step == 0 or load(tmp_path).tolist() == [step, step]
                dist.barrier()
        return outcomes

    assert same_on_all(bound_run(2, job, limit=40)) == ["failed", None, None]


@pytest.mark.parametrize("shown_by", ["verb", "path", "nothing"])
def test_a_latecomer_at_another_call_stops_all_ranks_and_one_that_was_only_late_does_not(shown_by, tmp_path):
    def job(rank):
        with Backend("cpu", timeout=timedelta(seconds=1)) as backend:
            if rank != 2:
                assert "rank 2 did not arrive" in message_of(CheckpointError, save, tmp_path / "1", 1, backend)
            dist.barrier()
            if rank == 2 and shown_by == "verb":
                assert "rank 2 called bind where the others had called save" in message_of(BindError, bind, {}, backend)
            elif rank == 2:
                text = message_of(CheckpointError, save, tmp_path / ("2" if shown_by == "path" else "1"), 1, backend)
                assert ("out of step" if shown_by == "path" else "did not arrive") in text
            dist.barrier()
            if shown_by == "nothing":
                return save(tmp_path / "3", 3, backend)
            texts = [
                message_of(CheckpointError, save, tmp_path / "3", 3, backend),
                message_of(BindError, bind, {}, backend),
            ]
            assert all("out of step" in text and "Make a new Backend" in text for text in texts)
        with Backend("cpu") as backend:
            return save(tmp_path / "3", 3, backend)

    run(3, job)
    assert load(tmp_path / "3") == 3


def test_different_verbs_stop_all_ranks(tmp_path):
    def job(backend):
        message_of(FmeshError, lambda: bind({}, backend) if backend.rank else save(tmp_path, 1, backend))
        return message_of(CheckpointError, save, tmp_path, 1, backend)

    assert "Rank 0 called save; rank 1 called bind" in same_on_all(bound_run(2, job))


def test_a_save_async_that_is_left_out_shows_if_the_path_or_the_tree_holds_the_step(tmp_path):
    def job(backend):
        step = 1 + backend.rank
        in_tree = save_async(tmp_path / "latest", {"step": step}, backend).exception()
        in_path = save_async(tmp_path / f"step-{step}", 0, backend).exception()
        return str(in_tree), str(in_path), message_of(CheckpointError, save, tmp_path / "latest", 0, backend)

    in_tree, in_path, later = same_on_all(bound_run(2, job))
    assert "'step' differs" in in_tree and "different paths" in in_path and "Make a new Backend" in later
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("overwrite", [True, False])
def test_an_extra_save_on_one_rank_never_lets_later_saves_mix_steps(overwrite, tmp_path):
    def job(backend):
        tensors = [shards(step, backend) for step in range(3)]
        calls = [("best", 0, overwrite)] * (backend.rank == 0) + [("latest", step, True) for step in range(3)]
        return [
            message_of(CheckpointError, save, tmp_path / name, tensors[step], backend, overwrite=replace)
            for name, step, replace in calls
        ]

    assert all("Make a new Backend" in text for texts in bound_run(2, job) for text in texts)
    assert not list(tmp_path.iterdir())
