"""`restore_into` gives an object what `torch.load` and `load_state_dict` would, whatever that method does."""

import collections
import copy
import dataclasses
import enum
import re
import typing

import pytest
import torch
from torch import nn

import fmesh
from fmesh import CheckpointError, LocalShard, NamedSharding, P, PerRank, load, make_mesh, merged, restore_into, save

from compare import assert_same
from harness import bound_run, grid, message_of
from models import MLP, adamw, train, weights
from runs import Holder
from subclasses import Blocks


class Clearing:
    def __init__(self, seed):
        self.buffer, self.other = grid(4) + seed, grid(2) - seed

    def state_dict(self):
        return {"buffer": self.buffer, "other": self.other}

    def load_state_dict(self, state):
        for name, saved in state.items():
            getattr(self, name).zero_().add_(saved)


class Window:
    """Its state is a view of data that is not its to change."""

    def __init__(self, seed):
        self.data = grid(8)
        self.window = self.data[seed : seed + 3]

    def state_dict(self):
        return {"window": self.window}

    def load_state_dict(self, state):
        self.window = state["window"]


class ClearingModule(nn.Linear):
    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__(2, 3)
        self.register_buffer("counts", torch.arange(6).view(2, 3) + seed)

    def _load_from_state_dict(self, state, prefix, *rest):
        flat = state[f"{prefix}counts"].view(-1)  # A view that was taken beforehand keeps its values too.
        self.counts.data.zero_(), self.reset_parameters()
        state[f"{prefix}counts"] = flat.view(2, 3)
        super()._load_from_state_dict(state, prefix, *rest)


class WindowModule(nn.Module):
    """Its extra state is a view of a buffer, and a hook adds a view of other data in the place of a parameter."""

    def __init__(self, seed):
        super().__init__()
        self.frozen, self.data, self.seed, self.seen = nn.Parameter(grid(2)), grid(8), seed, []
        self.register_buffer("ring", grid(4) * seed)

    def get_extra_state(self):
        return self.ring[self.seed]

    def set_extra_state(self, state):
        self.seen.append(state)

    def _save_to_state_dict(self, state, *rest):
        super()._save_to_state_dict(state, *rest)
        del state["frozen"]
        state["window"] = self.data[self.seed :][:2]

    def _load_from_state_dict(self, state, *rest):
        self.seen.append(state.pop("window"))
        super()._load_from_state_dict(state | {"frozen": self.frozen}, *rest)


class Resetting:
    """A wrapper that starts its model afresh before it loads."""

    def __init__(self, seed):
        self.model = MLP(seed)

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        with torch.no_grad():
            torch._foreach_zero_(list(self.model.parameters()))
        self.model.load_state_dict(state)


class Best:
    """It keeps the best weights so far, which start as views of the model's."""

    def __init__(self, seed):
        self.model = MLP(seed)
        self.best = self.model.state_dict()

    def state_dict(self):
        return self.best

    def load_state_dict(self, state):
        self.best = state


def contents(given):
    found = dict(given.state_dict()) | {name: getattr(given, name, None) for name in ("data", "seen")}
    return found | {"model": weights(given.model) if hasattr(given, "model") else None}


@pytest.mark.parametrize("make", [Clearing, Window, ClearingModule, WindowModule, Resetting, Best])
def test_an_object_ends_as_it_does_with_torchs_own_loading(make, tmp_path):
    save(tmp_path / "plain", make(1))
    save(tmp_path / "own", {"x": PerRank(make(1))})
    (expected := make(2)).load_state_dict(copy.deepcopy(make(1).state_dict()))
    restore_into(tmp_path / "plain", plain := make(2))
    restore_into(tmp_path / "own", {"x": PerRank(own := make(2))})
    restore_into(fmesh.load(tmp_path / "plain", lazy=True), lazy := make(2))
    for found in (plain, own, lazy):
        assert_same(contents(found), contents(expected))


def test_what_is_skipped_survives_an_object_that_clears_it(tmp_path):
    save(tmp_path, Clearing(1))
    restore_into(tmp_path, found := Clearing(2), skip=["other"])
    assert_same(vars(found), {"buffer": grid(4) + 1, "other": grid(2) - 2})


