"""`reshard_into`, against the same model and optimizer kept whole in one process."""

import copy
import datetime
import enum
import re

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fmesh
from fmesh import CheckpointError, PerRank, make_mesh, reshard, reshard_into

from harness import bound_run, grid, message_of, put, same_on_all

TOKENS = torch.arange(6)


class Net(nn.Module):
    def __init__(self, seed, is_tied=True):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.up, self.down = nn.Embedding(7, 4), nn.Linear(4, 6), nn.Linear(6, 4)
        self.head = nn.Linear(4, 7, bias=False)
        self.register_buffer("shift", torch.randn(4))
        if is_tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embed(tokens)).relu()) + self.shift)


def with_fsdp(net, bound):
    fully_shard(net.up, mesh=bound.device_mesh)
    return fully_shard(net, mesh=bound.device_mesh)


def with_tp(net, bound):
    return parallelize_module(net, bound.device_mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def with_wrappers(net, bound):
    net.up = checkpoint_wrapper(net.up)
    return torch.compile(DistributedDataParallel(net, process_group=bound.group()), disable=True)


def step(net, optimizer):
    net(TOKENS).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def adamw(net, lr=0.1):
    return torch.optim.AdamW(net.parameters(), lr=lr, foreach=False)


def assert_computes_as(net, whole):
    with torch.no_grad():
        torch.testing.assert_close(net(TOKENS), whole(TOKENS))


def local_values(net):
    return [(each.to_local() if isinstance(each, DTensor) else each).clone() for each in net.state_dict().values()]


@pytest.mark.parametrize(
    ("shard", "senders", "reshard_as", "receivers"),
    [
        (with_fsdp, [0, 1], with_tp, [2, 3]),
        (with_tp, [1, 0], with_fsdp, [1, 2, 3]),
        (with_wrappers, [0, 1], with_fsdp, [0, 1, 2, 3]),
        (with_fsdp, [0, 1, 2], with_wrappers, [2, 3]),
    ],
)
def test_a_run_goes_on_from_another_mesh(shard, senders, reshard_as, receivers):
    def job(backend):
        meshes = [make_mesh((len(ranks),), ("x",), ranks=ranks) for ranks in (senders, receivers)]
        old, new = fmesh.bind(meshes, backend)
        step(whole := Net(0), whole_optimizer := adamw(whole))
        tree, target = {}, {}
        if backend.rank in senders:
            step(net := shard(Net(0), old), optimizer := adamw(net))
            tree = {"net": net, "optimizer": optimizer, "progress": {"step": 1, "losses": [0.5]}}
        if backend.rank in receivers:
            net = reshard_as(Net(1), new)
            target = {"net": net, "optimizer": adamw(net, lr=5), "progress": {}}
        reshard_into(tree, target, backend)
        if target:
            assert target["progress"] == {"step": 1, "losses": [0.5]}
            step(target["net"], target["optimizer"])
            step(whole, whole_optimizer)
            assert_computes_as(target["net"], whole)

    bound_run(4, job)


def test_both_sides_may_just_have_run_a_forward_under_fsdp2():
    def job(backend):
        bound = fmesh.bind(make_mesh((2,), ("dp",)), backend)
        learner, actor, whole = with_fsdp(Net(0), bound), with_fsdp(Net(1), bound), Net(0)
        optimizers = adamw(learner), adamw(whole)
        for _ in range(3):
            for net, optimizer in zip((learner, whole), optimizers, strict=True):
                step(net, optimizer)
            with torch.no_grad():
                learner(TOKENS), actor(TOKENS)
            assert not isinstance(actor.embed.weight, DTensor)
            reshard_into(learner, actor, backend)
            assert_computes_as(actor, whole)

    bound_run(2, job)


class Transposed(nn.Module):
    """It keeps its weight the other way round from its state dict, which therefore holds a copy."""

    def __init__(self, values):
        super().__init__()
        self.weight = nn.Parameter(values.T.contiguous())
        self.register_state_dict_post_hook(self._turn)
        self.register_load_state_dict_pre_hook(self._turn)

    @staticmethod
    def _turn(module, state, prefix, *rest):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].T.contiguous()


def test_hooks_run_on_both_sides():
    def job(backend):
        plain, hooked = nn.Linear(3, 2, bias=False), Transposed(torch.zeros(2, 3))
        reshard_into(Transposed(grid(2, 3)) if backend.rank == 0 else {}, plain, backend)
        reshard_into(plain if backend.rank == 1 else {}, hooked, backend)
        assert plain.weight.equal(grid(2, 3)) and hooked.weight.equal(grid(2, 3).T)

    bound_run(2, job)


@pytest.mark.parametrize("where", [torch.device("meta"), torch.inference_mode()], ids=["meta", "inference"])
def test_an_engine_gets_its_weights_in_its_own_dtype(tmp_path, where):
    def job(backend):
        fmesh.save(tmp_path, Net(0), backend)
        for fill, source in ((reshard_into, Net(0) if backend.rank else {}), (fmesh.restore_into, tmp_path)):
            with where:
                engine = Net(1).bfloat16()
            fill(source, engine, backend, cast=True)
            assert engine.head.weight is engine.embed.weight
            assert_computes_as(engine, Net(0).bfloat16())

    bound_run(2, job)


