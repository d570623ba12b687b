"""A new way to fill a tree is one class. This supplier computes its tensors, and the driver does all the rest."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import fmesh
from fmesh import CheckpointError, NamedSharding, P
from fmesh._binding.calls import team_of
from fmesh._outline.nodes import DICT, ArrayForm, ArrayNode, ContainerNode, Outline, ValueNode
from fmesh._plan.like import read_like
from fmesh._plan.plan import FillOptions, reader_of
from fmesh._restore.driver import Driver
from fmesh._restore.supplier import Delivery, Supplier
from fmesh._sharding.boxes import boxes_in, slices

from harness import bound_run, grid, message_of, same_on_all

SHAPES = {"weight": (5, 4), "bias": (5,)}
ARRAYS = {name: ArrayNode(ArrayForm("tensor", "float32", shape), name) for name, shape in SHAPES.items()}


class Counted(Outline):
    location = identity = "the counter"
    root = ContainerNode(DICT, {"model": ContainerNode(DICT, ARRAYS), "step": ValueNode(7)})


class Counting(Delivery):
    def __init__(self, wanted):
        self.wanted = wanted

    def fill(self, outs):
        for each, out in zip(self.wanted, outs, strict=True):
            for box, place in boxes_in(each.region):
                out[slices(place)] = grid(*each.array.form.shape)[slices(box)]
        return sum(out.nbytes for out in outs)


class Counter(Supplier):
    location = Counted.location

    def outline(self):
        return Counted()

    def prepare(self, wanted):
        return Counting(wanted)


def test_it_fills_a_new_tree_and_a_sharded_module_on_the_meta_device():
    def job(backend):
        team, mesh = team_of(backend), fmesh.make_mesh((2,), ("dp",))
        like = {"model": {"weight": NamedSharding(mesh, P(None, "dp"))}, "step": None}
        found = Driver(team, "count", Counter(), FillOptions(partial=True)).new_tree(read_like(like, reader_of(team)))
        assert found["model"]["weight"].full_tensor().equal(grid(5, 4)) and found["step"] == 7

        model = fully_shard(nn.Linear(4, 5, device="meta").bfloat16(), mesh=fmesh.bind(mesh, backend).device_mesh)
        target = {"model": model, "step": 0}
        Driver(team, "count", Counter(), FillOptions(donate=True, cast=True)).fill_target(target)
        assert model.weight.full_tensor().equal(grid(5, 4, dtype=torch.bfloat16)) and target["step"] == 7

    bound_run(2, job)


def test_it_gets_the_checks_of_the_driver():
    def job(backend):
        model = nn.Linear(4, 5 + backend.rank)
        before = model.weight.clone()
        driver = Driver(team_of(backend), "count", Counter(), FillOptions(donate=True))
        found = message_of(CheckpointError, driver.fill_target, {"model": model, "step": 0})
        assert model.weight.equal(before)
        return found

    assert "rank 1: 'model.weight' was saved as float32 (5, 4)" in same_on_all(bound_run(2, job))
