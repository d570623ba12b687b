"""A fault at each request of a save, an overwrite, a prune and a publish in turn."""

import itertools
import warnings

import pytest
import torch

import fmesh
from fmesh import CheckpointError, Keep, Series, load, save
from fmesh._storage import object_client

from faults import BUSY, HTML, TAGGED_HTML, error
from mock_store import MockStore, in_a_process

ONCE = {"busy": BUSY, "lost": "lose", "tagged page": TAGGED_HTML}
"""One request has these."""
LASTING = {"refusal": error(400, "InvalidRequest"), "pages": HTML}
"""These go on to the end of the call, which can then undo nothing, as after a kill."""


def tree(version):
    return {name: torch.full((4,), float(version)) for name in "ab"}


def version_of(found):
    (version,) = torch.cat([found["a"], found["b"]]).unique().tolist()
    return version


def saved_version(url):
    try:
        return version_of(load(url))
    except fmesh.CheckpointNotFound:
        return 0


def latest_version(url):
    steps = Series(url).list()
    assert [version_of(load(each)) for each in steps] == [each.step for each in steps]
    return Series(url).latest().step


def overwrite(url, version):
    save(url, tree(version), overwrite=True)


def save_and_prune(url, version):
    Series(url, keep=Keep(last=1)).save(version, tree(version))


def publish(*sizes):
    return lambda url, version: fmesh.export_pretrained(tree(version), url, max_shard_size=sizes[version % len(sizes)])


WORK = {
    # How to write a version, how to read which is there, the version at the start, and the files at the end.
    "save": (overwrite, saved_version, 0, 2),
    "overwrite": (overwrite, saved_version, 1, 2),
    "prune": (save_and_prune, latest_version, 1, 2),
    "publish shards": (publish(16), saved_version, 1, 3),
    "publish one file": (publish(99, 16), saved_version, 1, 3),
}
QUICK = [("s3", "overwrite", "pages"), ("s3", "publish one file", "refusal")]
CASES = [
    *itertools.product(["s3"], WORK, [*ONCE, *LASTING]),
    *itertools.product(["s3 without conditions"], WORK, ["lost", "refusal"]),
    *itertools.product(["gs"], WORK, ["tagged page"]),
    *itertools.product(["az"], WORK, ["refusal"]),
]


@pytest.mark.parametrize(
    ("service", "work", "fault"),
    [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow) for case in CASES],
)
@in_a_process
def test_the_old_or_the_new_is_whole_and_the_next_save_cleans_up(service, work, fault):
    store = MockStore(service[:2], has_folders=service == "az").start()
    usual = "unconditional" if "without" in service else None
    write, read, old, files = WORK[work]
    url = f"{store.url}/run"
    warnings.simplefilter("ignore")
    object_client._GARBLED_PATIENCE = 0 if fault in LASTING else 10
    object_client._FIRST_PAUSE = 0.001
    store.choose = lambda number, request: usual
    save(f"{store.url}/other", 1)
    if old:
        write(url, old)
    start, outcomes = (dict(store.blobs), set(store.folders)), set()
    for victim in itertools.count():
        store.blobs, store.folders = dict(start[0]), set(start[1])
        requests = itertools.count()

        def choose(number, request, victim=victim, requests=requests):
            if (own := next(requests)) == victim or (own > victim and fault in LASTING):
                return (ONCE | LASTING)[fault]
            return usual

        store.choose = choose
        try:
            write(url, 2)
            allowed = {2}
        except CheckpointError as failure:
            # Only a page that passes for the answer to a write may fail a call by itself.
            assert fault in LASTING or fault == "tagged page", (victim, failure)
            allowed = {old, 2}
        store.choose = lambda number, request: usual
        found = read(url)
        assert found in allowed, victim
        outcomes.add(found)
        write(url, 3)
        left = [key for key in store.blobs if key.startswith("run/")]
        assert read(url) == 3 and len(left) == files, (victim, left)
        assert all(any(key.startswith(f"{folder}/") for key in store.blobs) for folder in store.folders), victim
        if next(requests) <= victim:
            break
    assert victim > 10 and (fault in ONCE or outcomes == {old, 2})
