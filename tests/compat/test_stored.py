"""Files that earlier releases of fmesh and of torch wrote. Every later release must open them."""

import pickle

import pytest
import torch
import torch.distributed as dist

import fmesh
from fmesh import BindError, bind, make_mesh, unbind

from compare import assert_same
from harness import TORCH, bound_run, grid, message_of, run, same_on_all
from stored import FIXTURES, MESH, meshes, nested, plain, sharded, stepped, uneven, write_torchs

VERSION_1 = FIXTURES / "version-1"
each_version = pytest.mark.parametrize("folder", [VERSION_1, FIXTURES / "version-2"], ids=lambda folder: folder.name)


def assert_same_state(found, expected):
    assert list(found) == list(expected)
    assert found["tied"][0] is found["tied"][1] and isinstance(found["fsdp over tp"], torch.nn.Parameter)
    for key, value in expected.items():
        is_own = isinstance(value, fmesh.PerRank)
        assert_same(*([each.value, each.over] if is_own else each for each in (found[key], value)))


@each_version
def test_a_checkpoint_opens_in_one_process(folder):
    found = fmesh.load(folder / "checkpoint")
    assert_same(found["plain"], plain())
    assert found["sharded"]["fsdp over tp"].equal(grid(7, 2))
    assert_same(found["sharded"]["along dp"], (grid(3, 2), grid(3, 2) + 1))
    assert found["plain"]["meshes"][0].universe.id == "37ea84db2cc8068cfe2635f1fa0597d2"


@each_version
def test_optimizer_state_loads(folder):
    model, expected = stepped()
    fresh = torch.optim.SGD(model.parameters())
    fmesh.load_optimizer_state(model, fresh, fmesh.load(folder / "optimizer"))
    assert_same(fresh.state_dict()["state"], expected.state_dict()["state"])
    assert (fresh.param_groups[0]["lr"], fresh.param_groups[0]["momentum"]) == (0.25, 0.5)


def test_a_version_1_structure_rebuilds_its_tree_and_is_still_pickled_the_same():
    stored, (leaves, structure) = (VERSION_1 / "structure.pickle").read_bytes(), fmesh.tree.flatten(nested())
    assert pickle.loads(stored) == structure
    assert_same(fmesh.tree.unflatten(pickle.loads(stored), leaves), nested())
    assert pickle.dumps(structure, protocol=4) == stored


def test_version_2_checkpoints_open_in_a_job():
    def job(backend):
        found = fmesh.restore(FIXTURES / "version-2" / "checkpoint", backend)
        assert_same(found["plain"], plain())
        assert_same_state(found["sharded"], sharded(backend))
        found = fmesh.restore(FIXTURES / "version-2" / "uneven", backend)
        assert_same(found, uneven(backend) | {"shared": [grid(n) for n in range(40)]})

    bound_run(4, job)


def test_version_1_files_open_in_a_job():
    def job(backend):
        found = fmesh.restore(VERSION_1 / "checkpoint", backend)
        assert_same(found["plain"], plain())
        assert_same_state(found["sharded"], sharded(backend))
        pickled = torch.load(VERSION_1 / f"unbound-{backend.rank}.pt", weights_only=True)
        assert pickled["values"] == [*meshes(), MESH.layout, MESH.universe]
        assert_same_state(bind(pickled["sharded"], backend), sharded(backend))
        if TORCH >= (2, 13):  # A raw DTensor also holds torch's own classes, of the version that wrote it.
            raw = torch.load(VERSION_1 / f"raw-{backend.rank}.pt", weights_only=True)
            assert unbind(raw).sharding.mesh == MESH["tp", "dp"] and bind(raw, backend).full_tensor().equal(grid(3, 2))

    bound_run(4, job)


@pytest.fixture(params=[(2, 11), (2, 13), "this torch"], ids=str)
def old_files(request, tmp_path):
    if request.param == "this torch":
        run(4, lambda rank: write_torchs(tmp_path, rank))
        return tmp_path
    if request.param > TORCH:
        pytest.skip("torch cannot read what a newer torch pickled")
    return FIXTURES / "torch-{}.{}".format(*request.param)


def test_plain_torch_save_files_are_attached_to_new_groups(old_files):
    def job(backend):
        for ranks in ([0, 1], [2, 3], [0, 3], [1, 2]):
            dist.new_group(ranks)
        state = bind(torch.load(old_files / f"rank{backend.rank}.pt", weights_only=True), backend)
        assert state.pop("mesh").mesh == make_mesh((2, 2), ("dp", "tp"))["tp"]
        assert len(state) == 4 and all((tensor * 2).full_tensor().equal(grid(6, 2) * 2) for tensor in state.values())
        neighbours = torch.load(old_files / f"rank{backend.rank ^ 1 if backend.rank > 1 else backend.rank}.pt")
        assert "was made by rank" in message_of(BindError, bind, neighbours.pop("mesh"), backend)
        return message_of(BindError, bind, neighbours, backend)

    text = same_on_all(bound_run(4, job))
    assert "'fsdp over tp'" in text and "rank 2 was given one of rank 3" in text


def test_plain_torch_save_files_unbind_without_a_job_and_refuse_a_smaller_world(old_files):
    whole = torch.zeros(6, 2)
    for rank in range(4):
        shard = unbind(torch.load(old_files / f"rank{rank}.pt", weights_only=True))["fsdp over tp"]
        assert (shard.rank, shard.sharding.spec) == (rank, fmesh.P(("tp", "dp")))
        whole[shard.sharding.indices(shard.shape, rank)] = shard.data
    assert whole.equal(grid(6, 2))

    def job(backend):
        return message_of(BindError, bind, torch.load(old_files / f"rank{backend.rank}.pt"), backend)

    assert "the world size is 2" in same_on_all(bound_run(2, job))


def test_the_savers_coordinate_is_checked():
    mesh = torch.load(FIXTURES / "torch-2.11" / "rank1.pt")["mesh"]
    mesh._coordinate_on_dim = (0,)
    with pytest.raises(BindError, match="must agree with itself"):
        unbind(mesh)
