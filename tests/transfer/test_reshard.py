"""`reshard` on real ranks, beside a save and a restore."""

import contextlib
import enum
import logging
import math
import os
import random
import weakref
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import fmesh
from fmesh import CheckpointError, LocalShard, NamedSharding, P, PerRank, TensorInfo, bind, make_mesh, reshard
from fmesh._tensors.dtypes import TORCH_DTYPES
from fmesh._transfer import supplier
from fmesh._transfer.schedule import Limits

from compare import assert_same
from harness import alone, bound_run, grid, message_of, put, run, same_on_all
from models import MLP, parallel
from subclasses import Blocks, Wrapped

WORLD = 6
LEARNERS, ACTORS = make_mesh((2,), ("dp",)), make_mesh((2,), ("tp",), ranks=[2, 3])
Colour = enum.Enum("Colour", "RED GREEN")


@contextlib.contextmanager
def messages_received():
    sizes, batch = [], dist.batch_isend_irecv

    def record(operations):
        sizes.extend(each.tensor.nbytes for each in operations if each.op is dist.irecv)
        return batch(operations)

    with mock.patch.object(dist, "batch_isend_irecv", record):
        yield sizes


def random_mesh(rng):
    sizes = rng.choice([(1,), (2,), (3,), (4,), (6,), (2, 2), (3, 2), (2, 3), (1, 2)])
    root = make_mesh(sizes, ("a", "b")[: len(sizes)], ranks=rng.sample(range(WORLD), math.prod(sizes)))
    return root if rng.random() < 0.7 else root[rng.choice(root.axis_names)]


def random_sharding(rng, mesh, shape):
    if shape and rng.random() < 0.2:
        return NamedSharding(mesh, P(*[None] * rng.randrange(len(shape)), (rng.choice([2, 3]), mesh.axis_names[-1])))
    dims = [[] for _ in shape]
    for axis in rng.sample(mesh.axis_names, len(mesh.axis_names)):
        if dims and rng.random() < 0.8:
            rng.choice(dims).append(axis)
    return NamedSharding(mesh, P(*dims))


def held(whole, sharding, rank):
    """A mask of the elements that a rank has."""
    mask = torch.zeros(whole.shape, dtype=torch.bool)
    for box in [()] if sharding is None else sharding.boxes(whole.shape, rank):
        mask[box] = True
    return mask


def random_case(rng, backend):
    """This rank's tree and `like`, and how many bytes it lacks. Every rank draws the same numbers."""
    rank, tree, like, lacking = backend.rank, {"model": {}}, {"model": {}}, 0
    meshes = [random_mesh(rng) for _ in range(3)]

    def some_ranks(shape):
        """Whole copies of a mesh, as a pipeline stage is, or any ranks for a plain tensor."""
        if rng.random() < 0.25:
            return None, rng.sample(range(WORLD), rng.randint(1, WORLD))
        copies = (mesh := rng.choice(meshes)).copies()
        return random_sharding(rng, mesh, shape), sum(rng.sample(copies, rng.randint(1, len(copies))), ())

    for number in range(rng.randint(1, 4)):
        shape = tuple(rng.choice([0, 1, 2, 5, 7, 12, 12]) for _ in range(rng.choice([0, 1, 2, 2, 2, 3])))
        dtype, wanted_dtype = rng.choice(
            [(torch.float32, torch.bfloat16), (torch.float16, torch.float64)] + [(torch.int64,) * 2] * 2
        )
        (sharding, holders), demands = some_ranks(shape), [some_ranks(shape) for _ in range(2)]
        for twin in range(rng.randint(1, 3)):
            name, whole = f"w{number}.{twin}", (grid(*shape) * 1.001 + twin).to(dtype)
            tensor = whole if sharding is None else fmesh.device_put(whole, sharding, backend)
            if rank in holders:
                tree["model"][name] = tensor
            taken = set()
            for wanted, receivers in demands:
                if taken.isdisjoint(receivers):
                    taken.update(receivers)
                    if rank in receivers:
                        like["model"][name] = TensorInfo(shape, wanted_dtype, wanted)
                        missing = held(whole, wanted, rank) & ~(
                            held(whole, sharding, rank) if rank in holders else torch.tensor(False)
                        )
                        lacking += int(missing.sum()) * min(dtype.itemsize, wanted_dtype.itemsize)
    tree["anchor"], like["anchor"] = torch.ones(1), torch.empty(1)
    if rank in rng.sample(range(WORLD), 2):
        tree["config"] = {"step": 0.25, "colour": Colour.RED, 3: (1, None)}
    like["config"] = {"step": None, "colour": Colour.GREEN, 3: None}
    if not like["model"]:
        del like["model"]
    return tree, like, lacking


