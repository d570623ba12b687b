"""One set of tests for every Storage."""

import functools
import time

import pytest

import fmesh
from fmesh._storage import locations

from harness import alone, message_of


@pytest.fixture(params=["directory", "bucket"])
def storage(request, tmp_path):
    return locations.storage_at(f"{request.getfixturevalue('url') if request.param == 'bucket' else tmp_path}/run")


def in_a_process(test):
    @functools.wraps(test)
    def forked(storage):
        alone(lambda: test(storage))

    return forked


def put(storage, name, *pieces):
    with storage.create(name) as output:
        for piece in pieces:
            output.write(piece)


def contents(storage, name):
    buffer = bytearray(storage.size(name))
    assert storage.read(name, 0, [memoryview(buffer)]) == len(buffer)
    return buffer


@in_a_process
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


@in_a_process
def test_what_is_not_there_is_a_file_not_found_error(storage):
    for call in (storage.list, storage.size, storage.modified, lambda name: storage.read(name, 0, [])):
        with pytest.raises(FileNotFoundError):
            call("absent")


@in_a_process
def test_a_read_fills_its_buffers_in_turn_until_the_file_ends(storage):
    data = bytes(range(256)) * 20
    put(storage, "file", data)
    buffers = [memoryview(bytearray(size)) for size in [0, 1, 2, 3] * 700]
    assert storage.read("file", 7, buffers) == len(data) and b"".join(buffers) == data[7:4207]
    tail = memoryview(bytearray(10))
    assert storage.read("file", len(data) - 4, [tail]) == len(data) and tail == data[-4:] + bytes(6)


@in_a_process
def test_a_writer_may_reuse_its_memory(storage):
    buffer = bytearray(b"aa")
    with storage.create("file") as output:
        output.write(memoryview(buffer))
        buffer[:] = b"bb"
        output.write(memoryview(buffer))
    assert contents(storage, "file") == b"aabb"


@in_a_process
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


@in_a_process
def test_a_stamp_changes_when_a_file_is_replaced(storage):
    put(storage, "a", b"1")
    put(storage, "c")
    before = storage.stamp("a")
    assert storage.stamp("a") == before
    with storage.publish("a", draft="b", replace=True) as output:
        output.write(b"22")
    assert storage.stamp("a") != before and contents(storage, "a") == b"22" and list(storage.list()) == ["a", "c"]
    storage.delete_all(["a", "c", "never there"])
    assert not storage.exists("a") and not storage.exists("c")


@in_a_process
def test_a_long_file_arrives_whole_or_after_an_exception_is_not_published(storage):
    piece = bytearray(range(256)) * 4096
    with pytest.raises(ZeroDivisionError), storage.publish("file", draft="draft", replace=True) as output:
        output.write(piece * 40)
        raise ZeroDivisionError
    assert not storage.exists("file")
    with storage.below("folder").create("file") as output:
        for piece[0] in range(40):
            output.write(memoryview(piece))
    assert contents(storage, "folder/file") == b"".join(bytes([number]) + piece[1:] for number in range(40))
    assert storage.read("folder/file", 41 << 20, [memoryview(piece)]) == 40 << 20


@in_a_process
def test_no_name_leads_outside(storage):
    assert "reads nothing outside" in message_of(fmesh.CheckpointError, storage.size, "../other")
