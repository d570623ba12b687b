"""`stream` on real ranks, beside the unsharded model."""

import copy
import itertools
import re
import weakref
from unittest import mock

import torch
import torch.distributed as dist
from test_reshard import messages_received
from torch import nn

import fmesh
from fmesh import CheckpointError, PerRank, TensorInfo, bind, defer, make_mesh, stream
from fmesh._transfer import stream as streaming
from fmesh._transfer import supplier

from harness import bound_run, grid, message_of, put, same_on_all
from models import MLP, parallel

PAIR = make_mesh((2,), ("dp",))


def test_all_ranks_get_the_whole_tensors_of_all_stages_in_one_order():
    def job(backend):
        bound, stage = bind(make_mesh((2, 2, 2), ("pp", "dp", "tp")), backend), str(backend.rank // 4)
        torch.manual_seed(0)
        plain = nn.ModuleDict({"0": MLP(), "1": MLP()})
        own = parallel(copy.deepcopy(plain[stage]), bound["dp"].device_mesh, bound["tp"].device_mesh)
        model = nn.ModuleDict({stage: own})
        weights = stream(model, backend, dtype=torch.bfloat16)
        expected = plain.state_dict()
        assert list(weights.metadata().items()) == [
            (name, TensorInfo(tuple(each.shape), torch.bfloat16, None)) for name, each in expected.items()
        ]
        for is_repeated in (False, True):
            with mock.patch.object(supplier, "plan_fetch", wraps=supplier.plan_fetch) as planner:
                found = dict(weights)
            assert planner.called != is_repeated
            assert list(found) == list(expected)
            assert all(type(each) is torch.Tensor and each.equal(expected[k].bfloat16()) for k, each in found.items())
            with torch.no_grad():
                for each in (*plain.parameters(), *model.parameters()):
                    each.mul_(3)
        with messages_received() as sizes:
            only = dict(stream(model, backend, to=5))
        torch.testing.assert_close(only, expected if backend.rank == 5 else {})
        assert backend.rank == 5 or not sizes

    bound_run(8, job)


class Engine:
    """One of four tensor-parallel ranks, which loads as vLLM's models do. It has two KV heads of two rows each.

    It makes one lazy pass, grouped by the first part of the names, and narrows each whole tensor to its own rows.
    """

    def __init__(self, rank):
        self.rank, self.weights = rank, {"layers.qkv_proj.weight": torch.zeros(6, 8), "norm.weight": torch.zeros(8)}

    def load_weights(self, weights):
        loaded = set()
        for _, group in itertools.groupby(((name, each) for name, each in weights), lambda pair: pair[0].split(".")[0]):
            for name, tensor in group:
                if part := re.search(r"\.([qkv])_proj", name):
                    name, head = name.replace(part[0], ".qkv_proj"), self.rank // (1 if part[1] == "q" else 2)
                    place, tensor = self.weights[name].chunk(3)["qkv".index(part[1])], tensor.narrow(0, 2 * head, 2)
                else:
                    place = self.weights[name]
                assert place.shape == tensor.shape
                place.data.copy_(tensor)
                loaded.add(name)
        return loaded


def test_it_feeds_a_consumer_with_the_contract_of_vllm():
    whole = {"qkv": grid(16, 8), "scale": grid(8)}

    def job(backend):
        w = defer({name: put(each, make_mesh((4,), ("dp",)), backend, "dp") for name, each in whole.items()})
        names = [f"layers.{part}_proj.weight" for part in "qkv"]
        weights = dict(zip(names, w["qkv"].split([8, 4, 4]), strict=True)) | {"norm.weight": w["scale"]}
        engine, (q, k, v) = Engine(rank := backend.rank), whole["qkv"].split([8, 4, 4])
        assert engine.load_weights(stream(weights, backend, dtype=torch.bfloat16)) == set(engine.weights)
        own = torch.cat([q.chunk(4)[rank], k.chunk(2)[rank // 2], v.chunk(2)[rank // 2]])
        torch.testing.assert_close(engine.weights, {"layers.qkv_proj.weight": own, "norm.weight": whole["scale"]})

    bound_run(4, job)


def test_an_engine_may_loop_in_inference_mode():
    def job(backend):
        mesh, expected = bind(PAIR, backend).device_mesh, MLP().state_dict()
        model = parallel(MLP(), mesh)
        parameters = defer(dict(model.named_parameters()))
        with torch.inference_mode():
            made_there = {name: put(each, PAIR, backend, "dp") for name, each in expected.items()}
            for tree in (model, defer(model), parameters, defer(made_there)):
                torch.testing.assert_close(dict(stream(tree, backend)), expected)
        model(torch.ones(1, 5)).sum().backward()

    bound_run(2, job)


def test_at_most_two_whole_tensors_exist_at_once():
    def job(backend):
        live = {str(n): put(grid(4, 4) + n, PAIR, backend, "dp") for n in range(6)}
        made, counts, allocate = [], [], streaming.allocate

        def counting(wanted):
            made.append(weakref.ref(tensor := allocate(wanted)))
            counts.append(sum(each() is not None for each in made))
            return tensor

        with mock.patch.object(streaming, "allocate", counting):
            for name, tensor in stream({name: each.T for name, each in defer(live).items()}, backend):
                assert tensor.equal(grid(4, 4).T + int(name))
        return counts

    assert same_on_all(bound_run(2, job)) == [1, 2, 2, 2, 2, 2]


def test_a_rank_that_leaves_early_hangs_nobody_and_the_next_loop_is_whole():
    def job(backend):
        live = {str(n): put(grid(4) + n, PAIR, backend, "dp") for n in range(4)}
        weights = stream(live, backend)

        def take(source, count):
            return [name for name, _ in itertools.islice(source, count)]

        def fail():
            for _ in weights:
                raise KeyError("a name that the engine lacks")

        assert take(weights, 2) == ["0", "1"]
        assert take(weights, 4 + backend.rank) == list(live)
        for leaver in range(2):
            if backend.rank == leaver:
                assert take(weights, 2) == ["0", "1"]
                message_of(KeyError, fail)
            else:
                assert f"rank {leaver}: it left the loop after '1'" in message_of(CheckpointError, take, weights, 9)
                assert "left the loop after '0'" in message_of(CheckpointError, take, weights, 9)
            dist.barrier()
            assert take(stream(live, backend, to=leaver), 2) == (["0", "1"] if backend.rank == leaver else [])
        assert [each.tolist() for _, each in weights] == [(grid(4) + n).tolist() for n in range(4)]

    bound_run(2, job)


def test_mistakes_are_refused_on_all_ranks_before_any_tensor():
    def job(backend):
        rank, codes = backend.rank, torch.zeros(2, 2, dtype=torch.float8_e4m3fn)
        mistakes = {
            "the same arguments": lambda: stream({"w": grid(2)}, backend, to=rank),
            "one of the job's 2 ranks": lambda: stream({"w": grid(2)}, backend, to=2),
            "a floating one": lambda: stream({"w": grid(2)}, backend, dtype=torch.int8),
            "differs between rank 0 and rank 1": lambda: stream({"w": grid(2) + rank}, backend),
            "a PerRank": lambda: stream({"w": PerRank(grid(2))}, backend),
            "would occur twice": lambda: stream({"a.b": grid(2), "a": {"b": grid(2)}}, backend),
            "float8 codes": lambda: stream({"weight": codes, "weight_scale": grid(1)}, backend, dtype=torch.bfloat16),
        }
        for phrase, call in mistakes.items():
            assert phrase in (text := message_of(CheckpointError, call)), text
        assert list(stream({}, backend)) == []
        odd = {"count": torch.tensor(3), "empty": grid(0, 2), "mask": grid(2) > 0}
        found = dict(iter(fmesh.stream(odd | {"step": 1} if rank else {}, backend, dtype=torch.float16)))
        torch.testing.assert_close(found, odd | {"empty": grid(0, 2).half()})

    bound_run(2, job)
