"""Two savers on a server that ignores conditions, and listings that are wrongly empty."""

import contextlib
import itertools
import multiprocessing
import os
import time
import warnings
from unittest import mock

import pytest

from fmesh import CheckpointError, load, save
from fmesh._formats.native import transaction
from fmesh._storage import writers
from fmesh._storage.object_store import ObjectStore

import s3
from harness import DIED, alone, grid, message_of, run
from other_tools import keys_under

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def without_conditions(url, port, tmp_path):
    if url.startswith("az:"):
        pytest.skip("the proxy cannot sign a changed request for Azure")
    with s3.Proxy(port, tmp_path / "log", lambda number, request: "unconditional"):
        yield


def at_the_put(action):
    """Calls `action` once, when a saver has looked for rivals and is about to put its manifest."""
    put, actions = ObjectStore._put_if, [action]
    return mock.patch.object(ObjectStore, "_put_if", lambda *args: (actions and actions.pop()(), put(*args)))


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_savers_whose_commits_overlap_one_succeeds(overwrite, url, port, without_conditions):
    claimed, shut_out = FORK.Barrier(2), transaction._shut_out

    def job(rank):
        calls, put = itertools.count(), ObjectStore._put_if
        warnings.simplefilter("error")
        transaction._shut_out = lambda *args: (next(calls) or claimed.wait(30), shut_out(*args))[1]
        ObjectStore._put_if = lambda *args: time.sleep(0.1) or put(*args)
        try:
            return save(url, grid(3) + rank, overwrite=overwrite)
        except CheckpointError as error:
            return str(error)

    if overwrite:
        alone(lambda: save(url, grid(1)))
    errors = run(2, job, backend=None)
    winner = errors.index(None)
    assert "another job saved" in errors[1 - winner]
    assert alone(lambda: load(url)).equal(grid(3) + winner) and len(keys_under(port, url)) == 2


@pytest.mark.parametrize("host", ["here", "elsewhere"])
def test_a_saver_killed_in_its_commit_blocks_other_hosts_only_until_its_claim_expires(host, url, without_conditions):
    def killed():
        if host == "elsewhere":
            writers.socket.gethostname = lambda: host
        with at_the_put(lambda: os._exit(0)):
            save(url, grid(1))

    def job():
        if host == "elsewhere":
            with mock.patch.object(time, "sleep"):
                assert "or wait for 10 minutes" in message_of(CheckpointError, save, url, grid(2))
            transaction._CLAIM_LASTS = -1
        save(url, grid(3))
        return load(url)

    assert alone(killed, may_die=[0]) == DIED
    assert alone(job).equal(grid(3))


def test_a_saver_that_froze_until_its_claim_expired_does_not_succeed_too(url, without_conditions):
    def job():
        transaction._CLAIM_LASTS = -1
        with at_the_put(lambda: save(url, grid(2))):
            assert "another job saved" in message_of(CheckpointError, save, url, grid(1))
        return load(url)

    assert alone(job).equal(grid(2))


def test_listings_that_are_all_empty_cost_no_checkpoint(url):
    def job():
        save(url, grid(1))
        with mock.patch.object(ObjectStore, "list", return_value=[]):
            save(url, grid(2), overwrite=True)
        return load(url)

    assert alone(job).equal(grid(2))


@pytest.mark.slow
@pytest.mark.parametrize("has_conditions", [True, False])
def test_a_server_that_finds_nothing_for_a_while_costs_no_checkpoint(has_conditions, url):
    """Three looks or listings in a row, from each one of an overwrite on."""

    def lying(call, nothing):
        return lambda *args: nothing if state["first"] <= next(state["calls"]) < state["first"] + 3 else call(*args)

    def job():
        ObjectStore.excludes_writers = lambda self: has_conditions
        for first in itertools.count():
            save(path := f"{url}/{first}", grid(1))
            state.update(first=first, calls=itertools.count())
            sizes = (1, 2)
            lies = {"list": lying(ObjectStore.list, []), "exists": lying(ObjectStore.exists, False)}
            with mock.patch.multiple(ObjectStore, **lies), contextlib.suppress(CheckpointError):
                save(path, grid(2), overwrite=True)
                sizes = (2,)
            assert len(load(path)) in sizes
            if next(state["calls"]) <= first:
                return first

    state = {}
    assert alone(job) > 5
