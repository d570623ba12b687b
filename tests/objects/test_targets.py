"""What `restore_into` does with each part of a target, in one process unless ranks matter."""

import argparse
import collections
import copy
import dataclasses
import enum
import io
import logging
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import fmesh
from fmesh import CheckpointError, PerRank, bind, load, make_mesh, restore_into, save

from compare import assert_same
from harness import bound_run, grid, message_of, put, same_on_all
from models import MLP, adamw, train, weights
from runs import Block, Holder, Loader, Net


class Phase(enum.Enum):
    WARM, HOT = "warm", "hot"


@dataclasses.dataclass
class Progress:
    step: int
    history: list

    def state_dict(self):
        raise AssertionError("a dataclass stays a container")

    load_state_dict = state_dict


@dataclasses.dataclass(frozen=True)
class Frozen:
    rate: float
    tensor: torch.Tensor


def values(number):
    return {
        "progress": Progress(number, [0.5] * number),
        "frozen": Frozen(number / 2, grid(2) + number),
        "pair": (number, {"inner": number}),
        "arguments": argparse.Namespace(phase=Phase.HOT if number else Phase.WARM),
        "counts": collections.Counter(dict.fromkeys(range(number), 1)),
        "cursor": PerRank(number),
        "best": grid(3) if number else None,
    }


def test_plain_values_go_into_the_nearest_mutable_container(tmp_path):
    save(tmp_path, values(3))
    target = values(0)
    held = [
        target["progress"],
        target["progress"].history,
        target["frozen"].tensor,
        target["pair"][1],
        target["counts"],
    ]
    restore_into(tmp_path, target)
    now = [target["progress"], target["progress"].history, target["frozen"].tensor, target["pair"][1], target["counts"]]
    assert list(map(id, now)) == list(map(id, held))
    assert_same(*(fmesh.tree.leaves_with_path(each) for each in (target, values(3))))


@pytest.mark.parametrize(
    ("saved", "target", "text"),
    [
        (lambda m: (m, 3), lambda m: (m, 0), "'1' of the target lies in none"),
        (lambda m: PerRank([m, 3]), lambda m: PerRank((m, 0)), "lies in none"),
        (
            lambda m: {"m": m, "t": {"step": 1}},
            lambda m: {"m": m, "t": {"step": 0, "tokens": 0}},
            "has 't.tokens', which is not",
        ),
        (lambda m: {"m": m}, lambda m: {"m": m, "step": 0}, "the target has 'step', which is not in"),
        (lambda m: {"m": m, "step": 1}, lambda m: {"m": m}, "'step', which no rank's target covers"),
        (
            lambda m: {"m": m, "x": MLP(hidden=3)},
            lambda m: {"m": m, "x": MLP()},
            r"\(3, 5\), but the target has float32 \(8, 5\)",
        ),
        (lambda m: {"m": m, "x": MLP()}, lambda m: {"m": m, "x": MLP().half()}, "pass cast=True"),
        (
            lambda m: {"m": m, "x": 3},
            lambda m: {"m": m, "x": MLP()},
            "has a MLP at 'x', but the checkpoint has a plain",
        ),
        (lambda m: {"m": m, "x": PerRank(Loader())}, lambda m: {"m": m, "x": Loader()}, "Wrap it in fmesh.PerRank"),
        (lambda m: {"m": m, "x": {"a": 1}}, lambda m: {"m": m, "x": adamw(m)}, "no optimizer's state"),
        (lambda m: {"m": m, "x": 3}, lambda m: {"m": m, "x": torch.Generator()}, "has a Generator at 'x'"),
        (lambda m: {"m": m, "x": adamw(m)}, lambda m: {"m": m, "x": adamw(MLP())}, "must be in the same tree"),
        (lambda m: {"m": m, "x": adamw(m.up)}, lambda m: {"m": m, "x": adamw(m)}, "'x.down.weight', which is not in"),
    ],
)
def test_a_target_that_does_not_fit_is_refused_before_anything_changes(saved, target, text, tmp_path):
    save(tmp_path, saved(MLP(1)))
    with pytest.raises(CheckpointError, match=text) as caught:
        restore_into(tmp_path, target(model := MLP()))
    assert type(caught.value) is CheckpointError
    assert_same(weights(model), weights(MLP()))


