"""What the files in tests/fixtures hold, and how they were written.

python tests/support/stored.py version-4    # for a new format version only: a released fixture is never rewritten
python tests/support/stored.py pickles      # likewise
python tests/support/stored.py torch        # plain torch.save files from the installed torch
"""

import argparse
import collections
import datetime
import difflib
import enum
import io
import pickle
import pstats
import random
import shutil
import sys
import types
import zoneinfo
from pathlib import Path, PurePosixPath, PureWindowsPath
from unittest import mock

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from optimizer_states import as_released
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import fmesh
from fmesh._core.value import PICKLE_VERSION
from fmesh._union import exchange

from data_loaders import distributed, endless, streamed, take
from harness import TORCH, bound_run, grid, put, run
from models import MLP, adamw, parallel, train
from subclasses import Blocks

FIXTURES = Path(__file__).parents[1] / "fixtures"
MESH = fmesh.make_mesh((2, 2), ("dp", "tp"), ranks=[2, 0, 3, 1], universe="stored")


def meshes():
    irregular = fmesh.make_mesh((4,), ("x",), ranks=[0, 3, 1, 2])
    spec = fmesh.P(None, ("tp", "dp"))
    return [MESH, MESH["tp"], MESH.flatten(("tp", "dp")), irregular, spec, fmesh.NamedSharding(MESH, spec)]


def plain():
    """One of each kind of container and leaf."""
    module = collections.OrderedDict(weight=grid(2, dtype=torch.bfloat16))
    module._metadata = collections.OrderedDict({"": {"version": 1}})
    return {
        "module": module,
        "containers": [collections.Counter({2: 1}), collections.defaultdict(list), collections.deque([1], 3), (), {}],
        "keys": {1: "int", "1": "str", (None, b"k"): "tuple", "a.b": grid(1), "a": {"b": grid(2)}},
        "values": [None, True, 2**125, 0.1, float("inf"), 1j, "é", b"\0", np.float64(0.5), torch.Size([2])],
        "arrays": [np.arange(3, dtype="<i2"), grid(2) * 1j, grid(2).bool(), grid(2).to(torch.float8_e4m3fn)],
        "two blocks": (torch.arange(300_001) % 251).to(torch.uint8),
        "meshes": meshes(),
    }


def sharded(backend):
    tied = put(grid(3, 2), MESH["tp"], backend, "tp")
    return {
        "fsdp over tp": torch.nn.Parameter(put(grid(7, 2), MESH, backend, ("tp", "dp"))),
        "tied": (tied, tied),
        "bound": fmesh.bind(MESH["dp"], backend),
        "own": fmesh.PerRank({"rank": backend.rank, "rng": grid(2) + backend.rank}),
        "along dp": fmesh.PerRank(tied + MESH.coordinate(backend.rank)["dp"], over=MESH["dp"]),
        f"rank {backend.rank}": backend.rank,
    }


def stepped():
    """A model and its optimizer, with values that are exact in binary."""
    model = torch.nn.Linear(2, 1)
    model.load_state_dict({"weight": grid(1, 2), "bias": grid(1)})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
    model(grid(1, 2)).sum().backward()
    optimizer.step()
    return model, optimizer


def nested():
    """A tree with each kind of container that a `tree.Structure` records, in classes that any process can import."""
    module = collections.OrderedDict(weight=1)
    module._metadata = {"": {"version": 1}}
    return {
        "module": module,
        2: [(2,), collections.deque([3], 5), collections.defaultdict(list, a=4), {}],
        "namedtuple": difflib.Match(5, 6, 7),
        "fields": pstats.StatsProfile(8, 9),
    }


def uneven(backend):
    """What only ranks with different trees store: other meshes, other orders of keys, and keys of their own."""
    stages = [put(grid(4), MESH.select("dp", index), backend, "tp") for index in range(2)]
    pair = [("a", 1), ("b", 2)]
    return {
        "on two meshes": stages[MESH.coordinate(backend.rank)["dp"]],
        f"own key {backend.rank}": grid(1) + backend.rank,
        "two orders": dict(pair[::-1] if backend.rank == 3 else pair),
    }


class Mode(enum.Enum):
    ON = (1, "on")


