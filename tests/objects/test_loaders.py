"""torchdata's loaders go on as an unbroken run does, or are refused."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import fmesh
from fmesh import CheckpointError, PerRank

from data_loaders import (
    DATA,
    EQUAL_ON_ALL,
    FIXTURE,
    KeyedLoader,
    Stream,
    Trainer,
    assert_is_refused,
    distributed,
    endless,
    sampler,
    take,
)
from harness import bound_run, message_of

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")


def shuffled(rank, ranks, **options):
    return StatefulDataLoader(DATA[rank::ranks], 2, shuffle=True, **options)


KINDS = EQUAL_ON_ALL | {
    "shuffled": shuffled,
    "own generator": lambda rank, ranks: shuffled(rank, ranks, generator=torch.Generator().manual_seed(rank)),
    "stateful sampler": lambda rank, ranks: StatefulDataLoader(DATA, 2, sampler=sampler(rank, ranks)),
}
WITH_WORKERS = {
    "distributed": lambda rank, ranks: distributed(rank, ranks, num_workers=2),
    "shuffled": lambda rank, ranks: shuffled(rank, ranks, num_workers=1, persistent_workers=True),
    "stream": lambda rank, ranks: StatefulDataLoader(Stream(rank, ranks), 2, num_workers=2),
}


def save_on_three_ranks(kinds, folder):
    """Saves each kind bare and in a PerRank, and checks that it goes on into the next epochs."""

    def job(backend):
        for name, make in kinds.items():
            for form, wrap in [("bare", lambda loader: loader), ("wrapped", PerRank)]:
                torch.manual_seed(backend.rank)
                batches = endless(loader := make(backend.rank, 3))
                take(batches, 3)
                fmesh.save(folder / name / form, {"data": wrap(loader), "step": 3}, backend)
                expected = take(batches, 18)
                resumed = make(backend.rank, 3)
                fmesh.restore_into(folder / name / form, {"data": wrap(resumed), "step": 0}, backend)
                assert take(endless(resumed), 18) == expected, (name, form)

    bound_run(3, job)


def check_refusals(kinds, folder, ranks):
    def job(backend):
        for name, make in kinds.items():
            for form, wrap in [("bare", lambda loader: loader), ("wrapped", PerRank)]:
                torch.manual_seed(0)
                run = {"data": wrap(loader := make(backend.rank, ranks)), "step": 0}
                assert_is_refused(folder / name / form, run, backend)
                assert run["step"] == 0
                fmesh.restore_into(folder / name / form, run, backend, skip=["data"])
                share = [sample for batch in take(endless(loader), len(DATA) // ranks // 2) for sample in batch]
                assert run["step"] == 3 and len(set(share)) == len(DATA) // ranks, (name, form)

    bound_run(ranks, job)


def test_a_loader_goes_on_exactly_on_its_ranks_and_is_refused_on_others(tmp_path):
    save_on_three_ranks(KINDS, tmp_path)
    check_refusals(KINDS, tmp_path, 2)
    check_refusals({"distributed": distributed}, tmp_path, 4)
    assert_is_refused(tmp_path / "distributed" / "bare", {"data": distributed(0, 1), "step": 0}, None)
    assert [state["_num_yielded"] for state in fmesh.load(tmp_path / "distributed" / "bare")["data"]] == [3, 3, 3]


@pytest.mark.slow
def test_so_does_a_loader_with_workers(tmp_path):
    save_on_three_ranks(WITH_WORKERS, tmp_path)
    check_refusals({"stream": WITH_WORKERS["stream"]}, tmp_path, 2)


def test_a_state_that_was_saved_by_hand_is_recognised(tmp_path):
    names = ["distributed", "sampler", "nodes"]

    def save(backend):
        for name in names:
            take(batches := endless(loader := KINDS[name](backend.rank, 3)), 3)
            fmesh.save(tmp_path / name, {"data": loader.state_dict()}, backend)
            fmesh.save(tmp_path / f"own {name}", {"data": PerRank(loader.state_dict())}, backend)
            resumed = KINDS[name](backend.rank, 3)
            resumed.load_state_dict(fmesh.restore(tmp_path / name, backend, like={"data": None})["data"])
            assert take(endless(resumed), 4) == take(batches, 4)
        torch.manual_seed(backend.rank)
        text = message_of(CheckpointError, fmesh.save, tmp_path / "no", shuffled(0, 1).state_dict(), backend)
        assert "Pass the loader itself" in text and "on_mismatch" not in text

    def refuse(backend):
        for folder in [tmp_path / f"{form}{name}" for form in ("", "own ") for name in names]:
            assert_is_refused(folder, {"data": None}, backend)
            assert "fmesh.batches" in message_of(CheckpointError, fmesh.restore, folder, backend, like={"data": None})

    bound_run(3, save)
    bound_run(2, refuse)
    assert fmesh.load(tmp_path / "sampler") == {"data": {"yielded": 6}}


def test_a_checkpoint_of_an_earlier_release_resumes_on_its_ranks_and_is_refused_on_others():
    makers = EQUAL_ON_ALL | {"own": distributed}

    def job(backend):
        for name, make in makers.items():
            loader, unbroken = (make(backend.rank, backend.world_size) for _ in range(2))
            target = {name: PerRank(loader) if name == "own" else loader}
            if backend.world_size == 3:
                fmesh.restore_into(FIXTURE, target, backend, partial=True)
                assert take(endless(loader), 12) == take(endless(unbroken), 15)[3:], name
            else:
                assert_is_refused(FIXTURE, target, backend, name, partial=True)

    bound_run(3, job)
    bound_run(2, job)
    assert fmesh.load(FIXTURE)["distributed"]["_num_yielded"] == 3


def test_other_sources_must_show_that_the_ranks_are_as_they_were(tmp_path):
    def save(backend):
        take(endless(loader := distributed(backend.rank, 3)), 3)
        dcp.save({"data": loader, "w": torch.ones(1)}, checkpoint_id=tmp_path / "torch")
        fmesh.save(tmp_path / "ours", {"data": loader.state_dict(), "w": torch.ones(1)}, backend)

    def resume(backend):
        expected = take(endless(distributed(backend.rank, backend.world_size)), 6)[3:]
        for source in (tmp_path / "torch", *(fmesh.load(tmp_path / name, lazy=True) for name in ("torch", "ours"))):
            run = {"data": distributed(backend.rank, backend.world_size), "w": torch.ones(1)}
            if backend.world_size == 3:
                fmesh.restore_into(source, run, backend)
                assert take(endless(run["data"]), 3) == expected
            else:
                assert "by 3 ranks" in assert_is_refused(source, run, backend)
        run["data"] = distributed(backend.rank, backend.world_size)
        for copy in (tmp_path / "from torch", tmp_path / "to torch"):
            assert "not show how many ranks" in message_of(CheckpointError, fmesh.restore_into, copy, run, backend)
        run["data"].load_state_dict(fmesh.load(tmp_path / "from torch")["data"])
        assert take(endless(run["data"]), 3) == expected

    bound_run(3, save)
    fmesh.copy(tmp_path / "torch", tmp_path / "from torch")
    fmesh.copy(tmp_path / "ours", tmp_path / "to torch", format="torch")
    bound_run(3, resume)
    bound_run(2, resume)


def test_it_is_the_number_of_shares_that_counts(tmp_path):
    def save(backend):
        run = {"bare": distributed(backend.rank, 2), "keyed": KeyedLoader(backend.rank, 2)}
        along = distributed(backend.rank, 2)
        for loader in (*run.values(), along):
            take(endless(loader), 3)
        fmesh.save(tmp_path, run | {"along": PerRank(along, over=fmesh.make_mesh((2,), ("dp",)))}, backend)
        # The same two ranks, now as one tensor-parallel group.
        for name, loader in [("bare", distributed(0, 1)), ("keyed", KeyedLoader(0, 1))]:
            assert "in 2 shares" in assert_is_refused(tmp_path, {name: loader}, backend, name, partial=True)

    def add_tensor_parallelism(backend):
        mesh, share = fmesh.make_mesh((2, 2), ("dp", "tp")), backend.rank // 2
        along, keyed = distributed(share, 2), KeyedLoader(share, 2)
        fmesh.restore_into(tmp_path, {"along": PerRank(along, over=mesh["dp"]), "keyed": keyed}, backend, skip=["bare"])
        assert take(endless(along), 3) == take(endless(distributed(share, 2)), 6)[3:]
        assert take(endless(keyed), 3) == take(endless(KeyedLoader(share, 2)), 6)[3:]

    bound_run(2, save)
    bound_run(4, add_tensor_parallelism)


def test_a_loader_moves_in_a_background_save_and_a_reshard(tmp_path):
    def job(backend):
        torch.manual_seed(backend.rank)
        old, first, second = (shuffled(backend.rank, 2) for _ in range(3))
        take(batches := endless(old), 3)
        future = fmesh.save_async(tmp_path, old, backend)
        fmesh.reshard_into(old, first, backend)
        expected = take(batches, 14)
        future.result()
        fmesh.restore_into(tmp_path, second, backend)
        assert take(endless(first), 14) == take(endless(second), 14) == expected

    bound_run(2, job)


@pytest.mark.parametrize("wrap", [lambda loader: loader, Trainer], ids=["bare", "nested"])
@pytest.mark.parametrize("is_skipped", [False, True])
def test_set_epoch_after_the_restore_still_counts(wrap, is_skipped, tmp_path):
    old, new = distributed(0, 1), distributed(0, 1)
    old.sampler.set_epoch(5)
    epoch = take(endless(old), 24)
    take(endless(old), 3)
    fmesh.save(tmp_path, {"data": wrap(old)})
    fmesh.restore_into(tmp_path, {"data": wrap(new)}, skip=["data"] if is_skipped else [])
    new.sampler.set_epoch(5)
    assert [batch.tolist() for batch in new] == epoch[0 if is_skipped else 3 :]


def test_a_loader_that_is_saved_again_before_it_starts_keeps_its_place(tmp_path):
    old, second, third = (KINDS["stateful sampler"](0, 1) for _ in range(3))
    take(batches := endless(old), 3)
    fmesh.save(tmp_path / "first", old)
    fmesh.restore_into(tmp_path / "first", second)
    fmesh.save(tmp_path / "second", second)
    fmesh.restore_into(tmp_path / "second", third)
    assert take(endless(second), 30) == take(endless(third), 30) == take(batches, 30)


def test_a_loader_that_was_saved_after_its_epoch_gives_the_whole_next_one(tmp_path):
    def epoch(loader, number):
        loader.sampler.set_epoch(number)
        return [batch.tolist() for batch in loader]

    unbroken, resumed = (StatefulDataLoader(DATA, 2, sampler=StatefulDistributedSampler(DATA, 1, 0)) for _ in range(2))
    epoch(unbroken, 0)
    fmesh.save(tmp_path, {"loader": unbroken})
    fmesh.restore_into(tmp_path, {"loader": resumed})
    assert epoch(resumed, 1) == epoch(unbroken, 1) != []