def test_a_tie_that_only_the_target_has_needs_equal_values():
    def job(backend):
        source, target = Net(0, is_tied=False), Net(1) if backend.rank else {}
        found = message_of(CheckpointError, reshard_into, {} if backend.rank else source, target, backend)
        if target:
            assert_computes_as(target, Net(1))
        source.head.weight.data.copy_(source.embed.weight)
        reshard_into({} if backend.rank else source, target, backend)
        reshard_into(target, untied := Net(2, is_tied=False), backend)
        assert_computes_as(untied, source)
        return found

    assert "ties 'head.weight' to 'embed.weight', but they were sent untied" in same_on_all(bound_run(2, job))


def test_views_that_overlap_take_only_values_that_agree():
    def job(backend):
        memory = torch.zeros(3, 3)
        target, values = {"w": memory, "turned": memory.T}, grid(3, 3)
        found = message_of(CheckpointError, reshard_into, {"w": values, "turned": values + 0}, target, backend)
        assert "shares memory" in found and not memory.any()
        reshard_into({"w": values, "turned": values.T}, target, backend)
        assert memory.equal(values)
        assert "share memory" in message_of(CheckpointError, reshard_into, {"w": memory.T}, {"w": memory}, backend)
        reshard_into(net := Net(0), net, backend)
        assert_computes_as(net, Net(0))

    bound_run(2, job)


def test_generators_schedulers_and_values_of_each_rank_move_too():
    def job(backend):
        def run(seed):
            optimizer = adamw(net := Net(0))
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
            own = PerRank(torch.Generator().manual_seed(seed + backend.rank))
            return {"net": net, "optimizer": optimizer, "schedule": schedule, "random": own, "step": seed}

        source, target = run(5), run(0)
        step(source["net"], source["optimizer"])
        source["schedule"].step()
        reshard_into(source, target, backend)
        assert (target["step"], target["schedule"].get_last_lr()) == (5, [0.05])
        assert target["random"].value.initial_seed() == 5 + backend.rank

    bound_run(2, job)


