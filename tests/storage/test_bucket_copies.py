"""`copy` to and from buckets, also with a fault at each request."""

import itertools
import warnings

import pytest

import fmesh
from fmesh import CheckpointError, CheckpointNotFound, copy, load, save
from fmesh._cli import main
from fmesh._storage import object_client

from compare import assert_same
from faults import error
from harness import grid
from mock_store import MockStore, in_a_process

TREE = {"w": grid(3, 2), "step": 7}
FILES = {"fmesh": 2, "torch": 3}
each_format = pytest.mark.parametrize("format", ["fmesh", "torch"])


@each_format
@in_a_process
def test_to_a_bucket_within_it_and_back(format, tmp_path):
    url = MockStore("s3").start().url
    save(tmp_path / "a", TREE)
    for source, destination in itertools.pairwise([tmp_path / "a", f"{url}/b", f"{url}/c", tmp_path / "d"]):
        copy(source, destination, format=format)
    assert_same(load(tmp_path / "d"), TREE)
    assert main(["diff", str(tmp_path / "a"), f"{url}/c"]) == main(["verify", "--finite", f"{url}/c"]) == 0
    with pytest.raises(CheckpointError, match="already holds"):
        copy({"other": 1}, f"{url}/c", format=format)


@pytest.mark.slow
@each_format
@pytest.mark.parametrize("fault", ["lost answer", "outage"])
@in_a_process
def test_after_a_fault_the_copy_is_whole_or_a_second_try_works(format, fault, tmp_path):
    store = MockStore("s3").start()
    warnings.simplefilter("ignore")
    object_client._FIRST_PAUSE = 0.001
    save(tmp_path, TREE)
    for victim in itertools.count():
        requests, url = itertools.count(), f"{store.url}/{victim}"

        def choose(number, request, victim=victim, requests=requests):
            own = next(requests)
            if fault == "outage":  # It lasts, so the call can undo nothing, as after a kill.
                return error(400, "InvalidRequest") if own >= victim else None
            return "lose" if own == victim else None

        store.choose = choose
        try:
            copy(tmp_path, url, format=format)
        except CheckpointError:
            assert fault == "outage", victim
        store.choose = lambda number, request: None
        try:
            fmesh.verify(url)
        except CheckpointNotFound:
            copy(tmp_path, url, format=format)
            assert len([key for key in store.blobs if key.startswith(f"{victim}/")]) == FILES[format], victim
        assert_same(load(url), TREE)
        if next(requests) <= victim:
            break
    assert victim > 10
