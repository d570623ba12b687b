"""What a Backend makes of a launcher's variables."""

import contextlib
import os
import socket
from unittest import mock

import pytest
import torch.distributed as dist

from fmesh import Backend, BindError
from fmesh._job import loopback

from harness import JOB_TIMEOUT, alone, free_port, message_of, run

SIZES = "SLURM_STEP_NUM_TASKS OMPI_COMM_WORLD_SIZE PMI_SIZE MV2_COMM_WORLD_SIZE PALS_LOCAL_SIZE JSM_NAMESPACE_SIZE"


def world_size_with(**variables):
    with mock.patch.dict(os.environ, variables), Backend("cpu") as backend:
        return backend.world_size


def test_processes_from_other_launchers_are_not_taken_for_worlds_of_one():
    def job():
        for name in (*SIZES.split(), "FLUX_JOB_SIZE"):
            assert f"{name} says that this is one of 8" in message_of(BindError, world_size_with, **{name: "8"})
        for name in ("PMIX_RANK", "PALS_RANKID"):
            assert "process 3 of several" in message_of(BindError, world_size_with, **{name: "3"})
        assert world_size_with(PMI_SIZE="1", PMI_RANK="0", OMPI_COMM_WORLD_SIZE="", SLURM_NTASKS="8") == 1
        assert world_size_with(PMI_SIZE="8", WORLD_SIZE="1") == 1

    alone(job)


def addresses_listening_at(port):
    """Of this process's own sockets."""
    found = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as each:
            if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) and each.getsockname()[1] == port:
                found.append(each.getsockname()[0])
    return found


@pytest.mark.parametrize(("host", "libuv"), [("127.0.0.1", "1"), ("localhost", "1"), ("127.0.0.1", "0")])
def test_the_store_of_a_job_on_loopback_listens_only_there(host, libuv):
    port = free_port()

    def job(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR=host, MASTER_PORT=str(port), USE_LIBUV=libuv)
        with Backend("cpu"):
            dist.barrier()
        dist.init_process_group("gloo")  # The user's own job shares the server.
        dist.barrier()
        return addresses_listening_at(port)

    assert run(2, job, backend=None) == [["127.0.0.1"], []]


@pytest.mark.parametrize(
    "variables",
    [{"MASTER_ADDR": "node1"}, {"LOCAL_WORLD_SIZE": "1"}, {"TORCHELASTIC_USE_AGENT_STORE": "True"}, {"RANK": "1"}],
    ids=str,
)
def test_any_other_store_is_left_to_torch(variables):
    usual = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    with mock.patch.dict(os.environ, usual | variables), mock.patch.object(loopback, "_listen") as listen:
        assert loopback.host_store(JOB_TIMEOUT) is None and not listen.called


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        variables = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        assert f"MASTER_PORT={port}" in alone(lambda: message_of(BindError, world_size_with, **variables))