def test_an_optimizer_that_clears_its_state_and_then_copies(tmp_path):
    class Stable(torch.optim.Adam):
        def load_state_dict(self, packed):
            for index, parameter in enumerate(self.param_groups[0]["params"]):
                for key, tensor in self.state[parameter].items():
                    tensor.zero_().add_(packed["state"][index][key])

    def make(seed):
        run = {"model": (model := MLP(seed)), "optimizer": Stable(model.parameters())}
        train(model, range(seed + 1), optimizer=run["optimizer"])
        return run

    save(tmp_path, saved := make(1))
    restore_into(tmp_path, run := make(2))
    assert_same(*(each["optimizer"].state_dict()["state"] for each in (run, saved)))


def test_an_object_gets_the_class_of_tensor_that_it_gave(tmp_path):
    def job(backend):
        def make(shift):
            shard = LocalShard(grid(2) + shift, NamedSharding(make_mesh((1,), ("x",)), P("x")), (2,), 0)
            return Holder({"shard": shard, "blocks": Blocks.of(grid(8) + shift)})

        save(tmp_path, make(1), backend)
        before = (found := make(0)).state
        restore_into(tmp_path, found, backend)
        assert type(found.state["shard"]) is LocalShard and found.state["shard"].data.equal(grid(2) + 1)
        assert_same(vars(found.state["blocks"]), vars(make(1).state["blocks"]))
        assert before["shard"].data.equal(grid(2))

    bound_run(1, job)


class WithExtra(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Holder({"count": n}),
        lambda n: Holder({"tensor": grid(2) + n}),
        lambda n: Holder({"tensor": grid(n + 1)}),
        lambda n: Holder({"list": [grid(1)] * n}),
        lambda n: Holder({"own": PerRank([n, b"x" * n])}),
        lambda n: WithExtra({"count": n}),
        lambda n: MLP(n),
        lambda n: torch.Generator().manual_seed(n),
    ],
)
def test_one_object_under_two_keys_takes_only_equal_states(make, tmp_path):
    def state_of(given):
        state = given.get_state() if isinstance(given, torch.Generator) else given.state_dict()
        return fmesh.tree.map(lambda leaf: leaf.value if isinstance(leaf, PerRank) else leaf, state)

    save(tmp_path / "unequal", {"a": make(1), "b": make(2)})
    save(tmp_path / "equal", {"a": make(1), "b": make(1)})
    target = dict.fromkeys("ab", make(0))
    text = message_of(CheckpointError, restore_into, tmp_path / "unequal", target)
    assert re.search("ties 'b.*' to 'a.*', but they were saved untied", text) and "skip" not in text
    assert_same(state_of(target["a"]), state_of(make(0)))
    restore_into(tmp_path / "equal", target)
    assert_same(state_of(target["a"]), state_of(make(1)))


def test_one_optimizer_under_two_keys_or_in_a_merged_takes_only_equal_states(tmp_path):
    def make(*counts):
        optimizers = [adamw(model := MLP())]
        optimizers += [adamw(model) for _ in counts[1:]]
        for optimizer, count in zip(optimizers, counts, strict=True):
            for _ in range(count):
                for parameter in model.parameters():
                    parameter.grad = torch.ones_like(parameter)
                optimizer.step()
        return {"model": model, "a": optimizers[0], "b": merged(optimizers[-1])}

    save(tmp_path / "unequal", make(1, 2))
    save(tmp_path / "equal", saved := make(2, 2))
    for count in (0, 1):
        assert "saved untied" in message_of(CheckpointError, restore_into, tmp_path / "unequal", make(count))
        restore_into(tmp_path / "equal", run := make(count))
        assert_same(*(each["a"].state_dict()["state"] for each in (run, saved)))


def hiding(dtype, *, fills=None):
    """A module whose state dict has a copy of its weight, and lacks its buffer. A load hook `fills` that."""

    def hide(module, state, *_):
        state["weight"] = state["weight"].clone()
        del state["table"]

    module = nn.Linear(2, 2)
    module.register_buffer("table", torch.zeros(3, dtype=dtype))
    module.register_state_dict_post_hook(hide)
    if fills is not None:
        module.register_load_state_dict_pre_hook(lambda module, *_: module.table.copy_(fills))
    return module


