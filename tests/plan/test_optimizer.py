"""An optimizer's state goes to its parameters by name, unchanged, or is refused."""

import copy

import pytest
import torch

from fmesh import CheckpointError, bind, load, make_mesh, restore, restore_into, save

from compare import assert_same
from harness import bound_run, message_of
from models import MLP, adamw, parallel, train, weights


def run_of(model, optimizer):
    return {"model": model, "optimizer": optimizer}


def test_saving_an_optimizer_changes_nothing(tmp_path):
    model = MLP()
    save(tmp_path, run_of(model, optimizer := adamw(model)))
    state = load(tmp_path)["optimizer"]
    assert list(state) == [name for name, _ in model.named_parameters()]
    assert not optimizer.state and all(not entry["state"] for entry in state.values())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_same(model.state_dict(), MLP().state_dict())


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adafactor", "RMSprop", "NAdam", "Adagrad"])
def test_state_is_matched_by_name_and_training_goes_on_bit_equal(name, tmp_path):
    def build(seed, order, rate):
        model = MLP(seed, hidden=5)
        return model, getattr(torch.optim, name)(list(model.parameters())[::order], lr=rate)

    model, optimizer = build(0, 1, 0.05)
    train(model, optimizer=optimizer)
    save(tmp_path, run_of(model, optimizer))
    other, reversed_optimizer = build(1, -1, 0.9)
    restore_into(tmp_path, run_of(other, reversed_optimizer))
    assert train(other, range(3, 6), optimizer=reversed_optimizer) == train(model, range(3, 6), optimizer=optimizer)


def test_a_frozen_parameter_and_present_gradients_do_not_stop_state(tmp_path):
    model, other = MLP(), MLP()
    optimizer, fresh = adamw(model), adamw(other)
    train(model, optimizer=optimizer)
    for each in (model, other):
        each.up.weight.requires_grad_(False)
    other(torch.ones(1, 5)).sum().backward()
    save(tmp_path, run_of(model, optimizer))
    restore_into(tmp_path, run_of(other, fresh))
    assert len(fresh.state) == 4
    assert_same(fresh.state_dict(), optimizer.state_dict())


def test_float32_moments_of_bfloat16_weights_are_not_rounded(tmp_path):
    model, other = MLP(), MLP().bfloat16()
    train(model, optimizer=(optimizer := adamw(model)))
    save(tmp_path, run_of(model, optimizer))
    restore_into(tmp_path, run_of(other, fresh := adamw(other)), skip=["model"])
    assert_same(fresh.state_dict()["state"], optimizer.state_dict()["state"])


def test_state_that_does_not_fit_is_refused_before_anything_changes(tmp_path):
    model, other = MLP(), MLP(1)
    train(model, optimizer=(optimizer := adamw(model)))
    save(tmp_path / "all", run_of(model, optimizer))
    save(tmp_path / "up", run_of(model, adamw(model.up)))
    for name, fresh, text in [
        ("all", adamw(other.up), "'optimizer.down.weight.state"),
        ("up", adamw(other), "'optimizer.down.weight'"),
        ("all", adamw(copy.deepcopy(other)), "must be in the same tree"),
    ]:
        assert text in message_of(CheckpointError, restore_into, tmp_path / name, run_of(other, fresh))
        assert not fresh.state
    target = {"model": other, "optimizer": adamw(other)}
    assert "no optimizer's state" in message_of(CheckpointError, restore_into, run_of(model.state_dict(), 3), target)
    assert_same(weights(other), weights(MLP(1)))


def test_a_fresh_optimizers_state_dict_is_filled_on_the_same_mesh_and_refused_on_another(tmp_path):
    def build(backend):
        model = parallel(MLP(), bind(make_mesh((backend.world_size,), ("dp",)), backend).device_mesh)
        return model, adamw(model)

    def state_of(model, optimizer):
        return run_of(model.state_dict(), optimizer.state_dict())

    def same_mesh(backend):
        model, optimizer = build(backend)
        train(model, optimizer=optimizer)
        save(tmp_path, state_of(model, optimizer), backend)
        found = restore(tmp_path, backend, like=state_of(*build(backend)))
        assert len(found["optimizer"]["state"]) == 4
        assert_same(found, state_of(model, optimizer))

    def other_mesh(backend):
        return message_of(CheckpointError, restore, tmp_path, backend, like=state_of(*build(backend)))

    bound_run(2, same_mesh)
    assert all("fmesh.restore_into" in text for text in bound_run(3, other_mesh))


def test_nested_state_and_strings_come_back_as_saved(tmp_path):
    model = MLP().bfloat16()
    optimizer, fresh = torch.optim.SGD(model.parameters()), torch.optim.SGD(model.parameters())
    state = {"factors": [torch.tensor([1001.0]), {"index": torch.tensor([1001])}], "mode": "left", "count": 3}
    optimizer.state[model.up.weight] = state
    save(tmp_path, run_of(model, optimizer))
    restore_into(tmp_path, run_of(model, fresh))
    assert_same(fresh.state[model.up.weight], state)


def test_moments_of_another_shape_are_refused(tmp_path):
    model, other = MLP(hidden=8), MLP(hidden=4)
    train(model, optimizer=(optimizer := adamw(model)))
    save(tmp_path, run_of(model, optimizer))
    with pytest.raises(CheckpointError, match=r"up.weight' is the state of a parameter of shape \(8, 5\), but this"):
        restore_into(tmp_path, run_of(other, adamw(other)), skip=["model"])