def test_an_objects_state_may_have_grown_shrunk_or_changed(tmp_path):
    shared, stream = torch.zeros(2), io.BytesIO(b"x" * 40)
    saved = {"list": [grid(1), grid(2)], "a": grid(2), "b": -grid(2), "bytes": stream, "wide": grid(4), "new": {1: 2}}
    live = {"list": [], "a": shared, "b": shared, "bytes": grid(4), "wide": torch.zeros(1).expand(4), "gone": grid(1)}
    save(tmp_path, Holder(saved))
    restore_into(tmp_path, holder := Holder(live))
    assert holder.state.pop("bytes").getvalue() == saved.pop("bytes").getvalue()
    assert_same(holder.state, saved)


def test_an_objects_tensor_that_is_a_view_of_the_model_does_not_overwrite_it(tmp_path):
    save(tmp_path, {"average": Holder(grid(8, 5)), "model": MLP(1)})
    model = MLP()
    restore_into(tmp_path, run := {"average": Holder(model.up.weight.detach()), "model": model})
    assert_same([run["average"].state, weights(model)], [grid(8, 5), weights(MLP(1))])


def test_objects_may_lie_in_the_state_of_another(tmp_path):
    def make(seed):
        model = MLP(seed)
        return Holder({"model": model, "optimizer": adamw(model), "rng": torch.Generator().manual_seed(seed)})

    train((saved := make(1)).state["model"], optimizer=saved.state["optimizer"])
    save(tmp_path, saved)
    restore_into(tmp_path, found := make(2))
    assert found.state["rng"].initial_seed() == 1
    assert train(found.state["model"], optimizer=found.state["optimizer"]) == train(
        saved.state["model"], optimizer=saved.state["optimizer"]
    )


def test_a_wrapper_of_a_model_cannot_leave_weights_as_they_were(tmp_path):
    class Lenient:
        def __init__(self, model):
            self.model = model

        def state_dict(self):
            return {"weights": self.model.state_dict()}

        def load_state_dict(self, state):
            self.model.load_state_dict(state["weights"], strict=False)

    save(tmp_path, Lenient(torch.compile(nn.Sequential(MLP(1)))))
    with torch.device("meta"):
        model, longer = nn.Sequential(MLP()), nn.Sequential(MLP(), MLP())
    restore_into(tmp_path, Lenient(model))
    assert_same(weights(model[0]), weights(MLP(1)))
    assert "'weights.1.up.weight', which is not in" in message_of(
        CheckpointError, restore_into, tmp_path, Lenient(longer)
    )


def test_new_weights_stay_by_a_pattern(tmp_path):
    def make(seed, names):
        model = MLP(seed)
        for name in names:
            model.up.register_parameter(name, nn.Parameter(grid(2)))
        return {"model": model, "optimizer": adamw(model)}

    train((saved := make(1, []))["model"], optimizer=saved["optimizer"])
    save(tmp_path, saved)
    run = make(2, ["lora_a", "lora_b"])
    run["optimizer"].param_groups[0]["lr"] = 9
    restore_into(tmp_path, run, skip=[re.compile(r"\.lora_")])
    assert_same(weights(run["model"].up), weights(saved["model"].up) | {"lora_a": grid(2), "lora_b": grid(2)})
    assert len(run["optimizer"].state) == 4 and run["optimizer"].param_groups[0]["lr"] == 0.05
    assert "skip names re.compile('lara')" in message_of(
        CheckpointError, restore_into, tmp_path, saved, skip=re.compile("lara")
    )


def test_names_of_several_modules_and_of_a_loose_parameter_say_where_they_are(tmp_path):
    def make(seed):
        run = {"actor": MLP(seed), "critic": MLP(seed + 1), "alpha": nn.Parameter(torch.tensor(seed + 1.0))}
        parameters = [*run["actor"].parameters(), *run["critic"].parameters(), run["alpha"]]
        return run | {"optimizer": torch.optim.SGD(parameters[:: 1 - 2 * seed], 0.1, 0.9)}, parameters

    (saved, parameters), (run, others) = make(0), make(1)
    sum(each.square().sum() for each in parameters).backward()
    saved["optimizer"].step()
    save(tmp_path, saved)
    restore_into(tmp_path, run)
    assert {"actor.up.weight", "critic.up.weight", "alpha"} < load(tmp_path)["optimizer"].keys()
    assert_same(
        [run["optimizer"].state[each] for each in others], [saved["optimizer"].state[each] for each in parameters]
    )


