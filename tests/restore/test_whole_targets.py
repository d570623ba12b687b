"""A call that succeeds has filled all of what the caller passed, and in the caller's own containers."""

import argparse
import collections
import dataclasses
import enum
import io
import pathlib
import types

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

import fmesh
from fmesh import CheckpointError, LocalShard, NamedSharding, P, PerRank, load, make_mesh, restore_into, save

from harness import bound_run, grid, message_of, put, same_on_all


def fills(path, tree, backend):
    """Returns each call that fills in place, as a function of the target."""
    save(path, tree, backend, overwrite=True)
    return [
        lambda target, **options: restore_into(path, target, backend, **options),
        lambda target, **options: fmesh.reshard_into(tree, target, backend, **options),
        lambda target, **options: fmesh.restore(path, backend, like=target, donate=True, **options),
        lambda target, **options: fmesh.reshard(tree, backend, like=target, donate=True, **options),
    ]


def test_a_sharded_tensor_that_only_some_of_its_ranks_pass_is_refused(tmp_path):
    def job(backend):
        mesh, found = make_mesh((2, 2), ("dp", "tp"))["tp"], []
        for fill in fills(tmp_path, {"a": grid(4), "b": grid(4), "step": 1}, backend):
            a, b = (put(torch.zeros(4), mesh, backend, "tp") for _ in range(2))
            for own in (b, LocalShard(b.to_local(), NamedSharding(mesh, P("tp")), (4,), backend.rank)):
                for lacking in ({"a": a}, {"a": a, "b": torch.zeros(4)}, {"a": a, "b": None}):
                    target = (lacking if backend.rank == 3 else {"a": a, "b": own}) | {"step": 0}
                    found.append(error := message_of(CheckpointError, fill, target))
                    assert "has 'b' on (tp=2" in error and "on ranks 0-2, and not on rank 3" in error, error
                    assert not (a.to_local().any() or b.to_local().any() or target["step"])
        return found

    same_on_all(bound_run(4, job))


def test_a_sharded_model_or_optimizer_that_only_some_of_its_ranks_pass_is_refused(tmp_path):
    def job(backend):
        whole, bound = nn.Linear(2, 2), fmesh.bind(make_mesh((2,), ("dp",)), backend)
        nn.init.ones_(whole.weight), nn.init.ones_(whole.bias)
        for fill in fills(tmp_path, {"model": whole, "optimizer": torch.optim.Adam(whole.parameters())}, backend)[:2]:
            model = fully_shard(nn.Linear(2, 2, device="meta"), mesh=bound.device_mesh)
            run = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
            for lacking, name in (({}, "'(model.*|optimizer)'"), ({"model": model}, "'optimizer'")):
                with pytest.raises(CheckpointError, match=f"{name} on .* not on rank 1"):
                    fill(lacking if backend.rank else run)
            assert model.weight.is_meta
            fill(run)
            assert model.weight.full_tensor().equal(whole.weight)

    bound_run(2, job)