@pytest.mark.parametrize("cases", [range(6), pytest.param(range(6, 30), marks=pytest.mark.slow)], ids=["few", "more"])
@pytest.mark.parametrize("limits", [Limits(), Limits(round=256, alone=48)], ids=["usual", "in parts"])
def test_it_gives_what_a_save_and_a_restore_give_and_only_what_is_lacking_travels(limits, cases, tmp_path):
    def job(backend):
        supplier.LIMITS = limits
        for seed in (limits.round % 1000 + case for case in cases):
            tree, like, lacking = random_case(random.Random(seed), backend)
            fmesh.save(tmp_path / str(seed), tree, backend)
            expected = fmesh.restore(tmp_path / str(seed), backend, like=like, cast=True)
            with messages_received() as sizes:
                assert_same(reshard(tree, backend, like=like, cast=True), expected, (seed,))
            assert sum(sizes) == lacking and max(sizes, default=0) <= limits.round + 8, seed
            for tensor in like.get("model", ()):
                like["model"][tensor] = expected["model"][tensor].clone().zero_()
            assert_same(reshard(tree, backend, like=like, cast=True, donate=True), expected, (seed,))

    bound_run(WORLD, job)


def test_every_kind_of_leaf_arrives_as_from_a_checkpoint(tmp_path):
    mesh = make_mesh((2, 2), ("dp", "tp"), ranks=[3, 1, 0, 2])

    def job(backend):
        rank, bound = backend.rank, bind(mesh, backend)
        dp, tied = bound.axis_index("dp"), put(grid(4, 3), mesh, backend, "dp")
        inner = {"cursor": dp, "own": put(grid(6) + dp, mesh["tp"], backend, "tp"), "plain": grid(2) - dp}
        tree = {
            "model": parallel(MLP(hidden=7), bound["dp"].device_mesh, bound["tp"].device_mesh),
            "tied": [tied, tied],
            "by dp": PerRank(inner | {"shared": put(grid(5), mesh["dp"], backend, "dp")}, over=mesh["dp"]),
            "by rank": PerRank({"list": [rank] * rank, "shared": put(grid(5), mesh, backend, "tp")}),
            "wrapped": Wrapped(grid(3)),
            "mesh": bound["tp"],
        }
        if rank == 2:
            bits = torch.arange(96, dtype=torch.uint8).reshape(3, 32) % 2
            tree["dtypes"] = {
                name: bits.clone().view(dtype).T for name, dtype in TORCH_DTYPES.items() if "float4" not in name
            }
            tree["float4"] = [bits.clone().view(torch.float4_e2m1fn_x2) for _ in range(2)]
            tree["others"] = [
                np.arange(6).reshape(2, 3).T,
                np.array("text"),
                b"bytes",
                b"",
                grid(2, dtype=torch.cfloat).mul(1j).conj(),
            ]
        like = dict.fromkeys(["wrapped", "mesh", "dtypes", "float4", "others"]) | {
            "model": {name: NamedSharding(mesh.flatten(), P("dp_tp")) for name in MLP().state_dict()},
            "tied": [NamedSharding(mesh, P(None, "tp"))] * 2,
            "by dp": PerRank(
                dict.fromkeys(["own", "shared"], NamedSharding(mesh, P())) | {"cursor": 0, "plain": 0}, mesh["tp"]
            ),
            "by rank": PerRank({"list": [], "shared": NamedSharding(mesh, P("dp"))}),
        }
        fmesh.save(tmp_path, tree, backend)
        for wanted in (like, None):
            found, expected = reshard(tree, backend, like=wanted), fmesh.restore(tmp_path, backend, like=wanted)
            for key in ("by dp", "by rank"):
                assert found[key].over == expected[key].over
                assert_same(found.pop(key).value, expected.pop(key).value)
            assert_same(found, expected)
            assert found["tied"][0] is found["tied"][1]

    bound_run(4, job)


def test_a_subclass_in_parts_moves_to_other_ranks_in_the_same_shards():
    def blocks(mesh, rank, start):
        return LocalShard(Blocks.of(grid(8) + start), NamedSharding(mesh, P(mesh.axis_names[0])), (16,), rank)

    def job(backend):
        rank = backend.rank
        tree, like = (
            ({"m": blocks(LEARNERS, rank, 8 * rank)}, {}) if rank < 2 else ({}, {"m": blocks(ACTORS, rank, 99)})
        )
        reshard(tree, backend, like=like, donate=True)
        local = (tree or like)["m"].data
        assert "same shards" in message_of(CheckpointError, reshard, tree, backend, like={"m": torch.empty(16)})
        return local.codes.tolist(), local.scales.tolist()

    found = bound_run(4, job)
    assert found[:2] == found[2:] and found[0] != found[1]


