"""Several jobs at once, each with a default group and a store of its own, and one more store that all of them reach."""

import os
import socket
from datetime import timedelta

import torch.distributed as dist

import fmesh

from harness import JOB_TIMEOUT, run

SHORT = timedelta(seconds=3)


def _store(listener, *, hosts):
    hosting = {"master_listen_fd": os.dup(listener.fileno())} if hosts else {}
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, None, hosts, JOB_TIMEOUT, wait_for_workers=False, **hosting)


def run_jobs(*jobs, may_die=(), device="cpu", **options):
    """Each job is a size and a function of a Backend and the shared store, which the first job's first rank hosts.

    Returns a list of the ranks' results for each job. The jobs whose numbers are in `may_die` may lose ranks.
    """
    places = [(number, rank) for number, (size, _) in enumerate(jobs) for rank in range(size)]
    *own, shared = listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(len(jobs) + 1)]

    def serve(index):
        number, rank = places[index]
        store, job_store = _store(shared, hosts=not index), _store(own[number], hosts=not rank)
        for listener in listeners:
            listener.close()
        dist.init_process_group("gloo", store=job_store, rank=rank, world_size=jobs[number][0], timeout=JOB_TIMEOUT)
        os.environ["LOCAL_RANK"], serve.store = str(index), store  # The store must outlive this job's function.
        return jobs[number][1](fmesh.Backend(device), store)

    try:
        mortal = [index for index, (number, _) in enumerate(places) if number in may_die]
        results = iter(run(len(places), serve, backend=None, may_die=mortal, **options))
    finally:
        for listener in listeners:
            listener.close()
    return [[next(results) for _ in range(size)] for size, _ in jobs]