def test_stages_copies_and_skips_may_differ_between_ranks(tmp_path):
    def job(backend):
        mesh, rank = make_mesh((2, 2), ("pp", "tp"))["tp"], backend.rank
        other = make_mesh((2, 2), ("x", "y"))["y"]
        own, expected = "ab"[rank // 2], grid(4).chunk(2)[rank % 2]
        for number, fill in enumerate(fills(tmp_path, {"a": grid(4), "b": grid(4)}, backend)):
            fill({own: (stage := put(torch.zeros(4), mesh, backend, "tp"))})
            assert stage.to_local().equal(expected)

            # The calls that return a tree bind its meshes, so only the others let ranks name one mesh differently.
            sharding = NamedSharding(other, P("y")) if rank % 2 and number < 2 else NamedSharding(mesh, P("tp"))
            fused = torch.zeros(4)
            views = {
                key: LocalShard(view, sharding, (4,), rank) for key, view in zip("ab", fused.chunk(2), strict=True)
            }
            fill(views if rank < 2 else {})
            assert rank >= 2 or fused.equal(expected.repeat(2))

            target = {key: put(torch.zeros(4), mesh, backend, "tp") for key in "ab"}
            fill(target, skip=["b"] if rank == 1 else [])
            assert target["b"].to_local().equal(expected * (rank != 1))
            fill(target if rank else {"a": target["a"]}, skip=["b"])

    bound_run(4, job)


@pytest.mark.parametrize(
    "unknown",
    [
        lambda model: model.named_parameters(),
        lambda model: model.state_dict().values(),
        lambda model: model.state_dict,
        lambda model: set(model.parameters()),
        lambda model: type("Engine", (), {"model": model})(),
        lambda model: [model.parameters()],
        lambda model: PerRank(model.parameters()),
    ],
)
def test_what_cannot_be_filled_is_refused_unless_it_is_skipped(tmp_path, unknown):
    save(tmp_path, {"model": nn.Linear(1, 1), "step": 3})
    target = {"model": (given := unknown(nn.Linear(1, 1))), "step": 0}
    error = message_of(CheckpointError, restore_into, tmp_path, target)
    assert "at 'model" in error and "cannot fill an instance of" in error and target["step"] == 0
    assert "cannot fill an instance of" in message_of(CheckpointError, restore_into, tmp_path, given)
    restore_into(tmp_path, target, skip=["model"])
    assert target["model"] is given and target["step"] == 3


def test_any_value_that_a_tree_holds_is_a_placeholder(tmp_path):
    target = [None, 0, "", b"", 1j, {1}, range(2), np.zeros(2), np.float32(0), io.BytesIO(), pathlib.Path(), P()]
    target += [torch.Size(), torch.float32, torch.device("cpu"), enum.Enum("A", "B").B, make_mesh((1,), ("x",))]
    save(tmp_path, dict.fromkeys(range(len(target)), 7))
    restore_into(tmp_path, target := dict(enumerate(target)))
    assert set(target.values()) == {7}


def test_a_key_that_was_not_saved_is_refused_though_its_container_is_empty(tmp_path):
    tree = {"w": grid(1), "schedule": {"step": 100}, "hooks": {}, "losses": []}
    save(tmp_path / "ours", tree), dcp.save(tree, checkpoint_id=tmp_path / "theirs", no_dist=True)
    save(tmp_path / "flat", {"w": grid(1)}), fmesh.export(tmp_path / "flat", tmp_path / "w.safetensors")
    nested = [tmp_path / "ours", tmp_path / "theirs"]
    nested += [load(each, lazy=True) for each in nested]
    for source in (*nested, tmp_path / "w.safetensors"):
        for wrong in ({"schedual": {}}, {"other": []}, {"other": None}):
            assert "which is not in" in message_of(CheckpointError, load, source, like={"w": None} | wrong)
            assert "which is not in" in message_of(CheckpointError, restore_into, source, wrong, partial=True)
    assert "which is not in" in message_of(CheckpointError, load, nested[2], like={"other": {}})
    for source in nested:
        assert load(source, like={"hooks": {}, "losses": []}) == {"hooks": {}, "losses": []}


@dataclasses.dataclass
class Settings:
    lr: float


KINDS = [dict, collections.OrderedDict, argparse.Namespace, types.SimpleNamespace, Settings]


@pytest.mark.parametrize("saved", KINDS)
def test_a_container_of_plain_values_keeps_its_class_and_is_filled(tmp_path, saved):
    save(tmp_path, {"args": saved(lr=1)})
    for kind in KINDS:
        restore_into(tmp_path, target := {"args": (own := kind(lr=0))})
        assert target["args"] is own and own == kind(lr=1)
        found = load(tmp_path, like={"args": kind(lr=0)})["args"]
        assert type(found) is kind and found == own


def test_a_namespace_takes_only_names(tmp_path):
    save(tmp_path, {"args": {1: 2}})
    assert "the key 1" in message_of(CheckpointError, restore_into, tmp_path, {"args": argparse.Namespace()})
