"""A run that is saved and restored as objects goes on as an unbroken one does."""

import gc
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from optimizer_states import as_released
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import fmesh
from fmesh import CheckpointError, bind, load, make_mesh, merged, restore_into, save

from compare import assert_same
from harness import alone, bound_run, grid, message_of, same_on_all
from models import MLP, adamw, parallel, train, weights
from runs import make_run, peak_bytes, whole


def test_a_run_resumes_bit_for_bit_on_its_mesh_and_with_the_same_losses_on_others(tmp_path):
    def first(backend):
        run, go = make_run(backend, (2, 2), wrap=["checkpoint"])
        go(3)
        run["model"](torch.zeros(2, dtype=torch.long))  # An evaluation leaves the root unsharded.
        save(tmp_path, run, backend)
        expected = go(6)
        for options in ({"wrap": ["compile"]}, {"device": "meta"}):
            run, go = make_run(backend, (2, 2), seed=1, **options)
            restore_into(tmp_path, run, backend)
            assert run["model"].head.weight is run["model"].embed.weight and go(6) == expected
        run["model"](torch.zeros(2, dtype=torch.long))
        restore_into(tmp_path, run, backend)  # Back in time, into a run that has all its state.
        assert go(6) == expected
        return expected

    def later(shape, **options):
        def job(backend=None):
            run, go = make_run(backend, shape, seed=2, **options)
            restore_into(tmp_path, run, backend)
            return go(6)

        return same_on_all(bound_run(shape[0] * shape[1], job)) if shape else alone(job)

    expected = same_on_all(bound_run(4, first))
    torch.testing.assert_close(alone(lambda: make_run(None)[1](6))[3:], expected, rtol=1e-4, atol=1e-6)
    for found in (
        later((3, 1), device="meta", wrap=["checkpoint", "compile"]),
        later((2, 1), wrap=["ddp"]),
        later(None),
    ):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    saved = load(tmp_path)
    assert "blocks.0.gate" in saved["model"] and saved["optimizers"]["blocks.0.fused"].keys() == {
        "shape",
        "state",
        "options",
    }


def test_a_run_from_one_process_or_from_ddp_resumes_sharded(tmp_path):
    def job(backend):
        run, go = make_run(backend, (2, 1), wrap=["ddp", "compile"])
        go(2)
        save(tmp_path, run, backend)
        expected = go(4)
        run, go = make_run(backend, (2, 1), seed=1, device="meta")
        restore_into(tmp_path, run, backend)
        torch.testing.assert_close(go(4), expected)

    bound_run(2, job)
    assert not [name for name in load(tmp_path)["model"] if "module" in name or "_orig_mod" in name]


LAYERS = 4


def stage(numbers, seed, mesh):
    part = nn.ModuleDict({str(number): MLP(seed + number) for number in numbers})
    for layer in part.values():
        fully_shard(layer, mesh=mesh)
    optimizer = adamw(part)
    return part, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


class Parts:
    """A framework's own wrapper, which is lenient about keys."""

    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        return {key: value for part in self.parts for key, value in part.state_dict().items()}

    def load_state_dict(self, state):
        self.given = list(state)
        for part in self.parts:
            part.load_state_dict(state, strict=False)


@pytest.mark.parametrize("unite", [lambda parts: merged(*parts), Parts], ids=["merged", "wrapper"])
def test_pipeline_parts_resume_under_another_split(unite, tmp_path):
    def pipeline(backend, splits, seed):
        bound = bind(make_mesh((len(splits), -1), ("pp", "dp"), ranks=range(4)), backend)
        stages = [stage(numbers, seed, bound["dp"].device_mesh) for numbers in splits[bound.axis_index("pp")]]
        parts, optimizers, schedulers = zip(*stages, strict=True)
        return {"model": unite(parts), "optimizer": merged(optimizers), "lr": merged(*schedulers)}, stages

    def step(stages):
        for part, optimizer, scheduler in stages:
            for layer in part.values():
                layer(grid(2, 5) / 9).square().sum().backward()
            optimizer.step(), optimizer.zero_grad(), scheduler.step()
        return {name: whole(each) for part, _, _ in stages for name, each in part.named_parameters()}

    def job(backend):
        run, stages = pipeline(backend, [[[0], [2]], [[1], [3]]], 0)
        step(stages)
        save(tmp_path, run, backend)
        found = [step(stages)]
        for splits in ([[[0, 1, 2]], [[3]]], [[[n]] for n in range(LAYERS)], [[[0, 3], [1], [2]]]):
            run, stages = pipeline(backend, splits, 10)
            restore_into(tmp_path, run, backend)
            found.append(step(stages))
            assert set(getattr(run["model"], "given", ())) <= set(found[-1])
        run, _ = pipeline(backend, [[[0]], [[1, 2]]], 10)
        assert "'model.3.up.weight'" in message_of(CheckpointError, restore_into, tmp_path, run, backend)
        return found

    expected, *others = (
        {k: v for each in ranks for k, v in each.items()} for ranks in zip(*bound_run(4, job), strict=True)
    )
    for found in others:
        torch.testing.assert_close(found, expected)


def test_parts_that_number_their_layers_anew_cannot_be_merged(tmp_path):
    parts = merged(nn.Sequential(MLP(0)), nn.Sequential(MLP(1)))
    assert "'0.up.weight' differs" in message_of(CheckpointError, save, tmp_path, parts)