def test_an_optimizers_hooks_see_its_state_and_what_belongs_to_no_parameter_comes_back(tmp_path):
    def make(seed):
        model, seen = MLP(seed), []
        optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.1 + seed), foreach=False)
        optimizer.register_state_dict_post_hook(lambda _, state: state | {"seed": seed})
        optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.append((state["seed"], list(state["state"]))))
        return {"model": model, "optimizer": optimizer}, seen

    (saved, _), (run, seen) = make(0), make(1)
    train(saved["model"], optimizer=saved["optimizer"])
    saved["optimizer"].state["count"] = {"calls": 3}
    save(tmp_path, saved)
    rate = run["optimizer"].param_groups[0]["lr"]
    restore_into(tmp_path, run)
    assert seen == [(0, ["count", 0, 1, 2, 3])] and run["optimizer"].state["count"] == {"calls": 3}
    assert run["optimizer"].param_groups[0]["lr"] is rate and rate == torch.tensor(0.1)


def test_state_takes_the_memory_format_of_its_parameter_and_with_cast_its_dtype(tmp_path):
    def make(dtype):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 2).to(dtype, memory_format=torch.channels_last)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), fused=True)}

    def step(run):
        run["model"](grid(1, 3, 4, 4, dtype=run["model"].bias.dtype).sin()).square().sum().backward()
        run["optimizer"].step(), run["optimizer"].zero_grad()
        return weights(run["model"])

    step(saved := make(torch.float32))
    save(tmp_path, saved)
    restore_into(tmp_path, same := make(torch.float32))
    restore_into(tmp_path, wide := make(torch.float64), cast=True)
    assert_same(step(same), expected := step(saved))
    torch.testing.assert_close(step(wide), expected, check_dtype=False, rtol=1e-5, atol=1e-6)


def on_meta(make):
    with torch.device("meta"):
        return make()


def test_meta_parameters_stay_the_same_objects(tmp_path):
    def make():
        return nn.ModuleDict({"net": Net(0), "rnn": nn.GRU(2, 2), "norm": nn.BatchNorm1d(2)})

    save(tmp_path, saved := make())
    model = on_meta(make)
    before, model["net"].embed.weight.note = list(model.parameters()), "kept"
    restore_into(tmp_path, model)
    assert list(map(id, model.parameters())) == list(map(id, before)) and model["net"].head.weight.note == "kept"
    assert_same(model.state_dict(), saved.state_dict())
    assert model["rnn"](grid(1, 2))[0].equal(saved["rnn"](grid(1, 2))[0])


def test_what_would_stay_on_meta_is_named(tmp_path):
    save(tmp_path, MLP())
    with_buffer, with_attribute, hiding, plain = (on_meta(MLP) for _ in range(4))
    with_buffer.up.register_buffer("rotary", torch.empty(2, device="meta"), persistent=False)
    with_attribute.mask = torch.empty(2, device="meta")
    hiding.register_state_dict_post_hook(lambda module, state, *_: state.__delitem__("up.bias"))
    for model, name, options in [
        (with_buffer, "up.rotary", {}),
        (with_attribute, "mask", {}),
        (hiding, "up.bias", {"partial": True}),
        (plain, "down.weight', 'down.bias", {"skip": ["down"]}),
    ]:
        assert f"'{name}' would stay on the meta device" in message_of(
            CheckpointError, restore_into, tmp_path, model, **options
        )
        assert model.up.weight.is_meta


def test_a_meta_parameter_that_hooks_hide_and_never_fill_is_an_error(tmp_path):
    def make():
        block = Block()
        block.register_state_dict_post_hook(lambda module, state, *_: state.__delitem__("up.bias"))
        return block

    save(tmp_path, make())
    assert "'up.bias' was on the meta device" in message_of(CheckpointError, restore_into, tmp_path, on_meta(make))


