"""A ZeroRedundancyOptimizer resumes as a plain optimizer in one process would go on."""

import gc
import re
from unittest import mock

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import fmesh
from fmesh import CheckpointError, PerRank
from fmesh._union import exchange

from harness import bound_run, message_of
from models import MLP, parallel, train, weights


def make(kind, *, seed=0, lr=0.05, model=None, **options):
    """Two groups of two parameters, so that on three ranks some own nothing of a group, and on six nothing at all."""
    model = model or MLP(seed)
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim], "lr": lr * ndim} for ndim in (1, 2)]
    if kind == "plain":
        optimizer = torch.optim.AdamW(groups, foreach=False)
    else:
        optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, foreach=False, **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def fresh(kind, **options):
    return make(kind, seed=1, lr=7.0, **options)


def steps(run, numbers, backend=None):
    part = (backend.rank, backend.world_size) if backend else (0, 1)
    model = DistributedDataParallel(run["model"]) if backend else run["model"]
    return train(model, numbers, part=part, optimizer=run["optimizer"], scheduler=run["scheduler"])


def assert_goes_on(run, backend=None):
    """Checks a run that was resumed after three steps."""
    single = make("plain")
    torch.testing.assert_close(steps(run, range(3, 6), backend), steps(single, range(6))[3:], rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(weights(run["model"]), weights(single["model"]), rtol=1e-4, atol=1e-5)
    assert run["scheduler"].get_last_lr() == single["scheduler"].get_last_lr()


def assert_holds_only_its_own(zero):
    own = {id(each) for group in zero.optim.param_groups for each in group["params"]}
    assert set(map(id, zero.optim.state)) == own and not zero.state


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")

    def job(backend):
        for kind in ("zero", "plain"):
            steps(run := make(kind), range(3), backend)
            fmesh.save(folder / kind, run, backend)
        steps(run := make("zero"), range(3), backend)
        with mock.patch.object(exchange, "FEW_OUTLINES", 0):  # As in a large job, ranks offer their own keys apart.
            fmesh.save(folder / "large", run, backend)
        steps(run := make("zero", parameters_as_bucket_view=True), range(3), backend)
        fmesh.save(folder / "inner", run | {"optimizer": run["optimizer"].optim}, backend)
        (series := fmesh.Series(folder)).save_async(3, run, backend)
        steps(run, [9], backend)
        assert series.latest(backend).step == 3

    bound_run(3, job)
    return folder


@pytest.mark.parametrize("ranks", [2, 3, pytest.param(6, marks=pytest.mark.slow)])
def test_it_resumes_on_any_ranks_and_as_a_plain_optimizer(saved, ranks):
    def job(backend):
        for source in ("zero", "plain", "inner", "step-3"):
            fmesh.restore_into(saved / source, run := fresh("zero"), backend)
            assert_holds_only_its_own(run["optimizer"])
            assert_goes_on(run, backend)
        for run in (fresh("plain"), fresh("zero", parameters_as_bucket_view=True)):
            steps(run, [9], backend)
            fmesh.restore_into(saved / "zero", run, backend)
            assert_goes_on(run, backend)
        fmesh.restore_into(saved / "large", run := fresh("plain"), backend)
        assert_goes_on(run, backend)
        run = fresh("zero")
        if ranks == 2:
            gc.freeze()
        fmesh.restore_into(saved / "zero", run | {"optimizer": run["optimizer"].optim}, backend)
        assert_goes_on(run, backend)

    bound_run(ranks, job)


def test_one_search_tells_inner_optimizers_from_many_plain_ones(saved):
    def job(backend):
        runs, plain = [fresh("zero"), fresh("zero")], [fresh("plain") for _ in range(5)]
        with mock.patch("gc.get_referrers", wraps=gc.get_referrers) as search:
            for run in plain:
                fmesh.restore_into(saved / "zero", run, backend)
            for run in runs:
                fmesh.restore_into(saved / "zero", run | {"optimizer": run["optimizer"].optim}, backend)
        for run in (*runs, *plain):
            assert_goes_on(run, backend)
        return search.call_count

    assert bound_run(2, job) == [1, 1]


def test_one_process_reads_what_a_plain_optimizer_would_have_stored(saved):
    fmesh.restore_into(saved / "zero", run := fresh("plain"))
    assert_goes_on(run)
    ours, plain = (fmesh.load(saved / kind)["optimizer"] for kind in ("zero", "plain"))
    for name, entry in plain.items():
        torch.testing.assert_close(ours[name].pop("state"), entry.pop("state"), rtol=0, atol=0)
    assert ours == plain


def test_a_copy_in_torchs_format_restores(saved, tmp_path):
    fmesh.copy(saved / "zero", tmp_path, format="torch")

    def job(backend):
        fmesh.restore_into(tmp_path, run := fresh("zero"), backend)
        assert_goes_on(run, backend)

    bound_run(2, job)


def test_it_is_resharded_and_resumes_bit_for_bit(tmp_path):
    def job(backend):
        steps(old := make("zero"), range(3), backend)
        fmesh.save_async(tmp_path, old, backend).result()
        fmesh.restore_into(tmp_path, restored := fresh("zero"), backend)
        sharded = parallel(MLP(1), fmesh.bind(fmesh.make_mesh((2,), ("dp",)), backend).device_mesh)
        fmesh.reshard_into(old, between := fresh("plain", model=sharded), backend)
        fmesh.reshard_into(between, moved := fresh("zero"), backend)
        assert_holds_only_its_own(moved["optimizer"])
        expected = steps(old, range(3, 6), backend)
        assert steps(restored, range(3, 6), backend) == steps(moved, range(3, 6), backend) == expected

    bound_run(2, job)


def test_the_states_that_programs_made_by_themselves_restore(tmp_path):
    """Those are a consolidated state, and what earlier releases stored for `zero.optim`, in a PerRank or not."""

    def job(backend):
        steps(old := make("zero"), range(3), backend)
        fmesh.save(tmp_path / "whole", old, backend)
        own = fmesh.restore(tmp_path / "whole", backend)["optimizer"]
        own = {name: each for name, each in own.items() if "state" in each}
        fmesh.save(tmp_path / "own", old | {"optimizer": PerRank(own)}, backend)
        new = fresh("zero")
        fmesh.restore_into(tmp_path / "own", new | {"optimizer": PerRank(new["optimizer"].optim)}, backend)
        assert_goes_on(new, backend)
        for entry in own.values():
            entry["options"]["lr"] /= 0.8  # The inner optimizer had not yet got the scheduler's last rate.
        fmesh.save(tmp_path / "stale", old | {"optimizer": own}, backend)
        text = message_of(CheckpointError, fmesh.restore_into, tmp_path / "stale", new := fresh("zero"), backend)
        assert r"skip=[re.compile(r'options\.lr$')]" in text
        fmesh.restore_into(tmp_path / "stale", new, backend, skip=[re.compile(r"options\.lr$")])
        for group, rate in zip(new["optimizer"].param_groups, new["scheduler"].get_last_lr(), strict=True):
            group["lr"] = rate
        assert_goes_on(new, backend)
        old["optimizer"].consolidate_state_dict(0)
        state = {"optimizer": old["optimizer"].state_dict()} if backend.rank == 0 else {}
        fmesh.save(tmp_path / "consolidated", {"model": old["model"], "scheduler": old["scheduler"]} | state, backend)
        fmesh.restore_into(tmp_path / "consolidated", new := fresh("zero"), backend)
        assert_goes_on(new, backend)

    bound_run(2, job)


def test_what_would_lose_state_is_refused(tmp_path):
    def job(backend):
        steps(run := make("zero"), range(1), backend)
        text = message_of(CheckpointError, fmesh.save, tmp_path / "a", run if backend.rank else {}, backend)
        assert "rank 1 passed one at 'optimizer', and rank 0 did not" in text
        if backend.rank == 0:
            assert "with the Backend" in message_of(CheckpointError, fmesh.save, tmp_path / "a", run)
        fmesh.save(tmp_path / "b", run, backend)
        target = run if backend.rank else {"model": run["model"]}
        assert "which no rank's target covers" in message_of(
            CheckpointError, fmesh.restore_into, tmp_path / "b", target, backend
        )
        model = MLP()
        overlapping = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=0.1)
        tree = {"model": model, "optimizer": overlapping}
        assert "overlap_with_ddp=True" in message_of(CheckpointError, fmesh.save, tmp_path / "a", tree, backend)
        run["optimizer"].register_state_dict_post_hook(print)
        assert "hooks would not run" in message_of(CheckpointError, fmesh.save, tmp_path / "a", run, backend)

    bound_run(2, job)
    assert not (tmp_path / "a").exists()
