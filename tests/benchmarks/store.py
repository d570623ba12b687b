"""What collective calls cost the job's store at 16,384 ranks: the CPU time of a real TCPStore server on loopback.

Four real ranks make each call, and their ballots and verdicts are recorded. Then one process makes every rank's store
calls with those, through fmesh's own code and 64 connections, while a thread waits for them as the leader does. Another
rank that waits costs the server a little more than here, where the verdict is set before it is asked for, and so would
16,384 sockets. Each call is also replayed with the counter that small teams use.
"""

import functools
import itertools
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch.distributed as dist

import fmesh
from fmesh._job import headcount
from fmesh._job.connections import Client
from fmesh._job.exchange import PollKeys, StorePeers
from fmesh._mesh.rank_order import first_ranks

from measure import best, duration, heading, row

# isort: split
from harness import bound_run, grid, put

RANKS, CONNECTIONS = int(sys.argv[1]) if sys.argv[1:] else 16_384, 64


def record(backend, folder):
    """For each call, this rank's ballot and the verdict of each step."""
    steps, exchange, mesh = [], StorePeers.exchange, fmesh.make_mesh((2, 2), ("dp", "tp"))

    def recording(self, round):
        steps.append((round.ballot, verdict := exchange(self, round)))
        return verdict

    def steps_of(call, *args, **options):
        with mock.patch.object(StorePeers, "exchange", recording):
            call(*args, **options)
        return [steps.pop(0) for _ in list(steps)]

    found = {"`bind`, without the groups' own rendezvous": steps_of(fmesh.bind, mesh, backend)}
    weight = put(grid(8, 8), mesh, backend, ("tp", "dp"))
    state = {f"layers.{n}.weight": weight + n for n in range(1000)} | {"step": 1}
    found["`save`, 1,000 tensors"] = steps_of(fmesh.save, folder, state, backend)
    return found | {"`restore` with `like`": steps_of(fmesh.restore, folder, backend, like=state)}


def serve(pipe):
    store = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    pipe.send(store.port)
    while pipe.recv():
        pipe.send(time.process_time())


class Counting:
    calls = 0

    def __init__(self, store):
        self._store = store

    def __getattr__(self, name):
        Counting.calls += name != "set_timeout"
        return getattr(self._store, name)


def replay(leader, clients, call, first, others):
    """`first` are rank 0's steps, and `others` those of the last real rank."""
    ranks, rest = first_ranks(RANKS), [(rank, clients[rank % CONNECTIONS]) for rank in range(1, RANKS)]
    with ThreadPoolExecutor(1) as thread:
        for step, ((own, verdict), (ballot, _)) in enumerate(zip(first, others, strict=True)):
            keys = [PollKeys(str(call), step, rank, ranks) for rank in range(RANKS)]
            keys[0].send(leader, own)
            full = thread.submit(keys[0].wait_until_full, leader, 60)
            for rank, client in rest:
                keys[rank].send(client, ballot)
            assert full.result() and not keys[0].has_verdict(leader) and not keys[0].read_log(leader)[0]
            keys[0].publish(leader, verdict)
            assert all(keys[rank].verdict(client, 60) == verdict for rank, client in rest)
        left = headcount.headcount(f"{call}/left", RANKS)
        left.count_in(leader, 0)
        empty = thread.submit(left.wait, leader, 60)
        for rank, client in rest:
            left.count_in(client, rank)
        assert empty.result()


def main():
    with tempfile.TemporaryDirectory() as folder:
        first, *_, last = bound_run(4, lambda backend: record(backend, Path(folder)))
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    port = ours.recv()
    leader, *clients = (Client(Counting(dist.TCPStore("127.0.0.1", port)), is_own=True) for _ in range(CONNECTIONS + 1))
    calls = itertools.count()

    def server_time():
        ours.send(True)
        return ours.recv()

    def cost(name, large_team):
        before, Counting.calls = server_time(), 0
        with mock.patch.object(headcount, "LARGE_TEAM", large_team):
            replay(leader, clients, next(calls), first[name], last[name])
        return server_time() - before

    server_column = f"The server's CPU time at {RANKS:,} ranks"
    heading("Call", "Steps", "Store calls for each rank", server_column, "With a counter", "Ratio")
    for name in first:
        counted, real = best([functools.partial(cost, name, size) for size in (RANKS + 1, headcount.LARGE_TEAM)], 3)
        each = f"{Counting.calls / RANKS:.1f}"
        row(name, len(first[name]), each, duration(real), duration(counted), f"{real / counted:.2f}")
    ours.send(False)
    server.join()


if __name__ == "__main__":
    main()
