"""`reshard` on four real gloo ranks, beside what people write today. CPU time is summed over the ranks."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import fmesh

from checkpoints import over_ranks
from measure import best, duration, heading, row

# isort: split
from harness import bound_run

SIZES = {
    "200 MB in 50 tensors": [(1000, 1000)] * 50,
    "1,000 small tensors": [(16, 16), (32, 8), (8, 64), (32, 32)] * 250,
}


def spread(shapes, mesh, spec, backend, scale=1):
    sharding = fmesh.NamedSharding(mesh, spec)
    fmesh.bind(mesh, backend)
    if mesh.coordinate(backend.rank) is None:
        return {}
    shards = {}
    for number, shape in enumerate(shapes):
        whole = (torch.arange(shape[0] * shape[1]).reshape(shape).float() + number) * scale
        data = whole[sharding.indices(shape, backend.rank)].clone(memory_format=torch.contiguous_format)
        shards[f"layers.{number}.weight"] = fmesh.LocalShard(data, sharding, shape, backend.rank)
    return shards


def raw_send(pairs, size):
    """Each (sender, receiver) moves so many bytes in one message."""
    rank = dist.get_rank()
    operations = [(dist.irecv, a) for a, b in pairs if b == rank] + [(dist.isend, b) for a, b in pairs if a == rank]
    batch = [dist.P2POp(operation, torch.zeros(size, dtype=torch.uint8), peer) for operation, peer in operations]
    return lambda: [request.wait() for request in dist.batch_isend_irecv(batch)]


def compare(calls, like, expected):
    def timing(call, is_checked):
        for tensor in like.values():
            tensor.to_local().zero_()
        seconds = over_ranks(call)[0]
        assert not is_checked or all(like[name].to_local().equal(shard.data) for name, shard in expected.items())
        return seconds

    first = timing(calls[0], True)
    return first, *best([lambda call=call: timing(call, call is not calls[-1]) for call in calls], 5)


def to_other_ranks(backend, shapes):
    """The actors want every other tensor by rows, and the rest by columns."""
    learners, actors = (fmesh.make_mesh((2,), (name,), ranks=r) for name, r in (("dp", [0, 1]), ("tp", [2, 3])))
    tree = fmesh.bind(spread(shapes, learners, fmesh.P("dp"), backend), backend)

    def for_actors(scale):
        both = [spread(shapes, actors, spec, backend, scale) for spec in (fmesh.P("tp"), fmesh.P(None, "tp"))]
        return {name: both[number % 2][name] for number, name in enumerate(both[0])}

    expected, like = for_actors(1), fmesh.bind(for_actors(0), backend)
    link, rank, sources, targets = dist.new_group([0, 2, 3]), backend.rank, list(tree.values()), list(like.values())

    def by_broadcast():
        for number, shape in enumerate(shapes):
            whole = sources[number].full_tensor() if sources else torch.empty(shape)
            if rank != 1:
                dist.broadcast(whole, 0, link)
            if targets:
                targets[number].to_local().copy_(whole.chunk(2, number % 2)[rank - 2])

    raw = raw_send([(0, 2), (1, 3)], sum(rows * columns * 2 for rows, columns in shapes))
    return compare([lambda: fmesh.reshard(tree, backend, like=like, donate=True), by_broadcast, raw], like, expected)


def rows_to_columns(backend, shapes):
    mesh = fmesh.make_mesh((4,), ("x",))
    tree = fmesh.bind(spread(shapes, mesh, fmesh.P("x"), backend), backend)
    like = fmesh.bind(spread(shapes, mesh, fmesh.P(None, "x"), backend, 0), backend)

    def by_redistribute():
        like.update({name: tensor.redistribute(placements=[Shard(1)]) for name, tensor in tree.items()})

    pairs = [(a, b) for a in range(4) for b in range(4) if a != b]
    raw = raw_send(pairs, sum(rows * columns // 4 for rows, columns in shapes))
    calls = [lambda: fmesh.reshard(tree, backend, like=like, donate=True), by_redistribute, raw]
    return compare(calls, like, spread(shapes, mesh, fmesh.P(None, "x"), backend))


if __name__ == "__main__":
    heading("Work, CPU time", "The first call", "A repeated call", "Peer", "Speed-up", "A raw send")
    for title, job in (("2 FSDP ranks to 2 TP ranks", to_other_ranks), ("rows to columns", rows_to_columns)):
        for size, shapes in SIZES.items():
            first, ours, peer, raw = bound_run(4, lambda backend, j=job, s=shapes: j(backend, s), limit=600)[0]
            row(
                f"{title}: {size}",
                duration(first),
                duration(ours),
                duration(peer),
                f"{peer / ours:.1f}x",
                duration(raw),
            )
