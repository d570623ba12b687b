"""Deferred trees as the source of a reshard, beside the same function on whole tensors."""

import copy
import math
import random
import types
from unittest import mock

import pytest
import torch
from test_reshard import messages_received, random_mesh, random_sharding
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import fmesh
from fmesh import CheckpointError, NamedSharding, P, TensorInfo, bind, defer, make_mesh, reshard, reshard_into
from fmesh._transfer import supplier
from fmesh._transfer.schedule import Limits

from harness import bound_run, grid, message_of, put, same_on_all
from models import MLP, parallel
from subclasses import Blocks

LEARNERS, ACTORS = make_mesh((2,), ("dp",)), make_mesh((2,), ("tp",), ranks=[2, 3])


def random_move(rng, x, other):
    """One operation that only moves elements. `other` has the shape that `x` began with."""
    dim = rng.randrange(x.ndim) if x.ndim else None
    others = ["slice", "chunk", "select", "join", "expand", "cast", "index", "turn", "pad"]
    choice = rng.choice(["reshape"] * 4 + ["permute"] * 3 + others)
    if choice == "reshape" or dim is None:
        sizes, left = [], x.numel()
        for _ in range(rng.randrange(4)):
            sizes.append(rng.choice([size for size in range(1, left + 1) if left % size == 0]))
            left //= sizes[-1]
        return x.reshape(*sizes, left)
    if choice == "permute":
        return x.permute(rng.sample(range(x.ndim), x.ndim))
    if choice == "slice":
        return x[(slice(None),) * dim + (slice(rng.randrange(x.shape[dim]) // 2, None, rng.choice([1, 2, 3])),)]
    if choice == "chunk":
        return rng.choice(x.chunk(2, dim)).contiguous()
    if choice == "select":
        return rng.choice([x.select(dim, -1), rng.choice(x.unbind(dim))])
    if choice == "join":
        return rng.choice([torch.cat, torch.stack])([x, other.to(x.dtype) if other.shape == x.shape else x], dim)
    if choice == "expand":
        tiles = [rng.choice([1, 1, 2]) for _ in range(x.ndim + rng.randrange(2))]
        return rng.choice([x.repeat_interleave(2, dim), x.expand(2, *x.shape), x.repeat(tiles)])
    if choice == "index":
        index = [rng.randrange(-x.shape[dim], x.shape[dim]) for _ in range(rng.randrange(1, 7))]
        return rng.choice([x[(slice(None),) * dim + (index,)], x.index_select(dim, torch.tensor(index) % x.shape[dim])])
    if choice == "turn":
        return rng.choice([x.flip(dim), x.roll(rng.randrange(-3, 4), dim), x.roll((1, 2), (dim, -1)), x.roll(1)])
    if choice == "pad":
        return nn.functional.pad(x, [rng.randrange(-1, 3), rng.randrange(1, 3)] * min(x.ndim, 2), value=0.1)
    return x.to(rng.choice([torch.bfloat16, torch.float16, torch.float64]))


def converted(seed, w):
    rng, found = random.Random(seed), {}
    for number in range(12):
        x = w["a"]
        for _ in range(rng.randrange(6)):
            x = random_move(rng, x, w["b"]) if rng.random() < 0.9 else x * 2 + torch.ones((), dtype=x.dtype)
        found[f"out {number}"] = x
    return found


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 32), marks=pytest.mark.slow)], ids=["few", "many"])
def test_random_conversions_between_random_meshes_give_what_torch_gives(seeds):
    def job(backend):
        for seed in seeds:
            supplier.LIMITS = Limits(round=192, alone=16) if seed % 2 else Limits()
            rng = random.Random(seed)
            shape = rng.choice([(12, 6), (4, 6, 3), (24,), (5, 7)])
            whole = {"a": grid(*shape) * 1.01, "b": -grid(*shape)}
            shardings = {name: random_sharding(rng, random_mesh(rng), shape) for name in whole}
            live = {name: fmesh.device_put(whole[name], shardings[name], backend) for name in whole}
            expected, mesh = converted(seed, whole), random_mesh(rng)
            like = {
                name: TensorInfo(tuple(x.shape), torch.float32, random_sharding(rng, mesh, x.shape))
                for name, x in expected.items()
            }
            found = reshard(converted(seed, defer(live)), backend, like=like, cast=True)
            wanted = fmesh.load({k: x.float().clone() for k, x in expected.items()}, like=like, rank=backend.rank)
            for name, shard in wanted.items():
                assert found[name].to_local().equal(shard.data), (seed, name)

    bound_run(6, job, limit=300)