class Seasonal(datetime.tzinfo):
    def utcoffset(self, moment):
        return moment and datetime.timedelta(hours=moment.month // 6)


def mistakes(backend):
    """Yields what rank 1 gets wrong, as a phrase of the error and the changes to a sound call."""
    wide, fewer, more = Net(1), Net(1), Net(1)
    wide.up, fewer.up, more.extra = nn.Linear(4, 9), nn.Identity(), nn.Linear(4, 6)
    sharded = put(grid(4), make_mesh((2,), ("x",)), backend, "x")
    yield "was sent as float32 (6, 4)", {}, {"net": wide}, {}
    yield "cast=True", {}, {"net": Net(1).double()}, {}
    yield "the source holds 'net.up.weight'", {}, {"net": fewer}, {}
    yield "'net.extra.weight', which is not in the source", {}, {"net": more}, {}
    yield "the target has 'other'", {}, {"other": 0}, {}
    yield "the source has a plain value", {}, {"step": torch.zeros(1)}, {}
    yield "no optimizer's state", {}, {"net": (net := Net(1)), "step": adamw(net)}, {}
    yield "neither in the source nor", {}, {}, {"skip": ["nte"]}
    yield "ranks that send one path", {"net": Net(2)}, {}, {}
    yield "must pass the same value", {"step": 2}, {}, {}
    yield "cannot send 'odd'", {"odd": object()}, {}, {}
    yield "the same on_mismatch", {}, {}, {"on_mismatch": "first"}
    yield "no history", {"computed": torch.ones(1, requires_grad=True) * 2}, {}, {}
    yield "it is expanded", {"flat": grid(2)}, {"flat": torch.zeros(1).expand(2)}, {}
    yield "Wrap it in fmesh.PerRank", {"own": PerRank(1, make_mesh((1,), ("x",), ranks=[1]))}, {"own": grid(1)}, {}
    yield "must send", {"half": sharded}, {"half": grid(4)}, {}
    yield "would keep their old values", {"half": grid(4)}, {"half": sharded}, {}
    yield "cannot fill an instance of generator", {}, {"step": Net(1).parameters()}, {}
    yield "the source has an OrderedDict of 2", {"odd": nn.Linear(1, 1)}, {"odd": grid(1)}, {}
    yield "takes dense tensors", {"odd": grid(2).to_sparse()}, {}, {}
    yield "the tensor subclass Odd", {"odd": grid(2).as_subclass(type("Odd", (torch.Tensor,), {}))}, {}, {}
    yield "must be a zoneinfo.ZoneInfo", {"odd": datetime.datetime(2020, 1, 1, tzinfo=Seasonal())}, {}, {}
    before, after = enum.Enum("Phase", {"WARM": 1}), enum.Enum("Phase", {"COLD": 2})
    yield "no longer has it", {"odd": before.WARM}, {"odd": after.COLD}, {}
    yield "has none of that class", {"odd": before.WARM}, {"odd": None}, {}
    yield "does not fit in a world", {"odd": make_mesh((4,), ("x",))}, {"odd": sharded.device_mesh}, {}
    sent = Net(0)
    apart = torch.optim.AdamW([{"params": sent.up.parameters(), "lr": 1.0}, {"params": sent.down.parameters()}])
    joint = torch.optim.AdamW([*net.up.parameters(), *net.down.parameters()])
    yield "different options", {"net": sent, "odd": apart}, {"net": net, "odd": joint}, {}


def test_all_is_checked_before_anything_changes_and_no_error_speaks_of_files():
    def job(backend):
        found = []
        for text, in_tree, in_target, options in mistakes(backend):
            tree, target = {"net": Net(0), "step": 1}, {}
            if backend.rank:
                tree, target = tree | in_tree, {"net": Net(1), "step": 0} | in_target
            before, plain = local_values(target["net"]) if target else [], copy.copy(target)
            error = message_of(
                CheckpointError, reshard_into, tree, target, backend, **(options if backend.rank else {})
            )
            assert text in error, error
            assert not re.search(r"checkpoint|file|sav(e|ed|ing)\b|restor|\bload(ed|ing)?\b", error), error
            assert not target or all(map(torch.equal, before, local_values(target["net"])))
            assert all(target[key] is plain[key] for key in plain)
            found.append(error)
        assert reshard({"step": 1}, backend, like={"step": None}) == {"step": 1}
        return found

    same_on_all(bound_run(2, job))


def test_nothing_may_be_had_or_wanted():
    def job(backend):
        reshard_into({}, {}, backend)
        reshard_into({"step": 1}, {}, backend, partial=True)
        assert "no rank's target covers" in message_of(CheckpointError, reshard_into, {"step": 1}, {}, backend)
        assert "pass {}" in message_of(CheckpointError, reshard_into, {"step": 1}, None, backend)
        assert "not in the source" in message_of(CheckpointError, reshard_into, {}, Net(0), backend)

    bound_run(2, job)


def test_the_options_of_a_rank_that_asks_for_nothing_excuse_no_other_rank():
    def job(backend):
        target = nn.Linear(2, 2, bias=False) if backend.rank else {}
        tree = {} if backend.rank else {"weight": grid(2, 2), "bias": grid(2)}
        for options in ({"partial": True}, {"skip": ["bias"]}):
            senders, receivers = ({}, options) if backend.rank else (options, {})
            assert "holds 'bias'" in message_of(CheckpointError, reshard_into, tree, target, backend, **senders)
            reshard_into(tree, target, backend, **receivers)
            assert not backend.rank or target.weight.equal(grid(2, 2))

    bound_run(2, job)


def test_like_none_gives_nothing_back_to_a_rank_that_passed_nothing():
    def job(backend):
        for tree in ([grid(1)], grid(1), 5, {"step": 5}):
            for nothing in ({}, None):
                found = reshard(tree if backend.rank else nothing, backend, like=None)
                assert repr(found) == repr(tree if backend.rank else {})

    bound_run(2, job)


def test_the_source_may_hold_weights_that_fsdp2_has_gathered_from_the_targets_shards():
    def job(backend):
        bound = fmesh.bind(make_mesh((2,), ("dp",)), backend)
        fills = (
            lambda tree, target: reshard_into(tree if backend.rank else {}, target, backend),
            lambda tree, target: reshard(tree, backend, like=target, donate=True),
            lambda tree, target: fmesh.restore_into(tree, target, backend),
        )
        for fill in fills:
            torch.manual_seed(0)
            weight = (layer := nn.Linear(64, 64)).weight.detach().clone()
            shards = fully_shard(layer, mesh=bound.device_mesh).state_dict()
            with torch.no_grad():
                layer(torch.zeros(64))
                tree = {"weight": layer.weight, "copy": layer.weight, "bias": grid(64)}
                fill(tree, target := shards | {"copy": torch.zeros(64, 64)})
                assert layer(torch.zeros(64)).equal(grid(64))
            assert target["copy"].equal(weight) and shards["weight"].full_tensor().equal(weight)

    bound_run(2, job)


def test_the_optimizer_of_a_model_with_a_tied_head_moves_to_pipeline_stages():
    def job(backend):
        step(whole := Net(0), optimizer := adamw(whole))
        names = ("down", "head") if backend.rank else ("embed", "up")
        stage = nn.ModuleDict({name: getattr(Net(1), name) for name in names})
        target = {"net": stage, "optimizer": adamw(stage)}
        reshard_into({"net": whole, "optimizer": optimizer}, target, backend, skip=["net.shift"])
        for name, parameter in stage.named_parameters():
            expected = optimizer.state[whole.get_parameter(name)]["exp_avg"]
            assert target["optimizer"].state[parameter]["exp_avg"].equal(expected)

    bound_run(2, job)
