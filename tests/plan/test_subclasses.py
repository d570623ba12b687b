"""Tensor subclasses, on stand-ins for torchao's."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import fmesh
from fmesh import CheckpointDamaged, CheckpointError, PerRank, bind, load, make_mesh, restore_into, save

from compare import assert_same, damage_last_array, data_files
from harness import bound_run, grid, message_of, put, same_on_all
from models import MLP, parallel, weights
from subclasses import BlockMomentum, Blocks, Wrapped


def layer(seed, *, wrapped, device="cpu"):
    torch.manual_seed(seed)
    made = nn.Linear(4, 7, bias=False, device=device)
    if wrapped:
        made.weight = nn.Parameter(Wrapped(made.weight.detach()))
    return made


def test_a_wrapper_is_stored_as_its_tensor_and_forgets_its_cache(tmp_path):
    expected = layer(1, wrapped=False).weight.detach()

    def job(backend):
        mesh = make_mesh((backend.world_size,), ("x",))
        device_mesh = bind(mesh, backend).device_mesh
        save(tmp_path, fully_shard(layer(1, wrapped=True), mesh=device_mesh), backend, overwrite=True)
        for wrapped, device in [(True, "cpu"), (True, "meta"), (False, "cpu")]:
            model = fully_shard(layer(2, wrapped=wrapped, device=device), mesh=device_mesh)
            if (wrapped, device) == (True, "cpu"):
                model.weight._local_tensor.scale = torch.tensor(3.0)
            restore_into(tmp_path, model, backend)
            local = model.weight._local_tensor
            assert isinstance(local, Wrapped) == wrapped and getattr(local, "scale", None) is None
            assert (local + 0).equal(put(expected, mesh, backend, "x").to_local())
            assert model(torch.eye(4)).equal(expected.T)

    bound_run(2, job)
    assert_same(load(tmp_path)["weight"], expected)
    found = load(tmp_path, like={"weight": Wrapped(torch.zeros(7, 4, dtype=torch.float64))}, cast=True)["weight"]
    assert_same(found.inner, expected.double())


def assert_same_blocks(found, expected):
    assert type(found) is Blocks
    assert_same(vars(found), vars(expected))


def test_parts_take_their_class_from_like_or_from_the_safe_globals(tmp_path):
    blocks = Blocks.of(grid(3, 4).sin())
    fmesh.save_async(tmp_path, {"a": blocks, "tied": blocks, "own": PerRank(blocks)}).result()
    assert "add_safe_globals" in message_of(CheckpointError, load, tmp_path)
    assert_same_blocks(load(tmp_path, like={"a": Blocks.of(grid(3, 4))})["a"], blocks)
    restore_into(tmp_path, target := {"a": Blocks.of(grid(3, 4)), "own": PerRank(Blocks.of(grid(3, 4)))}, skip=["tied"])
    with torch.serialization.safe_globals([Blocks]):
        found = load(tmp_path)
    for each in (found["a"], found["own"][0], target["a"], target["own"].value):
        assert_same_blocks(each, blocks)
    assert found["a"] is found["tied"] and fmesh.metadata(tmp_path)["a"].shape == (3, 4)
    assert "'context': [2]" in message_of(CheckpointError, load, tmp_path, like={"a": Blocks.of(grid(3, 4), 2)})
    assert "a plain tensor there" in message_of(
        CheckpointError, restore_into, tmp_path, {"a": grid(3, 4)}, partial=True
    )
    assert "stored in parts" in message_of(CheckpointError, fmesh.export, tmp_path, tmp_path / "out.safetensors")
    fmesh.verify(tmp_path)
    damage_last_array(data_files(tmp_path)[0])
    with pytest.raises(CheckpointDamaged, match="codes"):
        fmesh.verify(tmp_path)


def test_quantized_state_resumes_where_its_blocks_are_unchanged(tmp_path):
    def make(backend, seed, ranks):
        bound = bind(make_mesh((len(ranks),), ("dp",), ranks=ranks), backend)
        model = parallel(MLP(seed, hidden=7), bound.device_mesh)  # So only some ranks' shards divide into blocks.
        return {"model": model, "optimizer": BlockMomentum(model.parameters())}

    def go(run):
        for _ in range(2):
            run["model"](grid(2, 5).sin()).square().sum().backward()
            run["optimizer"].step(), run["optimizer"].zero_grad()
        return weights(run["model"])

    def job(backend):
        torch.serialization.add_safe_globals([Blocks])
        go(run := make(backend, 0, [0, 1]))
        local = run["optimizer"].state[run["model"].up.weight]["momentum"]._local_tensor
        assert isinstance(local, Blocks) == (backend.rank == 0)
        save(tmp_path, run, backend)
        expected = go(run)
        for target in (make(backend, 1, [0, 1]), make(backend, 1, [1, 0]), run):
            restore_into(tmp_path, target, backend)
            assert_same(go(target), expected)
        assert run["optimizer"].state[run["model"].up.weight]["momentum"]._local_tensor is local

    def elsewhere(backend):
        torch.serialization.add_safe_globals([Blocks])
        run = make(backend, 1, [0, 1, 2])
        text = message_of(CheckpointError, restore_into, tmp_path, run, backend)
        restore_into(tmp_path, run, backend, skip=["optimizer"])
        return text

    bound_run(2, job)
    fmesh.verify(tmp_path)
    assert "only as that class and in the same shards" in same_on_all(bound_run(3, elsewhere))


def test_parts_that_ranks_share_are_compared(tmp_path):
    def job(backend):
        return message_of(CheckpointError, save, tmp_path, {"a": Blocks.of(grid(4) * (1 + backend.rank))}, backend)

    assert "'a' differs" in same_on_all(bound_run(2, job))


class Shifted(Wrapped):
    """Its values are those of its tensor, times a power of two."""

    def __tensor_flatten__(self):
        return ["inner"], self.exponent

    @staticmethod
    def __tensor_unflatten__(parts, context, size=None, stride=None):
        made = Shifted(parts["inner"])
        made.exponent = context
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return func(
            *[each.inner * 2**each.exponent if type(each) is Shifted else each for each in args], **kwargs or {}
        )


def test_a_subclass_whose_context_changes_its_values_is_no_wrapper(tmp_path):
    save(tmp_path, [Shifted.__tensor_unflatten__({"inner": grid(2)}, exponent) for exponent in (0, 3)])
    with torch.serialization.safe_globals([Shifted]):
        plain, shifted = load(tmp_path)
    assert type(plain) is torch.Tensor and (shifted + 0).tolist() == [0, 8]
