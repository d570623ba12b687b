import copy

import pytest
import torch

import fmesh
from fmesh import CheckpointError, bind, load, load_optimizer_state, make_mesh, optimizer_state, restore, save

from compare import assert_same
from harness import bound_run, message_of
from models import MLP, adamw, parallel, train


def through_disk(path, model, optimizer, new_model, new_optimizer):
    save(path, optimizer_state(model, optimizer))
    load_optimizer_state(new_model, new_optimizer, load(path, like=dict(new_model.named_parameters())))


def test_collecting_state_changes_nothing():
    model = MLP()
    optimizer = adamw(model)
    state = optimizer_state(model, optimizer)
    assert list(state) == [name for name, _ in model.named_parameters()]
    assert not optimizer.state and all(not entry["state"] for entry in state.values())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_same(model.state_dict(), MLP().state_dict())


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adafactor", "RMSprop", "NAdam", "Adagrad"])
def test_state_is_matched_by_name_and_training_goes_on_bit_equal(name, tmp_path):
    def build(order, rate):
        model = MLP(hidden=5)
        return model, getattr(torch.optim, name)(list(model.parameters())[::order], lr=rate)

    model, optimizer = build(1, 0.05)
    train(model, optimizer=optimizer)
    other, reversed_optimizer = build(-1, 0.9)
    other.load_state_dict(model.state_dict())
    through_disk(tmp_path, model, optimizer, other, reversed_optimizer)
    assert train(other, range(3, 6), optimizer=reversed_optimizer) == train(model, range(3, 6), optimizer=optimizer)


def test_a_frozen_parameter_and_present_gradients_do_not_stop_state(tmp_path):
    model, other = MLP(), MLP()
    optimizer, fresh = adamw(model), adamw(other)
    train(model, optimizer=optimizer)
    for each in (model, other):
        each.up.weight.requires_grad_(False)
    other(torch.ones(1, 5)).sum().backward()
    through_disk(tmp_path, model, optimizer, other, fresh)
    assert len(fresh.state) == 4
    assert_same(fresh.state_dict(), optimizer.state_dict())


def test_float32_moments_of_bfloat16_weights_are_not_rounded(tmp_path):
    model = MLP()
    optimizer = adamw(model)
    train(model, optimizer=optimizer)
    other = MLP().bfloat16()
    through_disk(tmp_path, model, optimizer, other, fresh := adamw(other))
    assert_same(fresh.state_dict()["state"], optimizer.state_dict()["state"])


def test_state_that_does_not_fit_is_refused():
    model = MLP()
    optimizer = torch.optim.AdamW([{"params": model.up.parameters(), "lr": 1}, {"params": model.down.parameters()}])
    train(model, optimizer=optimizer)
    state = optimizer_state(model, optimizer)
    for other, given, text in [
        (adamw(model), state, "in one group, but were saved with different options"),
        (adamw(model.up), state, "'down.weight', 'down.bias', whose state would be lost"),
        (optimizer, {"up.weight": state["up.weight"]}, "no entry for the parameters 'down.bias'"),
        (adamw(copy.deepcopy(model)), state, "must be the model's"),
    ]:
        with pytest.raises(CheckpointError, match=text):
            load_optimizer_state(model, other, given)
    with pytest.raises(TypeError, match="what fmesh.optimizer_state returns"):
        load_optimizer_state(model, optimizer, optimizer.state_dict())


def test_a_fresh_optimizers_state_dict_is_filled_on_the_same_mesh_and_refused_on_another(tmp_path):
    def build(backend):
        model = parallel(MLP(), bind(make_mesh((backend.world_size,), ("dp",)), backend).device_mesh)
        return model, adamw(model)

    def state_of(model, optimizer):
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def same_mesh(backend):
        model, optimizer = build(backend)
        train(model, optimizer=optimizer)
        save(tmp_path, state_of(model, optimizer), backend)
        found = restore(tmp_path, backend, like=state_of(*build(backend)))
        assert len(found["optimizer"]["state"]) == 4
        assert_same(found, state_of(model, optimizer))
        whole = fmesh.tree.map(
            lambda x: x.full_tensor() if hasattr(x, "to_local") else x, optimizer_state(model, optimizer)
        )
        assert "sharded like its parameter" in message_of(
            CheckpointError, load_optimizer_state, model, optimizer, whole
        )

    def other_mesh(backend):
        return message_of(CheckpointError, restore, tmp_path, backend, like=state_of(*build(backend)))

    bound_run(2, same_mesh)
    assert all("fmesh.optimizer_state" in text for text in bound_run(3, other_mesh))


def test_nested_state_and_strings_come_back_as_saved(tmp_path):
    model = MLP().bfloat16()
    optimizer, fresh = torch.optim.SGD(model.parameters()), torch.optim.SGD(model.parameters())
    state = {"factors": [torch.tensor([1001.0]), {"index": torch.tensor([1001])}], "mode": "left", "count": 3}
    optimizer.state[model.up.weight] = state
    through_disk(tmp_path, model, optimizer, model, fresh)
    assert_same(fresh.state[model.up.weight], state)


def test_moments_of_another_shape_are_refused(tmp_path):
    model, other = MLP(hidden=8), MLP(hidden=4)
    train(model, optimizer=(optimizer := adamw(model)))
    with pytest.raises(CheckpointError, match=r"'up.weight' is for a parameter of shape \(8, 5\), but this one has"):
        through_disk(tmp_path, model, optimizer, other, adamw(other))


def test_parameters_that_a_forward_left_unsharded_get_advice_that_works():
    def job(backend):
        model = parallel(MLP(), bind(make_mesh((2,), ("dp",)), backend).device_mesh)
        optimizer = adamw(model)
        with torch.no_grad():
            model(torch.ones(1, 5))
        assert "model.reshard()" in message_of(CheckpointError, optimizer_state, model, optimizer)
        model.reshard()
        return len(optimizer_state(model, optimizer))

    assert bound_run(2, job) == [4, 4]
