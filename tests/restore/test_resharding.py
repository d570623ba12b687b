"""Training that stops on one mesh goes on with the same losses on another."""

import os
from unittest import mock

import attrs
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import fmesh
from fmesh import CheckpointError, NamedSharding, P, bind, load, make_mesh, restore, save

from compare import assert_same, data_files
from harness import alone, bound_run, grid, message_of, put
from models import MLP, adamw, parallel, train

# The sizes, and the names of the data and the tensor axis.
SETUPS = {
    "3x2": ((3, 2), ("dp", "tp")),
    "2x2": ((2, 2), ("dp", "tp")),
    "3": ((3,), ("dp",)),
    "renamed": ((3, 2), ("data", "model")),
    "one process": None,
}


def build(setup, backend, seed):
    model, part = MLP(seed, hidden=14), (0, 1)
    if backend is not None:
        bound = bind(make_mesh(*setup), backend)
        parallel(model, *(bound[name].device_mesh for name in setup[1]))
        part = bound.coordinate[setup[1][0]], setup[0][0]
    optimizer = adamw(model)
    return (
        model,
        {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)},
        part,
    )


def on(setup, job):
    return alone(lambda: job(None)) if setup is None else bound_run(torch.Size(setup[0]).numel(), job)[0]


@pytest.mark.slow
def test_training_resumes_on_another_mesh(tmp_path):
    """Every setup resumes what 3 x 2 saved, and 3 x 2 resumes what every other saved."""

    def start(backend, name):
        model, parts, part = build(SETUPS[name], backend, seed=0)
        losses = train(model, range(3), part=part, **parts)
        save(tmp_path / name, {"model": model, **parts}, backend)
        return losses

    def resume(backend, first, second):
        model, parts, part = build(SETUPS[second], backend, seed=1)
        fmesh.restore_into(tmp_path / first, {"model": model, **parts}, backend)
        return train(model, range(3, 7), part=part, **parts)

    others = [name for name in SETUPS if name != "3x2"]
    before = {"3x2": on(SETUPS["3x2"], lambda backend: start(backend, "3x2"))}
    after = {}
    for name in others:
        before[name], after["3x2", name] = on(
            SETUPS[name], lambda backend, name=name: (start(backend, name), resume(backend, "3x2", name))
        )
    after |= on(SETUPS["3x2"], lambda backend: {(name, "3x2"): resume(backend, name, "3x2") for name in others})

    model, parts, _ = build(None, None, seed=0)
    expected = train(model, range(7), **parts)
    found = {pair: before[pair[0]] + losses for pair, losses in after.items()}
    torch.testing.assert_close(found, dict.fromkeys(found, expected), rtol=1e-5, atol=1e-6)


def test_seven_rows_under_fsdp_over_tp_are_saved_as_fsdp_holds_them(tmp_path):
    def job(backend):
        bound = bind(make_mesh((3, 2), ("dp", "tp")), backend)
        model = parallel(MLP(hidden=7), bound["dp"].device_mesh, bound["tp"].device_mesh)
        save(tmp_path, model.state_dict(), backend)
        assert_same(restore(tmp_path, backend, like=model.state_dict()), model.state_dict())

    bound_run(6, job)
    assert_same(load(tmp_path), MLP(hidden=7).state_dict())


