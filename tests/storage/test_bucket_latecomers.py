"""What fmesh has given up on, or takes for done, must not change the weights behind its back."""

import http.client
import json
import threading
import time

import pytest
import safetensors.torch
import torch

import fmesh
from fmesh import CheckpointError, export_pretrained, load
from fmesh._storage import locations

from faults import BUSY, HTML, error
from harness import message_of
from mock_store import MockStore, first, give_up_after, in_a_process, is_listing, set_timeout

INDEX = "model.safetensors.index.json"


def weights(value, names="ab", size=4):
    return {name: torch.full((size,), float(value)) for name in names}


def is_delete(request):
    return request.command == "DELETE" or (request.command == "POST" and "uploadId" not in request.path)


@in_a_process
def test_an_upload_that_fell_silent_never_completes_later():
    store, answer = MockStore().start(), threading.Event()
    set_timeout(3)
    store.choose = first(lambda request: "partNumber=1" in request.path, lambda: answer.wait(60) and None)
    for value in (1, 2):
        export_pretrained(weights(value, "a", 4_500_000), store.url + "/model")
    requests = len(store.log)
    answer.set()
    time.sleep(0.5)
    assert not [each for each in store.log[requests:] if "POST" in str(each)]
    assert load(store.url + "/model")["a"].eq(2).all()


@in_a_process
def test_a_loggers_traffic_does_not_hide_a_silent_upload():
    store = MockStore().start()
    set_timeout(2)
    store.choose = lambda number, request: "silent" if request.command == "PUT" and "rank-" in request.path else None

    def log():
        connection = http.client.HTTPConnection("127.0.0.1", store.port)
        while True:
            connection.request("PUT", "/checkpoints/metrics", b"x" * 40_000)
            connection.getresponse().read()
            time.sleep(0.02)

    threading.Thread(target=log, daemon=True).start()
    assert "does not answer" in message_of(CheckpointError, fmesh.save, store.url + "/saved", torch.ones(100_000))


@pytest.mark.parametrize(("scheme", "page"), [("gs", HTML), ("s3", (404, HTML[1])), ("az", (404, HTML[1]))])
@in_a_process
def test_a_delete_that_a_gateway_answered_does_not_count(scheme, page):
    store = MockStore(scheme).start()
    export_pretrained(weights(1), store.url + "/model")
    fmesh.save(store.url + "/saved", weights(1))
    give_up_after(0.06)
    store.choose = lambda number, request: page if is_delete(request) else None
    assert "still there" in message_of(CheckpointError, fmesh.delete, store.url + "/saved")
    assert load(store.url + "/saved")["a"][0] == 1
    text = message_of(CheckpointError, export_pretrained, weights(2), store.url + "/model", max_shard_size=16)
    assert "still there" in text


@in_a_process
def test_a_series_at_the_root_of_a_bucket_does_not_start_afresh_on_a_page():
    store = MockStore().start()
    fmesh.Series(store.url).save(1, 1)
    give_up_after(0.06)
    store.choose = lambda number, request: HTML if is_listing(request) and "delimiter" in request.path else None
    assert "gateway" in message_of(CheckpointError, fmesh.Series(store.url).latest)


@in_a_process
def test_an_index_that_cannot_be_read_stops_an_export_which_then_leaves_no_turn():
    store = MockStore().start()
    files = {f"part-{name}.safetensors": safetensors.torch.save(weights(1, name)) for name in "ab"}
    files[INDEX] = json.dumps({"weight_map": {name: f"part-{name}.safetensors" for name in "ab"}}).encode()
    for name, data in files.items():
        with locations.storage_at(url := store.url + "/model").create(name) as output:
            output.write(data)

    def reads_index_in_turn(request):
        return request.command == "GET" and INDEX in request.path and any(key.endswith("-turn") for key in store.blobs)

    store.choose = first(reads_index_in_turn, error(400, "BadRequest"))
    assert INDEX in message_of(CheckpointError, export_pretrained, weights(2), url)
    give_up_after(0.06)
    store.choose = lambda number, request: (
        BUSY if request.path.endswith("/model.safetensors") and request.command == "PUT" else None
    )
    assert "throttles" in message_of(CheckpointError, export_pretrained, weights(2), url)
    assert load(url)["a"][0] == 1 and not [key for key in store.blobs if key.endswith("-turn")]
