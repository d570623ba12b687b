"""A kill at every file operation of a save, a prune and a rewind leaves `latest` a whole checkpoint."""

import itertools
import os
import shutil
import signal

import pytest

import fmesh
from fmesh import Keep, Series, make_mesh

from harness import DIED, at_file_call, bound_run, grid, put, same_on_all


def tree(step, version):
    return {"w": grid(4) + step + version, "version": version}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "keep", "expected"),
    [(4, Keep(last=2), [3, 4]), (3, None, [1, 2, 3]), (1, None, [1])],
    ids=["prune", "replace", "rewind"],
)
def test_a_kill_of_the_leader_at_every_file_operation(step, keep, expected, tmp_path):
    for number in (1, 2, 3):
        Series(tmp_path / "start").save(number, tree(number, 0))

    def save(backend, root, stage):
        state = tree(step, 100)
        state["w"] = put(state["w"], make_mesh((2,), ("x",)), backend, "x")
        with at_file_call(None if backend.rank else stage, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            try:
                return Series(root, keep=keep).save(step, state, backend, rewind=True)
            except fmesh.CheckpointError as error:
                return str(error)

    roots = []
    for stage in itertools.count():
        roots.append(root := shutil.copytree(tmp_path / "start", tmp_path / str(stage)))
        if bound_run(2, lambda backend, root=root, stage=stage: save(backend, root, stage), may_die=[0])[0] != DIED:
            break
    assert [each.step for each in Series(roots[-1]).list()] == expected

    def resume(backend):
        found = []
        for root in roots:
            latest, state = Series(root).latest(backend), tree(0, 0)
            fmesh.restore_into(latest.path, state, backend)
            assert state["w"].equal(tree(latest.step, state["version"])["w"])
            found.append((latest.step, state["version"]))
        return found

    found = same_on_all(bound_run(3, resume))
    assert [key for key, _ in itertools.groupby(found)] == [(3, 0), (step, 100)] and len(found) > 15

    for root in roots:
        for saved in Series(root).list():
            fmesh.verify(saved.path)
        Series(root, keep=Keep(last=1)).save(9, 9)
        assert not list(root.rglob("*.safetensors")), root