def test_without_like_each_rank_gets_what_it_saved(tmp_path):
    mesh = make_mesh((2, 2), ("dp", "tp"), ranks=[2, 0, 3, 1])

    def state(backend):
        tied = put(grid(6, 2), mesh, backend, "tp")
        return {
            "mesh": bind(mesh["tp"], backend),
            "in a tuple": (put(grid(4), mesh.flatten(), backend, "dp_tp"), 1),
            "empty shards": put(grid(1, 1), mesh, backend, "dp", "tp"),
            "also empty": put(grid(1, 1) + 1, mesh, backend, "dp", "tp"),
            "scalar": put(torch.tensor(3.0), mesh, backend),
            "parameter": torch.nn.Parameter(put(grid(3, 5), mesh["dp"], backend, None, "dp")),
            "two ranks": put(grid(5), mesh.select("dp", 1), backend, "tp"),
            "tied": [tied, tied],
            f"only on {backend.rank}": backend.rank,
        }

    def read(backend):
        dist.new_group([0, 1])
        found = restore(tmp_path, backend)
        assert found["in a tuple"][0].full_tensor().tolist() == [0, 1, 2, 3]
        assert found["tied"][0] is found["tied"][1]
        assert_same(found, state(backend))
        assert_same(bind(load(tmp_path, rank=backend.rank), backend), found)

    bound_run(4, lambda backend: save(tmp_path, state(backend), backend))
    bound_run(4, read)
    assert load(tmp_path)["also empty"].tolist() == [[1]] and load(tmp_path)["two ranks"].equal(grid(5))
    for text in bound_run(2, lambda backend: message_of(CheckpointError, restore, tmp_path, backend)):
        assert "saved by 4 and this job has 2. Pass like=" in text


def test_pipeline_stages_restore_under_another_split(tmp_path):
    def stage(backend, shape, layers, scale):
        mesh = make_mesh(shape, ("pp", "dp"))
        own = layers[mesh.coordinate(backend.rank)["pp"]]
        tensor = put(grid(5, 2), mesh["dp"], backend, "dp")
        return {"layers": {n: (tensor + n) * scale for n in own}, "step": 7 * scale}

    def read(backend):
        split = (3, 1), [[0], [1, 2], [3]]
        assert_same(restore(tmp_path, backend, like=stage(backend, *split, 0)), stage(backend, *split, 1))
        short = stage(backend, (3, 1), [[0], [1], [3]], 0)
        assert "holds 'layers.2', which no rank's" in message_of(
            CheckpointError, restore, tmp_path, backend, like=short
        )
        for options in ({"skip": ["layers.2"]}, {"skip": [("layers", 2)]}, {"partial": True}):
            assert restore(tmp_path, backend, like=short, **options)["step"] == 7

    bound_run(4, lambda backend: save(tmp_path, stage(backend, (2, 2), [[0, 1], [2, 3]], 1), backend))
    bound_run(3, read)


def test_nothing_is_gathered_and_a_rank_opens_only_the_files_that_it_needs(tmp_path):
    def write(backend):
        tensor = put(grid(8, 3), make_mesh((4,), ("x",)), backend, "x")
        group = dist.group.WORLD
        before = group._get_sequence_number_for_group()
        save(tmp_path, {"w": tensor}, backend)
        restore(tmp_path, backend)
        assert group._get_sequence_number_for_group() == before
        tensor.full_tensor().sum()
        assert group._get_sequence_number_for_group() > before

    def read(backend):
        with mock.patch.object(os, "open", wraps=os.open) as opened:
            restore(tmp_path, backend, like={"w": NamedSharding(make_mesh((2,), ("y",)), P("y"))})
        names = [str(call.args[0]) for call in opened.call_args_list]
        return sorted({name[-13:-12] for name in names if name.endswith("safetensors")})

    bound_run(4, write)
    assert bound_run(2, read) == [["0", "1"], ["2", "3"]]


def test_replicas_are_written_once_and_large_ones_by_several_ranks(tmp_path):
    def job(backend):
        mesh = make_mesh((2, 2), ("dp", "tp"))
        state = {f"plain {n}": grid(1 << 18) + n for n in range(4)}
        state |= {f"hsdp {n}": put(grid(1 << 18) + n, mesh, backend, "tp") for n in range(4)}
        state |= {f"copies {n}": put(grid(1 << 18) + n, mesh["tp"], backend, "tp") for n in range(4)}
        save(tmp_path, state, backend)

    bound_run(4, job)
    sizes = [file.stat().st_size for file in data_files(tmp_path)]
    assert len(sizes) == 4 and sum(sizes) < 12.1 * 2**20
    assert all(tensor.equal(grid(1 << 18) + int(name[-1])) for name, tensor in load(tmp_path).items())


