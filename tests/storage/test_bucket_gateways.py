"""A gateway answers in the store's place, with status 200."""

import pytest

import fmesh
from fmesh import CheckpointError, Series, load, save
from fmesh._storage import object_answers

from faults import HTML, TAGGED_HTML
from harness import grid, message_of
from mock_store import MockStore, first, give_up_after, in_a_process, is_listing

PAGES = {"html": HTML, "tagged": TAGGED_HTML, "xml": (200, "<ok/>"), "json": (200, "{}"), "nothing": (200, "")}


def is_refused(call, *args, **options):
    with pytest.raises(CheckpointError, match="gateway") as caught:
        call(*args, **options)
    return type(caught.value) is CheckpointError


@pytest.mark.parametrize(("scheme", "page"), [*(("s3", page) for page in PAGES), ("gs", "html"), ("az", "html")])
@in_a_process
def test_a_page_is_no_empty_listing(scheme, page):
    store = MockStore(scheme).start()
    series = Series(f"{store.url}/runs/a")
    series.save(1, grid(2))
    before = dict(store.blobs)
    give_up_after(0.06)
    store.choose = lambda number, request: PAGES[page] if is_listing(request) else None
    assert is_refused(series.latest) and is_refused(series.save, 0, grid(3))
    assert is_refused(save, f"{series.root}/step-1", grid(3), overwrite=True)
    assert store.blobs == before and load(f"{series.root}/step-1").equal(grid(2))


@pytest.mark.parametrize("others", [0, 5])
@in_a_process
def test_a_page_for_one_folder_alone_is_contradicted_by_its_parent(others):
    store = MockStore().start()
    object_answers._PAGE = store.page_size = 4
    for number in range(others):
        save(f"{store.url}/{number}", 1)
    series = Series(f"{store.url}/run")
    series.save(1, 1)
    give_up_after(0.06)
    store.choose = lambda number, request: HTML if "prefix=run" in request.path else None
    assert is_refused(series.latest)


@in_a_process
def test_a_page_does_not_end_a_long_listing():
    store = MockStore().start()
    object_answers._PAGE = store.page_size = 3
    series = Series(store.url)
    for step in range(6):
        series.save(step, step)
    assert series.latest().step == 5
    store.choose = first(lambda request: "continuation-token" in request.path, HTML)
    assert series.latest().step == 5


@pytest.mark.parametrize("page", ["html", "tagged"])
@in_a_process
def test_a_page_is_no_file_and_no_proof_of_a_put(page):
    store = MockStore().start()
    save(store.url, grid(2))
    give_up_after(0.06)
    for method in ("HEAD", "GET"):
        store.choose = lambda number, request, method=method: PAGES[page] if request.command == method else None
        assert is_refused(load, store.url)
    store.choose = lambda number, request: PAGES[page] if request.command == "PUT" and ".json" in request.path else None
    assert is_refused(save, store.url, grid(3), overwrite=True) and load(store.url).equal(grid(2))
    assert is_refused(fmesh.export, store.url, f"{store.url}/w.json")


@in_a_process
def test_a_page_is_no_proof_of_a_delete_on_gcs():
    store = MockStore("gs").start()
    save(store.url, grid(2))
    store.choose = first(lambda request: request.command == "DELETE", HTML)
    assert "still there" in message_of(CheckpointError, fmesh.delete, store.url)
    assert load(store.url).equal(grid(2))


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
@in_a_process
def test_what_is_really_empty_is_a_fresh_start(scheme):
    store = MockStore(scheme).start()
    assert Series(f"{store.url}/a/b").latest() is None and Series(store.url).latest() is None and not store.blobs
    with pytest.raises(fmesh.CheckpointNotFound):
        load(f"{store.url}/a")
    save(f"{store.url}/other", 1)
    store.rights = {"get", "list"}
    assert Series(f"{store.url}/a/b").latest() is None


@in_a_process
def test_keys_that_may_list_only_their_own_prefix_can_start_afresh():
    store = MockStore().start()
    store.choose = lambda number, request: (403, "") if is_listing(request) and "=mine" not in request.path else None
    series = Series(f"{store.url}/mine/run")
    assert series.latest() is None
    series.save(1, 1)
    assert series.latest().step == 1


@in_a_process
def test_keys_that_may_not_write_cannot_prove_a_whole_bucket_empty():
    store = MockStore().start()
    store.rights = {"get", "list"}
    assert "Put any file into the bucket" in message_of(CheckpointError, Series(store.url).latest)


@in_a_process
def test_a_folder_that_cannot_be_searched_is_no_fresh_start():
    store = MockStore().start()
    save(f"{store.url}/run/old/last", 1)
    give_up_after(0.06)
    store.choose = lambda number, request: "drop" if "old" in request.path else None
    assert "cannot be reached" in message_of(CheckpointError, Series(f"{store.url}/run").latest)


@in_a_process
def test_a_listing_that_leaves_out_a_manifest_does_not_send_a_run_back():
    store = MockStore().start()
    series = Series(store.url)
    for step in (1, 2):
        series.save(step, step)
    stale = "<ListBucketResult><CommonPrefixes><Prefix>step-2/logs/</Prefix></CommonPrefixes></ListBucketResult>"
    store.choose = lambda number, request: (200, stale) if request.path.endswith("prefix=step-2%2F") else None
    assert series.latest().step == 2
