"""One list of scenarios on torch's mesh and on ours: equal results, as many collectives, and the same groups."""

import collections
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import fsdp, pipelining
from torch.distributed._local_tensor import LocalTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from fmesh import Backend, bind, make_mesh

from harness import TORCH, alone, grid, group_calls, run, start_fake
from models import MLP, batch, parallel, train, weights

SIZES, NAMES = (2, 2), ("dp", "tp")


def torchs(flatten):
    mesh = init_device_mesh("cpu", SIZES, mesh_dim_names=NAMES)
    if flatten:
        mesh._flatten()
    return lambda: mesh


def ours(flatten):
    mesh = make_mesh(SIZES, NAMES)
    bound = bind([mesh, mesh.flatten() if flatten else mesh], Backend("cpu"))[0]
    return lambda: bound.device_mesh


def own(mesh):
    return grid(8, 2) + 100 * mesh.get_rank()


def reductions(mesh):
    partial = DTensor.from_local(own(mesh()), mesh(), [Partial()] * 2)
    mixed = DTensor.from_local(own(mesh()), mesh(), [Partial("avg"), Partial()])
    return partial.full_tensor(), mixed.full_tensor(), partial.redistribute(placements=[Shard(0)] * 2).to_local()


def gathers(mesh):
    tensors = [distribute_tensor(grid(rows, 3), mesh(), [Shard(0), Shard(0)]) for rows in (8, 4)]
    return [each.full_tensor() for each in tensors], tensors[0].redistribute(
        placements=[Shard(1), Replicate()]
    ).to_local()


def queries(mesh):
    root = mesh()
    names = [*NAMES, *root._flatten_mapping.keys() & {"dp_tp"}]
    slices = [root[name] for name in names]
    found = [(each.mesh.tolist(), each.get_local_rank(), each.get_coordinate(), each.shape) for each in slices]
    groups = [dist.get_process_group_ranks(root.get_group(name)) for name in names]
    return repr([found, groups, root.mesh.tolist(), slices[0]._get_root_mesh() is root, copy.deepcopy(root) == root])


def fsdp_over_tp(mesh):
    model = parallel(MLP(), mesh()["dp"], mesh()["tp"])
    return train(model, part=(mesh().get_local_rank("dp"), 2)), weights(model)


def hsdp(mesh):
    model = parallel(MLP(), mesh())
    return train(model, part=(dist.get_rank(), 4)), weights(model)


def fsdp_over_named_dims(mesh):
    model = MLP()
    for name, parameter in list(model.named_parameters()):
        owner, _, leaf = name.partition(".")
        setattr(getattr(model, owner), leaf, nn.Parameter(distribute_tensor(parameter.detach(), mesh())))
    fully_shard(model, mesh=mesh(), dp_mesh_dims=fsdp.DataParallelMeshDims(shard=NAMES))
    model(distribute_tensor(batch(0)[0], mesh(), [Shard(0)] * 2)).square().sum().backward()
    return [each.grad.full_tensor() for each in model.parameters()]


def sequence_parallel(mesh):
    model, tp = nn.Sequential(nn.LayerNorm(5), *MLP().children()), mesh()["tp"]
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "2": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(model, tp, plan)
    model(batch(0)[0].view(3, 4, 5).chunk(2, 1)[tp.get_local_rank()]).square().sum().backward()
    return [each.grad.full_tensor() for each in model.parameters()]


def compiled(mesh):
    tensor = DTensor.from_local(own(mesh()), mesh(), [Partial()] * 2)
    return torch.compile(lambda x: (x * 2).full_tensor(), backend="aot_eager", fullgraph=True)(tensor)


def from_meta(mesh):
    with torch.device("meta"):
        model = parallel(MLP(), mesh()["dp"], mesh()["tp"])
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.1)
    return train(model, range(1), part=(mesh().get_local_rank("dp"), 2))