def test_each_kind_of_like_leaf(tmp_path):
    whole = grid(600, 1001)
    save(tmp_path, dict(zip("abcdefg", [whole + n for n in range(7)], strict=True)))

    def job(backend):
        mesh, theirs = make_mesh((2, 2), ("dp", "tp")), init_device_mesh("cpu", (4,))
        like = {
            "a": put(whole * 0, mesh, backend, "tp", "dp"),
            "b": put(whole.to("meta"), mesh, backend, None, ("tp", "dp")),
            "c": fmesh.unbind(put(whole * 0, mesh["dp"], backend, "dp")),
            "d": NamedSharding(mesh, P(None, "tp")),
            "e": distribute_tensor(whole * 0, theirs, [Shard(1)]),
            "f": torch.empty(1001, 600).T,
            "g": whole.to("meta"),
        }
        for donate in (False, True):
            found = restore(tmp_path, backend, like=like, donate=donate)
            for n, (name, tensor) in enumerate(found.items()):
                assert (tensor if name in "fg" else tensor.full_tensor()).equal(whole + n), name
            assert found["e"].device_mesh is theirs and found["a"].device_mesh is like["a"].device_mesh
            assert found["b"].placements == like["b"].placements
            assert [found[name] is like[name] for name in "aef"] == [donate] * 3
            assert (found["c"].to_local().data_ptr() == like["c"].data.data_ptr()) == donate
            assert like["a"].to_local().any() == donate

    bound_run(4, job)


def test_donating_fills_the_model_itself_and_tells_autograd(tmp_path):
    def job(backend):
        save(tmp_path, MLP(0).state_dict(), backend)
        model = parallel(MLP(1), bind(make_mesh((3,), ("dp",)), backend).device_mesh)
        restore(tmp_path, backend, like=model.state_dict(), donate=True)
        assert model(grid(2, 5)).equal(MLP(0)(grid(2, 5)))
        plain = MLP(1)
        loss = plain(grid(2, 5)).sum()
        restore(tmp_path, backend, like=dict(plain.named_parameters()), donate=True)
        assert "modified by an inplace operation" in message_of(RuntimeError, loss.backward)

    bound_run(3, job)


def test_an_edited_metadata_tree_is_a_template(tmp_path):
    mesh = make_mesh((2,), ("x",))

    def job(backend):
        tensor = put(grid(4, 2), mesh, backend, "x")
        save(tmp_path, {"a": tensor, "b": tensor + 1, "n": np.arange(2), "raw": b"x", "step": 1}, backend)
        like = fmesh.metadata(tmp_path)
        like["a"] = attrs.evolve(like["a"], sharding=NamedSharding(mesh, P(None, "x")))
        like["b"] = attrs.evolve(like["b"], sharding=None)
        expected = {"a": put(grid(4, 2), mesh, backend, None, "x"), "b": grid(4, 2) + 1, "n": np.arange(2)}
        assert_same(restore(tmp_path, backend, like=like), expected | {"raw": b"x", "step": 1})
        assert load(tmp_path, like=like)["a"].equal(grid(4, 2))
        assert load(tmp_path, like=like, rank=1)["a"].data.equal(grid(4, 2)[:, 1:])
        for odd, text in [
            (attrs.evolve(like["a"], shape=(4, 3)), "`like` has float32 (4, 3)"),
            (attrs.evolve(like["a"], dtype=torch.int8), "`like` has int8 (4, 2)"),
            (P("x"), "A P has no mesh"),
        ]:
            assert text in message_of(CheckpointError, restore, tmp_path, backend, like=like | {"a": odd})

    bound_run(2, job)
