"""Sources that differ between ranks, and sources that go while they are read."""

import contextlib
import os
import pickle
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

import fmesh
from fmesh import CheckpointError, CheckpointNotFound, load, restore, restore_into
from fmesh._cli import main
from fmesh._storage.posix import Directory
from fmesh.dcp import StorageReader

from compare import assert_same
from harness import bound_run, grid, message_of, same_on_all
from pretrained import write_folder

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
WEIGHTS = {"a": grid(4096), "b": -grid(4096)}


def save_with_torch(path, tree):
    dcp.save(tree, checkpoint_id=path, no_dist=True)


def without_save_id(path, tree):
    """As torch wrote before it gave each save an id."""
    save_with_torch(path, tree)
    metadata = pickle.loads((path / ".metadata").read_bytes())
    metadata.storage_meta = None
    (path / ".metadata").write_bytes(pickle.dumps(metadata))


def test_lazy_trees_are_compared_by_what_they_mean(tmp_path):
    write_folder(tmp_path / "hf", {"w": grid(2, 2), "q": torch.tensor([257])})

    def job(backend):
        rank = backend.rank
        fmesh.save(tmp_path / "own", {"own": fmesh.PerRank(grid(2) + rank)}, backend)
        w, q = (load(tmp_path / "hf", lazy=True)[name] for name in "wq")
        torch.set_default_dtype([torch.float32, torch.bfloat16][rank])
        compared = q > 256.5
        torch.set_default_dtype(torch.float32)
        different = [
            {"w": grid(6).view([(2, 3), (3, 2)][rank])},
            {"w": w + grid(2).view([(2, 1), (1, 2)][rank])},
            {"w": w + grid(2).view([torch.float32, torch.int32][rank])},
            {"w": grid(2).view([torch.float32, torch.int32][rank])},
            dict(zip(["ab", "ba"][rank], [w, w * 2], strict=True)),
            {"w": load(tmp_path / "own", lazy=True)["own"][rank]},
            {"q": compared},
        ]
        texts = [message_of(CheckpointError, restore, tree, backend) for tree in different]
        assert all("the same on all ranks" in text for text in texts), texts

        items = [("a", w), ("tied", w), ("b", w * 2), ("plain", grid(3)), ("step", 7)]
        tree = dict(items[:: -1 if rank else 1])
        assert_same(restore(tree, backend), load(tree))
        stages = [["a", "tied", "b"], ["plain", "step"]]
        target = {name: 0 if name == "step" else torch.zeros(tree[name].shape) for name in stages[rank]}
        restore_into(tree, target, backend)
        assert_same(target, {name: load(tree)[name] for name in target})
        # By position in each rank's own order, these two would seem to cover everything.
        like = {name: torch.zeros(2, 2) for name in ("a", "tied", "b")}
        return message_of(CheckpointError, restore, tree, backend, like=like)

    assert "holds 'plain', 'step', which no rank's" in same_on_all(bound_run(2, job))


def test_hosts_whose_copies_differ_in_a_few_tensors_are_refused(tmp_path):
    weights = {f"layer.{number}": grid(64, 64) + number for number in range(48)}
    rows = {"all": slice(None), "first": 0, "middle": 32, "last": 63, "none": slice(0)}
    for name, row in rows.items():
        changed = {key: weights[key].clone() for key in ("layer.19", "layer.47")}
        for tensor in changed.values():
            tensor[row] += 1
        write_folder(tmp_path / name / "model", weights | changed)
    write_folder(tmp_path / "base" / "model", weights)
    for name, shift in (("old", 0), ("old copy", 0), ("old other", 1)):
        without_save_id(tmp_path / name / "model", {"a": grid(3), "b": grid(3000) + shift})

    def job(backend):
        def own(*hosts):
            return tmp_path / hosts[backend.rank] / "model"

        for path in [*(own("base", name) for name in rows if name != "none"), own("old", "old other")]:
            for source in (path, load(path, lazy=True)):
                assert "the same checkpoint" in message_of(CheckpointError, restore, source, backend), path
        assert restore(own("base", "none"), backend)["layer.19"].equal(weights["layer.19"])
        assert restore(own("old", "old copy"), backend)["b"].equal(grid(3000))

    bound_run(2, job)


