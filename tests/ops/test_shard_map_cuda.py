"""`shard_map` on NCCL. The four ranks share the GPUs that there are."""

import functools
import os

import pytest
import torch

import fmesh
from fmesh import BindError, NamedSharding, P, bind, make_mesh, shard_map

from harness import grid, message_of, put, run
from per_shard import (
    PROGRAMS,
    assert_same_function,
    check_program,
    check_random_program,
    draw,
    pipeline,
    tensor_parallel,
)

pytestmark = pytest.mark.cuda


def on_four_nccl_ranks(job):
    def serve(rank):
        # NCCL lets ranks share a GPU if it takes them for hosts of their own. They then talk over loopback.
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
        torch.cuda.set_device(rank % torch.cuda.device_count())
        with fmesh.Backend("cuda") as backend:
            job(bind(make_mesh((2, 2), ("dp", "tp"), ranks=[1, 3, 0, 2]), backend))
            torch.distributed.barrier()

    run(4, serve)


def test_values_and_gradients():
    def job(bound):
        for program in PROGRAMS:
            check_program(program, bound, "dp", "tp")
        for seed in range(6):
            check_random_program(seed, bound)
        packed = functools.partial(fmesh.with_sharding_constraint, shardings=P((2, "tp")))
        assert_same_function(packed, torch.clone, draw((7, 5)), bound, [P(("tp", "dp"))])
        rows = NamedSharding(bound.mesh, P("dp"))
        made = fmesh.make_array_from_callback((5, 2), rows, grid(5, 2).__getitem__, bound.backend)
        assert made.is_cuda and made.full_tensor().cpu().equal(grid(5, 2))

    on_four_nccl_ranks(job)


def test_compiled_with_inductor():
    def job(bound):
        for program in (tensor_parallel, pipeline):
            check_program(program, bound, "dp", "tp", functools.partial(torch.compile, fullgraph=True))

    on_four_nccl_ranks(job)


def test_a_forgotten_psum_is_at_most_one_call_late():
    def job(bound):
        x = put(grid(4, 4), bound.mesh, bound.backend, "dp", "tp")
        zeros, forgetful = x * 0, shard_map(lambda _, x: x.sum(1), bound, in_specs=P("dp", "tp"), out_specs=P("dp"))
        assert "along 'tp'" in message_of(BindError, forgetful, x)
        forgetful(zeros), forgetful(zeros), forgetful(x)
        assert "along 'tp'" in message_of(BindError, forgetful, zeros)

    on_four_nccl_ranks(job)
