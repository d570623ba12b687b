"""Slow, silent and breaking links, and the names of failures."""

import itertools
import logging
import sys
import traceback
from datetime import timedelta

import pytest
import torch

import fmesh
from fmesh import CheckpointError, Series, load, make_mesh, save
from fmesh._storage import object_upload
from fmesh._storage.object_upload import MOST_PARTS, part_size

import clouds
import s3
from faults import BUSY, HTML, Slow, error
from harness import bound_run, grid, message_of, put, run
from mock_store import MockStore, first, give_up_after, in_a_process, set_timeout

TIMED_OUT = error(400, "RequestTimeout")
ONE_PUT, IN_PARTS = 250_000, 1_500_000
"""Numbers of floats, with `small_parts`."""


def small_parts():
    object_upload.SMALLEST_PART = 5 << 20


def is_upload(request):
    return request.command == "PUT" and int(request.headers["Content-Length"]) > 1e5


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a connection's bytes")
@pytest.mark.parametrize("size", [ONE_PUT, pytest.param(IN_PARTS, marks=pytest.mark.slow)])
@in_a_process
def test_a_steady_link_may_take_longer_than_the_whole_timeout(size):
    store, uploads = MockStore().start(), []
    small_parts()
    set_timeout(1.5)
    store.choose = lambda number, request: uploads.append(number) or Slow(size * 2) if is_upload(request) else None
    save(store.url, grid(size))
    assert len(uploads) == (1 if size == ONE_PUT else 2) and load(store.url).equal(grid(size))


@pytest.mark.slow
@in_a_process
def test_so_may_a_download():
    store = MockStore().start()
    save(store.url, grid(ONE_PUT))
    set_timeout(2)
    store.choose = lambda number, request: Slow(ONE_PUT * 1.6)
    assert load(store.url).equal(grid(ONE_PUT))


@pytest.mark.parametrize("size", [pytest.param(ONE_PUT, marks=pytest.mark.slow), IN_PARTS])
@in_a_process
def test_a_silent_upload_is_repeated_and_then_given_up(size):
    store = MockStore().start()
    small_parts()
    give_up_after(0.6)
    store.choose = first(is_upload, "silent")
    save(store.url, grid(size))
    store.choose = first(is_upload, "silent", times=99)
    assert "does not answer" in message_of(CheckpointError, save, store.url, grid(size) + 1, overwrite=True)
    assert load(store.url).equal(grid(size))


@pytest.mark.slow
@in_a_process
def test_where_the_kernel_counts_no_bytes_a_slow_link_gets_time_by_its_size():
    store = MockStore().start()
    object_upload.Silence._counts = lambda self: None
    give_up_after(0.4)
    store.choose = lambda number, request: Slow(ONE_PUT * 4) if is_upload(request) else None
    save(store.url, grid(ONE_PUT))
    assert load(store.url).equal(grid(ONE_PUT))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "text"), [("silent", "does not answer"), (BUSY, "throttles")], ids=["silent", "busy"]
)
def test_every_rank_hears_why_an_upload_failed_before_the_timeout(fault, text, url, port, tmp_path):
    """The fault also meets the request that cancels the upload. A rank that was late would be named instead."""

    def job(rank):
        small_parts()
        with fmesh.Backend("cpu", timeout=timedelta(seconds=8)) as backend:
            return message_of(CheckpointError, save, url, fmesh.PerRank(grid(1 + rank * 5 * IN_PARTS)), backend)

    def choose(number, request):
        return fault if is_upload(request) or "uploadId" in request.path else None

    with s3.Proxy(port, tmp_path / "log", choose):
        assert all(text in each for each in run(2, job))


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
@in_a_process
def test_a_file_is_sent_anew_after_a_part_has_timed_out(scheme):
    store, tree = MockStore(scheme).start(), {"w": grid(IN_PARTS)}
    small_parts()
    for name, write in {
        "saved": lambda url: save(url, tree),
        "w.safetensors": lambda url: fmesh.export(tree, url),
        "one": lambda url: fmesh.export_pretrained(tree, url),
        "shards": lambda url: fmesh.export_pretrained(tree | {"b": grid(1)}, url, max_shard_size=4),
    }.items():
        store.choose = first(is_upload, TIMED_OUT)
        write(f"{store.url}/{name}")
        assert load(f"{store.url}/{name}")["w"].equal(tree["w"])
    store.choose = first(is_upload, TIMED_OUT, times=99)
    assert "(400 RequestTimeout)" in message_of(CheckpointError, save, f"{store.url}/never", tree)


