"""Targets that only show their traps on real ranks: FSDP2's gathered weights, gathered slices, and owned state."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from fmesh import CheckpointError, bind, make_mesh, reshard, restore, restore_into, save

from compare import assert_same
from harness import bound_run, grid, message_of, put, same_on_all
from models import MLP, adamw, batch, train, weights
from runs import peak_bytes

X = batch(0)[0]


def test_weights_that_fsdp_has_gathered_are_dropped_or_refused(tmp_path):
    def job(backend):
        mesh = bind(make_mesh((2,), ("dp",)), backend).device_mesh
        new = fully_shard(MLP(1), mesh=mesh)
        save(tmp_path, new, backend)
        fills = [
            lambda like: restore_into(tmp_path, like, backend),
            lambda like: restore(tmp_path, backend, like=like, donate=True),
            lambda like: reshard(new, backend, like=like, donate=True),
        ]
        for fill in fills:
            for gather in (lambda model: model(X), lambda model: model.unshard(async_op=True)):
                model, bystander = (fully_shard(MLP(2), mesh=mesh) for _ in range(2))
                before = model.state_dict()
                with torch.no_grad():
                    gather(model), bystander(X)
                    fill(before)
                    torch.testing.assert_close(model(X), MLP(1)(X))
                assert type(bystander.up.weight) is nn.Parameter  # It is still gathered.
            text = message_of(CheckpointError, fill, dict(bystander.named_parameters()))
            assert "'up.weight'" in text and "state_dict()" in text
            torch.testing.assert_close(bystander(X), MLP(2)(X))
            bystander.reshard()
            fill(dict(bystander.named_parameters()))
            torch.testing.assert_close(train(bystander), train(MLP(1)))

    bound_run(2, job)


def test_a_gathered_slice_takes_no_donation_and_a_true_view_does(tmp_path):
    def job(backend):
        mesh, whole = make_mesh((2,), ("x",)), grid(6, 6)
        fills = [
            lambda tree, like: restore_into(tree, like, backend),
            lambda tree, like: restore(tree, backend, like=like, donate=True),
            lambda tree, like: reshard(tree, backend, like=like, donate=True),
        ]
        for fill in fills:
            qkv = put(torch.zeros(6, 6), mesh, backend, "x")
            for like in (qkv.chunk(3), nn.Parameter(qkv).chunk(3), (qkv[:2], qkv[2:4], qkv[4:])):
                text = message_of(CheckpointError, fill, list(whole.chunk(3)), list(like))
                assert "'0'" in text and "gathered copy" in text
            fill(list(whole.chunk(3, 1)), list(qkv.chunk(3, 1)))
            assert qkv.full_tensor().equal(whole)
        found = restore(list(whole.chunk(3)), backend, like=list(qkv.chunk(3)))
        assert found[1].full_tensor().equal(whole[2:4])

    bound_run(2, job)


def test_a_tie_that_fails_in_one_ranks_shard_changes_no_rank(tmp_path):
    def job(backend):
        mesh = make_mesh((2,), ("x",))
        a, b, tied = (put(torch.tensor(row), mesh, backend, "x") for row in ([1, 2], [1, 3], [0, 0]))
        save(tmp_path, {"a": a, "b": b}, backend)
        assert "saved untied" in message_of(CheckpointError, restore_into, tmp_path, {"a": tied, "b": tied}, backend)
        assert not tied.to_local().any()

    bound_run(2, job)


class App:
    """As torch's tutorial wraps a run, but with the model a little further away."""

    def __init__(self, model, optimizer):
        self.parts = {"trainer": [model, optimizer]}

    def state_dict(self):
        return dict(zip(["model", "optimizer"], get_state_dict(*self.parts["trainer"]), strict=True))

    def load_state_dict(self, state):
        set_state_dict(*self.parts["trainer"], model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def test_a_wrapper_of_a_sharded_model_and_its_optimizer_needs_no_second_copy(tmp_path):
    def job(backend):
        def make(seed):
            torch.manual_seed(seed)
            layers = nn.Sequential(*[nn.Linear(1024, 1024, bias=False) for _ in range(4)])
            model = fully_shard(layers, mesh=bind(make_mesh((2,), ("x",)), backend).device_mesh)
            model(torch.randn(1, 1024)).sum().backward()
            (optimizer := adamw(model)).step()
            optimizer.zero_grad()
            return App(model, optimizer)

        save(tmp_path, saved := make(0), backend)
        found = make(1)
        assert peak_bytes(lambda: restore_into(tmp_path, found, backend)) < 4 << 20  # Its weights alone are 8 MiB.
        assert_same(found.state_dict(), saved.state_dict())

    bound_run(2, job)


class Owning(torch.optim.SGD):
    """Each rank updates every nth parameter, keeps state only for those, and sends them to the others."""

    def step(self):
        parameters, world = self.param_groups[0]["params"], dist.get_world_size()
        for index, parameter in enumerate(parameters):
            if index % world != dist.get_rank():
                parameter.grad = None
        super().step()
        for index, parameter in enumerate(parameters):
            dist.broadcast(parameter.data, index % world)


class Delegating:
    def __init__(self, inner):
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict


def test_state_that_only_its_owner_has_comes_back_to_that_rank(tmp_path):
    def make(seed, cls=Owning):
        return {"model": (model := MLP(seed)), "optimizer": cls(model.parameters(), 0.1, 0.9)}

    def go(run, steps):
        return train(run["model"], steps, optimizer=run["optimizer"])

    go(single := make(0, torch.optim.SGD), range(2))
    expected = go(single, range(2, 5))

    def same_ranks(backend):
        go(saved := make(0), range(2))
        save(tmp_path / "object", saved, backend)
        save(tmp_path / "packed", saved | {"optimizer": saved["optimizer"].state_dict()}, backend)
        for name in ("object", "packed"):
            restore_into(tmp_path / name, run := make(1), backend)
            assert_same(*(each["optimizer"].state_dict()["state"] for each in (run, saved)))
            assert go(run, range(2, 5)) == expected
            save(tmp_path / "again", run, backend, overwrite=True)
        mesh = bind(make_mesh((2,), ("x",)), backend).device_mesh
        model = fully_shard(MLP(1), mesh=mesh)
        run = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), foreach=False)}
        restore_into(tmp_path / "object", run, backend)
        torch.testing.assert_close(go(run, range(2, 5)), expected)

    def other_ranks(backend):
        run = make(1)
        text = message_of(CheckpointError, restore_into, tmp_path / "object", run, backend, partial=True)
        assert_same(weights(run["model"]), weights(MLP(1)))
        go(run, range(1))
        restore_into(tmp_path / "object", run, backend)
        torch.testing.assert_close(go(run, range(2, 5)), expected)
        save(tmp_path / "again", run, backend, overwrite=True)
        run = make(1)  # A wrapper hides whose state it is, so in a larger job each rank gets all.
        restore_into(tmp_path / "packed", run | {"optimizer": Delegating(run["optimizer"])}, backend)
        torch.testing.assert_close(go(run, range(2, 5)), expected)
        return text

    bound_run(2, same_ranks)
    text = same_on_all(bound_run(3, other_ranks))
    assert "'optimizer.up.weight.state.momentum_buffer'" in text and "one step first" in text and "partial" not in text
    restore_into(tmp_path / "object", run := make(1, torch.optim.SGD))
    assert go(run, range(2, 5)) == expected
