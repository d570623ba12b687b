"""A Link between separately launched jobs: what arrives, and what is refused on both sides."""

import io
import pickle
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import fmesh
from fmesh import CheckpointError, Link, PerRank, bind, make_mesh
from fmesh._link import door, talk
from fmesh._link.wire import Wire
from fmesh._torch.dispatch import operation_on_tensors

from compare import assert_same
from harness import grid, message_of, put, same_on_all
from jobs import SHORT, run_jobs

WIDTH, VOCABULARY, PADDED = 6, 7, 8


def learners_model(version):
    """Four query heads of two rows, and one head each of keys and values."""
    torch.manual_seed(version)
    rows = {"q": 8, "k": 2, "v": 2, "embed": VOCABULARY, "head": VOCABULARY}
    model = nn.Sequential(OrderedDict({name: nn.Linear(WIDTH, count, bias=False) for name, count in rows.items()}))
    model.head.weight = model.embed.weight
    return model


def to_engine(w, ranks):
    """Each rank's rows of `qkv` are its query heads and then the one head of keys and of values."""
    qkv = torch.cat([part for q in w["q.weight"].chunk(ranks) for part in (q, w["k.weight"], w["v.weight"])])
    padded = torch.cat([w["embed.weight"], torch.zeros(PADDED - VOCABULARY, WIDTH)])
    return {"qkv.weight": qkv, "embed.weight": padded, "head.weight": padded}


def engines_model(backend):
    rows = {"qkv": 8 + 4 * backend.world_size, "embed": PADDED, "head": PADDED}
    model = nn.ModuleDict({name: nn.Linear(WIDTH, count, bias=False) for name, count in rows.items()}).bfloat16()
    mesh = bind(make_mesh((backend.world_size,), ("tp",)), backend).device_mesh
    parallelize_module(model, mesh, {name: ColwiseParallel() for name in rows})
    model["head"].weight = model["embed"].weight
    return model


@pytest.mark.parametrize(("learners", "engines", "late"), [(3, 2, "learner"), (1, 4, "engine")])
def test_weights_go_one_way_and_rollouts_the_other(learners, engines, late):
    def learner(backend, store):
        time.sleep(0.3 * (late == "learner"))
        bound = bind(make_mesh((learners,), ("dp",)), backend)
        model = fully_shard(learners_model(0), mesh=bound.device_mesh)
        weights, groups = to_engine(fmesh.defer(model), engines), dist.get_pg_count()
        planning = mock.patch.object(talk, "plan_fetch", wraps=talk.plan_fetch).start()
        with Link(store, "engine", backend) as link:
            for version in range(3):
                fmesh.restore_into(learners_model(version).state_dict(), model, backend)
                link.send({"model": weights, "version": version})
                rollouts = {"tokens": put(torch.zeros(12, 2), bound.mesh, backend, "dp"), "texts": None}
                link.receive_into(rollouts)
                assert rollouts["tokens"].full_tensor().equal(grid(12, 2) + version)
                assert_same(rollouts["texts"], {rank: [b"x" * rank, np.arange(version + 1)] for rank in range(engines)})
        assert dist.get_pg_count() == groups
        return planning.call_count

    def engine(backend, store):
        time.sleep(0.3 * (late == "engine"))
        model, mesh = engines_model(backend), make_mesh((engines,), ("tp",))
        target = {"model": torch.compile(model), "version": -1}
        for name in ("load", "loads", "Unpickler"):
            mock.patch.object(pickle, name, side_effect=AssertionError).start()
        with Link(store, "engine", backend) as link:
            for version in range(3):
                link.receive_into(target, cast=True)
                expected = to_engine(learners_model(version).state_dict(), engines)
                for name, each in model.state_dict().items():
                    assert each.to_local().equal(expected[name].bfloat16().chunk(engines)[backend.rank]), name
                assert target["version"] == version and model["head"].weight is model["embed"].weight
                texts = {backend.rank: [b"x" * backend.rank, np.arange(version + 1)]}
                link.send({"tokens": put(grid(12, 2) + version, mesh, backend, "tp"), "texts": texts})

    # The weights are planned once, and the rollouts anew, since their shapes change.
    assert run_jobs((learners, learner), (engines, engine))[0] == [1 + 3] * learners


def test_each_rank_of_an_engine_gets_only_what_it_wants_once():
    def learner(backend, store):
        mesh = make_mesh((2,), ("dp",))
        live = {name: put(grid(8, 6) + n, mesh, backend, "dp") for n, name in enumerate(["q", "k", "e0", "e1", "idle"])}
        w = fmesh.defer(live)
        with Link(store, "engine", backend) as link:
            link.send(
                {"qk": torch.cat([w["q"], w["k"]]), "experts": torch.stack([w["e0"], w["e1"]]), "idle": w["idle"]}
            )

    def engine(backend, store):
        mesh, received, post = make_mesh((2,), ("tp",)), [], Wire._post_on_gloo
        target = {"qk": put(torch.zeros(16, 6), mesh, backend, None, "tp").bfloat16()}
        target["experts"] = put(torch.zeros(2, 8, 6), mesh, backend, "tp")

        def counting(wire, receives, sends):
            received.extend(len(data) for data, _ in receives)
            return post(wire, receives, sends)

        with Link(store, "engine", backend) as link, mock.patch.object(Wire, "_post_on_gloo", counting):
            link.receive_into(target, partial=True, cast=True)
        assert target["experts"].full_tensor().equal(torch.stack([grid(8, 6) + 2, grid(8, 6) + 3]))
        return sum(received)

    assert run_jobs((2, learner), (2, engine))[1] == [16 * 3 * 2 + 8 * 6 * 4] * 2


