"""What collective calls cost the job's store at 16,384 ranks: the CPU time of a real TCPStore server on loopback.

Four real ranks make each call, and their ballots and verdicts are recorded. Then one process makes every rank's store
calls with those, through fmesh's own code and 64 connections. A rank that waits costs the server a little more than
here, where each key is set before it is asked for, and so would 16,384 sockets.
"""

import multiprocessing
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch.distributed as dist

import fmesh
from fmesh._job.connections import Client
from fmesh._job.exchange import PollKeys, StorePeers
from fmesh._mesh.rank_order import first_ranks

from measure import duration, heading, row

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


def replay(clients, call, first, others):
    """`first` are rank 0's steps, and `others` those of the last real rank."""
    for step, ((own, verdict), (ballot, _)) in enumerate(zip(first, others, strict=True)):
        keys = [PollKeys(str(call), step, rank, first_ranks(RANKS)) for rank in range(RANKS)]
        for rank, each in enumerate(keys):
            each.send(clients[rank % CONNECTIONS], ballot if rank else own)
        assert keys[0].wait_until_full(clients[0], 60) and not keys[0].has_verdict(clients[0])
        assert not keys[0].read_log(clients[0])[0]
        keys[0].publish(clients[0], verdict)
        assert all(keys[rank].verdict(clients[rank % CONNECTIONS], 60) == verdict for rank in range(1, RANKS))
    for rank in range(RANKS):
        StorePeers(None, rank, RANKS, first_ranks(RANKS), dist.default_pg_timeout)._count_out(
            clients[rank % CONNECTIONS], call
        )


def main():
    with tempfile.TemporaryDirectory() as folder:
        first, *_, last = bound_run(4, lambda backend: record(backend, Path(folder)))
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    port = ours.recv()
    clients = [Client(Counting(dist.TCPStore("127.0.0.1", port)), is_own=True) for _ in range(CONNECTIONS)]

    def server_time():
        ours.send(True)
        return ours.recv()

    heading("Call", "Steps", "Store calls for each rank", f"The server's CPU time at {RANKS:,} ranks")
    for call, name in enumerate(first):
        before, Counting.calls = server_time(), 0
        replay(clients, call, first[name], last[name])
        row(name, len(first[name]), f"{Counting.calls / RANKS:.1f}", duration(server_time() - before))
    ours.send(False)
    server.join()


if __name__ == "__main__":
    main()