def test_a_tie_takes_what_was_saved_apart_only_if_it_is_equal(tmp_path):
    apart = Net(1)
    apart.head.weight = copy.deepcopy(apart.embed.weight)
    save(tmp_path / "equal", apart)
    apart.head.weight.data += 1
    save(tmp_path / "unequal", apart)
    model = Net(0)
    assert "saved untied" in message_of(CheckpointError, restore_into, tmp_path / "unequal", model)
    assert_same(weights(model), weights(Net(0)))
    restore_into(tmp_path / "equal", model)
    assert_same(weights(model), weights(Net(1)))


def test_fsdp2_follows_a_tie_that_was_undone_with_a_meta_parameter(tmp_path):
    def network():
        return nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))

    def step(model):
        model(grid(1, 3)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()

    def job(backend):
        for has_run in (False, True):
            model, expected = network(), network()
            model[1].weight = model[0].weight
            fully_shard(model, mesh=bind(make_mesh((2,), ("dp",)), backend).device_mesh)
            if has_run:
                step(model)
                model.zero_grad()
            model[1].weight = nn.Parameter(torch.empty_like(model[0].weight, device="meta"))
            restore_into(tmp_path, model, backend)
            restore_into(tmp_path, expected)
            step(model)
            step(expected)
            assert_same(
                {name: each.full_tensor() for name, each in model.state_dict().items()}, {**expected.state_dict()}
            )

    save(tmp_path, {"0.weight": grid(3, 3), "1.weight": -grid(3, 3).T})
    bound_run(2, job)


def test_a_module_that_is_named_module_keeps_its_name(tmp_path):
    save(tmp_path, torch.optim.swa_utils.AveragedModel(MLP()))
    assert "module.up.weight" in load(tmp_path)


def test_restore_points_to_restore_into(tmp_path):
    save(tmp_path, {"model": MLP()})
    assert "fmesh.restore_into" in message_of(CheckpointError, load, tmp_path, like={"model": MLP()})


def test_an_object_that_fails_on_one_rank_fails_the_call_on_all(tmp_path):
    class Faulty(Holder):
        def state_dict(self):
            return 1 / self.state

        def load_state_dict(self, state):
            assert self.state != 2, "not two"

    def job(backend):
        texts = [message_of(CheckpointError, save, tmp_path, {"x": PerRank(Faulty(backend.rank))}, backend)]
        texts.append(str(fmesh.save_async(tmp_path, {"x": PerRank(Faulty(backend.rank))}, backend).exception()))
        save(tmp_path, {"x": PerRank(Faulty(1))}, backend)
        for first in (0, 1):
            target = {"x": PerRank(Faulty(backend.rank + first))}
            texts.append(message_of(CheckpointError, restore_into, tmp_path, target, backend))
        restore_into(tmp_path, {"x": PerRank(Faulty(1))}, backend)
        return texts

    *taking, loading = same_on_all(bound_run(2, job))
    assert all("rank 0: cannot take the state of the Faulty at 'x': ZeroDivisionError" in text for text in taking)
    assert "rank 1: cannot load the state of the Faulty at 'x': AssertionError: not two" in loading


def test_objects_may_make_collective_calls_of_their_own(tmp_path):
    def job(backend):
        class Talkative(Holder):
            def state_dict(self):
                dist.barrier()
                return put(self.state, make_mesh((2,), ("x",)), backend, "x")

            def load_state_dict(self, state):
                self.state = bind(state, backend).full_tensor()

        save(tmp_path, Talkative(grid(5)), backend)
        restore_into(tmp_path, found := Talkative(torch.zeros(5)), backend)
        assert found.state.equal(grid(5))

    bound_run(2, job)


def test_each_rank_gets_its_own_generator_and_loader(tmp_path):
    def job(backend):
        mesh = make_mesh((2, 2), ("dp", "tp"))
        place = bind(mesh, backend).axis_index("dp")
        torch.manual_seed(backend.rank)

        def make(count):
            loader = Loader()
            loader.seen = list(range(count))
            keyed = Holder({f"dp_rank_{place}": count})
            return {"rng": PerRank(torch.default_generator), "data": PerRank(loader, over=mesh["dp"]), "keyed": keyed}

        save(tmp_path, make(place + 1), backend)
        expected = torch.rand(3)
        restore_into(tmp_path, run := make(0), backend)
        assert torch.rand(3).equal(expected) and run["data"].value.seen == list(range(place + 1))
        assert run["keyed"].state == {f"dp_rank_{place}": place + 1}

    bound_run(4, job)


def test_only_batch_norms_buffers_may_differ(tmp_path):
    def job(backend):
        model = fully_shard(nn.BatchNorm1d(4), mesh=bind(make_mesh((2,), ("x",)), backend).device_mesh)
        model(grid(3, 4) * (backend.rank + 1))
        first = {re.compile(r"\.running_"): "first"}
        text = message_of(
            CheckpointError, save, tmp_path, {"model": model, "cursor": backend.rank}, backend, on_mismatch=first
        )
        assert "'cursor' differs" in text and "running" not in text
        assert "must pass the same" in message_of(
            CheckpointError, save, tmp_path, 1, backend, on_mismatch={str(backend.rank): "first"}
        )
        large = torch.full((1 << 19,), float(backend.rank))
        twins = PerRank({"kept": 1, "noise": [large, backend.rank]}, over=make_mesh((1, 2), ("a", "b"))["a"])
        run = {"model": model, "cursor": PerRank(backend.rank), "large": large, "twins": twins}
        fmesh.save_async(
            tmp_path, run, backend, on_mismatch=first | {"large": "first", ("twins", "noise"): "first"}
        ).result()
        return model.running_mean

    means, found = bound_run(2, job), load(tmp_path)
    assert found["model"]["running_mean"].equal(means[0]) and found["cursor"] == (0, 1)
    assert not found["large"].any() and found["twins"][0]["noise"][1] == 0


def test_each_call_logs_one_line_on_its_first_rank(tmp_path):
    def job(backend):
        lines, logger = [], logging.getLogger("fmesh")
        logger.setLevel(logging.INFO)
        logger.addFilter(lambda record: lines.append(record.getMessage()))
        tensor = put(grid(1000, 1000), make_mesh((2,), ("x",)), backend, "x")
        save(tmp_path, tensor, backend)
        fmesh.restore(tmp_path, backend)
        restore_into(tmp_path, tensor, backend)
        return lines

    first, second = bound_run(2, job)
    assert not second and len(first) == 3
    for line, verb, phases in zip(
        first,
        ["saved", "restored", "restored"],
        ["scan agree write commit", "plan read", "plan read load"],
        strict=True,
    ):
        times = ", ".join(rf"{phase} [\d.]+ s" for phase in phases.split())
        assert re.fullmatch(rf"{verb} {tmp_path}: 4.0 MB in [\d.]+ s \({times}\); slowest was rank [01], .*", line)


def test_a_scheduler_refuses_groups_that_have_moved(tmp_path):
    def make(order):
        model = MLP()
        groups = [{"params": model.up.parameters(), "lr": 0.1}, {"params": model.down.parameters(), "lr": 0.001}]
        optimizer = torch.optim.SGD(groups[::order])
        return [model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)]

    save(tmp_path, make(1))
    torch.nn.init.zeros_((run := make(-1))[0].up.weight)
    assert "has the rates [0.1, 0.001]" in message_of(CheckpointError, restore_into, tmp_path, run)
    assert not run[0].up.weight.any()
    restore_into(tmp_path, run := make(-1), skip=["2"])
    assert [group["lr"] for group in run[1].param_groups] == [0.001, 0.1]


