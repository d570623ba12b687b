"""Checkpoint calls over a BoundMesh."""

import torch.distributed as dist

import fmesh
from fmesh import CheckpointError, NamedSharding, P, PerRank, bind, load, make_mesh, restore, restore_into, save

from compare import assert_same
from harness import bound_run, grid, group_calls, message_of, put
from models import MLP, parallel, weights

WORLD = make_mesh((2, 2), ("role", "dp"), ranks=[2, 0, 3, 1])
HALVES = [WORLD.select("role", index) for index in range(2)]


def own_half(backend):
    number = WORLD.coordinate(backend.rank)["role"]
    return number, bind(HALVES, backend)[number]


def test_each_half_saves_and_restores_its_own_model_at_its_own_pace(tmp_path):
    def job(backend):
        number, half = own_half(backend)
        series = fmesh.Series(tmp_path / str(number), keep=fmesh.Keep(last=1))

        def make(seed):
            return {"model": parallel(MLP(seed), half.device_mesh), "rank": PerRank(backend.rank * bool(seed))}

        with group_calls() as calls:
            for step in range(1 + 2 * number):
                series.save_async(step, make(number + 1), half)
            restore_into(path := series.latest(half).path, run := make(0), half)
            assert restore(path, half)["rank"].value == run["rank"].value == backend.rank
        assert_same(weights(run["model"]), weights(MLP(number + 1)))
        assert not calls
        save(tmp_path / "all", number, backend, on_mismatch="first")
        other = fmesh.Series(tmp_path / str(1 - number)).latest(half).path
        restore_into(other, run, half)
        assert_same(weights(run["model"]), weights(MLP(2 - number)))
        assert run["rank"].value == backend.rank ^ 1
        assert "Pass like=" in message_of(CheckpointError, restore, other, half)

    bound_run(4, job)
    assert (
        load(tmp_path / "1" / "step-2")["rank"] == (1, 3) and load(tmp_path / "1" / "step-2", rank=3)["rank"].value == 3
    )
    assert "saved by ranks 1, 3" in message_of(CheckpointError, load, tmp_path / "1" / "step-2", rank=0)


def test_what_a_part_may_not_do(tmp_path):
    def job(backend):
        number, half = own_half(backend)
        world, path = bind(WORLD, backend), tmp_path / f"half {number}"
        assert "select(axis, index)" in message_of(CheckpointError, save, path, 1, world["dp"])
        assert "is outside it" in message_of(CheckpointError, save, path, 1, bind(HALVES, backend)[1 - number])
        across, within = (put(grid(4), WORLD[axis], backend, axis) for axis in ("role", "dp"))
        assert "must lie within them" in message_of(CheckpointError, save, path, across, half)
        save(path, within, half)
        assert restore(path, half).full_tensor().equal(grid(4))
        assert "must lie within them" in message_of(CheckpointError, restore, path, half, like=across)
        unbound = NamedSharding(make_mesh((2,), ("x",), ranks=HALVES[number].universe.ranks[::-1]), P("x"))
        assert "makes no groups" in message_of(CheckpointError, restore, path, half, like=unbound)
        save(path, number, half, overwrite=True)
        fmesh.Series(tmp_path / f"series {number}").save(1, number, half)
        dist.barrier()
        text = message_of(CheckpointError, save, tmp_path / f"half {1 - number}", 9, half, overwrite=True)
        assert "may not replace what another saved" in text
        assert "may not replace" in message_of(
            CheckpointError, fmesh.Series(tmp_path / f"series {1 - number}").save, 2, 9, half
        )

    def next_job(backend):
        number, half = own_half(backend)
        save(tmp_path / f"half {1 - number}", 9, half, overwrite=True)

    bound_run(4, job)
    assert [load(tmp_path / f"half {number}") for number in range(2)] == [0, 1]
    bound_run(4, next_job)
    assert load(tmp_path / "half 0") == 9
