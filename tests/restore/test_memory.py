"""Peak memory, read from the kernel in a process of its own."""

import gc
import os
import re
import sys
import weakref
from pathlib import Path

import pytest
import torch

import fmesh
from fmesh import NamedSharding, P, make_mesh, restore, save
from fmesh._cli import main
from fmesh._formats import streaming

from harness import alone, bound_run, put

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SHARD, COUNT, BUFFERS = 40, 4, 16  # In MiB, and large enough that malloc returns each shard to the kernel.


def extra_mib(call):
    def read(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    call()
    return read("VmHWM") - before


@pytest.mark.slow
def test_beyond_its_result_a_call_needs_at_most_one_shard(tmp_path):
    def job(backend):
        mesh = make_mesh((2,), ("x",))
        whole = torch.ones(SHARD * 128, 4096)
        rows, columns = ([put(whole, mesh, backend, *spec) for _ in range(COUNT)] for spec in (["x"], [None, "x"]))
        save(tmp_path / "warm", put(whole[:2], mesh, backend, None, "x"), backend)
        restore(tmp_path / "warm", backend, like=NamedSharding(mesh, P("x")))
        transposed = [tensor.T for tensor in columns]
        return {
            "save": extra_mib(lambda: save(tmp_path / "a", rows, backend)),
            "staged": extra_mib(lambda: save(tmp_path / "b", transposed, backend)) - SHARD,
            "async": extra_mib(lambda: fmesh.save_async(tmp_path / "c", rows, backend).result()) - COUNT * SHARD,
            "restore": extra_mib(lambda: restore(tmp_path / "a", backend, like=columns)) - COUNT * SHARD,
            "donate": extra_mib(lambda: restore(tmp_path / "a", backend, like=columns, donate=True)),
            "export": extra_mib(lambda: fmesh.export(tmp_path / "a", tmp_path / f"out{backend.rank}")) - 2 * SHARD,
        }

    for extra in bound_run(2, job):
        assert all(-BUFFERS < mib < BUFFERS for mib in extra.values()), extra


@pytest.mark.slow
def test_a_copy_a_diff_and_a_look_for_nans_need_less_than_one_large_tensor(tmp_path):
    def job():
        save(tmp_path / "warm", {"w": torch.ones(2)})
        fmesh.copy(tmp_path / "warm", tmp_path / "warm copy", format="torch")
        save(tmp_path / "a", {"w": torch.ones(200 * 64, 4096)})  # 200 MiB
        commands = [["copy", "a", "b"], ["copy", "a", "c", "--format=torch"], ["copy", "c", "d"]]
        commands += [["diff", "c", "d"], ["verify", "--finite", "b"]]
        os.chdir(tmp_path)
        codes = []
        streaming.SLAB = 2 << 20  # malloc keeps several freed slabs, which must not pass for the tensor.
        return codes, [extra_mib(lambda each=each: codes.append(main(each))) for each in commands]

    codes, extra = alone(job)
    assert codes == [0] * 5 and max(extra) < 100, extra


def test_no_call_keeps_tensors_alive_until_the_next_garbage_collection(tmp_path):
    def job(backend):
        calls = {
            "flatten": lambda state: fmesh.tree.unflatten(*fmesh.tree.flatten(state)[::-1]),
            "paths": fmesh.tree.to_flat,
            "map": lambda state: fmesh.tree.map(lambda leaf: leaf, state),
            "set": lambda state: fmesh.tree.set({}, ["all"], state),
            "bind": lambda state: fmesh.bind(fmesh.unbind(state), backend),
            "describe": lambda state: fmesh.describe(state) and state,
            "save": lambda state: save(tmp_path, state, backend) or state,
            "restore": lambda state: restore(tmp_path, backend, like=state, skip=["plain"]),
            "donate": lambda state: restore(tmp_path, backend, like=state, donate=True),
            "load": lambda state: fmesh.load(tmp_path),
        }
        gc.disable()
        for name, call in calls.items():
            state = {"w": put(torch.ones(2), make_mesh((1,), ("x",)), backend, "x"), "plain": torch.ones(2)}
            state["own"] = fmesh.PerRank(torch.ones(1))
            leaves = fmesh.tree.flatten([state, call(state)])[0]
            watched = [weakref.ref(leaf) for leaf in [*leaves, state["own"].value] if torch.is_tensor(leaf)]
            del state, leaves
            assert len(watched) > 3 and all(leaf() is None for leaf in watched), name

    bound_run(1, job)