def newer_values():
    """The kinds of leaf and container that version 2 added."""
    stream = io.BytesIO(b"abc")
    stream.seek(1)
    moments = [datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.date(2020, 1, 2), datetime.time(3, 4)]
    return {
        "values": [{1, "a"}, frozenset([2]), range(1, 9, 2), Path("a/b"), torch.int8, torch.device("cuda", 1)],
        "times": [*moments, datetime.timedelta(1, 2, 3)],
        "classes": [Mode.ON, type(torch.__version__)("2.13")],
        "namespaces": [argparse.Namespace(a=1), types.SimpleNamespace(b=2)],
        "packed spec": fmesh.P((2, "tp")),
        "stream": stream,
    }


def of_classes():
    """Containers and keys whose classes come back only from `like`."""
    return nested() | {Mode.ON: [PurePosixPath("a/b"), PureWindowsPath("c:/d")]}


def newer_tensors(backend):
    rows = put(grid(4, 4), MESH["dp"], backend, "dp")
    blocks = type(rows)(Blocks.of(rows.to_local()), rows._spec, requires_grad=False)
    return {
        "packed": put(grid(7, 2), MESH, backend, (2, "tp"), "dp"),
        "parts": blocks,
        "whole parts": Blocks.of(grid(8)),
    }


def stepped_run():
    return dict(zip(["model", "optimizer"], stepped(), strict=True)) | {"rng": torch.Generator().manual_seed(5)}


def zoned_times():
    """What version 3 added. The second is in the hour that Berlin's clocks repeat."""
    zone = zoneinfo.ZoneInfo("Europe/Berlin")
    return [
        datetime.datetime(2024, 3, 28, 12, tzinfo=zone),
        datetime.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=zone),
    ]


def scheduled():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1.0)
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])


def write_copy(backend):
    """A copy of torch's format, which has made text of the scheduler's milestones."""
    folder = FIXTURES / "version-3"
    dcp.save({"w": put(grid(6, 2), MESH, backend, "dp"), "scheduler": scheduled()}, checkpoint_id=folder / "torch")
    if backend.rank == 0:
        fmesh.copy(folder / "torch", folder / "copy")
        shutil.rmtree(folder / "torch")


def training_run(backend, *, steps):
    """The objects that release 0.2.0 is the first to save, after some steps. Their values are exact in binary."""
    bound, rank = fmesh.bind(fmesh.make_mesh((4,), ("dp",)), backend), backend.rank
    model = torch.nn.Linear(2, 1)
    model.load_state_dict({"weight": grid(1, 2), "bias": grid(1)})
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.25, momentum=0.5)
    generators = [random.Random(rank), np.random.default_rng(rank), np.random.RandomState(rank)]
    loader = distributed(rank, 4, generator=torch.Generator().manual_seed(rank))
    total = DTensor.from_local(torch.tensor([float(rank * steps)]), bound.device_mesh, [Partial()])
    if steps:
        take(endless(loader), steps)
        fmesh.batches(48, 8, bound, seed=3)
    for _ in range(steps):
        model(grid(1, 2)).sum().backward()
        optimizer.step()
        for generator in generators:
            generator.random()
    return {"model": model, "zero": optimizer, "rng": fmesh.PerRank(generators), "loader": loader, "total": total}


def write_training_run(backend):
    folder, run = FIXTURES / "training-run", training_run(backend, steps=2)
    fmesh.Series(folder / "series").save(2, run, backend)
    fmesh.save(folder / "ours", {"w": put(grid(6, 2), MESH, backend, "dp"), **stepped_run()}, backend)
    if backend.rank == 0:
        fmesh.copy(folder / "ours", folder / "for-torch", format="torch")
        shutil.rmtree(folder / "ours")