def fused(w):
    experts = [torch.cat([w[f"gate.{n}"], w[f"up.{n}"]]) for n in range(4)]
    rope = w["q"].view(4, 2, 2, 8).transpose(1, 2).reshape(16, 8)
    return {
        "qkv": torch.cat([w["q"], w["k"], w["v"]]),
        "experts": torch.stack(experts).transpose(1, 2).contiguous(),
        "rope": rope,
        "odd rows": w["v"].view(4, 2, 8)[:, 1],
        "odd columns": w["k"][:, 1::2],
        "picked": w["q"][[9, 2, 3, 4, 15, 0]].flip(0).roll(1, 1),
        "narrowed": w["q"].bfloat16(),
    }


def test_each_receiver_gets_only_what_it_wants_once_and_a_second_call_plans_nothing():
    shapes = {"q": 16, "k": 8, "v": 8} | {f"{name}.{n}": 6 for name in ("gate", "up") for n in range(4)}
    whole = {name: grid(rows, 8) + 1000 * number for number, (name, rows) in enumerate(shapes.items())}
    expected = fused(whole)

    def job(backend):
        live = {name: put(each, LEARNERS, backend, "dp") for name, each in whole.items()}
        is_learner, sharding = backend.rank < 2, NamedSharding(ACTORS, P("tp"))
        for name, full in expected.items():
            for is_repeated in (False, True):
                tree, like = ({name: fused(defer(live))[name]}, {}) if is_learner else ({}, {name: sharding})
                with messages_received() as sizes, mock.patch.object(supplier, "plan_fetch", wraps=supplier.plan_fetch):
                    found = reshard(tree, backend, like=like)
                    assert supplier.plan_fetch.called != is_repeated
                if is_learner:
                    assert not sizes
                else:
                    own = full.chunk(2)[backend.rank - 2]
                    assert found[name].to_local().equal(own)
                    assert sum(sizes) == own.nbytes, name
        repeated = {"k": defer(live)["k"].view(2, 4, 8).repeat_interleave(4, 0).view(32, 8)} if is_learner else {}
        with messages_received() as sizes:
            found = reshard(repeated, backend, like={} if is_learner else {"k": sharding})
        if not is_learner:
            head = whole["k"].chunk(2)[backend.rank - 2]
            assert found["k"].to_local().equal(head.repeat(4, 1))
            assert sum(sizes) == head.nbytes

    bound_run(4, job)


def test_the_conversions_of_transformers_give_the_same_and_send_nothing_unwanted():
    ops = pytest.importorskip("transformers.core_model_loading")
    whole = {"experts": grid(4, 8, 6), "matrix": grid(16, 6), "kernel": grid(4, 3, 2, 2, 2)}
    config = types.SimpleNamespace(num_attention_heads=2)

    def theirs(w):
        experts, matrix = list(w["experts"].unbind()), w["matrix"]
        cases = [
            (ops.Chunk(1), w["experts"], ["a", "b"]),
            (ops.Concatenate(1), experts, ["a"]),
            (ops.MergeModulelist(0), experts, ["a"]),
            (ops.SplitModulelist(0), w["experts"], ["a.*"]),
            (ops.Transpose(1, 2), w["experts"], ["a"]),
            (ops.Interleave(1), w["experts"], ["a"]),
            (ops.Interleave(0, inverse=True), matrix, ["a"]),
            (ops.PermuteForRope(permute_layer_names=["w"]), matrix, ["a"]),
            (ops.Conv3dToLinear(3, (2, 2, 2)), w["kernel"], ["a"]),
        ]
        found = [
            op.convert({"w": given}, source_patterns=["w"], target_patterns=names, config=config)
            for op, given, names in cases
        ]
        return [fmesh.tree.to_flat(each) for each in found]

    def job(backend):
        live = {name: put(each, LEARNERS, backend, "dp") for name, each in whole.items()}
        for deferred, expected in zip(theirs(defer(live)), theirs(whole), strict=True):
            like = dict.fromkeys(expected, NamedSharding(ACTORS, P("tp")))
            with messages_received() as sizes:
                found = reshard(deferred if backend.rank < 2 else {}, backend, like={} if backend.rank < 2 else like)
            assert all(each.to_local().equal(expected[k].chunk(2)[backend.rank - 2]) for k, each in found.items())
            assert sum(sizes) == (sum(each.nbytes for each in expected.values()) // 2 if backend.rank >= 2 else 0)

    bound_run(4, job)


def their_names(w):
    return {"both": torch.cat([w["up.weight"], w["down.weight"].T]), "bias": w["up.bias"]}


def test_one_function_serves_files_and_a_model_that_is_read_anew_as_it_trains(tmp_path):
    def job(backend):
        bound = bind(make_mesh((2, 2), ("dp", "tp")), backend)
        torch.manual_seed(0)
        plain = MLP()
        model = parallel(copy.deepcopy(plain), tp=bound["tp"].device_mesh)
        model.up = checkpoint_wrapper(model.up)
        fully_shard(model, mesh=bound["dp"].device_mesh, reshard_after_forward=False)
        weights = their_names(defer(model))
        engine = {name: torch.zeros(each.shape) for name, each in weights.items()}
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, foreach=False) for each in (plain, model)]
        for _ in range(2):
            for each, optimizer in zip((plain, model), optimizers, strict=True):
                each(torch.ones(2, 5)).sum().backward()
                optimizer.step()
                with torch.no_grad():
                    each(torch.ones(2, 5))
            reshard_into(weights, engine, backend)
            torch.testing.assert_close(engine, their_names(plain.state_dict()))
        fmesh.save(tmp_path / "step", model, backend)
        from_files = fmesh.load(their_names(fmesh.load(tmp_path / "step", lazy=True)))
        torch.testing.assert_close(engine, from_files, rtol=0, atol=0)

    bound_run(4, job)


