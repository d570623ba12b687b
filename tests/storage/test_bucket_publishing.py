"""`export_pretrained` over earlier weights in a bucket."""

import contextlib
import itertools
import json
import os
from unittest import mock

import pytest
import torch
from loaders import INDEX, MODEL, as_transformers_reads, as_vllm_reads

import fmesh
from fmesh import CheckpointError, export_pretrained, load
from fmesh._storage import locations, writers
from fmesh._storage.batch import read_whole
from fmesh._storage.object_store import ObjectStore

import s3
from harness import alone, bound_run, message_of, put

ONE_FILE, SHARDS = 99, 16


def export(url, version, size):
    export_pretrained({name: torch.full((4,), float(version)) for name in "ab"}, url, max_shard_size=size)


def files_at(url):
    storage = locations.storage_at(url)
    return {name: read_whole(storage, name, 1 << 20) for name in storage.list()}


def version_of(found):
    assert found.keys() == {"a", "b"}
    (version,) = torch.cat(list(found.values())).unique().tolist()
    return version


def versions_at(url):
    files = files_at(url)
    return {version_of(each) for each in (load(url), as_transformers_reads(files), as_vllm_reads(files))}


def assert_tidy(url, version):
    files = files_at(url)
    assert files.keys() == ({INDEX, *json.loads(files[INDEX])["weight_map"].values()} if INDEX in files else {MODEL})
    assert versions_at(url) == {version}


@contextlib.contextmanager
def after_each_change(action):
    """Calls `action(name)` whenever a file has been written or deleted, but not for what `action` does itself."""
    is_acting = []

    def act(name):
        if not is_acting:
            is_acting.append(True)
            try:
                action(name)
            finally:
                is_acting.clear()

    def writing(call):
        @contextlib.contextmanager
        def wrapper(self, name, *args, **options):
            with call(self, name, *args, **options) as output:
                yield output
            act(name)

        return wrapper

    delete = ObjectStore.delete
    with (
        mock.patch.object(ObjectStore, "create", writing(ObjectStore.create)),
        mock.patch.object(ObjectStore, "publish", writing(ObjectStore.publish)),
        mock.patch.object(ObjectStore, "delete", lambda self, name, **options: delete(self, name) or act(name)),
    ):
        yield


@pytest.mark.slow
def test_every_moment_has_whole_weights_and_the_server_copies_nothing(url, port, tmp_path):
    def job():
        export(url, 0, ONE_FILE)
        for version, size in enumerate([SHARDS, SHARDS, ONE_FILE, ONE_FILE], 1):
            seen = {version - 1}
            with after_each_change(lambda name, seen=seen: seen.update(versions_at(url))):
                export(url, version, size)
            assert seen == {version - 1, version}
            assert_tidy(url, version)

    def choose(number, request):
        return (403, "") if request.headers["x-amz-copy-source"] else None

    with s3.Proxy(port, tmp_path / "log", choose):
        alone(job)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [(ONE_FILE, SHARDS), (SHARDS, ONE_FILE), (SHARDS, SHARDS)])
def test_an_export_at_any_moment_of_another_mixes_nothing(first, second, url):
    def race(url, moment):
        changes, succeeded = itertools.count(), []

        def attempt(version, size):
            try:
                export(url, version, size)
                succeeded.append(version)
            except CheckpointError as error:
                assert "Export from one rank only" in str(error)
            assert versions_at(url) <= {1, 2, 3}

        export(url, 1, ONE_FILE)
        with after_each_change(lambda name: next(changes) == moment and attempt(3, second)):
            attempt(2, first)
        assert versions_at(url) <= set(succeeded)
        return next(changes) > moment

    alone(lambda: all(race(f"{url}/{moment}", moment) for moment in itertools.count()))


def test_an_export_killed_on_another_host_neither_blocks_the_next_nor_leaves_its_shards(url):
    def killed():
        export(url, 1, ONE_FILE)
        writers.socket.gethostname = lambda: "elsewhere"
        with after_each_change(lambda name: "00001-of" in name and os._exit(0)):
            export(url, 2, SHARDS)

    def job():
        assert versions_at(url) == {1} and "model-00001-of-00002.safetensors" in files_at(url)
        export(url, 3, SHARDS)
        # The other may be alive, and about to write its second shard.
        assert not any(name.startswith("model-0") for name in files_at(url)) and versions_at(url) == {3}
        export(url, 4, ONE_FILE)
        assert [name for name in files_at(url) if not name.endswith("-writer")] == [MODEL]

    alone(killed, may_die=[0])
    alone(job)


def test_an_export_that_fails_takes_its_shards_back(url):
    def job():
        export(url, 1, SHARDS)
        lazy = load(url, lazy=True)
        tree = {"a": lazy["a"], "b": lazy["b"][torch.tensor([9])]}
        assert "cannot compute 'b'" in message_of(CheckpointError, export_pretrained, tree, url, max_shard_size=1)
        assert_tidy(url, 1)

    alone(job)


def test_ranks_share_the_uploads_of_a_live_tree_and_a_failure_on_one_changes_nothing(url):
    def job(backend):
        mesh = fmesh.make_mesh((2,), ("dp",))
        for version, size in enumerate([SHARDS, SHARDS, ONE_FILE]):
            live = {name: put(torch.full((4,), float(version)), mesh, backend, "dp") for name in "ab"}
            export_pretrained(live, url, backend, max_shard_size=size)
            assert_tidy(url, version)
        tree = {"a": live["a"], "b": fmesh.defer(live)["b"][torch.tensor([9] * 4)]}
        assert "cannot compute 'b'" in message_of(
            CheckpointError, export_pretrained, tree, url, backend, max_shard_size=1
        )
        torch.distributed.barrier()
        assert versions_at(url) == {2} and not [name for name in files_at(url) if "-of-" in name]

    bound_run(2, job)


def test_a_file_may_be_larger_than_5_gib(url):
    """The upload is told the size, from which it works out its parts. The bytes are left out here."""

    def job():
        huge, create = torch.zeros(1, dtype=torch.uint8).expand(6 << 30), ObjectStore.create
        with (
            mock.patch("fmesh._checkpoint.exported_tensors.OutputFile.write"),
            mock.patch.object(ObjectStore, "create", autospec=True, side_effect=create) as created,
        ):
            fmesh.export_pretrained({"a": huge, "b": torch.zeros(1)}, url)
        return [call.args[1:3] for call in created.call_args_list]

    assert ("model-00001-of-00002.safetensors", 6 << 30) in alone(job)