def test_parts_of_jobs_per_rank_values_optimizers_and_a_target_on_the_meta_device():
    def new_run(rank, seed, device="cpu"):
        torch.manual_seed(seed)
        model = nn.Linear(3, 3, device=device)
        own = PerRank({"seen": grid(2) + rank + seed, "file": io.BytesIO(bytes([rank + seed]))})
        return {
            "model": model,
            "optimizer": torch.optim.Adam(model.parameters()),
            "own": own,
            "apart": [grid(2), grid(2)],
        }

    def stepped(rank):
        run = new_run(rank, 1)
        run["model"](torch.ones(3)).sum().backward()
        run["optimizer"].step()
        return run

    def first(backend, store):
        part = bind(make_mesh((2,), ("x",), ranks=[1, 2]), backend)
        if part.coordinate is not None:
            with Link(store, "parts", part) as link:
                link.send(stepped(backend.rank - 1) | {"noise": grid(2) + backend.rank}, on_mismatch={"noise": "first"})

    def second(backend, store):
        target, expected = new_run(backend.rank, 5, "meta") | {"noise": grid(2)}, stepped(backend.rank)
        target["apart"] = [torch.zeros(2)] * 2
        with Link(store, "parts", backend) as link:
            link.receive_into(target)
        for key in ("model", "optimizer"):
            assert_same(target[key].state_dict(), expected[key].state_dict())
        assert_same([target["own"].value["seen"], target["apart"]], [expected["own"].value["seen"], expected["apart"]])
        assert target["own"].value["file"].getvalue() == bytes([backend.rank + 1]) and target["noise"].equal(
            grid(2) + 1
        )

    run_jobs((3, first), (2, second))


def test_a_misfit_is_the_same_error_on_both_sides_and_the_link_goes_on():
    right = {"a": grid(2) + 1, "w": grid(4) + 1}

    def learner(backend, store):
        with Link(store, "engine", backend) as link:
            trees = [{"a": grid(2), "v": grid(4)}, {"a": grid(2), "w": grid(5)}, {"a": grid(2), "w": grid(4).double()}]
            trees += [right | {"w": grid(4) + backend.rank}, {"w": object()}, right]
            texts = [message_of(CheckpointError, link.send, tree) for tree in trees]
            texts += [message_of(CheckpointError, link.send, right), message_of(CheckpointError, link.receive_into, {})]
            link.send(right)
        return texts

    def engine(backend, store):
        with Link(store, "engine", backend) as link:
            target = {"a": torch.zeros(2), "w": torch.zeros(4)}
            texts = [message_of(CheckpointError, link.receive_into, target) for _ in range(5)]
            texts += [
                message_of(CheckpointError, link.receive_into, target | ({"x": iter([])} if backend.rank else {}))
            ]
            texts += [message_of(CheckpointError, link.send, right), message_of(CheckpointError, link.receive_into, {})]
            assert link.is_open and not link.is_half_updated and not any(each.any() for each in target.values())
            link.receive_into(target)
        assert_same(target, right)
        return texts

    learners, engines = run_jobs((2, learner), (2, engine))
    words = ["'w'", "(5,)", "float64", "differ", "object", "'x'", "both have called send", "both have called receive"]
    for text, word in zip(same_on_all(learners + engines), words, strict=True):
        assert word in text


def test_an_engine_whose_own_loading_fails_is_half_updated_until_the_next_receive():
    class Picky(nn.Linear):
        def load_state_dict(self, state):
            if self.fails:
                raise ValueError("not now")
            return super().load_state_dict(state)

    def learner(backend, store):
        with Link(store, "engine", backend) as link:
            assert "not now" in message_of(CheckpointError, link.send, nn.Linear(2, 2))
            link.send(nn.Linear(2, 2))

    def engine(backend, store):
        with Link(store, "engine", backend) as link:
            model = Picky(2, 2)
            model.fails = backend.rank == 1
            assert "not now" in message_of(CheckpointError, link.receive_into, model) and link.is_half_updated
            model.fails = False
            link.receive_into(model)
            assert not link.is_half_updated

    run_jobs((1, learner), (2, engine))


def test_a_third_job_is_refused_and_the_first_two_go_on():
    def pair(verb):
        def job(backend, store):
            with Link(store, "engine", backend) as link:
                store.set("joined", "")
                store.wait(["refused"])
                getattr(link, verb)(tree := {"w": grid(2) * (verb == "send")})
            return tree["w"].tolist()

        return job

    def third(backend, store):
        store.wait(["joined"])
        text = message_of(CheckpointError, Link, store, "engine", backend)
        store.set("refused", "")
        return text

    _, (received,), refused = run_jobs((1, pair("send")), (1, pair("receive_into")), (2, third))
    assert received == [0, 1] and "exactly two jobs" in same_on_all(refused)


