"""Each public call whose work can grow, at any size. The growth benchmark times these, and a test counts their calls.

A case takes an `Input`, makes what it needs, and returns the call.
"""

import contextlib
import cProfile
import functools
import io
import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import fmesh
from fmesh import Keep, P, Series, load, tree
from fmesh._cli import main

from harness import alone, bound_run, start_fake
from jobs import run_jobs


class Input:
    """The makings of a case of size `n`."""

    def __init__(self, n, folder, backend=None, store=None):
        self.n, self.folder, self.backend, self.store = n, Path(folder), backend, store
        self.out = self.folder / "out"

    @functools.cached_property
    def tensors(self):
        return {f"layers.{at}.weight": torch.full((4, 4), float(at)) for at in range(self.n)}

    def saved(self, given=None, name="saved"):
        fmesh.save(self.folder / name, self.tensors if given is None else given, self.backend)
        return self.folder / name

    def lazy(self):
        return load(self.saved(), lazy=True)

    def sharding(self, *partitions):
        return fmesh.make_mesh((dist.get_world_size(),), ("x",)).sharding(*partitions or ["x"])

    def sharded(self, *partitions):
        return fmesh.device_put(self.tensors, self.sharding(*partitions), self.backend)


class Megabytes(Input):
    @functools.cached_property
    def tensors(self):
        return {f"layers.{at}.weight": torch.full((self.n * 100, 250), float(at)) for at in range(10)}


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(list(map(str, arguments))) == 0


def in_torchs_format(x):
    fmesh.copy(x.saved(), x.out, format="torch")
    return x.out


def shards(x):
    fmesh.export_pretrained(x.tensors, x.out, max_shard_size=64)
    return x.out