def write_bound_axes(backend):
    """A loader whose data set divides itself, beside no tensor that would show the job's meshes."""
    mesh = fmesh.make_mesh((2, 2), ("dp", "tp"))
    fmesh.bind([mesh, mesh["tp", "dp"].flatten(name="columns")], backend)
    take(endless(loader := streamed(backend.rank // 2, 2)), 3)
    fmesh.save(FIXTURES / "bound-axes", {"data": loader}, backend)


def write_local_tier(backend):
    """Steps 1 to 3 on two hosts, of which 2 is durable."""
    folder = FIXTURES / "local-tier"
    series = fmesh.Series(folder / "root", local=folder / f"host-{backend.rank // 2}")
    for step in (1, 2, 3):
        series.save(step, {"w": put(grid(6, 2) + step, MESH, backend, "dp")}, backend, durable=step == 2)


def write_version_3(backend):
    folder, (first, second) = FIXTURES / "version-3", zoned_times()
    fmesh.save(folder / "zones", {"times": zoned_times(), first: {second}}, backend)
    fmesh.save(folder / "per-rank", fmesh.PerRank(zoned_times()[backend.rank % 2]), backend)
    with mock.patch("time.time_ns", return_value=-86_400 * 10**9):
        fmesh.Series(folder / "series").save(1, {"step": 1}, backend)


def write_version_2(backend):
    folder = FIXTURES / "version-2"
    fmesh.save(folder / "checkpoint", {"plain": plain(), "sharded": sharded(backend)}, backend)
    fmesh.save(folder / "optimizer", as_released(*stepped()), backend)
    with mock.patch.object(exchange, "FEW_OUTLINES", 0):  # As in a large job, ranks offer their own keys apart.
        fmesh.save(folder / "uneven", uneven(backend) | {"shared": [grid(n) for n in range(40)]}, backend)
    fmesh.save(folder / "newer", newer_values() | newer_tensors(backend), backend)
    fmesh.save(folder / "classes", of_classes(), backend)
    part = fmesh.bind(MESH.select("dp", 1), backend)
    if part.coordinate is not None:
        run = stepped_run() | {"rank": fmesh.PerRank(backend.rank)}
        fmesh.Series(folder / "series").save(7, run, part, metrics={"loss": 0.5, "tokens": 3})


def write_run(backend):
    """tests/fixtures/version-1/run, on 2 ranks, with the first release."""
    model = parallel(MLP(), fmesh.bind(fmesh.make_mesh((2,), ("dp",)), backend).device_mesh)
    train(model, range(2), optimizer=(optimizer := adamw(model)), part=(backend.rank, 2))
    model = torch.compile(model)
    state = {"model": model.state_dict(), "optimizer": as_released(model, optimizer), "step": 2}
    fmesh.save(FIXTURES / "version-1" / "run", state, backend)


def write_pickles(backend):
    folder, state = FIXTURES / f"version-{PICKLE_VERSION}", sharded(backend)
    unbound = {"sharded": fmesh.unbind(state), "values": [*meshes(), MESH.layout, MESH.universe]}
    torch.save(unbound, folder / f"unbound-{backend.rank}.pt")
    reordered = put(grid(3, 2), MESH["tp", "dp"], backend, "tp")
    torch.save(reordered, folder / f"raw-{backend.rank}.pt")
    if backend.rank == 0:
        (folder / "structure.pickle").write_bytes(pickle.dumps(fmesh.tree.flatten(nested())[1]))


def write_torchs(folder, rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    layer = torch.nn.Linear(2, 6, bias=False)
    layer.weight.data = grid(6, 2)
    fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    state = {
        "mesh": mesh["tp"],
        "fsdp over tp": layer.state_dict()["weight"],
        "slice": distribute_tensor(grid(6, 2), mesh["dp"], [Shard(1)]),
        "flattened": distribute_tensor(grid(6, 2), mesh._flatten("all"), [Shard(0)]),
        "unnamed": distribute_tensor(grid(6, 2), init_device_mesh("cpu", (1, 4)), [Replicate(), Shard(0)]),
    }
    folder.mkdir(exist_ok=True)
    torch.save(state, folder / f"rank{rank}.pt")


if __name__ == "__main__":
    if sys.argv[1] != "torch":
        versions = {
            "version-2": write_version_2,
            "version-3": write_version_3,
            "copy": write_copy,
            "local": write_local_tier,
            "training-run": write_training_run,
            "bound-axes": write_bound_axes,
        }
        bound_run(4, (versions | {"pickles": write_pickles})[sys.argv[1]])
    else:
        run(4, lambda rank: write_torchs(FIXTURES / f"torch-{TORCH[0]}.{TORCH[1]}", rank))
