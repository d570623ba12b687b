"""A repeated save reuses the leader's plan, and only while the tree is what that plan was made from."""

from unittest import mock

import torch

import fmesh
from fmesh import CheckpointError, PerRank, make_mesh
from fmesh._outline import document
from fmesh._save import duties

from compare import assert_same
from harness import bound_run, grid, message_of, put

MESH, REVERSED = make_mesh((2,), ("x",)), make_mesh((2,), ("x",), ranks=[1, 0])


def test_each_change_between_saves_is_saved_and_only_one_of_structure_is_planned(tmp_path):
    def job(backend):
        planning = mock.patch.object(duties, "MergedTree", wraps=duties.MergedTree).start()
        tree = {"w": put(grid(4, 2), MESH, backend, "x"), "a": grid(3), "b": grid(3) + 1, "step": 0}
        tree |= {f"own {backend.rank}": grid(2), "rng": PerRank(backend.rank)}
        changes = {
            "nothing": lambda: None,
            "values": lambda: tree.update(step="one", a=tree["a"].add_(5), rng=PerRank([backend.rank])),
            "memory": lambda: tree["b"].set_(grid(6)[::2]),
            "shape": lambda: tree.update(a=grid(1, 3)),
            "dtype": lambda: tree.update(a=grid(1, 3).int()),
            "key": lambda: tree.update(c=tree.pop("b")),
            "tie": lambda: tree.update(a=tree["c"]),
            "no tie": lambda: tree.update(a=tree["c"].clone()),
            "mesh": lambda: tree.update(w=put(grid(4, 2), REVERSED, backend, "x")),
            "one rank's shape": lambda: tree.update({"own 1": grid(5)} if backend.rank else {}),
        }
        fmesh.save(tmp_path, tree, backend)
        planned = []
        for name, change in changes.items():
            change()
            planning.reset_mock()
            fmesh.save(tmp_path, tree, backend, overwrite=True)
            planned += [name] * planning.call_count
            found = fmesh.restore(tmp_path, backend)
            assert (found["a"] is found["c"]) == (name == "tie") if "c" in found else found["a"] is not found["b"]
            assert found["rng"].value == tree["rng"].value
            assert_same(*({key: each[key] for key in tree if key != "rng"} for each in (found, tree)))
        tree["a"] += backend.rank
        assert "differ" in message_of(CheckpointError, fmesh.save, tmp_path, tree, backend, overwrite=True)
        fmesh.save(tmp_path, tree, backend, overwrite=True, on_mismatch="first")
        with mock.patch.object(document, "decode", side_effect=AssertionError):
            fmesh.save(tmp_path, tree, backend, overwrite=True, on_mismatch="first")
        assert torch.equal(fmesh.load(tmp_path)["a"], tree["a"] - backend.rank)
        return planned

    assert bound_run(2, job) == [["shape", "dtype", "key", "tie", "no tie", "mesh", "one rank's shape"], []]