def pipeline(schedule, stages_each):
    def scenario(mesh):
        pp, dp, count = mesh()["dp"], mesh()["tp"], 2 * stages_each
        numbers = range(pp.get_local_rank(), count, 2)
        models = [parallel(MLP(number), dp) for number in numbers]
        stages = [
            pipelining.PipelineStage(
                model,
                number,
                count,
                torch.device("cpu"),
                torch.zeros(3, 5, requires_grad=number > 0),
                torch.zeros(3, 5, requires_grad=True),
                group=pp.get_group(),
            )
            for model, number in zip(models, numbers, strict=True)
        ]
        runner = getattr(pipelining, schedule)(stages if stages_each > 1 else stages[0], 2, nn.MSELoss())
        x, y = (each.chunk(2)[dp.get_local_rank()] for each in batch(0))
        runner.step(target=y) if pp.get_local_rank() else runner.step(x)
        return [each.grad.full_tensor() for model in models for each in model.parameters()]

    scenario.__name__ = schedule
    return scenario


def dry_run(mesh):
    with FakeTensorMode():
        model = fully_shard(nn.Linear(5, 7), mesh=mesh()["dp"])
        model(torch.ones(2, 5)).sum().backward()
        try:
            ranks = tuple(mesh().mesh.shape)
        except AssertionError:
            ranks = "a real tensor is refused"
        return repr([ranks, model.weight.grad.to_local().shape])


def dry_run_beside_real_tensors(mesh):
    with FakeTensorMode(allow_non_fake_inputs=True):
        tensor = distribute_tensor(torch.ones(6, 4), mesh(), [Shard(0), Shard(1)], src_data_rank=None)
        return repr([mesh().mesh.shape, tensor.to_local().shape, tensor.full_tensor().shape])


def all_ranks_in_one_process(mesh):
    root = mesh()
    with LocalTensorMode(4):
        tensor = distribute_tensor(grid(6, 4), root, [Shard(0), Shard(1)])
        product = (tensor @ distribute_tensor(grid(4, 2), root, [Replicate(), Shard(0)])).full_tensor()
        sliced = distribute_tensor(grid(4), root["tp"], [Shard(0)])
        return [each._local_tensors for each in (tensor.to_local(), sliced.to_local())], product.reconcile()


REAL = [reductions, gathers, queries, fsdp_over_tp, hsdp, sequence_parallel, compiled, from_meta]
REAL += [pipeline("ScheduleGPipe", 1), pipeline("Schedule1F1B", 1), pipeline("ScheduleInterleaved1F1B", 2)]
FAKE = [dry_run, dry_run_beside_real_tensors, all_ranks_in_one_process]


def collectives_so_far():
    """By the ranks of their group."""
    counts = collections.Counter()
    for group in dist.distributed_c10d._world.pg_map if dist.get_backend() == "gloo" else ():
        counts[tuple(dist.get_process_group_ranks(group))] += group._get_sequence_number_for_group()
    return counts


def observe(scenarios, make, flatten):
    warnings.simplefilter("ignore")
    with group_calls() as calls:
        mesh, found = make(flatten), {}
        for scenario in scenarios:
            before = collectives_so_far()
            found[scenario.__name__] = scenario(mesh), collectives_so_far() - before
        # torch also makes a call for each group that this rank is not in.
        return found, sorted(tuple(call.args[2]) for call in calls if dist.get_rank() in call.args[2])


def compare(theirs, found):
    assert found[1] == theirs[1] and len(found[1]) == 2
    for name, (expected, collectives) in theirs[0].items():
        if TORCH == (2, 12) and name == "fsdp_over_named_dims":
            # Before each of the two uneven gathers, our ranks ask each other along both axes how they are chunked.
            collectives = collectives + collections.Counter({ranks: 2 for ranks in collectives if len(ranks) == 2})
        assert found[0][name][1] == collectives, name
        if isinstance(expected, str):
            assert found[0][name][0] == expected
        else:
            torch.testing.assert_close(found[0][name][0], expected, rtol=0, atol=0, msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("flatten", [False, True])
def test_on_real_ranks(flatten):
    scenarios = REAL + [fsdp_over_named_dims] * (flatten and hasattr(fsdp, "DataParallelMeshDims"))
    theirs, found = (
        run(4, lambda rank, make=make: observe(scenarios, make, flatten), limit=240) for make in (torchs, ours)
    )
    for pair in zip(theirs, found, strict=True):
        compare(*pair)
    assert sum(found[0][0]["reductions"][1].values()) == (3 if flatten else 6)


@pytest.mark.parametrize("scenario", FAKE, ids=lambda each: each.__name__)
def test_on_the_fake_backend(scenario):
    compare(*(alone(lambda make=make: start_fake(4) or observe([scenario], make, True)) for make in (torchs, ours)))