def test_a_tensor_that_a_rank_wants_several_times_reaches_it_once():
    def job(backend):
        tied, whole = put(grid(6, 4), LEARNERS, backend, "dp"), grid(6, 4)
        specs = {"cast": P("tp"), "rows": P("tp"), "again": P("tp"), "columns": P(None, "tp")}
        like = {name: put(whole * 0, ACTORS, backend, *spec.partitions) for name, spec in specs.items()}
        like["cast"] = like["cast"].half()
        if backend.rank < 2:
            return reshard(dict.fromkeys(specs, tied), backend, like={})
        with messages_received() as sizes:
            found = reshard({}, backend, like=like, cast=True)
        assert sum(sizes) == 18 * 4 and all(each.full_tensor().float().equal(whole) for each in found.values())

    bound_run(4, job)


def test_a_repeated_call_reuses_its_plan_and_sees_new_values_and_any_ranks_change():
    def job(backend):
        rank, weight = backend.rank, put(grid(4, 4), LEARNERS, backend, "dp")

        def call(step, like=torch.empty(4, 4), extra=(), **options):  # noqa: B008
            tree = {"w": weight + step, "step": step, **dict(extra)} if rank < 2 else {}
            return reshard(tree, backend, like={} if rank < 2 else {"w": like, "step": 0}, **options)

        def refusal(odd_rank, step=0, **changes):
            return message_of(CheckpointError, call, **({"step": step} | changes if rank == odd_rank else {"step": 0}))

        with mock.patch.object(supplier, "schedule_for", wraps=supplier.schedule_for) as planner:
            for step in range(3):
                assert_same(call(step), {} if rank < 2 else {"w": grid(4, 4) + step, "step": step})
            assert planner.call_count == 1
            with messages_received() as sizes:
                texts = [
                    refusal(1, step=1),
                    refusal(3, like=torch.empty(4, 5)),
                    refusal(2, like={"nobody": torch.empty(1)}),
                    refusal(0, extra={"new": 1}),
                    refusal(1, extra={"w": weight.double()}),
                    refusal(2, skip="wight"),
                    refusal(3, like=torch.empty(4, 4).half()),
                ]
            assert not sizes
            found = call(5, torch.empty(4, 4, dtype=torch.half if rank == 3 else torch.float), cast=True)
            assert rank < 2 or found["w"].float().equal(grid(4, 4) + 5)
            call(6)
            assert planner.call_count == 2
        return texts

    causes = [
        "'step' is 0 on rank 0 and 1 on rank 1",
        "(4, 5)",
        "has a dict at 'w'",
        "'new'",
        "float64",
        "wight",
        "cast=True",
    ]
    for text, cause in zip(same_on_all(bound_run(4, job)), causes, strict=True):
        assert cause in text


def test_a_rank_that_leaves_out_its_shard_or_asks_for_what_nobody_has_is_an_error_on_all():
    def job(backend):
        tree = {"w": put(grid(4), LEARNERS, backend, "dp")}
        like = {"w": torch.empty(4)} | ({"v": torch.empty(1)} if backend.rank == 2 else {})
        cases = [(tree if backend.rank == 0 else None, {"w": torch.empty(4)}), (tree, like), ({}, like), (tree, {})]
        return [message_of(CheckpointError, reshard, have, backend, like=want) for have, want in cases]

    texts = same_on_all(bound_run(3, job))
    for text, cause in zip(
        texts, ["rank 1 did not", "has 'v'", "holds nothing", "no rank's `like` covers"], strict=True
    ):
        assert cause in text


def test_skip_and_partial_leave_things_where_they_are():
    def job(backend):
        tree = {"w": grid(2), "optimizer": {"m": grid(3)}} if backend.rank == 0 else {}
        like = {} if backend.rank == 0 else {"w": torch.empty(2), "lora": torch.ones(1)}
        for options in ({"skip": ["optimizer", "lora"]}, {"skip": "lora", "partial": True}):
            assert_same(reshard(tree, backend, like=like, **options), like and {"w": grid(2), "lora": torch.ones(1)})

    bound_run(2, job)


@pytest.mark.parametrize("dim", [0, 1])
def test_donated_views_into_a_fused_weight_keep_their_addresses(dim):
    def job(backend):
        wholes, rank = {name: grid(600, 1000) + 0.5 * number for number, name in enumerate("qkv")}, backend.rank
        tree = {name: put(whole, LEARNERS, backend, "dp") for name, whole in wholes.items()}
        if rank < 2:
            return reshard(tree, backend, like={})
        sharding = NamedSharding(ACTORS, P("tp"))
        expected = torch.cat([whole[sharding.indices(whole.shape, rank)] for whole in wholes.values()], dim)
        with torch.inference_mode():
            fused = torch.zeros_like(expected)
        like = {
            name: LocalShard(view, sharding, (600, 1000), rank)
            for name, view in zip("qkv", fused.chunk(3, dim), strict=True)
        }
        found = reshard({}, backend, like=like, donate=True)
        assert fused.equal(expected) and found["q"].to_local().data_ptr() == fused.data_ptr()

    bound_run(4, job)