def series(x, **options):
    """Steps 2, 4 and so on, whose files are hard links to those of the first."""
    Series(x.out).save(2, {"w": torch.ones(2)}, metrics={"loss": 1})
    names = [file.relative_to(x.out / "step-2") for file in (x.out / "step-2").rglob("*") if file.is_file()]
    for step in range(4, 2 * x.n + 1, 2):
        for name in names:
            (file := x.out / f"step-{step}" / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(x.out / "step-2" / name, file)
    return Series(x.out, **options)


def next_step(x, *, durable=True, **options):
    """The save of an even step after an odd one, which `Keep(last=1, every=2)` then prunes."""
    steps = series(x, **options)
    Series(x.out).save(2 * x.n + 1, 1, metrics={"loss": 1})
    return partial(steps.save, 2 * x.n + 2, 1, metrics={"loss": 1}, durable=durable)


def trained(n):
    """Modules whose names differ, as a pipeline's parts do, and an optimizer for each."""
    modules = [torch.nn.ModuleDict({str(at): torch.nn.Linear(2, 2)}) for at in range(n)]
    optimizers = [torch.optim.SGD(each.parameters(), momentum=0.9) for each in modules]
    for optimizer in optimizers:
        optimizer.state.update({p: {"momentum_buffer": p.detach() + 1} for p in optimizer.param_groups[0]["params"]})
    return modules, optimizers


def merged_modules(n):
    return fmesh.merged(trained(n)[0])


def merged_run(n):
    return dict(zip(["model", "optimizer"], map(fmesh.merged, trained(n)), strict=True))


def many_groups(n):
    model = torch.nn.ModuleList(trained(n)[0])
    groups = [{"params": each.parameters(), "lr": 1 / (1 + at)} for at, each in enumerate(model)]
    return {"model": model, "optimizer": torch.optim.SGD(groups)}


def restoring(make):
    return lambda x: partial(fmesh.restore_into, x.saved(target := make(x.n)), target)


def experts(tensors, count=1):
    """The slices of `count` computed tensors, in turns."""
    computed = [torch.stack(list(tensors.values())) * (2 + at) for at in range(count)]
    return {f"{e}.{at}": w[e].reshape(2, 8) for e in range(len(tensors)) for at, w in enumerate(computed)}


def cat_then_split(tensors):
    return dict(zip(tensors, torch.cat(list(tensors.values())).split([4] * len(tensors)), strict=True))


def flipped(tensors):
    return {name: each.flip(1) for name, each in fmesh.defer(tensors).items()}


def clipping(x):
    parameters = [torch.nn.Parameter(each) for each in x.sharded().values()]
    for each in parameters:
        each.grad = each.detach().clone()
    return partial(fmesh.clip_grad_norm_, parameters, 1.0, fmesh.bind(x.sharding().mesh, x.backend))


def mapping(x):
    bound, tensors = fmesh.bind(x.sharding().mesh, x.backend), x.sharded()
    return partial(fmesh.shard_map(lambda _, local: local, bound, in_specs=P("x"), out_specs=P("x")), tensors)


def linking(x):
    link = fmesh.Link(x.store, f"size-{x.n}", x.backend, timeout=timedelta(seconds=60))
    return partial(link.receive_into if int(os.environ["LOCAL_RANK"]) else link.send, x.tensors)


def mesh_of(x):
    return fmesh.make_mesh((x.n, 8), ("dp", "tp"))


def binding_a_mesh(x):
    if dist.is_initialized():
        dist.destroy_process_group()
    start_fake(8 * x.n)
    return partial(fmesh.bind, mesh_of(x), fmesh.Backend("cpu"))


FILES = {
    "save": lambda x: partial(fmesh.save, x.out, x.tensors),
    "save_async": lambda x: partial(lambda tensors: fmesh.save_async(x.out, tensors).result(), x.tensors),
    "load": lambda x: partial(load, x.saved()),
    "restore_into": lambda x: partial(fmesh.restore_into, x.saved(), x.tensors),
    "load-lazy": lambda x: partial(lambda path: load(load(path, lazy=True)), x.saved()),
    "load-torch": lambda x: partial(load, in_torchs_format(x)),
    "copy": lambda x: partial(fmesh.copy, x.saved(), x.out),
    "copy-to-torch": lambda x: partial(fmesh.copy, x.saved(), x.out, format="torch"),
    "diff": lambda x: partial(command, "diff", x.saved(), x.saved(name="other")),
    "verify": lambda x: partial(fmesh.verify, x.saved()),
    "verify-finite": lambda x: partial(command, "verify", "--finite", x.saved()),
    "export": lambda x: partial(fmesh.export, x.saved(), x.folder / "out.safetensors"),
    "export_pretrained": lambda x: partial(fmesh.export_pretrained, x.saved(), x.out),
}
JOB = {
    "save-sharded": lambda x: partial(fmesh.save, x.out, x.sharded(), x.backend),
    "restore": lambda x: partial(fmesh.restore, x.saved(x.sharded()), x.backend, like=x.sharded(None, "x")),
    "reshard": lambda x: partial(fmesh.reshard, x.sharded(), x.backend, like=x.sharded(None, "x")),
    "reshard_into": lambda x: partial(fmesh.reshard_into, x.sharded(), x.sharded(None, "x"), x.backend),
    "reshard-deferred": lambda x: partial(fmesh.reshard_into, flipped(x.sharded()), x.tensors, x.backend),
    "stream": lambda x: partial(lambda given: sum(1 for _ in fmesh.stream(given, x.backend)), x.sharded()),
    "export-live": lambda x: partial(fmesh.export_pretrained, x.sharded(), x.out, x.backend),
    "device_put": lambda x: partial(fmesh.device_put, x.tensors, x.sharding(), x.backend),
    "clip_grad_norm_": clipping,
}
RECIPES = {
    "reshard-cat-split": lambda x: partial(
        fmesh.reshard_into, cat_then_split(fmesh.defer(x.sharded())), x.tensors, x.backend
    ),
}
OUTLINES = {
    "metadata": lambda x: partial(fmesh.metadata, x.saved()),
    "inspect": lambda x: partial(command, "inspect", x.saved()),
    "restore-skip": lambda x: partial(fmesh.restore_into, x.saved(), x.tensors, skip=list(x.tensors)[::2]),
    "defer": lambda x: partial(flipped, x.tensors),
    "tree.map": lambda x: partial(tree.map_with_path, lambda path, a, b: a, x.tensors, x.tensors),
    "tree.flatten": lambda x: partial(lambda given: tree.unflatten(*tree.flatten(given)[::-1]), x.tensors),
    "tree.to_flat": lambda x: partial(lambda given: tree.to_flat(tree.from_flat(given)), x.tensors),
    "tree.set": lambda x: partial(lambda given: tree.set(given, ("a",), tree.get(given, ("a",))), x.tensors | {"a": 1}),
}
DTENSORS = {
    "bind": lambda x: partial(fmesh.bind, fmesh.unbind(x.sharded()), x.backend),
    "unbind": lambda x: partial(fmesh.unbind, x.sharded()),
    "describe": lambda x: partial(lambda given: str(fmesh.describe(given)), x.sharded()),
    "shard_map": mapping,
    "with_sharding_constraint": lambda x: partial(fmesh.with_sharding_constraint, x.sharded(), x.sharding()),
}
LAZY = {
    "lazy-experts": lambda x: partial(lambda lazy: load(experts(lazy)), x.lazy()),
    "lazy-interleaved": lambda x: partial(lambda lazy: load(experts(lazy, 2)), x.lazy()),
    "lazy-cat-split": lambda x: partial(lambda lazy: load(cat_then_split(lazy)), x.lazy()),
    "lazy-export": lambda x: partial(fmesh.export_pretrained, experts(x.lazy(), 2), x.out),
    "lazy-copy": lambda x: partial(fmesh.copy, cat_then_split(x.lazy()), x.out),
    "defer-cat-split": lambda x: partial(fmesh.restore_into, cat_then_split(fmesh.defer(x.tensors)), x.tensors),
}
OBJECTS = {
    "merged-save": lambda x: partial(fmesh.save, x.out, merged_run(x.n)),
    "merged-modules": restoring(merged_modules),
    "merged-optimizers": restoring(merged_run),
    "merged-partial": lambda x: partial(
        fmesh.restore_into, x.saved(merged_run(2 * x.n)), merged_run(x.n), partial=True
    ),
    "merged-load_state_dict": lambda x: partial((each := merged_modules(x.n)).load_state_dict, each.state_dict()),
    "separate-objects": restoring(trained),
    "parameter-groups": restoring(many_groups),
}
STEPS = {
    "Series.save": next_step,
    "Series.save-every": lambda x: next_step(x, keep=Keep(last=1, every=2)),
    "Series.save-lowest": lambda x: next_step(x, keep=Keep(every=2, lowest={"loss": 1})),
    "Series.save-again": lambda x: partial(series(x).save, 2 * x.n, 1),
    "Series.save-local": lambda x: next_step(x, local=x.folder / "local", durable=False),
    "Series.latest": lambda x: series(x).latest,
    "Series.resume": lambda x: partial(series(x).resume, {"w": torch.zeros(2)}),
    "Series.list": lambda x: series(x).list,
}
SHARDS = {
    "shards-load": lambda x: partial(load, shards(x)),
    "shards-lazy": lambda x: partial(lambda path: load(load(path, lazy=True)), shards(x)),
    "shards-convert": lambda x: partial(fmesh.export_pretrained, shards(x), x.folder / "new", max_shard_size=64),
    "shards-convert-lazy": lambda x: partial(
        fmesh.export_pretrained, load(shards(x), lazy=True), x.folder / "new", max_shard_size=64
    ),
    "shards-copy": lambda x: partial(fmesh.copy, shards(x), x.folder / "new"),
    "shards-verify": lambda x: partial(fmesh.verify, shards(x)),
    "shards-write": lambda x: partial(fmesh.export_pretrained, x.tensors, x.out, max_shard_size=64),
    "shards-replace": lambda x: partial(fmesh.export_pretrained, x.tensors, shards(x), max_shard_size=128),
}
RANKS = {
    "make_mesh": lambda x: partial(fmesh.make_mesh, (x.n, 8), ("dp", "tp"), ranks=[*range(1, 8 * x.n), 0]),
    "bind-mesh": binding_a_mesh,
    "visualize": lambda x: partial(lambda mesh: str(fmesh.visualize(mesh)), mesh_of(x)),
}


def on_two_ranks(job):
    return bound_run(2, job)[0]


def in_two_jobs(job):
    return run_jobs((1, job), (1, job))[1][0]


class Case(NamedTuple):
    name: str
    make: Callable
    unit: str
    usual: int
    launch: Callable
    given: type = Input

    def measure(self, meter, sizes, folder):
        """What `meter` says of the call at each size, all in the same new processes. Of several, one reports."""

        def job(*handles):
            found = []
            for number, n in enumerate(sizes):
                (own := Path(folder, str(number))).mkdir(exist_ok=True)
                found.append(meter(self.make(self.given(n, own, *handles))))
            return found

        return self.launch(job)


CASES = [
    Case(name, make, *traits)
    for table, *traits in [
        (FILES | OUTLINES, "leaves", 400, alone),
        (JOB | RECIPES | DTENSORS, "leaves", 100, on_two_ranks),
        ({"Link": linking}, "leaves", 100, in_two_jobs),
        (LAZY, "leaves", 128, alone),
        (FILES, "MB", 10, alone, Megabytes),
        (JOB, "MB", 5, on_two_ranks, Megabytes),
        ({"Link": linking}, "MB", 5, in_two_jobs, Megabytes),
        (OBJECTS, "objects", 50, alone),
        (STEPS, "steps", 1000, alone),
        (SHARDS, "files", 50, alone),
        (RANKS, "hosts", 200, alone),
    ]
    for name, make in table.items()
]


def function_calls(call):
    with cProfile.Profile() as profile:
        call()
    return sum(entry.callcount for entry in profile.getstats())