@pytest.mark.parametrize(
    "dtype", [torch.int64, torch.int32, torch.uint8, torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.complex64]
)
def test_a_meta_buffer_that_no_hook_fills_is_named_whatever_its_dtype(dtype, tmp_path):
    save(tmp_path, hiding(dtype))
    with torch.device("meta"):
        unfilled = hiding(dtype)
        filled = [hiding(dtype, fills=torch.full((3,), n, device="cpu")) for n in (0, 127)]
    assert "'table' was on the meta device" in message_of(CheckpointError, restore_into, tmp_path, unfilled)
    for module, number in zip(filled, (0, 127), strict=True):
        restore_into(tmp_path, module)
        assert_same(module.table, torch.full((3,), number).to(dtype))


def test_a_meta_weight_that_is_filled_only_in_part_is_named_and_a_saved_nan_is_not(tmp_path):
    class Padded(nn.Module):
        def __init__(self, rows):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor([[torch.nan, 1.0]] * rows))

        def _save_to_state_dict(self, state, *_):
            state["weight"] = self.weight.detach()[:3].clone()

        def _load_from_state_dict(self, state, *_):
            self.weight.data[:3] = state["weight"]

    class Blending(Padded):
        def _load_from_state_dict(self, state, *_):
            self.weight.data.add_(1).add_(state["weight"]).div_(2)

    save(tmp_path, Padded(3))
    with torch.device("meta"):
        exact, *unfilled = Padded(3), Padded(4), Blending(3)
    restore_into(tmp_path, exact)
    for module in unfilled:
        assert "'weight' was on the meta device" in message_of(CheckpointError, restore_into, tmp_path, module)


def with_copies(seed):
    model = MLP(seed).bfloat16()
    copies = {name: each.detach().float() + 2**-20 for name, each in model.named_parameters()}
    return {"model": model, "optimizer": torch.optim.AdamW(copies.items())}, copies


def test_the_copies_that_an_optimizer_updates_must_be_in_the_tree(tmp_path):
    (saved, copies), (run, others) = with_copies(1), with_copies(2)
    text = message_of(CheckpointError, save, tmp_path, saved)
    assert "'up.weight'" in text and "float32" in text and not list(tmp_path.iterdir())
    save(tmp_path, saved | {"copies": copies})
    assert "'up.weight'" in message_of(CheckpointError, restore_into, tmp_path, run, partial=True)
    assert_same(weights(run["model"]), weights(with_copies(2)[0]["model"]))
    restore_into(tmp_path, run | {"copies": others})
    assert_same(run["optimizer"].param_groups[0]["params"], list(copies.values()))


def test_an_optimizer_with_names_needs_no_more_than_the_models_state_dict(tmp_path):
    def make(seed):
        model = MLP(seed)
        return model, {"model": model.state_dict(), "optimizer": torch.optim.AdamW(model.named_parameters())}

    (model, saved), (other, run) = make(1), make(2)
    train(model, optimizer=saved["optimizer"])
    save(tmp_path, saved)
    restore_into(tmp_path, run)
    assert train(other, optimizer=run["optimizer"]) == train(model, optimizer=saved["optimizer"])


def test_state_that_was_saved_by_position_is_refused_in_another_order(tmp_path):
    model = MLP()
    train(model, optimizer=(optimizer := adamw(model)))
    save(tmp_path, {"model": model, "optimizer": optimizer.state_dict()})
    run = {"model": model, "optimizer": torch.optim.AdamW(list(model.parameters())[::-1])}
    assert "'down.bias' of shape (5,) would get" in message_of(CheckpointError, restore_into, tmp_path, run)


class Phase(enum.Enum):
    WARM, HOT = 1, 2


class Pair(typing.NamedTuple):
    left: int
    right: object


@dataclasses.dataclass
class Record:
    phase: object