def test_memory_that_is_shared_is_right_or_refused():
    def job(backend):
        a, b = put(grid(4, 4), LEARNERS, backend, "dp"), put(-grid(4, 4), LEARNERS, backend, "dp")
        tree = {"a": a, "b": b}
        assert reshard(tree, backend, like=tree, donate=True)["a"] is a
        columns = DTensor.from_local(a.to_local().view(4, 2), a.device_mesh, [torch.distributed.tensor.Shard(1)])
        memory = torch.zeros(8, 4)
        likes = [
            {"a": b, "b": a},
            {"a": columns, "b": b},
            {"a": memory[:4], "b": memory[3:7]},
            {"a": memory[:1].expand(4, 4), "b": b},
        ]
        for like in likes:
            assert "memory" in message_of(CheckpointError, reshard, tree, backend, like=like, donate=True)
            assert reshard(tree, backend, like=like)["b"].sum() == -120
        assert a.full_tensor().equal(grid(4, 4)) and not memory.any()

    bound_run(2, job)


def test_extra_memory_is_the_budget_and_no_tensor_is_kept():
    def job(backend):
        supplier.LIMITS = Limits(round=1 << 16, alone=1 << 12)
        tree = {
            n: put(grid(size, 512), LEARNERS, backend, "dp") for n, size in enumerate([2048, 1, 1, 1, 3] + [16] * 40)
        }
        like = {n: put(torch.zeros(each.shape).half(), LEARNERS, backend, None, "dp") for n, each in tree.items()}
        with torch.profiler.profile(profile_memory=True) as profile, messages_received() as sizes:
            reshard(tree, backend, like=like, donate=True, cast=True)
        assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) <= (2 << 16) + 1024
        assert len(sizes) < len(tree) + 16 and like[0].full_tensor().equal(grid(2048, 512).half())
        return [weakref.ref(each[0].to_local().untyped_storage()) for each in (tree, like)]

    bound_run(2, lambda backend: [reference() for reference in job(backend)] == [None, None] or pytest.fail("kept"))


def test_it_has_a_group_of_its_own_and_logs_one_line(caplog):
    def job(backend):
        caplog.set_level(logging.INFO, "fmesh")
        mesh, peer, early = bind(LEARNERS, backend), 1 - backend.rank, torch.zeros(8)
        pending = dist.irecv(early, peer, mesh.group())
        found = reshard(put(grid(16), LEARNERS, backend, "dp"), backend, like=torch.empty(16))
        dist.send(torch.ones(8), peer, mesh.group())
        pending.wait()
        assert found.equal(grid(16)) and early.equal(torch.ones(8))
        return caplog.messages

    (line,), other = bound_run(2, job)
    assert line.startswith("resharded: 64 B in") and not other


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["dies", "raises"])
def test_a_rank_that_fails_in_mid_transfer_is_an_error_and_no_hang(fault):
    def job(rank):
        backend = fmesh.Backend("cpu", timeout=timedelta(seconds=3))
        tree, like = put(grid(16), LEARNERS, backend, "dp"), torch.empty(16)
        reshard(tree, backend, like=like)
        action = (lambda operations: os._exit(0)) if fault == "dies" else OSError("no network")
        with mock.patch.object(dist, "batch_isend_irecv", side_effect=action) if rank else contextlib.nullcontext():
            first = message_of(CheckpointError, reshard, tree, backend, like=like)
        if fault == "dies":
            return first
        dist.barrier()
        return message_of(CheckpointError, reshard, tree, backend, like=like)

    found = run(2, job, may_die=[1] if fault == "dies" else ())
    assert ("rank 1 did not arrive" if fault == "dies" else "Make a new Backend") in found[0]


def test_a_world_of_one_and_many_ranks_with_keys_of_their_own():
    def one():
        with fmesh.Backend("cpu") as backend:
            assert_same(
                reshard({"w": grid(3)}, backend, like={"w": torch.empty(3).half()}, cast=True), {"w": grid(3).half()}
            )

    def many(backend):
        rank, following = backend.rank, (backend.rank + 1) % 4
        tree = {} if rank == 0 else {"common": grid(2), rank: grid(3) + rank}
        like = {"common": torch.empty(2)} | ({following: torch.empty(3)} if following else {})
        with mock.patch("fmesh._union.exchange.FEW_OUTLINES", 1):
            assert_same(
                reshard(tree, backend, like=like),
                {"common": grid(2)} | ({following: grid(3) + following} if following else {}),
            )

    alone(one)
    bound_run(4, many)
