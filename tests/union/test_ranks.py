"""What ranks must agree on when they save and restore, and state that differs between them."""

import os
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch

import fmesh
from fmesh import CheckpointError, PerRank, load, make_mesh, restore, save
from fmesh._storage.posix import Directory
from fmesh._union import exchange

from compare import assert_same, damage_last_array, data_files
from harness import bound_run, grid, message_of, put, run, same_on_all

MESH = make_mesh((2, 2), ("dp", "tp"))


def refusal(job, world_size=4):
    """The one message that the job raises on every rank."""
    return same_on_all(bound_run(world_size, lambda backend: message_of(CheckpointError, job, backend)))


def stage_tensor(backend, shift):
    stages = [MESH.select("dp", index) for index in range(2)]
    return [put(grid(4) + shift * n, mesh, backend, "tp") for n, mesh in enumerate(stages)][backend.rank // 2]


DIFFERING = {
    "a cursor": (lambda backend: backend.rank, 0),
    "rng state": (lambda backend: torch.Generator().manual_seed(backend.rank).get_state(), None),
    "one rank's array": (lambda backend: np.array([backend.rank == 3]), np.array([False])),
    "1 and True": (lambda backend: True if backend.rank else 1, 1),
    "shapes": (lambda backend: grid(backend.rank + 1), grid(1)),
    "lengths": (lambda backend: [grid(1)] * (backend.rank + 1), [grid(1)]),
    "kinds": (lambda backend: {"a": grid(1)} if backend.rank else None, None),
    "experts": (lambda backend: put(grid(4) + backend.rank // 2, MESH["tp"], backend, "tp"), grid(4)),
    "stages": (lambda backend: stage_tensor(backend, 1), grid(4)),
}


@pytest.mark.parametrize("name", DIFFERING)
def test_different_things_under_one_path_are_refused_unless_the_first_is_wanted(name, tmp_path):
    make, first = DIFFERING[name]

    def job(backend):
        tree = {"same": grid(2), "odd": make(backend)}
        text = message_of(CheckpointError, save, tmp_path / "c", tree, backend)
        assert not (tmp_path / "c").exists()
        save(tmp_path / "d", tree, backend, on_mismatch="first")
        assert list(restore(tmp_path / "d", backend)) == ["same", "odd"]
        return text

    text = same_on_all(bound_run(4, job))
    assert "'odd'" in text and "'same'" not in text and "PerRank" in text and "on_mismatch='first'" in text
    if name == "rng state":
        first = torch.Generator().manual_seed(0).get_state()
    assert_same(load(tmp_path / "d")["odd"], first)


def test_equal_tensors_on_two_stages_are_stored_once_and_return_to_their_own_meshes(tmp_path):
    def job(backend):
        tree = {"embedding": stage_tensor(backend, 0)}
        save(tmp_path, tree, backend)
        assert_same(restore(tmp_path, backend), tree)

    bound_run(4, job)
    assert len(data_files(tmp_path)) == 2


def test_a_shard_that_only_some_of_its_mesh_save_is_refused(tmp_path):
    def job(backend):
        tensor = put(grid(4), MESH, backend, "tp")
        save(tmp_path, {"w": tensor} if backend.rank else {}, backend)

    assert "ranks 1-3 passed 'w' on (dp=2, tp=2), and rank 0 did not" in refusal(job)


def test_shards_are_not_saved_without_the_backend(tmp_path):
    assert "Call save on every rank" in refusal(lambda backend: save(tmp_path, put(grid(4), MESH, backend, "tp")))


def test_each_rank_gets_its_own_value(tmp_path):
    def own(rank):
        return {"cursor": rank, "rng": torch.Generator().manual_seed(rank).get_state(), "buffer": [grid(rank)] * rank}

    def write(backend):
        tree = {"all": PerRank(own(backend.rank)), "data": PerRank(own(backend.rank // 2), over=MESH["dp"])}
        save(tmp_path, tree, backend)
        for like in (None, {"all": PerRank(None), "data": PerRank(None, over=MESH["dp"])}, {}):
            found = restore(tmp_path, backend, like=like)
            for key in tree:
                assert found[key].over == tree[key].over
                assert_same(found[key].value, tree[key].value)

    def read(backend):
        like = {"data": PerRank(None, over=make_mesh((2,), ("data",), ranks=[1, 0]))}
        assert_same(restore(tmp_path, backend, like=like, skip=["all"])["data"].value, own(1 - backend.rank))
        return message_of(CheckpointError, restore, tmp_path, backend, like=like | {"all": PerRank(None)})

    bound_run(4, write)
    text = same_on_all(bound_run(2, read))
    assert "each of 4 ranks, but is wanted for 2" in text and "skip=['all']" in text and "fmesh.load" in text
    assert_same(load(tmp_path), {"all": tuple(map(own, range(4))), "data": (own(0), own(1))})
    assert_same(load(tmp_path, rank=3)["data"].value, own(1))
    assert "cursor" not in (tmp_path / "fmesh-manifest.json").read_text()


def test_experts_inside_a_per_rank_are_all_kept_and_reshard(tmp_path):
    def write(backend):
        expert = put(grid(5) + 10 * (backend.rank // 2), MESH["tp"], backend, "tp")
        save(tmp_path, PerRank({"w": expert}, over=MESH["dp"]), backend)
        assert_same(restore(tmp_path, backend).value, {"w": expert})

    def read(backend):
        mesh = make_mesh((3, 2), ("tp", "ep"))
        like = PerRank({"w": fmesh.NamedSharding(mesh["tp"], fmesh.P("tp"))}, over=mesh["ep"])
        assert restore(tmp_path, backend, like=like).value["w"].full_tensor().equal(grid(5) + 10 * (backend.rank % 2))

    bound_run(4, write)
    bound_run(6, read)
    assert_same(load(tmp_path), ({"w": grid(5)}, {"w": grid(5) + 10}))


def test_a_per_rank_must_be_equal_across_its_mesh(tmp_path):
    text = refusal(lambda backend: save(tmp_path, {"data": PerRank(backend.rank, over=MESH["dp"])}, backend))
    assert "'data' differs between rank 0 and rank 1" in text


def test_a_failure_on_one_rank_raises_on_all_and_the_next_call_works(tmp_path):
    def job(backend):
        tensor, odd = put(grid(4), MESH.flatten(), backend, "dp_tp"), backend.rank == 2
        texts = [message_of(CheckpointError, save, tmp_path, {"w": tensor, "x": object() if odd else 1}, backend)]
        save(tmp_path, {"w": tensor}, backend)
        like = {"w": tensor.double() if odd else tensor}
        texts.append(message_of(CheckpointError, restore, tmp_path, backend, like=like))
        if odd:
            file = data_files(tmp_path)[2]
            damage_last_array(file)
        return [*texts, message_of(CheckpointError, restore, tmp_path, backend)]

    texts = same_on_all(bound_run(4, job))
    assert texts[0].startswith("save failed on rank 2: cannot save 'x'")
    assert texts[1].startswith("restore failed on rank 2: 'w' was saved as float32")
    assert "rank-00002.safetensors is damaged: tensor 'w'" in texts[2]


def test_a_rank_that_never_arrives_is_named(tmp_path):
    def job(rank):
        with fmesh.Backend("cpu", timeout=timedelta(seconds=1)) as backend:
            return rank != 1 and message_of(CheckpointError, save, tmp_path / "c", 1, backend)

    texts = run(3, job)
    assert texts[0] == texts[2] and "rank 1 did not arrive" in texts[0] and not (tmp_path / "c").exists()


def test_different_paths_are_refused(tmp_path):
    assert "given different paths" in refusal(lambda backend: save(tmp_path / str(backend.rank), 1, backend), 2)
    assert os.listdir(tmp_path) == []
    for name in "01":
        save(tmp_path / name, name)
        assert "given different paths" in refusal(lambda own: restore(tmp_path / str(own.rank), own, like={}), 2)


def test_two_spellings_of_one_path_are_fine(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    bound_run(2, lambda backend: save(tmp_path / ("link/c" if backend.rank else "c"), 5, backend))
    assert load(tmp_path / "c") == 5


def test_ranks_that_share_no_file_system_are_told_so(tmp_path):
    def job(backend):
        if backend.rank:
            mock.patch.object(Directory, "appears", return_value=False).start()
        save(tmp_path / "c", grid(2), backend)

    assert "rank 1: the ranks share no file system" in refusal(job, 2)


def test_a_per_rank_is_not_dealt_along_a_mesh_that_the_job_has_left(tmp_path):
    def job(backend):
        tensor = put(grid(4), MESH, backend, "dp")
        save(tmp_path, {"w": tensor, "data": PerRank(backend.rank // 2, over=MESH["dp"])}, backend)
        assert restore(tmp_path, backend, like={"w": tensor, "data": {}})["data"].value == backend.rank // 2
        restore(tmp_path, backend, like={"w": put(grid(4), make_mesh((4,), ("dp",)), backend, "dp"), "data": {}})

    assert "'data' is a PerRank over mesh (dp=2 of dp=2, tp=2), which `like` does not use" in refusal(job)


def test_shards_inside_a_per_rank_keep_their_paths_and_ties_and_are_written_once(tmp_path):
    mesh = make_mesh((2, 2, 2), ("dp", "ep", "tp"))

    def experts(shift):
        return {(0, "w"): grid(1 << 16) + shift, (1, "w"): -grid(1 << 16) - shift}

    def job(backend):
        place = mesh.coordinate(backend.rank)
        tree = {key: put(each, mesh["dp", "tp"], backend, "tp") for key, each in experts(place["ep"]).items()}
        tree["tied"] = tree[0, "w"].detach()
        tree = dict(reversed(tree.items())) if place["ep"] else tree
        save(tmp_path, PerRank(tree, over=mesh["ep"]), backend)
        found = restore(tmp_path, backend, like=PerRank(tree, over=mesh["ep"])).value
        assert_same(found, tree)
        assert found["tied"] is found[0, "w"]

    bound_run(8, job)
    assert sum(file.stat().st_size for file in data_files(tmp_path)) < 1.1 * 2**20


def test_the_order_of_keys_inside_a_per_rank_may_differ(tmp_path):
    def job(backend):
        pairs = [((n, "w"), put(grid(4) + 10 * n, make_mesh((2,), ("x",)), backend, "x")) for n in range(2)]
        save(tmp_path, PerRank(dict(pairs[:: -1 if backend.rank else 1])), backend)

    bound_run(2, job)
    assert all(each[n, "w"].equal(grid(4) + 10 * n) for each in load(tmp_path) for n in range(2))


@pytest.mark.parametrize("other", [{}, {"v": None}])
@pytest.mark.parametrize("on_mismatch", ["error", "first"])
def test_a_shard_inside_a_per_rank_needs_its_other_blocks(other, on_mismatch, tmp_path):
    def job(backend):
        tensor = put(grid(4), make_mesh((2,), ("x",)), backend, "x")
        tree = dict.fromkeys(other, tensor) if backend.rank else {"w": tensor}
        save(tmp_path, PerRank(tree), backend, on_mismatch=on_mismatch)

    assert "do not for 'w'" in refusal(job, 2)


@pytest.mark.parametrize(
    "keys", [["ab", "b"], ["b", "ab"], ["ab", "ba"], ["abc", "bc"], ["a", "b", "ac", "bc"]], ids="-".join
)
def test_ties_survive_when_stages_hold_different_parts_of_them(keys, tmp_path):
    def job(backend):
        tree = dict.fromkeys(keys[backend.rank], grid(3))
        save(tmp_path, tree, backend)
        for like in (None, tree):
            found = restore(tmp_path, backend, like=like)
            assert_same(found, tree)
            assert len(set(map(id, found.values()))) == 1
        if backend.rank == 1:
            tree = dict.fromkeys(tree, grid(3) + 1)
        return message_of(CheckpointError, save, tmp_path, tree, backend, overwrite=True)

    assert "must save the same thing" in same_on_all(bound_run(len(keys), job))
    assert len(set(map(id, load(tmp_path).values()))) == 1


def test_a_tie_that_only_some_holders_have_is_not_kept(tmp_path):
    def job(backend):
        flat, sharding = grid(2), fmesh.NamedSharding(make_mesh((2,), ("x",)), fmesh.P("x"))
        views = [flat[2:], flat[2:]] if backend.rank else [flat[:1], flat[1:]]
        save(tmp_path / "a", [fmesh.LocalShard(view, sharding, (1,), backend.rank) for view in views], backend)
        save(
            tmp_path / "b",
            {"x": flat + 1} if not backend.rank else {"x": flat, "y": flat},
            backend,
            on_mismatch="first",
        )

    bound_run(2, job)
    assert_same(load(tmp_path / "a"), [grid(1), grid(1) + 1])
    assert_same(load(tmp_path / "b"), {"x": grid(2) + 1, "y": grid(2)})


def test_a_rank_that_offers_its_own_keys_apart_still_keeps_its_tensors_untied(tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "FEW_OUTLINES", 0)
    monkeypatch.setattr(exchange, "_FAMILY_SAMPLE", 0)

    def job(backend):
        zeros = torch.zeros(2)
        save(tmp_path, {"a": zeros} | [{}, {"b": zeros.clone()}, {"b": zeros}][backend.rank], backend)
        found = restore(tmp_path, backend)
        return backend.rank != 1 or found["a"].data_ptr() != found["b"].data_ptr()

    assert all(bound_run(3, job))
