"""A tensor-parallel MLP's forward and backward on 2 x 2 gloo ranks: mapped, by hand, and with torch's `local_map`."""

import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import local_map

import fmesh
from fmesh import P

from measure import duration, heading, row

# isort: split
from harness import bound_run
from per_shard import draw, placed, whole_mlp

SPECS = P("dp"), P(None, "tp"), P("tp")
SIZES = {(64, 64, 256): 300, (512, 256, 1024): 120, (2048, 1024, 4096): 15}
"""The tokens, the width and the hidden width, with the number of steps."""


class SumForward(torch.autograd.Function):
    """The sum of tensor parallelism, whose backward is the identity. torch's own `all_reduce` gives wrong gradients."""

    @staticmethod
    def forward(ctx, x, group):
        dist.all_reduce(x, group=group)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def steps_for(bound, inputs, seed):
    """Returns three functions that each give this rank's blocks of the output and of the three gradients."""
    dp, tp, blocks = (
        bound.group("dp"),
        bound.group("tp"),
        [each.detach().to_local().requires_grad_() for each in inputs],
    )
    local_seed = seed.to_local()

    def mapped():
        mlp = fmesh.shard_map(
            lambda axes, *blocks: axes.psum(whole_mlp(*blocks), "tp"), bound, in_specs=SPECS, out_specs=P("dp")
        )
        return (y := mlp(*inputs)), *torch.autograd.grad(y, inputs, seed)

    def by_hand():
        y = SumForward.apply(whole_mlp(*blocks), tp)
        gradients = torch.autograd.grad(y, blocks, local_seed)
        pairs = zip(gradients, (tp, dp, dp), strict=True)
        for work in [dist.all_reduce(each, group=group, async_op=True) for each, group in pairs]:
            work.wait()
        return y, *gradients

    def with_local_map():
        mlp = local_map(
            lambda *blocks: SumForward.apply(whole_mlp(*blocks), tp),
            out_placements=[Shard(0), Replicate()],
            in_placements=[each.placements for each in inputs],
            in_grad_placements=[(Shard(0), Partial()), (Partial(), Shard(1)), (Partial(), Shard(0))],
        )
        partials = torch.autograd.grad(y := mlp(*inputs), inputs, seed)
        return y, *[each.redistribute(placements=own.placements) for each, own in zip(partials, inputs, strict=True)]

    return mapped, by_hand, with_local_map


def measured(backend, tokens, width, hidden, count):
    bound = fmesh.bind(fmesh.make_mesh((2, 2), ("dp", "tp")), backend)
    wholes = [each.float() for each in draw((tokens, width), (width, hidden), (hidden, width), (tokens, width))]
    *inputs, seed = placed(wholes, bound, [*SPECS, P("dp")])
    steps, results, collectives = steps_for(bound, inputs, seed.detach()), [], []
    for step in steps:
        step()
        with CommDebugMode() as calls:
            results.append([getattr(each, "to_local", each.detach)() for each in step()])
        collectives.append(calls.get_total_counts())
    assert all(all(map(torch.equal, results[0], others)) for others in results[1:])
    seconds = torch.zeros(2, len(steps), count, dtype=torch.float64)
    for number in range(count):
        for side in [(number + offset) % len(steps) for offset in range(len(steps))]:
            dist.barrier()
            wall, cpu = time.perf_counter(), time.process_time()
            steps[side]()
            seconds[0, side, number] = (time.perf_counter() - wall) / backend.world_size
            seconds[1, side, number] = time.process_time() - cpu
    dist.all_reduce(seconds)
    return collectives, [[statistics.median(side) for side in clock] for clock in seconds.tolist()]


if __name__ == "__main__":
    heading("Median step", "`shard_map`", "By hand", "`local_map`", "To by hand", "To `local_map`")
    for sizes, count in SIZES.items():
        collectives, clocks = bound_run(4, lambda backend, s=sizes, c=count: measured(backend, *s, c), limit=600)[0]
        for name, (ours, hand, theirs) in zip(["wall", "CPU"], clocks, strict=True):
            times = map(duration, (ours, hand, theirs))
            row(f"{' x '.join(map(str, sizes))}, {name}", *times, f"{ours / hand:.2f}", f"{ours / theirs:.2f}")
    row("collectives", *collectives, "", "")
