"""Mesh costs beside torch's DeviceMesh, on the fake backend, and tree traversal."""

import pickle

import torch
import torch.distributed as dist
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.device_mesh import init_device_mesh

import fmesh

from measure import best, duration, heading, row, speedup, timed

# isort: split
from harness import bound_run, start_fake

NAMES = ("pp", "dp", "cp", "tp")
SMALL, LARGE = (2, 2, 2, 8), (2, 4096, 2, 8)
VIEWS = {
    ("pp", "replicate", "shard", "tp"): (8, 4, 64, 8),
    ("stage", "batch", "cp", "model"): (8, 128, 2, 8),
    ("layers", "copies", "expert_shard", "ep", "etp"): (8, 4, 8, 32, 2),
}


def each(operation, shape, count=2000):
    """Seconds for one operation, on meshes that have never been used."""
    meshes = [(fmesh.make_mesh(shape, NAMES), fmesh.make_mesh(shape, NAMES)) for _ in range(count)]
    return timed(lambda: operation(meshes))[0] / count


def slices(meshes):
    for mesh, _ in meshes:
        mesh["tp"]


def first_slice(shape):
    start_fake(torch.Size(shape).numel())
    theirs = init_device_mesh("cpu", shape, mesh_dim_names=NAMES)
    assert theirs["tp"].mesh.tolist() == list(fmesh.make_mesh(shape, NAMES)["tp"].ranks(0))
    # torch keeps no slices, so each of its slices is a first one too.
    count = 200 if shape == SMALL else 5
    times = best([lambda: each(slices, shape), lambda: timed(lambda: slices([(theirs, 0)] * count))[0] / count], 9)
    speedup(f"first slice, {theirs.size():,} ranks", *times)
    dist.destroy_process_group()


def in_fresh_job(world_size, job):
    start_fake(world_size)
    seconds, meshes = timed(job)
    ranks = [dist.get_process_group_ranks(group) for mesh in meshes for group in mesh.get_all_groups()]
    dist.destroy_process_group()
    return seconds, ranks


def compare_jobs(work, world_size, ours, theirs):
    runs = [[in_fresh_job(world_size, job) for _ in range(rounds)] for job, rounds in [(ours, 9), (theirs, 3)]]
    assert runs[0][0][1] == runs[1][0][1]
    speedup(work, *(min(each)[0] for each in runs))


def our_views():
    world = fmesh.make_mesh((16_384,), ("world",))
    views = [world.unflatten("world", sizes, names) for names, sizes in VIEWS.items()]
    return [bound.device_mesh for bound in fmesh.bind(views, fmesh.Backend("cpu"))]


def their_views():
    world = init_device_mesh("cpu", (16_384,), mesh_dim_names=("world",))
    return [world._unflatten(0, sizes, names) for names, sizes in VIEWS.items()]


def traversal():
    leaf = torch.zeros(1)
    tree = {f"layer{n}": {f"part{m}": dict.fromkeys("abcdefghij", leaf) for m in range(10)} for n in range(1000)}
    assert [path for path, _ in fmesh.tree.leaves_with_path(tree)] == list(flatten_state_dict(tree)[1].values())
    peers = {"torch's flatten_state_dict": flatten_state_dict}
    try:
        import jax

        peers["jax.tree"] = jax.tree.leaves_with_path
    except ImportError:
        pass
    for name, peer in peers.items():
        calls = [lambda walk=walk: timed(lambda: walk(tree))[0] for walk in (fmesh.tree.leaves_with_path, peer)]
        speedup(f"leaves_with_path, 100,000 leaves, against {name}", *best(calls, 9))


def whole_tree(backend):
    sharding = fmesh.NamedSharding(fmesh.make_mesh((4,), ("dp",)), fmesh.P("dp"))
    state = {f"layers.{number}.weight": torch.ones(16, 8 + number % 4) for number in range(1000)}
    calls = [
        lambda: fmesh.device_put(state, sharding, backend),
        lambda: [fmesh.device_put(tensor, sharding, backend) for tensor in state.values()],
    ]
    return best([lambda call=call: timed(call, ready=dist.barrier)[0] for call in calls], 3)


def large_against_small():
    heading("Operation", "64 ranks", "131,072 ranks", "Ratio")
    operations = {
        "slice": slices,
        "flatten": lambda meshes: [mesh.flatten(("dp", "cp"), "batch").size for mesh, _ in meshes],
        "unflatten": lambda meshes: [mesh.unflatten("tp", (2, -1), ("a", "b")).size for mesh, _ in meshes],
        "==": lambda meshes: [mesh == other for mesh, other in meshes],
        "hash": lambda meshes: [hash(mesh) for mesh, _ in meshes],
    }
    for name, operation in operations.items():
        small, large = best([lambda o=operation, shape=shape: each(o, shape) for shape in (SMALL, LARGE)], 7)
        row(name, duration(small), duration(large), f"{large / small:.2f}")
    small, large = (len(pickle.dumps(fmesh.make_mesh(shape, NAMES))) for shape in (SMALL, LARGE))
    row("pickle size", f"{small} B", f"{large} B", f"{large / small:.2f}")


if __name__ == "__main__":
    heading("Work", "fmesh", "Peer", "Speed-up")
    first_slice(SMALL)
    first_slice(LARGE)
    compare_jobs(
        "make, bind and take `device_mesh`, 131,072 ranks",
        131_072,
        lambda: [fmesh.bind(fmesh.make_mesh(LARGE, NAMES), fmesh.Backend("cpu")).device_mesh],
        lambda: [init_device_mesh("cpu", LARGE, mesh_dim_names=NAMES)],
    )
    compare_jobs("three views of one world, 16,384 ranks", 16_384, our_views, their_views)
    traversal()
    speedup("`device_put` of 1,000 tensors on 4 real ranks, against a call for each", *bound_run(4, whole_tree)[0])
    large_against_small()
