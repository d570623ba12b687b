"""Credentials that lack a right, and how each service deletes."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

import fmesh
from fmesh import CheckpointError, Keep, Series, load, restore, save
from fmesh._cli import main
from fmesh._storage import locations

import s3
from faults import BUSY
from harness import alone, bound_run, grid, message_of
from mock_store import MockStore, first, in_a_process, is_listing

RIGHTS = {"s3": "s3:DeleteObject", "gs": "storage.objects.delete", "az": "blobs/delete"}


def requests_of(store, call, *args):
    before = len(store.log)
    call(*args)
    return len(store.log) - before


@pytest.mark.parametrize("scheme", RIGHTS)
@in_a_process
def test_without_the_right_to_delete_saves_work_and_one_warning_names_it(scheme, caplog):
    store = MockStore(scheme).start()
    store.rights.remove("delete")
    series = Series(f"{store.url}/run", keep=Keep(last=1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert series.latest() is None
        for step in range(6):
            series.save(step, grid(2) + step)
        save(f"{store.url}/one", 1)
        if scheme == "gs":
            assert RIGHTS["gs"] in message_of(CheckpointError, save, f"{store.url}/one", 2, overwrite=True)
        else:
            save(f"{store.url}/one", 2, overwrite=True)
        fmesh.export_pretrained({"a": grid(4), "b": grid(4)}, f"{store.url}/weights", max_shard_size=16)
    assert [RIGHTS[scheme] in str(each.message) for each in caught] == [True] and not caplog.records
    assert load(f"{store.url}/one") == (1 if scheme == "gs" else 2) and load(f"{store.url}/weights")["b"].equal(grid(4))
    assert [load(each).tolist() for each in series.list()] == [[step, step + 1] for step in range(6)]
    assert RIGHTS[scheme] in message_of(CheckpointError, fmesh.delete, series.latest())
    store.rights.add("delete")
    series.save(6, 6)
    assert {key.split("/")[1] for key in store.blobs if key.startswith("run/step")} == {"step-6"}


@in_a_process
def test_one_locked_step_does_not_stop_the_pruning_of_others():
    store = MockStore().start()
    store.delete_error = lambda key: (403, "AccessDenied") if key.startswith("step-0/fmesh-man") else None
    series = Series(store.url, keep=Keep(last=1))
    with pytest.warns(UserWarning, match="locked"):
        for step in range(4):
            series.save(step, step)
    assert [load(each) for each in series.list()] == [0, 3]


@pytest.mark.parametrize("scheme", RIGHTS)
@in_a_process
def test_neither_a_missing_key_nor_a_passing_error_ends_a_delete(scheme):
    store = MockStore(scheme).start()
    storage, names = locations.storage_at(store.url), [f"{number:02}" for number in range(64)]
    for name in names[1:]:
        with storage.create(name) as output:
            output.write(b"x")
    errors = {"17": (503, "SlowDown"), "40": (500, "InternalError")}
    store.delete_error = lambda key: errors.pop(key, None)
    store.choose = first(lambda request: request.command == "DELETE" and request.path.endswith("33"), BUSY)
    storage.delete_all(names)
    assert not store.blobs and not errors


@in_a_process
def test_empty_folders_on_azure_go_and_saves_do_not_grow():
    store = MockStore("az", has_folders=True).start()
    store.folders |= {"run", "run/step-0", f"run/step-0/fmesh-data-{'0' * 16}", "run/step-1", "run/logs"}
    series = Series(f"{store.url}/run", keep=Keep(last=1))
    assert series.latest() is None
    counts = [requests_of(store, series.save, step, grid(2)) for step in range(2, 7)]
    assert counts[1] == counts[-1] and len(store.folders) == 4
    for version in range(3):
        save(f"{store.url}/one", grid(2) + version, overwrite=True)
    assert len(store.folders) == 6
    fmesh.delete(f"{store.url}/one")
    assert len(store.folders) == 4 and "run/logs" in store.folders


@in_a_process
def test_a_file_with_the_name_of_a_folder_stays_on_azure():
    store = MockStore("az").start()
    fmesh.export({"w": grid(2)}, f"{store.url}/name")
    save(f"{store.url}/name", 1)
    fmesh.delete(f"{store.url}/name")
    assert list(store.blobs) == ["name"]


@pytest.mark.slow
@in_a_process
def test_gcs_takes_one_write_a_second_to_a_name():
    store = MockStore("gs", write_interval=1).start()
    for version in range(2):
        save(store.url, version, overwrite=True)
    assert load(store.url) == 1 and len(store.blobs) == 1


@pytest.mark.parametrize("scheme", RIGHTS)
@in_a_process
def test_keys_that_may_only_get_load_what_has_a_name(scheme, tmp_path):
    store, tree = MockStore(scheme).start(), {"a": grid(4), "b": grid(4) + 1}
    Series(store.url).save(1, tree)
    fmesh.export(tree, f"{store.url}/w.safetensors")
    fmesh.export_pretrained(tree, f"{store.url}/one")
    fmesh.export_pretrained(tree, f"{store.url}/shards", max_shard_size=16)
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(tree, checkpoint_id=tmp_path, no_dist=True)
    for file in tmp_path.iterdir():
        with locations.storage_at(store.url).create(f"torchs/{file.name}") as output:
            output.write(file.read_bytes())
    store.rights = {"get"}
    for name in ("step-1", "w.safetensors", "one", "shards", "torchs"):
        assert load(url := f"{store.url}/{name}")["b"].equal(tree["b"]) and main(["verify", url]) == 0
        assert load(url, lazy=True)["a"].shape == (4,)
    for call in (lambda: load(f"{store.url}/step-2"), Series(store.url).latest):
        with pytest.raises(CheckpointError, match="cannot list .* denied") as caught:
            call()
        assert not isinstance(caught.value, fmesh.CheckpointNotFound)


@in_a_process
def test_a_manifest_that_is_denied_is_not_passed_over_for_weights_beside_it():
    store = MockStore().start()
    fmesh.export_pretrained({"w": grid(2)}, store.url)
    store.choose = lambda number, request: (403, "") if "manifest" in request.path else None
    assert "denied" in message_of(CheckpointError, load, store.url)


def test_several_ranks_restore_with_keys_that_may_only_get(url, port, tmp_path):
    def choose(number, request):
        return (403, "") if is_listing(request) or request.path.endswith("metadata") else None

    alone(lambda: save(url, grid(3)))
    with s3.Proxy(port, tmp_path / "log", choose):
        assert all(bound_run(2, lambda backend: restore(url, backend, like=torch.zeros(3)).equal(grid(3))))
