"""torch's distributed checkpoint (DCP), in both directions, on files that torch itself writes."""

import collections
import contextlib
import os
import pickle
import random
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh

import fmesh
from fmesh import CheckpointError, bind, load, make_mesh, restore
from fmesh.dcp import StorageReader

from compare import assert_same
from harness import bound_run, grid, message_of, put, run
from models import MLP, adamw, parallel, train, weights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
EXTRA = {
    "step": 3,
    "betas": (0.9, 0.99),
    "list": [1, "a", None],
    "nested": [{"w": grid(2)}, 5],
    "in a tuple": (grid(2, dtype=torch.bfloat16), b"x", 2**125),
    "numpy": (np.arange(6).reshape(2, 3).T, np.float64(0.5)),
    "counter": (collections.Counter({2: 1}), collections.defaultdict(list, a=[1]), collections.OrderedDict(b=1j)),
    "dtypes": {"f8": grid(2).to(torch.float8_e4m3fn), "bool": grid(2).bool(), "empty": grid(0, 2), "0-d": grid()},
}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """A checkpoint from FSDP2 + TP on torch's own mesh, and the weights and moments in it."""
    folder = tmp_path_factory.mktemp("dcp")

    def job(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model = parallel(MLP(), mesh["dp"], mesh["tp"])
        train(model, part=(rank // 2, 2), optimizer=(optimizer := adamw(model)))
        state = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer), "extra": EXTRA}
        dcp.save(state, checkpoint_id=folder)
        return weights(model), optimizer.state[model.up.weight]["exp_avg"].full_tensor()

    return folder, *run(4, job)[0]


def test_load_and_metadata_open_it_without_a_template(theirs):
    folder, expected, moment = theirs
    found = load(folder)
    torch.testing.assert_close(found["model"], expected, rtol=0, atol=0)
    assert found["optimizer"]["state"]["up.weight"]["exp_avg"].equal(moment)
    assert found["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.999)
    assert found["extra"].keys() == EXTRA.keys()
    for key, value in EXTRA.items():
        assert_same(
            *({k: each[k] for k in value} if key == "dtypes" else each for each in (found["extra"][key], value))
        )
    assert fmesh.metadata(folder)["model"]["up.weight"] == fmesh.TensorInfo((8, 5), torch.float32, None)


def test_restore_reshards_it(theirs):
    folder, expected, moment = theirs

    def job(backend):
        model = parallel(MLP(1), bind(make_mesh((3,), ("dp",)), backend).device_mesh)
        state = {
            name: {"step": None, "exp_avg": torch.empty_like(each), "exp_avg_sq": torch.empty_like(each)}
            for name, each in model.named_parameters()
        }
        like = {"model": model.state_dict(), "optimizer": {"state": state, "param_groups": []}}
        assert "'extra." in message_of(CheckpointError, restore, folder, backend, like=like)
        found = restore(folder, backend, like=like, skip=["extra"], donate=True)
        torch.testing.assert_close(weights(model), expected, rtol=0, atol=0)
        assert found["optimizer"]["state"]["up.weight"]["exp_avg"].full_tensor().equal(moment)
        assert restore(folder, backend)["model"]["up.weight"].equal(expected["up.weight"])

    bound_run(3, job)


def test_like_brings_back_int_keys_and_ties_whose_values_are_equal(tmp_path):
    dcp.save({"layers": {0: grid(2)}, "a": grid(3), "b": grid(3), "c": grid(3) + 1, "e": {}}, checkpoint_id=tmp_path)
    tied = torch.empty(3)
    found = load(tmp_path, like={"layers": {0: torch.empty(2)}, "a": tied, "b": tied, "e": {}})
    assert_same(found, {"layers": {0: grid(2)}, "a": grid(3), "b": grid(3), "e": {}})
    assert found["a"] is found["b"]
    with pytest.raises(CheckpointError, match="saved untied"):
        load(tmp_path, like={"a": tied, "c": tied})


def test_chunks_that_torch_misplaces_are_refused_and_never_read_wrongly(tmp_path):
    def job(rank):
        mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
        dcp.save(parallel(MLP(hidden=7), mesh["dp"], mesh["tp"]).state_dict(), checkpoint_id=tmp_path)

    run(6, job)
    with pytest.raises(CheckpointError, match="uneven shapes under FSDP2"):
        load(tmp_path)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_that_names_anything_else_is_refused_by_name(tmp_path):
    folder, sprung = tmp_path / "dcp", tmp_path / "sprung"
    dcp.save({"w": grid(2), "trap": Trap(sprung)}, checkpoint_id=folder)
    for read in (load, fmesh.metadata):
        with pytest.raises(CheckpointError, match="'trap'.* names posix.mkdir"):
            read(folder)
    assert load(folder, like={"w": torch.empty(2)})["w"].equal(grid(2))
    (folder / ".metadata").write_bytes(pickle.dumps(Trap(sprung)))
    with pytest.raises(CheckpointError, match=r"\.metadata is refused.*posix.mkdir"):
        load(folder)
    assert not sprung.exists()


def test_damage_gives_only_checkpoint_errors_and_no_wrong_weights(theirs, tmp_path):
    folder, rng, refused = shutil.copytree(theirs[0], tmp_path / "copy"), random.Random(0), 0
    for file in (folder / ".metadata", folder / "__1_0.distcp"):
        raw = file.read_bytes()
        for place in rng.sample(range(len(raw)), 150):
            file.write_bytes(raw[:place] + bytes([raw[place] ^ 1 << rng.randrange(8)]) + raw[place + 1 :])
            refused += 1
            with contextlib.suppress(CheckpointError):
                found = load(folder, like={"model": MLP().state_dict()})["model"]
                refused -= 1
                torch.testing.assert_close(dict(found), theirs[1], rtol=0, atol=0)
        file.write_bytes(raw)
    assert refused > 50
    file.unlink()
    with pytest.raises(CheckpointError, match="__1_0.distcp is missing"):
        load(folder)


def test_torch_reads_our_checkpoint_through_the_storage_reader(tmp_path):
    def write(backend):
        model = parallel(MLP(), bind(make_mesh((3,), ("dp",)), backend).device_mesh)
        own = fmesh.PerRank(backend.rank)
        fmesh.save(tmp_path, {"model": model.state_dict(), "extra": EXTRA, "by index": {0: 7}, "own": own}, backend)

    def read(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model = parallel(MLP(1), mesh["dp"], mesh["tp"])
        blank = fmesh.tree.map(lambda leaf: torch.zeros_like(leaf) if torch.is_tensor(leaf) else 0, EXTRA)
        state = {"model": model.state_dict(), "extra": blank, "by index": {"0": 0}}
        dcp.load(state, storage_reader=StorageReader(tmp_path))
        assert_same(weights(model), weights(MLP()))
        assert_same([state["extra"], state["by index"]], [EXTRA, {"0": 7}])
        for like, text in [({"model": MLP().bfloat16().state_dict()}, "torch.bfloat16"), ({"own": 0}, "Missing key")]:
            assert text in message_of(CheckpointException, dcp.load, like, storage_reader=StorageReader(tmp_path))

    bound_run(3, write)
    run(4, read)


def test_the_storage_reader_never_fills_blocks_that_torch_misplaces(tmp_path):
    fmesh.save(tmp_path, {"w": grid(7, 2)})

    def job(backend):
        state = {"w": put(grid(7, 2) * 0, make_mesh((3, 2), ("dp", "tp")), backend, ("tp", "dp"))}
        return message_of(CheckpointException, dcp.load, state, storage_reader=StorageReader(tmp_path))

    assert all("rank" in text for text in bound_run(6, job))


def test_the_storage_reader_says_what_it_cannot_open(theirs, tmp_path):
    fmesh.save(tmp_path / "twice", {"a.b": 1, "a": {"b": 2}})
    for path, text in [(tmp_path / "x", "does not exist"), (theirs[0], "own format"), (tmp_path / "twice", "'a.b'")]:
        with pytest.raises(CheckpointError, match=text):
            StorageReader(path)


def test_int_keys_come_back_in_an_optimizer_and_beside_those_of_like(tmp_path):
    model = MLP()
    train(model, optimizer=(optimizer := adamw(model)))
    dcp.save({"optimizer": optimizer.state_dict(), "milestones": {2: 1, 5: 1}}, checkpoint_id=tmp_path)
    fresh = adamw(model)
    found = load(tmp_path, like={"optimizer": fresh.state_dict(), "milestones": {2: 0, 5: 0}})
    fresh.load_state_dict(found["optimizer"])
    assert fresh.state[model.up.bias]["exp_avg"].equal(optimizer.state[model.up.bias]["exp_avg"])
    assert found["milestones"] == {2: 1, 5: 1}
    fmesh.restore_into(tmp_path, target := {"milestones": {2: 0}}, partial=True)
    assert target == {"milestones": {2: 1, 5: 1}}


def test_the_rest_of_a_pickled_tuple_must_be_covered_too(tmp_path):
    dcp.save({"pair": (grid(1), grid(2))}, checkpoint_id=tmp_path)
    (text,) = bound_run(1, lambda own: message_of(CheckpointError, restore, tmp_path, own, like={"pair": (grid(1),)}))
    assert "holds 'pair.1', which no rank's" in text


def test_the_two_formats_never_share_a_directory(tmp_path):
    fmesh.save(tmp_path, {"w": grid(1)})
    dcp.save({"w": grid(1) + 1}, checkpoint_id=tmp_path)
    with pytest.raises(CheckpointError, match="holds both"):
        load(tmp_path)
    with pytest.raises(CheckpointError, match="which fmesh never deletes"):
        fmesh.save(tmp_path, {"w": grid(1)}, overwrite=True)