@pytest.mark.parametrize(
    ("saved", "without", "with_class"),
    [
        (Phase.HOT, None, Phase.WARM),
        (Phase.HOT, 0, Phase.WARM),
        (Pair(1, 2), None, Pair(0, 0)),
        (Record(1), None, Record(0)),
        (Record(Phase.HOT), Record(None), Record(Phase.WARM)),
        ({Phase.HOT}, set(), {Phase.WARM}),
        ([Record(1), Record(2)], [], [Record(0)]),
        ([{"at": Phase.WARM}, {"at": Phase.HOT}], [], [{"at": Phase.WARM}]),
        ({"a": Pair(1, Phase.HOT), "b": Pair(2, Phase.WARM)}, {}, {"a": Pair(0, Phase.WARM)}),
        (collections.Counter(Phase), collections.Counter(), collections.Counter([Phase.WARM])),
        ({(1, Phase.WARM): 1, (2, Phase.HOT): 2}, {}, {(1, Phase.WARM): 0}),
        ([{Phase.WARM: 1}, {Phase.HOT: 2}], [], [{Phase.WARM: 0}]),
    ],
    ids=repr,
)
@pytest.mark.parametrize("around", [lambda x: x, Holder, PerRank], ids=["bare", "object", "PerRank"])
def test_a_class_that_the_target_lacks_is_an_error_before_anything_changes(
    saved, without, with_class, around, tmp_path
):
    save(tmp_path, {"w": grid(2), "x": around(saved)})
    target = {"w": torch.zeros(2), "x": around(copy.deepcopy(without))}
    assert "has none of that class" in message_of(CheckpointError, restore_into, tmp_path, target)
    assert not target["w"].any()
    restore_into(tmp_path, target, skip=["x"])
    restore_into(tmp_path, target := {"w": torch.zeros(2), "x": around(copy.deepcopy(with_class))})
    found = target["x"]
    assert_same(found.state if around is Holder else found.value if around is PerRank else found, saved)


def test_an_enum_in_a_tuple_key_is_its_value_without_like(tmp_path):
    save(tmp_path, {(1, Phase.HOT): grid(2)})
    assert list(load(tmp_path)) == [(1, 2)]
    for key in ((1, 2), (1, Phase.HOT)):
        assert_same(load(tmp_path, like={key: torch.empty(2)}), {key: grid(2)})


class Wrapping:
    def __init__(self, value, loading):
        self.model, self.loading, self.kept = torch.nn.Linear(2, 2, bias=False), loading, None
        torch.nn.init.constant_(self.model.weight, value)

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        if self.loading == "clears":
            self.model.weight.detach().numpy()[:] = 0
        if self.loading != "stores":
            self.model.load_state_dict(state)
        self.kept = state


def test_what_a_wrapper_keeps_of_its_state_does_not_follow_training(tmp_path):
    fmesh.save(tmp_path, {"wrapper": (saved := Wrapping(7, "loads")), "model": saved.model})
    for loading in ("loads", "stores"):
        fmesh.restore_into(tmp_path, {"wrapper": (found := Wrapping(1, loading)), "model": found.model})
        found.model.weight.data += 1
        assert found.kept["weight"].eq(7).all() and found.model.weight.eq(8).all()
    for loading, text in [("stores", "only stored them"), ("clears", "outside torch")]:
        with pytest.raises(fmesh.CheckpointError, match=text):
            fmesh.restore_into(tmp_path, {"wrapper": Wrapping(1, loading)}, partial=True)


def with_statistics(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model(torch.randn(4, 2))
    return model


@pytest.mark.parametrize("make", [with_statistics, ClearingModule, Resetting, lambda seed: Wrapping(seed, "loads")])
def test_it_fills_a_model_that_was_made_in_inference_mode(make, tmp_path):
    save(tmp_path, saved := make(1))
    for fill in (
        lambda model: restore_into(tmp_path, model),
        lambda model: merged(model).load_state_dict(load(tmp_path)),
    ):
        with torch.inference_mode():
            model = make(2)
        fill(model)
        assert_same(dict(model.state_dict()), dict(saved.state_dict()))


def test_a_cache_from_inference_mode_does_not_make_a_model_load_in_that_mode(tmp_path):
    save(tmp_path, model := with_statistics(1))
    with torch.inference_mode():
        model.register_buffer("cache", grid(2), persistent=False)
    modes = []
    model.register_load_state_dict_post_hook(lambda *_: modes.append(torch.is_inference_mode_enabled()))
    restore_into(tmp_path, model)
    assert modes == [False]