def test_the_state_of_another_class_of_optimizer_or_scheduler_is_refused(tmp_path):
    schedulers, model = torch.optim.lr_scheduler, MLP()
    save(tmp_path, [model, optimizer := adamw(model), schedulers.StepLR(optimizer, 1)])
    for target in (
        [torch.optim.SGD(model.parameters()), None],
        [optimizer, schedulers.CosineAnnealingLR(optimizer, 9)],
    ):
        assert "of another class" in message_of(CheckpointError, restore_into, tmp_path, [model, *target])


def test_gained_items_take_the_class_of_their_list_or_are_refused(tmp_path):
    save(tmp_path / "values", Holder([[Progress(1, []), Progress(2, [])], Phase.HOT]))
    with pytest.raises(CheckpointError, match="^'1' was saved with the enum Phase.HOT"):
        restore_into(tmp_path / "values", Holder([[Progress(0, [])], None]))
    restore_into(tmp_path / "values", found := Holder([[Progress(0, [])], Phase.WARM]))
    assert found.state == [[Progress(1, []), Progress(2, [])], Phase.HOT]
    save(tmp_path / "objects", Holder([Holder(1), Holder(2)]))
    assert "cannot make one" in message_of(CheckpointError, restore_into, tmp_path / "objects", Holder([Holder(0)]))