def test_replicas_still_agree_after_one_has_sent_its_file_anew(url, port, tmp_path):
    def job(backend):
        small_parts()
        save(url, [put(grid(IN_PARTS) + n, make_mesh((2,), ("x",)), backend) for n in range(2)], backend)
        return load(url)[1].equal(grid(IN_PARTS) + 1)

    with s3.Proxy(port, tmp_path / "log", first(is_upload, TIMED_OUT)):
        assert bound_run(2, job) == [True, True]


@pytest.mark.parametrize("name", ["redirect", "status code: 404", 'a "b" status: 403 <Code>X', "no\u00a0break"])
@in_a_process
def test_no_word_in_a_path_is_taken_for_an_answer(name):
    store = MockStore().start()
    store.choose = lambda number, request: "drop" if number in (0, 9) else None
    save(f"{store.url}/{name}", grid(2))
    assert load(f"{store.url}/{name}").equal(grid(2)) and all(key.startswith(f"{name}/") for key in store.blobs)


def failure(call, *args):
    with pytest.raises(CheckpointError) as caught:
        call(*args)
    assert not isinstance(caught.value, fmesh.CheckpointNotFound | fmesh.CheckpointDamaged)
    shown = "".join(traceback.format_exception(caught.value))
    assert not any(secret in shown for secret in (clouds.KEY, clouds.SECRET, clouds.AZURE_KEY))
    return str(caught.value)


@in_a_process
def test_each_failure_is_named_and_only_what_can_pass_is_repeated(caplog):
    caplog.set_level(logging.DEBUG)
    lasting = {
        "s3": [
            (error(403, "AccessDenied", "on expired/redirect"), "their rights"),
            (error(403, "InvalidAccessKeyId", clouds.KEY), "does not accept the credentials"),
            (error(400, "ExpiredToken", clouds.SECRET), "have expired"),
            (error(403, "RequestTimeTooSkewed"), "clock"),
            (error(400, "AuthorizationHeaderMalformed"), "another region"),
            ((301, ""), "another region"),
            (error(400, "InvalidArgument"), "refuses the request (400 InvalidArgument)"),
        ],
        "gs": [(error(400, "ExpiredToken"), "have expired"), (error(401, "AuthenticationRequired"), "does not accept")],
        "az": [
            (error(403, "AuthenticationFailed", "Signature not valid in the specified time frame"), "have expired"),
            (error(401, "InvalidAuthenticationInfo", "The token is expired."), "have expired"),
            (error(403, "AuthenticationFailed", clouds.AZURE_KEY), "does not accept"),
        ],
    }
    for scheme, cases in lasting.items():
        store = MockStore(scheme).start()
        for answer, text in cases:
            asked = []
            store.choose = lambda number, request, answer=answer, asked=asked: asked.append(number) or answer
            for call in (lambda url: save(url, 1), load, lambda url: Series(url).latest()):
                assert text in (found := failure(call, f"{store.url}/run")) and "tried" not in found
            assert len(asked) < 30
    give_up_after(0.06)
    store = MockStore().start()
    passing = [(BUSY, "throttles"), ((429, ""), "throttles"), ((500, ""), "fails (500)"), (HTML, "gateway")]
    for answer, text in [*passing, ("drop", "cannot be reached")]:
        store.choose = lambda number, request, answer=answer: answer
        assert text in (found := failure(Series(store.url).latest)) and "tried for up to 0.06 s" in found
    set_timeout(0.2)
    store = MockStore().start()
    store.choose = lambda number, request: "silent"
    assert "does not answer" in failure(Series(store.url).latest)
    assert clouds.KEY not in caplog.text and clouds.SECRET not in caplog.text


SIZES = [0, 5 << 30, (5 << 30) + 1, 9000 * (16 << 20), 9000 * (16 << 20) + 1, 10**12, 5 << 40, 30 << 40]


@pytest.mark.parametrize("size", SIZES)
def test_parts_fit_the_limits_of_every_service(size):
    """A file is larger than its writer says, by a header of at most 100 MB."""
    assert 5 << 20 <= part_size(size) <= 4000 << 20 and -(-(size + 10**8) // part_size(size)) <= MOST_PARTS == 10_000


@in_a_process
def test_parts_are_equal_and_grow_with_the_file():
    """The same arithmetic on the wire, with limits that let a small file outgrow them."""
    store, sizes = MockStore().start(), []
    small_parts()
    object_upload.MOST_PARTS = 4
    store.choose = lambda number, request: (
        sizes.append(request.headers["Content-Length"]) if is_upload(request) else None
    )
    save(store.url, tensor := torch.ones(17 << 20, dtype=torch.uint8))
    assert [len(list(same)) for _, same in itertools.groupby(sorted(map(int, sizes)))] == [1, 2]
    assert max(map(int, sizes)) == 6 << 20 and load(store.url).equal(tensor)