def test_another_version_is_the_same_error_on_both_sides():
    def job(backend, store, version=None):
        door.__version__ = version or door.__version__
        move = door.Door._move
        door.Door._move = lambda self, old, new: (move(self, old, new), time.sleep(0.3 * ("proposed" in new)))[0]
        return message_of(CheckpointError, Link, store, "engine", backend)

    (first,), second = run_jobs((1, job), (2, lambda *args: job(*args, "9.0")))
    assert f"they have {fmesh.__version__} and 9.0" in same_on_all([first, *second])


def test_mistakes():
    def job(backend, store):
        assert "torch Store" in message_of(TypeError, Link, "127.0.0.1:1234", "engine", backend)
        assert "must be a str" in message_of(TypeError, Link, store, 3, backend)
        assert "timedelta" in message_of(TypeError, Link, store, "engine", backend, timeout=5)
        assert "one name" in message_of(CheckpointError, Link, store, f"engine-{backend.rank}", backend)
        keys = store.num_keys()
        assert "no other job" in message_of(CheckpointError, Link, store, "engine", backend, timeout=SHORT / 10)
        dist.barrier()
        assert store.num_keys() == keys
        dist.barrier()
        store.set('fmesh-link/"odd"/door', "from the future")
        assert "cannot understand" in message_of(CheckpointError, Link, store, "odd", backend)

    run_jobs((2, job))


@pytest.mark.parametrize("name", ["load_library", "aten.from_file.default", "aten.save.default", "aten.add.__class__"])
def test_a_recipe_from_another_job_can_name_only_an_operation_on_tensors(name):
    assert operation_on_tensors("aten.add.Tensor") is torch.ops.aten.add.Tensor
    with pytest.raises((KeyError, AttributeError)):
        operation_on_tensors(name)


def test_an_operation_from_outside_aten_does_not_cross_a_link():
    def job(verb):
        def run(backend, store):
            tree = {"w": torch.ops.prims.neg(fmesh.defer({"w": grid(2)})["w"]) if verb == "send" else grid(2)}
            with Link(store, "engine", backend) as link:
                return message_of(CheckpointError, getattr(link, verb), tree)

        return run

    (sent,), (received,) = run_jobs((1, job("send")), (1, job("receive_into")))
    assert sent == received and "prims.neg" in sent


@pytest.mark.cuda
def test_between_gpus():
    """With two GPUs this runs on NCCL. With one the jobs share it, and the tensors pass through host memory."""

    def job(verb):
        def run(backend, store):
            tree = {"w": grid(3000, 1000).to(backend.device) * (verb == "send"), "b": grid(3).to(backend.device)}
            with Link(store, "engine", backend, timeout=10 * SHORT) as link:
                assert (link._talk[0].wire._nccl is not None) == (torch.cuda.device_count() > 1)
                for _ in range(2):
                    getattr(link, verb)(tree)
            return tree["w"].cpu().equal(grid(3000, 1000))

        return run

    assert run_jobs((1, job("send")), (1, job("receive_into")), device="cuda") == [[True], [True]]


def test_another_tree_or_a_skip_does_not_make_half_updated_weights_whole():
    def learner(backend, store):
        with Link(store, "engine", backend, timeout=timedelta.max) as link:
            weights = fmesh.defer({"w": grid(3), "index": (index := torch.tensor([7]))})
            picked = {"w": weights["w"].gather(0, weights["index"])}
            text = message_of(CheckpointError, link.send, picked)
            link.send({"prompts": [1, 2]})
            index.fill_(2)
            link.send(picked)
            link.send(picked)
        return text

    def engine(backend, store):
        with Link(store, "engine", backend) as link:
            text = message_of(CheckpointError, link.receive_into, target := {"w": torch.zeros(1)})
            link.receive_into({"prompts": None})
            assert link.is_half_updated
            link.receive_into(target, skip=["w"])
            assert link.is_half_updated
            link.receive_into(target)
            assert not link.is_half_updated and target["w"].item() == 2
        return text

    learners, engines = run_jobs((1, learner), (2, engine))
    assert "out of bounds" in same_on_all(engines) and learners[0].startswith(engines[0])


def test_a_learner_saves_while_another_thread_waits_for_an_engine(tmp_path):
    def learner(backend, store):
        with ThreadPoolExecutor(1) as pool:
            for first in range(2):  # The thread starts before the save on one rank, and after it on the other.
                if backend.rank == first:
                    joining = pool.submit(Link, store, "engine", backend)
                fmesh.save(tmp_path / str(first), {"w": grid(2)}, backend)
            store.set("saved", "")
            with joining.result() as link:
                link.send({"w": grid(2)})

    def engine(backend, store):
        store.wait(["saved"])
        with Link(store, "engine", backend) as link:
            link.receive_into(target := {"w": torch.zeros(2)})
        return target["w"].tolist()

    assert run_jobs((2, learner), (1, engine))[1] == [[0, 1]]
