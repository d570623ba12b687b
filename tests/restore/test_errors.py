"""An error carries its kind, its path in the tree and its ranks as data, the same on every rank."""

import pickle
from datetime import timedelta

import pytest
import torch

import fmesh
from fmesh import BindError, CheckpointDamaged, CheckpointError, CheckpointNotFound, load, make_mesh, restore, save

from compare import damage_last_array, data_files
from harness import bound_run, grid, put, run, same_on_all


def facts(call, *args, **options):
    with pytest.raises(fmesh.FmeshError) as caught:
        call(*args, **options)
    error = pickle.loads(pickle.dumps(caught.value))
    return type(error), error.path, error.ranks


def test_in_a_job(tmp_path):
    def job(backend):
        odd, mesh = backend.rank == 2, make_mesh((3,), ("x",))
        tensor = put(grid(3), mesh, backend, "x")
        found = {
            "refused": facts(save, tmp_path, {"a": {(1, "b"): [object() if odd else 1, tensor]}}, backend),
            "differs": facts(save, tmp_path, {"a": {7: odd}}, backend),
            "lacks": facts(save, tmp_path, {} if odd else {"w": tensor}, backend),
            "not found": facts(restore, tmp_path, backend),
            "bind": facts(fmesh.bind, {} if odd else mesh, backend),
        }
        save(tmp_path, {"model": {"w": tensor}, "step": 1}, backend)
        found["wrong like"] = facts(restore, tmp_path, backend, like={"model": {"w": grid(4 if odd else 3)}, "step": 0})
        found["uncovered"] = facts(restore, tmp_path, backend, like={"model": {"w": tensor}})
        if odd:
            damage_last_array(data_files(tmp_path)[2])
        return found | {"damaged": facts(restore, tmp_path, backend)}

    assert same_on_all(bound_run(3, job)) == {
        "refused": (CheckpointError, ("a", (1, "b"), 0), (2,)),
        "differs": (CheckpointError, ("a", 7), (0, 2)),
        "lacks": (CheckpointError, ("w",), (2,)),
        "not found": (CheckpointNotFound, None, (0, 1, 2)),
        "bind": (BindError, None, (2,)),
        "wrong like": (CheckpointError, ("model", "w"), (2,)),
        "uncovered": (CheckpointError, ("step",), ()),
        "damaged": (CheckpointDamaged, ("model", "w"), (2,)),
    }


def test_absent_ranks(tmp_path):
    def job(rank):
        backend = fmesh.Backend("cpu", timeout=timedelta(seconds=1))
        return rank == 1 or facts(save, tmp_path, 1, backend)

    assert run(3, job)[::2] == [(CheckpointError, None, (1,))] * 2


def test_in_one_process(tmp_path):
    assert facts(load, tmp_path) == (CheckpointNotFound, None, ())
    save(tmp_path, {"a": [grid(2)]})
    assert facts(load, tmp_path, like={"b": torch.empty(2)}) == (CheckpointError, ("b",), ())
    assert facts(fmesh.tree.get, {"a": {}}, ("a", "b")) == (fmesh.TreeError, ("a", "b"), ())
    data_files(tmp_path)[0].unlink()
    assert facts(load, tmp_path) == (CheckpointDamaged, ("a", 0), ())


def test_a_missing_file_is_damage_on_every_rank(tmp_path):
    def job(rank):
        backend = fmesh.Backend("cpu", timeout=timedelta(seconds=2))
        save(tmp_path, {"w": put(grid(2), make_mesh((2,), ("x",)), backend, "x")}, backend)
        if rank:
            data_files(tmp_path)[1].unlink()
        return facts(restore, tmp_path, backend)

    assert same_on_all(run(2, job)) == (CheckpointDamaged, ("w",), (1,))
