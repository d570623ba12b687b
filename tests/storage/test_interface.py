"""One set of tests for every Storage, and whole checkpoints on one that has only what an object store has."""

import shutil
import time

import pytest
import safetensors.torch

import fmesh
from fmesh._checkpoint.formats.opening import open_source
from fmesh._checkpoint.verify import find_damage
from fmesh._storage import locations

from bucket import Bucket
from compare import assert_same
from harness import grid
from stored import FIXTURES, plain


@pytest.fixture(params=["directory", "bucket"])
def storage(request, tmp_path):
    return Bucket() if request.param == "bucket" else locations.storage_at(tmp_path / "run")


def put(storage, name, *pieces):
    with storage.create(name) as output:
        for piece in pieces:
            output.write(piece)


def contents(storage, name):
    buffer = bytearray(storage.size(name))
    assert storage.read(name, 0, [memoryview(buffer)]) == len(buffer)
    return buffer


def test_files_are_written_listed_and_deleted(storage):
    put(storage, "folder/b", b"12", memoryview(b"345"))
    put(storage, "a")
    assert (list(storage.list()), list(storage.list("folder"))) == (["a", "folder"], ["b"])
    assert (contents(storage, "folder/b"), storage.size("a")) == (b"12345", 0)
    assert abs(storage.modified("a") - time.time()) < 600
    parent, name = storage.split()
    assert name == "run" and parent.exists("run/folder/b")
    with pytest.raises(NotADirectoryError):
        storage.list("a")
    for name in ("folder/b", "folder", "never there"):
        storage.delete(name)
    assert list(storage.list()) == ["a"] and not storage.exists("folder/b")


def test_what_is_not_there_is_a_file_not_found_error(storage):
    for call in (storage.list, storage.size, storage.modified, lambda name: storage.read(name, 0, [])):
        with pytest.raises(FileNotFoundError):
            call("absent")


def test_a_read_fills_its_buffers_in_turn_until_the_file_ends(storage):
    data = bytes(range(256)) * 20
    put(storage, "file", data)
    buffers = [memoryview(bytearray(size)) for size in [0, 1, 2, 3] * 700]
    assert storage.read("file", 7, buffers) == len(data) and b"".join(buffers) == data[7:4207]
    tail = memoryview(bytearray(10))
    assert storage.read("file", len(data) - 4, [tail]) == len(data) and tail == data[-4:] + bytes(6)


def test_a_writer_may_reuse_its_memory(storage):
    buffer = bytearray(b"aa")
    with storage.create("file") as output:
        output.write(memoryview(buffer))
        buffer[:] = b"bb"
        output.write(memoryview(buffer))
    assert contents(storage, "file") == b"aabb"


def test_a_published_file_appears_whole_or_not_at_all(storage):
    def publish(data, replace, fail=False):
        with storage.publish("file", draft="draft", replace=replace) as output:
            output.write(data)
            assert not storage.exists("file") or contents(storage, "file") != data
            if fail:
                raise ZeroDivisionError

    publish(b"first", replace=False)
    with pytest.raises(FileExistsError):
        publish(b"second", replace=False)
    with pytest.raises(ZeroDivisionError):
        publish(b"third", replace=True, fail=True)
    assert contents(storage, "file") == b"first"
    publish(b"fourth", replace=True)
    assert contents(storage, "file") == b"fourth" and list(storage.list()) == ["file"]


@pytest.fixture
def bucket(monkeypatch):
    made, storage_at = Bucket(), locations.storage_at
    monkeypatch.setattr(
        locations,
        "storage_at",
        lambda path: made.at(f"{path[9:]}/") if str(path)[:9] == "bucket://" else storage_at(path),
    )
    return made


def test_checkpoints_need_no_more_than_an_object_store_has(bucket):
    for step in range(2):
        fmesh.save("bucket://run", {"plain": plain(), "step": step, "own": fmesh.PerRank(grid(2))}, overwrite=True)
    assert_same(fmesh.load("bucket://run"), {"plain": plain(), "step": 1, "own": (grid(2),)})
    assert len(bucket.objects) == 2 and not find_damage(open_source("bucket://run"), lambda done, total: None)
    with pytest.raises(fmesh.CheckpointNotFound, match="does not exist"):
        fmesh.load("bucket://other")
    fmesh.export("bucket://run", "bucket://out/model.safetensors", key="plain.module")
    assert safetensors.torch.load(bucket.objects["out/model.safetensors"][0])["weight"].tolist() == [0, 1]


def test_a_checkpoint_copied_into_a_bucket_opens_there(bucket, tmp_path):
    folder = shutil.copytree(FIXTURES / "version-1" / "checkpoint", tmp_path / "c")
    files = [file for file in folder.rglob("*") if file.is_file()]
    bucket.objects.update({f"run/{file.relative_to(folder)}": (file.read_bytes(), 0) for file in files})
    assert_same(fmesh.load("bucket://run")["plain"], plain())


def test_two_thousand_small_tensors_take_four_reads(bucket):
    tree = {f"w{n}": grid(16, 16) + n for n in range(2000)}
    fmesh.save("bucket://run", tree)
    bucket.reads.clear()
    assert all(tensor.equal(tree[name]) for name, tensor in fmesh.load("bucket://run").items())
    stored = sum(len(data) for data, _ in bucket.objects.values())
    # The manifest, then the header and the checksums at once, then the data.
    assert len(bucket.reads) == 4 and sum(length for _, _, length in bucket.reads) == stored


@pytest.mark.parametrize("path", ["s3://bucket/run", "gs://bucket/run"])
def test_a_url_that_went_through_pathlib_is_still_that_url(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fmesh.CheckpointError, match=f"mounted file system, but got '{path}/step-1'"):
        fmesh.save(type(tmp_path)(path) / "step-1", 1)
    assert not list(tmp_path.iterdir())