def test_every_ranks_copy_in_torchs_format_is_compared(tmp_path):
    def job(backend):
        odd = backend.rank == 2
        state = {"same": grid(3000), "tensor": torch.cat([torch.tensor([float(odd)]), grid(3000)]), "value": odd}
        for with_crc in (True, False):
            torch.serialization.set_crc32_options(with_crc)
            dcp.save(state, checkpoint_id=tmp_path / str(with_crc), use_collectives=False)

    bound_run(4, job)
    for path in tmp_path.iterdir():
        assert load(path, like={"same": torch.zeros(3000)})["same"].equal(grid(3000))
        for like in ({"tensor": torch.zeros(3001)}, {"same": torch.zeros(3000), "value": None}):
            text = message_of(CheckpointError, load, path, like=like)
            assert f"{list(like)[-1]!r} differs between __0_0.distcp and __2_0.distcp," in text


WRITERS = {
    "fmesh": fmesh.save,
    "torch": save_with_torch,
    "one file": write_folder,
    "shards": lambda path, tree: write_folder(path, *({name: tensor} for name, tensor in tree.items())),
}


@contextlib.contextmanager
def before_the_first_tensor(action):
    read, waiting = Directory.read, [action]

    def hooked(self, name, offset, buffers):
        if sum(map(len, buffers)) >= WEIGHTS["a"].nbytes and waiting:
            waiting.pop()()
        return read(self, name, offset, buffers)

    with mock.patch.object(Directory, "read", hooked):
        yield
    assert not waiting


@pytest.mark.parametrize("kind", WRITERS)
def test_a_source_that_is_deleted_is_not_found(kind, tmp_path, capsys):
    path, out = tmp_path / "step", tmp_path / "out"
    readers = [
        load,
        fmesh.verify,
        lambda source: restore_into(source, {name: torch.zeros(4096) for name in WEIGHTS}),
        lambda source: fmesh.export(source, out / "model.safetensors"),
        lambda source: fmesh.export_pretrained(source, out),
    ]

    def delete():
        (fmesh.delete if kind == "fmesh" else shutil.rmtree)(path)

    for read in readers:
        WRITERS[kind](path, WEIGHTS)
        lazy = load(path, lazy=True)
        tree = {"a": lazy["a"] * 2, "b": lazy["b"]}
        with before_the_first_tensor(delete), pytest.raises(CheckpointNotFound, match="deleted"):
            read(tree)
        with pytest.raises(CheckpointNotFound, match="deleted"):
            read(tree)
    for read in readers:
        WRITERS[kind](path, WEIGHTS)
        with before_the_first_tensor(delete), pytest.raises(CheckpointNotFound):
            read(path)
    WRITERS[kind](path, WEIGHTS)
    with before_the_first_tensor(delete):
        assert main(["verify", str(path)]) == 1
    printed = capsys.readouterr()
    assert "deleted" in printed.err and not printed.out and not (out.exists() and os.listdir(out))


def test_the_reader_for_torch_passes_a_deletion_on(tmp_path):
    fmesh.save(tmp_path / "step", WEIGHTS)
    reader = StorageReader(tmp_path / "step")
    fmesh.delete(tmp_path / "step")
    with pytest.raises(dcp.CheckpointException) as caught:
        dcp.load({"a": torch.zeros(4096)}, storage_reader=reader, no_dist=True)
    assert type(caught.value.failures[0][0]) is CheckpointNotFound


def test_a_pruned_step_is_not_found_on_any_rank(tmp_path):
    def job(backend):
        series = fmesh.Series(tmp_path, keep=fmesh.Keep(last=1))
        series.save(1, WEIGHTS, backend)
        lazy = load(tmp_path / "step-1", lazy=True)
        torch.distributed.barrier()
        series.save(2, WEIGHTS, backend)
        torch.distributed.barrier()
        return message_of(CheckpointNotFound, restore, lazy, backend)

    assert "step-1 has been deleted" in same_on_all(bound_run(2, job))


def test_weights_that_are_replaced_or_partly_lost_are_not_taken_for_absent(tmp_path):
    lazy = load(write_folder(tmp_path, WEIGHTS), lazy=True)
    fmesh.export_pretrained(WEIGHTS, tmp_path, max_shard_size=1)
    sharded = load(tmp_path, lazy=True)
    next(tmp_path.glob("model-*")).unlink()
    for tree in (lazy, sharded):
        with pytest.raises(CheckpointError, match="changed or replaced") as caught:
            load(tree)
        assert caught.type is CheckpointError


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_torchs_format_is_not_read_while_it_is_overwritten(tmp_path):
    save_with_torch(tmp_path, WEIGHTS)
    with before_the_first_tensor(lambda: save_with_torch(tmp_path, {"a": WEIGHTS["b"], "b": WEIGHTS["a"]})):
        assert "changed or replaced" in message_of(CheckpointError, load, tmp_path)