@pytest.mark.filterwarnings("ignore")
def test_observers_and_the_old_weight_norm(tmp_path):
    def make():
        return nn.ModuleList([nn.utils.weight_norm(nn.Linear(2, 2))])

    saved, found = make(), on_meta(make)
    for model in (saved, found):
        model.append(torch.ao.quantization.PerChannelMinMaxObserver())
    saved[1](grid(3, 2))
    save(tmp_path, saved)
    restore_into(tmp_path, found)
    assert found[0](grid(2)).equal(saved[0](grid(2))) and found[1].max_val.tolist() == [1, 3, 5]


def test_the_collectives_of_objects_pair_whatever_the_order_of_keys_and_after_a_failure(tmp_path):
    class Summing(Holder):
        def state_dict(self):
            dist.all_reduce(total := torch.tensor(self.state))
            return total.item()

        def load_state_dict(self, state):
            dist.barrier()
            assert self.state + dist.get_rank() != 2, "not here"

    def job(backend):
        run = dict([("a", Summing(1)), ("b", Summing(100))][:: 1 - 2 * backend.rank])
        save(tmp_path, run, backend)
        return message_of(CheckpointError, restore_into, tmp_path, run, backend)

    assert "not here" in same_on_all(bound_run(2, job, limit=20)) and load(tmp_path) == {"a": 2, "b": 200}


def test_other_tensors_on_meta_get_memory_or_are_named(tmp_path):
    class Copying(Holder):
        def load_state_dict(self, state):
            self.state.copy_(state)

    class Cloning(Copying):
        def state_dict(self):
            return self.state.clone()

    def make(holder=Copying):
        weight = nn.Parameter(grid(2) + 1)
        return {"weight": weight, "optimizer": torch.optim.SGD([weight], 0.5), "average": holder(grid(3))}

    save(tmp_path, make())
    restore_into(tmp_path, run := on_meta(make))
    assert run["optimizer"].param_groups[0]["params"][0] is run["weight"] and run["weight"].tolist() == [1, 2]
    assert run["average"].state.equal(grid(3))
    assert "'average' would stay" in message_of(CheckpointError, restore_into, tmp_path, on_meta(lambda: make(Cloning)))


def test_rates_come_back_for_each_group_and_a_new_grouping_is_refused_at_once(tmp_path):
    def make(seed, rates):
        model = MLP(seed)
        groups = [{"params": each.parameters()} | rate for each, rate in zip(model.children(), rates, strict=True)]
        return {"model": model, "optimizer": torch.optim.SGD(groups, torch.tensor(0.1))}

    save(tmp_path, make(1, [{"lr": 0.5}, {"lr": 0.25}]))
    restore_into(tmp_path, run := make(0, [{}, {}]))
    assert [group["lr"].item() for group in run["optimizer"].param_groups] == [0.5, 0.25]
    run = {"model": (model := MLP()), "optimizer": torch.optim.SGD(model.parameters())}
    assert "{'lr': 0.5} and {'lr': 0.25}" in message_of(CheckpointError, restore_into, tmp_path, run)
    assert_same(weights(model), weights(MLP()))


def test_an_object_that_one_rank_saved_is_whole_on_all(tmp_path):
    def job(backend):
        save(tmp_path, {} if backend.rank else {"x": Holder({"a": 1, "b": 2})}, backend)
        restore_into(tmp_path, run := {"x": Holder({"a": 0})}, backend)
        return run["x"].state

    assert bound_run(2, job) == [{"a": 1, "b": 2}] * 2