def test_stages_may_rename_the_same_local_names_and_ties_and_values_hold():
    def job(backend):
        stage = nn.Linear(2, 3, bias=False)
        nn.init.constant_(stage.weight, backend.rank)
        turned = defer(stage)["weight"].T
        tree = {f"layers.{backend.rank}": turned, f"tied.{backend.rank}": turned, f"apart.{backend.rank}": turned * 1}
        names = [f"{kind}.{rank}" for kind in ("layers", "tied", "apart") for rank in range(2)]
        found = reshard(tree | {"version": 7}, backend, like=dict.fromkeys([*names, "version"]))
        assert found.pop("version") == 7
        assert all(each.equal(torch.full((2, 3), float(name[-1]))) for name, each in found.items())
        assert found["layers.1"] is found["tied.1"] is not found["apart.1"]
        assert list(reshard(tree, backend, like=None)) == list(tree)

    bound_run(2, job)


def test_mistakes_are_one_error_on_all_ranks_and_the_backend_goes_on(tmp_path):
    fmesh.export({"w": grid(4, 2)}, file := tmp_path / "w.safetensors")

    def job(backend):
        rank, same = backend.rank, defer(grid(4, 2))
        layer, counts = nn.Linear(2, 2), {"w": grid(2), "step": 1}
        before, counted = defer(layer), defer(counts)
        layer.bfloat16()
        counts["step"] = 2
        trees = {
            "differs between rank 0 and rank 1": {"w": defer(grid(4, 2) + rank).T},
            "must not depend on the rank": {"w": same.chunk(2)[rank]},
            "must keep its dtype and shape": before,
            "only tensors are read anew": counted,
            "comes from files": {"w": same + fmesh.load(file, lazy=True)["w"]},
            "stored in parts": {"w": defer(Blocks.of(grid(4, 4))).T},
            "cannot compute": {"w": same[torch.tensor([9])]},
        }
        texts = [message_of(CheckpointError, reshard, tree, backend, like=None) for tree in trees.values()]
        assert [phrase for phrase, text in zip(trees, texts, strict=True) if phrase not in text] == [], texts
        own = grid(2, 2)
        assert "would spoil" in message_of(CheckpointError, reshard_into, {"w": defer(own).T}, {"w": own}, backend)
        assert reshard({"w": defer(grid(2) + rank) * 2}, backend, like=None, on_mismatch="first")["w"].tolist() == [
            0,
            2,
        ]
        assert reshard({"w": counted["w"]}, backend, like=None)["w"].tolist() == [0, 1]

        sharded = defer({"w": put(grid(4, 2), LEARNERS, backend, "dp")})
        assert "fmesh.reshard" in message_of(CheckpointError, fmesh.save, tmp_path / "step", sharded, backend)
        assert "reshard_into" in message_of(CheckpointError, fmesh.restore_into, sharded, {"w": grid(4, 2)}, backend)
        return texts

    same_on_all(bound_run(2, job))


def test_one_process_reads_whole_live_tensors_also_into_themselves():
    first, second = grid(3, 3), -grid(3, 3)
    w = defer(live := {"first": first, "second": second})
    first += 1
    fmesh.restore_into({"first": w["second"].T, "second": torch.cat(w["first"].chunk(3)[::-1])}, live)
    assert first.equal(-grid(3, 3).T)
    assert second.equal(grid(3, 3).flip(0) + 1)


def test_deferring_copies_nothing():
    huge = torch.zeros(1).expand(1 << 20, 1 << 20)
    assert math.prod(defer({"w": huge})["w"].T.contiguous().shape) == 1 << 40
