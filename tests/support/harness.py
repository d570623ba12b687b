"""Runs a function on real ranks: forked processes that talk gloo over loopback, under a time limit."""

import contextlib
import faulthandler
import gc
import itertools
import logging
import multiprocessing
import multiprocessing.connection
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

import fmesh

TORCH = tuple(map(int, torch.__version__.split(".")[:2]))
JOB_TIMEOUT = timedelta(seconds=45)
DIED = "died"
FILE_CALLS = ("mkdir", "write", "fsync", "link", "replace", "unlink", "rmdir")


def _serve(rank, world_size, job, pipe, listener, backend, timeout, limit):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    gc.freeze()  # A collection would touch, and so copy, the pages of all that the parent has made.
    faulthandler.dump_traceback_later(limit - 1, file=sys.__stderr__)
    try:
        if backend:
            hosting = {"master_listen_fd": os.dup(listener.fileno())} if rank == 0 else {}
            port = listener.getsockname()[1]
            listener.close()
            store = dist.TCPStore("127.0.0.1", port, None, rank == 0, JOB_TIMEOUT, wait_for_workers=False, **hosting)
            dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
        reply = pickle.dumps((True, job(rank)))
    except BaseException as error:
        lines = traceback.format_exception(error)
        reply = pickle.dumps((False, "".join(lines if len(lines) < 16 else [*lines[:6], "...\n", *lines[-8:]])))
    pipe.send_bytes(reply)
    time.sleep(limit)  # The other ranks may still need this one's sockets. The parent ends it.


def run(world_size, job, *, backend="gloo", timeout=JOB_TIMEOUT, limit=120, may_die=()):
    """`[job(0), job(1), ...]`. An exception or a hang on any rank fails the test.

    With `backend=None` the processes start no job. A rank in `may_die` that exits gives DIED.
    """
    context = multiprocessing.get_context("fork")
    pipes, processes, results = {}, [], {}
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(world_size):
                receiver, sender = context.Pipe(duplex=False)
                args = (rank, world_size, job, sender, listener, backend, timeout, limit)
                processes.append(context.Process(target=_serve, args=args))
                processes[-1].start()
                sender.close()
                pipes[receiver] = rank
        deadline = time.monotonic() + limit
        while pipes:
            ready = multiprocessing.connection.wait(list(pipes), deadline - time.monotonic())
            assert ready, f"ranks {sorted(pipes.values())} hung for {limit} s"
            for pipe in ready:
                rank = pipes.pop(pipe)
                try:
                    passed, results[rank] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    passed, results[rank] = rank in may_die, DIED
                assert passed, f"rank {rank}: {results[rank]}"
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[rank] for rank in range(world_size)]


def bound_run(world_size, job, **options):
    """`run` for a job that takes an open CPU Backend."""

    def with_backend(rank):
        with fmesh.Backend("cpu") as backend:
            result = job(backend)
            if not options.get("may_die"):
                dist.barrier()
            return result

    return run(world_size, with_backend, **options)


def alone(job, **options):
    """`job()` in a process of its own, with no job running."""
    return run(1, lambda rank: job(), backend=None, **options)[0]


def run_python(*arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **options) as process:
        try:
            output = process.communicate(timeout=300)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert process.returncode == 0, output
    return output


def run_script(file, *arguments):
    """What `python file arguments` prints. It runs in a fork, which spares the import of torch."""

    def job():
        with tempfile.TemporaryFile("w+") as output:
            for descriptor in (1, 2):
                os.dup2(output.fileno(), descriptor)
            sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1)
            logging.root.handlers.clear()  # pytest's own would make the script's `basicConfig` do nothing.
            sys.argv, sys.path[0] = [str(file), *map(str, arguments)], str(file.parent)
            code = None
            try:
                runpy.run_path(str(file), run_name="__main__")
            except SystemExit as end:
                code = end.code
            output.seek(0)
            return code, output.read()

    code, output = alone(job, limit=300)
    assert not code, (code, output)
    return output


def start_fake(world_size, rank=0):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def free_port():
    """A closed connection leaves the port in TIME_WAIT, so for a minute only a server that asks for it gets it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def message_of(error, call, *args, **kwargs):
    """The text of the error that the call must raise."""
    try:
        call(*args, **kwargs)
    except error as caught:
        return str(caught)
    raise AssertionError(f"{call} did not raise {error}")


def same_on_all(results):
    assert all(result == results[0] for result in results), results
    return results[0]


@contextlib.contextmanager
def group_calls():
    """Records the calls that reach the helper through which torch makes every group."""
    c10d = dist.distributed_c10d
    with mock.patch.object(c10d, "_new_process_group_helper", wraps=c10d._new_process_group_helper) as helper:
        yield helper.call_args_list


def at_file_call(number, action):
    """Runs `action` in place of this process's nth call that changes the file system."""
    counter = itertools.count()

    def wrap(call):
        return lambda *args, **options: action() if next(counter) == number else call(*args, **options)

    return mock.patch.multiple(os, **{name: wrap(getattr(os, name)) for name in FILE_CALLS})


@contextlib.contextmanager
def bytes_read():
    """Counts what this process reads from files, in a list with an item for each read."""
    counts, preadv = [], os.preadv
    with mock.patch.object(os, "preadv", lambda *args: counts.append(count := preadv(*args)) or count):
        yield counts


def put(tensor, mesh, backend, *partitions):
    return fmesh.device_put(tensor, fmesh.NamedSharding(mesh, fmesh.P(*partitions)), backend)


def grid(*shape, dtype=torch.float32):
    """A tensor whose elements all differ."""
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)
