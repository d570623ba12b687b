import copy
import io
import os
import pickle
import pickletools
import subprocess
import sys

import pytest
import torch

import fmesh
from fmesh import CheckpointError, LayoutError, NamedSharding, P, make_mesh

SOURCE = """[
    fmesh.make_mesh((2, 3), ("dp", "tp"), ranks=[5, 0, 3, 1, 4, 2], universe="é")["tp", "dp"],
    fmesh.make_mesh((2, 2, 2), ("a", "b", "c")).flatten(("c", "a")).select("b", 1),
    fmesh.make_mesh((4,), ("x",)).universe,
    fmesh.Layout([[2, 2]], [[1, 4]]),
    fmesh.P(None, ("a", "b")),
    fmesh.NamedSharding(fmesh.make_mesh((4,), ("x",)), fmesh.P("x")),
    fmesh.PerRank((1, 2), fmesh.make_mesh((4,), ("x",))),
]"""
VALUES = eval(SOURCE)
CLASSES = [name for name in fmesh.__all__ if isinstance(getattr(fmesh, name), type)]


@pytest.mark.slow
def test_values_round_trip_through_a_process_with_another_hash_seed():
    script = (
        f"import fmesh, pickle, sys; mine = {SOURCE}; given = pickle.load(sys.stdin.buffer)\n"
        "assert given == mine and list(map(hash, given)) == list(map(hash, mine))\n"
        "pickle.dump(mine, sys.stdout.buffer)"
    )
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(VALUES), capture_output=True, env=environment, timeout=120
    )
    assert done.returncode == 0, done.stderr.decode()
    assert set(pickle.loads(done.stdout)) == set(VALUES)


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_pickle_names_only_public_classes_and_loads_with_weights_only(value):
    names = {argument for op, argument, _ in pickletools.genops(pickle.dumps(value, 2)) if op.name == "GLOBAL"}
    assert names <= {f"fmesh {name}" for name in fmesh.__all__}
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    assert torch.load(file, weights_only=True) == value == copy.deepcopy(value)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert pickle.loads(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("name", [name for name in CLASSES if not issubclass(getattr(fmesh, name), Exception)])
def test_a_public_class_pickles_by_its_public_name(name):
    cls = getattr(fmesh, name)
    assert pickle.dumps(cls, 2) == f"\x80\x02cfmesh\n{name}\nq\x00.".encode("latin1")


def load_with_state(value, edit, monkeypatch):
    state = edit(list(value.__getstate__()))
    with monkeypatch.context() as patch:
        patch.setattr(type(value), "__getstate__", lambda self: tuple(state))
        pickled = pickle.dumps(value)
    return pickle.loads(pickled)


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_newer_version_says_to_upgrade(value, monkeypatch):
    with pytest.raises(CheckpointError, match="version 2.*upgrade fmesh"):
        load_with_state(value, lambda state: [2, *state[1:]], monkeypatch)


@pytest.mark.parametrize(
    ("index", "field", "error", "text"),
    [
        (0, "1", CheckpointError, "format version"),
        (1, ((2,), (3,)), LayoutError, "overlap"),
        (1, (2, 2), CheckpointError, "damaged"),
        (2, ((4,), (1,)), LayoutError, "does not tile"),
        (3, ("dp", "dp"), fmesh.AxisError, "twice"),
        (4, None, CheckpointError, "damaged"),
        (4, ((2, 2), ("dp", "tp"), ("listed", (0, 1, 2, 2)), ""), LayoutError, "repeated"),
        (4, ((2, 2), ("dp", "tp"), ("strided", 0, ((2, 1), (2, 1))), ""), LayoutError, "without repeats"),
        (4, ((2, 2), ("dp", "tp"), ("strided", 0, ((4, -1),)), ""), LayoutError, "negative"),
        (4, ((2, 2), ("dp", "tp"), ("strided", 0, ((8, 1),)), ""), LayoutError, "number of ranks, 8"),
    ],
)
def test_an_invalid_mesh_is_refused_on_load(index, field, error, text, monkeypatch):
    with pytest.raises(error, match=text):
        load_with_state(make_mesh((2, 2), ("dp", "tp")), lambda s: [*s[:index], field, *s[index + 1 :]], monkeypatch)


def test_a_shard_of_the_wrong_size_is_refused_on_load(monkeypatch):
    shard = fmesh.LocalShard(torch.ones(2), NamedSharding(make_mesh((2,), ("x",)), P("x")), (4,), 1)
    with pytest.raises(LayoutError, match=r"block of shape \(2,\).*has shape \(3,\)"):
        load_with_state(shard, lambda state: [1, torch.ones(3), *state[2:]], monkeypatch)
