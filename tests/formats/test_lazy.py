"""Lazy trees, against the same operations on real tensors."""

import copy
import os
import pickle
import random
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F

import fmesh
from fmesh import CheckpointError, NamedSharding, P, load, make_mesh, restore, restore_into

from compare import assert_same
from harness import alone, bound_run, bytes_read, grid, message_of, put, run, same_on_all
from pretrained import write_folder

MESH = make_mesh((2, 3), ("a", "b"), ranks=[4, 0, 2, 5, 1, 3])


def random_move(draw, x, other):
    """An operation that only moves elements. `other` makes a tensor of the same shape from another saved one."""
    dim, size = (at := draw.randrange(-x.ndim, x.ndim)), x.shape[at]
    start, count = draw.randint(-size - 1, size // 2), draw.randint(1, 3)
    order = draw.sample(range(x.ndim), x.ndim)
    moves = [
        lambda: x.to(draw.choice([torch.bfloat16, torch.float16, torch.float32, torch.float64])),
        lambda: x.transpose(0, dim),
        lambda: x.permute(order).contiguous(),
        lambda: x.mT if x.ndim > 1 else x.t(),
        lambda: x.movedim(dim, 0)[start % (size + 1) // 2 : draw.choice([None, -1, 99])].movedim(0, dim),
        lambda: draw.choice(x.chunk(count, dim)),
        lambda: x.split([size // 3, size - size // 3], dim)[1],
        lambda: x.unsqueeze(dim).clone().detach() if x.ndim < 4 else x,
        lambda: x.select(dim, start % size - size) if x.ndim > 1 and size else x,
        lambda: draw.choice(x.unbind(dim)) if x.ndim > 1 and size else x,
        lambda: torch.cat([x, other(x), x.narrow(dim, 0, 0), x], dim),
        lambda: torch.stack([other(x), x], dim) if x.ndim < 4 else x,
    ]
    return draw.choice(moves)()


def random_computation(draw, x, other):
    dim = draw.randrange(x.ndim)
    computations = [
        lambda: x * 0.5 + other(x),
        lambda: x.flatten(),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x[::2],
        lambda: x.flip(dim) - x,
        lambda: F.pad(x, (1, 2)),
        lambda: x.repeat_interleave(2, dim),
        lambda: x.sort(dim)[0],
        lambda: x[torch.arange(len(x)).flip(0)],
        lambda: x[torch.arange(len(x)) != 1],
        lambda: torch.cat([x, x.new_zeros(x.shape), torch.ones(x.shape)], dim),
        lambda: x.float().view(torch.int32).float() * 1e-9 if x.stride(-1) == 1 else x,
    ]
    return draw.choice(computations)()


def chain(seed, tree):
    draw, x = random.Random(seed), tree[random.Random(seed).choice(["matrix", "cube"])]

    def other(like):
        return tree["long"][: like.numel()].view(like.shape) if like.numel() <= 5000 else like

    for _ in range(draw.randint(1, 6)):
        x = (random_computation if seed % 2 and draw.random() < 0.4 else random_move)(draw, x, other)
    return x


def random_spec(draw, ndim):
    dims = [[] for _ in range(ndim)]
    for axis in draw.sample(MESH.axis_names, draw.randint(0, 2)):
        draw.choice(dims).append(axis)
    return P(*[(2, *axes) if len(axes) == 1 and draw.random() < 0.2 else axes for axes in dims])


def shard_of(whole, sharding, rank):
    for dim, runs in enumerate(zip(*sharding.boxes(whole.shape, rank), strict=True)):
        kept = list({(run.start, run.stop): None for run in runs})
        whole = whole.index_select(dim, torch.cat([torch.arange(*run) for run in kept]))
    return whole


WRITERS = {
    "safetensors": write_folder,
    "fmesh": fmesh.save,
    "torch": lambda path, tree: dcp.save(tree, checkpoint_id=path, no_dist=True),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_random_chains_on_random_shardings(kind, tmp_path):
    real = {"matrix": grid(7, 6).sin(), "cube": grid(4, 5, 3).cos().bfloat16(), "long": grid(5000).tan().half()}
    WRITERS[kind](tmp_path, real)
    lazy, first = load(tmp_path, lazy=True), 1000 * list(WRITERS).index(kind)
    for seed in range(first, first + 200):
        draw, expected = random.Random(seed), chain(seed, real)
        with torch.inference_mode(not seed % 5):
            deferred = chain(seed, lazy)
        assert (deferred.shape, deferred.dtype) == (expected.shape, expected.dtype), seed
        sharding, rank = NamedSharding(MESH, random_spec(draw, expected.ndim)), draw.randrange(6)
        dtype = draw.choice([expected.dtype, torch.bfloat16, torch.float32])
        found = load(deferred, like=fmesh.TensorInfo(expected.shape, dtype, sharding), rank=rank, cast=True).data
        wanted = shard_of(expected.to(dtype), sharding, rank)
        torch.testing.assert_close(
            found, wanted, rtol=0, atol=0, equal_nan=True, msg=lambda text, seed=seed: f"{seed}: {text}"
        )


def test_through_random_moves_a_rank_reads_what_it_needs(tmp_path):
    """Whole rows of 128 KiB stay the last dim, so that no gap between wanted bytes is narrow enough to read across."""
    width = 1 << 15
    real = {"x": grid(6, 4, width), "y": -grid(6, 4, width)}
    lazy = load(write_folder(tmp_path, real), lazy=True)

    def moved(seed, tree):
        draw, x, y = random.Random(seed), tree["x"], tree["y"]
        for _ in range(draw.randint(1, 4)):
            dim = draw.randrange(x.ndim - 1)
            move = draw.choice(
                [
                    lambda x, y, dim=dim: (x.transpose(0, dim), y.transpose(0, dim)),
                    lambda x, y, dim=dim: (x.chunk(2, dim)[-1], y.chunk(2, dim)[-1]),
                    lambda x, y, dim=dim: (torch.cat([x, y], dim), torch.cat([y, x], dim)),
                    lambda x, y, dim=dim: (torch.stack([x, y], dim), torch.stack([y, y], dim)),
                    lambda x, y: (x.double(), y.double()),
                    lambda x, y: (x[-1], y[0]) if x.ndim > 2 else (x, y),
                ]
            )
            x, y = move(x, y)
        return x

    for seed in range(40):
        with bytes_read() as counts:
            deferred, draw = moved(seed, lazy), random.Random(seed)
            assert not counts
            sharding, rank = NamedSharding(MESH, random_spec(draw, deferred.ndim - 1)), draw.randrange(6)
            found = load(deferred, like=sharding, rank=rank).data
        assert found.equal(shard_of(moved(seed, real), sharding, rank)) and sum(counts) == 4 * found.numel(), seed


def surgery(w, other):
    heads, scale = 2, w["scale"].repeat_interleave(4, 0).repeat_interleave(4, 1)
    return {
        "qkv": torch.cat([w["q"], w["k"], w["v"]]),
        "experts": torch.stack([w[name].T for name in "qkv"]),
        "rotary": w["q"].view(heads, 2, 8 // heads // 2, 8).transpose(1, 2).reshape(8, 8),
        "vocabulary": torch.cat([w["embed"], w["embed"].mean(0, keepdim=True).expand(3, -1)]),
        "padded": F.pad(w["embed"], (0, 0, 0, 3)),
        "drawn": torch.cat([w["embed"], torch.randn(3, 8, generator=torch.Generator().manual_seed(0))]),
        "lora": w["q"] + 2.0 * (w["lora_b"] @ w["lora_a"]),
        "dequantised": (w["float8"].float() * scale).bfloat16(),
        "average": (w["q"] + other["q"]) / 2,
        "plain": grid(4, 8),
    }


def test_surgery_as_people_write_it_on_real_ranks(tmp_path):
    shapes = dict.fromkeys(["q", "k", "v", "float8"], (8, 8))
    shapes |= {"embed": (10, 8), "lora_a": (2, 8), "lora_b": (8, 2), "scale": (2, 2)}
    real = {name: (grid(*shape) + number).sin() for number, (name, shape) in enumerate(shapes.items())}
    real["float8"] = real["float8"].to(torch.float8_e4m3fn)
    write_folder(tmp_path / "hf", real)
    expected = surgery(real, {"q": grid(8, 8)})

    def job(backend):
        mesh = make_mesh((3,), ("x",))
        fmesh.save(tmp_path / "ours", {"q": put(grid(8, 8), mesh, backend, None, "x")}, backend)
        tree = surgery(*(load(tmp_path / name, lazy=True) for name in ("hf", "ours"))) | {"step": 7}
        target = {name: put(torch.zeros(each.shape), mesh, backend, "x") for name, each in expected.items()}
        restore_into(tree, target := target | {"step": 0}, backend, cast=True)
        assert target.pop("step") == 7
        assert_same(
            {name: each.full_tensor() for name, each in target.items()}, {n: e.float() for n, e in expected.items()}
        )
        assert restore(tree, backend)["lora"].equal(expected["lora"])
        if backend.rank == 0:
            fmesh.export(tree, tmp_path / "one.safetensors")
            fmesh.export_pretrained(tree, tmp_path / "folder", max_shard_size=500)

    bound_run(3, job)
    for name in ("one.safetensors", "folder"):
        found = load(tmp_path / name)
        assert_same({key: found[key] for key in expected}, expected)


def test_ranks_whose_trees_differ_are_refused(tmp_path):
    write_folder(tmp_path, {"w": grid(2)})

    def job(rank):
        with fmesh.Backend("cpu", timeout=timedelta(seconds=2)) as backend:
            w = load(tmp_path, lazy=True)["w"]
            return [message_of(CheckpointError, restore, each, backend) for each in (w * rank, w + grid(2) * rank)]

    assert all("seed what is random" in text for text in same_on_all(run(2, job)))


def test_a_lazy_tree_keeps_structure_values_and_ties(tmp_path):
    tied = grid(2)
    fmesh.save(tmp_path, {"model": [tied, tied], "own": fmesh.PerRank(grid(3)), "step": 3, "bytes": b"abc"})
    lazy = load(tmp_path, lazy=True)
    assert lazy["model"][0] is lazy["model"][1] and (lazy["step"], lazy["bytes"]) == (3, b"abc")
    assert repr(lazy["own"]) == "(<deferred float32 tensor of shape (3,)>,)"
    found = load(load(copy.deepcopy(lazy), lazy=True))
    assert_same(found, load(tmp_path))
    assert found["model"][0] is found["model"][1] and fmesh.metadata(lazy) == fmesh.metadata(found)


def test_a_real_operand_counts_as_it_was_then(tmp_path):
    total = load(write_folder(tmp_path, {"w": grid(2)}), lazy=True)["w"] + (operand := torch.ones(2))
    operand.zero_()
    assert load(total).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("use", "text"),
    [
        *[(each, "in place") for each in (lambda w: w.mul_(2), lambda w: w.__setitem__(0, 1), grid(2, 2).copy_)],
        *[(each, "random") for each in (torch.randn_like, F.dropout, torch.bernoulli)],
        *[(each, "has no values yet") for each in (lambda w: w.sum().item(), lambda w: w.equal(w), torch.nonzero)],
        *[(each, "has no values yet") for each in (lambda w: w.tolist(), lambda w: w.numpy(), pickle.dumps)],
        (lambda w: bool(w.any()), "has no values yet"),
        (lambda w: w[w > 0], "has no values yet"),
        (lambda w: w.as_strided((1,), (1,), 1), "looks at memory"),
        (lambda w: fmesh.save(os.devnull, {"w": w}), "has no values yet"),
    ],
)
def test_what_cannot_be_deferred_points_to_load(use, text, tmp_path):
    message = message_of(CheckpointError, use, load(write_folder(tmp_path, {"w": grid(2, 2)}), lazy=True)["w"])
    assert text in message and "fmesh.load" in message


@pytest.mark.parametrize("kind", WRITERS)
def test_files_that_change_meanwhile_are_an_error(kind, tmp_path):
    WRITERS[kind](tmp_path, {"w": grid(4)})
    lazy = load(tmp_path, lazy=True)
    time.sleep(0.02)  # File times are coarse.
    WRITERS[kind](tmp_path, {"w": -grid(4)}, **({"overwrite": True} if kind == "fmesh" else {}))
    assert "changed or replaced since it was opened" in message_of(CheckpointError, load, lazy)


def test_slices_of_a_computed_tensor_share_the_work(tmp_path):
    doubled = load(write_folder(tmp_path, {"w": grid(16, 4, 8)}), lazy=True)["w"] * 2
    for tree in (torch.stack(list(doubled.mT)), list(doubled)):
        with bytes_read() as counts:
            load(tree)
        assert sum(counts) == 16 * 4 * 8 * 4


def test_a_source_may_hold_the_targets_own_tensors():
    target = {"a": grid(2, 2), "b": -grid(2, 2)}
    restore_into({"a": target["b"], "b": target["a"].T}, target)
    assert_same(target, {"a": -grid(2, 2), "b": grid(2, 2).T})


def test_assigning_data_is_no_way_round(tmp_path):
    w = load(write_folder(tmp_path, {"w": grid(2, 2)}), lazy=True)["w"]
    assert "in place" in message_of(CheckpointError, setattr, w, "data", w * 2)

    def job():
        (layer := torch.nn.Linear(2, 2)).weight.data = w
        return message_of(CheckpointError, fmesh.export, layer.state_dict(), tmp_path / "out.safetensors")

    assert "has no memory" in alone(job)


@pytest.mark.parametrize("solve", [torch.linalg.inv, torch.linalg.cholesky, lambda w: torch.linalg.solve(w, w)])
def test_a_singular_matrix_is_an_error_as_it_is_for_real_tensors(solve, tmp_path):
    fmesh.save(tmp_path, {"sound": (sound := torch.eye(2) * 4), "singular": torch.zeros(2, 2)})
    w = load(tmp_path, lazy=True)
    assert_same(load({"x": solve(w["sound"])}), {"x": solve(sound)})
    assert "cannot compute 'x'" in message_of(CheckpointError, load, {"x": solve(w["singular"])})
