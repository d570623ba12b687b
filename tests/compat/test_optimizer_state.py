"""What `fmesh.optimizer_state` stored, in either release that had it, restores into an optimizer."""

import pytest
import torch
from optimizer_states import FOLDER, STEPS, as_released, grouped
from torch.distributed.tensor import DTensor

from fmesh import CheckpointError, bind, load, make_mesh, restore_into, save

from compare import assert_same
from harness import alone, bound_run, grid, message_of
from models import MLP, adamw, parallel, train, weights
from runs import whole
from stored import FIXTURES, stepped

each_release = pytest.mark.parametrize("release", ["first-release", "second-release"])


def assert_has_the_state_of_an_unbroken_run(model, optimizer):
    single = MLP()
    train(single, range(STEPS), optimizer=(expected := grouped(single)))
    assert optimizer.state_dict()["param_groups"] == expected.state_dict()["param_groups"]
    found = {
        index: {key: whole(each) for key, each in state.items()}
        for index, state in optimizer.state_dict()["state"].items()
    }
    torch.testing.assert_close(found, expected.state_dict()["state"], rtol=1e-4, atol=1e-9)
    if isinstance(model.up.weight, DTensor):
        for parameter, state in optimizer.state.items():
            assert state["exp_avg"].placements == state["exp_avg_sq"].placements == parameter.placements


@each_release
@pytest.mark.parametrize("shape", [None, (2,), (3,), (2, 2)], ids=str)
def test_a_run_resumes_on_any_ranks_whatever_wrappers_it_had(release, shape):
    def job(backend=None):
        def make():
            model = MLP(1)
            if backend is not None:
                bound = bind(make_mesh(shape, ("dp", "tp")[: len(shape)]), backend)
                parallel(model, *(bound[name].device_mesh for name in bound.mesh.axis_names))
            return model, {"model": model, "optimizer": grouped(model, (9, 9))}

        part, losses = (backend.rank * shape[0] // backend.world_size, shape[0]) if shape else (0, 1), []
        for name in ("wrapped", "sharded"):
            model, run = make()
            restore_into(FOLDER / release / name, run, backend)
            assert_has_the_state_of_an_unbroken_run(**run)
            losses.append(train(model, range(STEPS, 5), optimizer=run["optimizer"], part=part))

        model, run = make()
        restore_into({"optimizer": load(FOLDER / release / "sharded-alone", lazy=True)}, run, backend, skip=["model"])
        assert_has_the_state_of_an_unbroken_run(**run)
        assert_same(weights(model), weights(MLP(1)))
        return losses

    def unbroken():
        return train(model := MLP(), range(5), optimizer=grouped(model))[STEPS:]

    found = bound_run(torch.Size(shape).numel(), job)[0] if shape else alone(job)
    torch.testing.assert_close(found, [alone(unbroken)] * 2, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_state_that_was_saved_without_its_model_restores_through_a_lazy_tree(version):
    model = torch.nn.Linear(2, 1)
    run = {"model": model, "optimizer": (optimizer := torch.optim.SGD(model.parameters()))}
    before = {name: each.clone() for name, each in model.state_dict().items()}
    restore_into({"optimizer": load(FIXTURES / version / "optimizer", lazy=True)}, run, skip=["model"])
    # After one step the momentum is the gradient, which for the weight is the input.
    assert_same(optimizer.state[model.weight], {"momentum_buffer": grid(1, 2)})
    assert_same(optimizer.state[model.bias], {"momentum_buffer": torch.ones(1)})
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.25, 0.5)
    assert_same(dict(model.state_dict()), before)


@each_release
def test_the_fixtures_have_the_names_of_wrappers_and_a_parameter_that_was_not_optimized(release):
    wrapped = load(FOLDER / release / "wrapped")["optimizer"]
    assert wrapped["_orig_mod.module.up.bias"] == {"shape": (8,), "state": {}, "options": None}
    assert "down._checkpoint_wrapped_module.weight" in load(FOLDER / release / "sharded-alone")


@each_release
def test_a_parameter_that_was_not_optimized_starts_afresh_with_the_options_of_its_group(release):
    model = MLP(1)
    optimizer = torch.optim.AdamW([{"params": each.parameters()} for each in (model.up, model.down)], lr=9)
    restore_into(FOLDER / release / "sharded", {"model": model, "optimizer": optimizer})
    assert [group["lr"] for group in optimizer.param_groups] == [0.05, 0.02]
    assert [each in optimizer.state for each in model.parameters()] == [True, False, True, True]


@each_release
def test_state_that_the_optimizer_has_no_parameter_for_is_refused(release):
    model = MLP(1)
    run = {"model": model, "optimizer": adamw(model.down)}
    assert "up.weight.state" in message_of(CheckpointError, restore_into, FOLDER / release / "wrapped", run)
    assert not run["optimizer"].state


def test_the_state_of_a_module_dict_restores_beside_that_module_dict(tmp_path):
    def make(seed):
        model = torch.nn.ModuleDict({"actor": MLP(seed), "critic": MLP(seed + 1)})
        return {"model": model, "optimizer": adamw(model["critic"])}

    saved, run = make(0), make(2)
    train(saved["model"]["critic"], optimizer=saved["optimizer"])
    save(tmp_path, {"model": saved["model"].state_dict(), "optimizer": as_released(**saved)})
    restore_into(tmp_path, run)
    assert_same(run["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_the_layout_that_tests_build_is_the_released_one():
    for version in ("version-1", "version-2"):
        stored, built = load(FIXTURES / version / "optimizer"), as_released(*stepped())
        for name, entry in stored.items():  # Other versions of torch have other options.
            entry["options"], built[name]["options"] = (each["options"]["lr"] for each in (entry, built[name]))
        assert_same(built, stored)