def test_merged_is_an_object_of_its_own():
    def make(seed):
        parts = [nn.ModuleDict({name: MLP(seed + len(name))}) for name in ("a", "bb")]
        return parts, merged(parts)

    (parts, source), (other_parts, target) = make(0), make(5)
    target.load_state_dict(source.state_dict())
    assert_same(list(map(weights, other_parts)), list(map(weights, parts)))
    assert "lacks 'bb.up.weight'" in message_of(CheckpointError, target.load_state_dict, parts[0].state_dict())
    assert "but got 3" in message_of(TypeError, merged, parts[0], 3)


def writers(model, optimizer):
    def torchs(**options):
        model_state, optimizer_state = get_state_dict(model, optimizer, options=StateDictOptions(**options))
        return {"model": model_state, "optimizer": optimizer_state, "step": 2}

    released = {"model": model.state_dict(), "optimizer": as_released(model, optimizer), "step": 2}
    by_position = released | {"optimizer": optimizer.state_dict()}
    return [released, by_position, torchs(), torchs(flatten_optimizer_state_dict=True)]


def test_state_dicts_that_fmesh_or_torch_wrote_restore_into_objects(tmp_path):
    def sharded(backend, seed):
        model = parallel(MLP(seed), bind(make_mesh((backend.world_size,), ("dp",)), backend).device_mesh)
        return model, (backend.rank, backend.world_size)

    def write(backend):
        model, part = sharded(backend, 0)
        train(model, range(2), optimizer=(optimizer := adamw(model)), part=part)
        for number, state in enumerate(writers(torch.compile(model), optimizer)):
            save(tmp_path / f"ours-{number}", state, backend)
            dcp.save(state, checkpoint_id=tmp_path / f"torchs-{number}")
        return train(model, range(2, 4), optimizer=optimizer, part=part)

    def read(backend):
        found = []
        for path in sorted(tmp_path.iterdir()):
            model, part = sharded(backend, 1)
            run = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=9, foreach=False), "step": 0}
            restore_into(path, run, backend)
            found.append(train(model, range(run["step"], 4), optimizer=run["optimizer"], part=part))
        return found

    expected = bound_run(2, write)[0]
    torch.testing.assert_close(bound_run(3, read)[0], [expected] * 8)


class Whitening(torch.optim.Optimizer):
    """Beside each weight it keeps a whole statistic of the same shape, and perhaps a sharded momentum."""

    def __init__(self, parameters, momentum):
        super().__init__(parameters, {"momentum": momentum})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["statistic"] = state.get("statistic", torch.zeros(8, 8)) + grid(8, 8)
            if self.defaults["momentum"]:
                state["momentum"] = state.get("momentum", 0) + parameter.detach()


@pytest.mark.parametrize("momentum", [False, True])
def test_state_that_was_whole_beside_a_sharded_parameter_stays_whole(momentum, tmp_path):
    def job(backend):
        def make():
            model = fully_shard(nn.Linear(8, 8, bias=False), mesh=bind(make_mesh((2,), ("x",)), backend).device_mesh)
            return {"model": model, "optimizer": Whitening(model.parameters(), momentum)}

        (run := make())["optimizer"].step()
        save(tmp_path / "run", run, backend)
        restore_into(tmp_path / "run", run := make(), backend)
        runs = [run]
        if momentum:
            # Without the saved model, only the sharded momentum shows that the parameter was sharded.
            save(tmp_path / "alone", as_released(**run), backend)
            save(tmp_path / "keyed", {"optimizer": fmesh.restore(tmp_path / "alone", backend)}, backend)
            runs.append(run := make())
            restore_into(tmp_path / "keyed", run, backend, skip=["model"])
        for run in runs:
            run["optimizer"].step()
            state = run["optimizer"].state[run["model"].weight]
            assert_same(state["statistic"], grid(8, 8) * 2)
            assert isinstance(state.get("momentum"), DTensor) == momentum

    bound_run(2, job)


def test_no_second_copy_is_made_of_parameters_or_of_float32_state(tmp_path):
    def job(backend):
        mesh = bind(make_mesh((2,), ("x",)), backend).device_mesh

        def make(device):
            model = nn.Sequential(*[nn.Linear(1024, 511, False, device, torch.bfloat16) for _ in range(32)])
            return {"model": fully_shard(model, mesh=mesh), "optimizer": adamw(model)}

        run = make("cpu")
        for each in run["model"].parameters():
            average = each.detach().float() + 2**-20
            run["optimizer"].state[each] = {"step": torch.tensor(1.0), "exp_avg": average, "exp_avg_sq": average * 2}
        size, slack = 32 * 256 * 1024 * 2, 3 << 20
        assert peak_bytes(lambda: save(tmp_path, run, backend)) < slack
        for target, allocated in ((make("meta"), 5 * size), (make("cpu"), 4 * size), (run, 0)):
            assert (
                0.99 * allocated
                <= peak_bytes(lambda target=target: restore_into(tmp_path, target, backend))
                < allocated + slack
            )
            pairs = [
                (each, held["optimizer"].state[each]) for held in (target, run) for each in [held["model"][3].weight]
            ]
            assert_same(*(fmesh.tree.map(lambda x: x.detach(), pair) for pair in pairs))

    bound_run(2, job)


def test_nothing_keeps_the_old_state_alive(tmp_path):
    def job():
        gc.disable()
        model = MLP()
        save(tmp_path, run := {"model": model, "optimizer": adamw(model)})
        train(model, optimizer=run["optimizer"])
        old = weakref.ref(run["optimizer"].state[model.up.weight]["exp_avg"])
        restore_into(tmp_path, run)
        return old() is None and not run["optimizer"].state

    assert alone(job)
