"""Any library's loader is refused wherever the data may be divided otherwise, and nothing else is."""

import base64
import copy
import dataclasses
import json
import os
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.data import IterableDataset

import fmesh
from fmesh import CheckpointError, PerRank

from data_loaders import FIXTURE, Cursor, KeyedLoader, Trainer, assert_is_refused, distributed, endless, streamed, take
from harness import bound_run, grid, message_of, put

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

DP, DP_TP = fmesh.make_mesh((4,), ("dp",)), fmesh.make_mesh((2, 2), ("dp", "tp"))


class Dataset(Cursor, IterableDataset):
    pass


class OpenCursor(Cursor):
    def state_dict(self):
        return {name: value for name, value in vars(self).items() if name != "share"}


class EpochCursor(Cursor):
    """Its state has a key that schedulers have too."""

    def state_dict(self):
        return {"place": self.place, "last_epoch": 0, "shuffle": {"last_epoch": 0}}


class Curriculum(Dataset):
    """A data set that learns which samples to give."""

    def __init__(self, rank, ranks):
        super().__init__(rank, ranks)
        self.scorer = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(self.scorer.weight), torch.nn.init.zeros_(self.scorer.bias)
        self.optimizer = torch.optim.SGD(self.scorer.parameters())

    def state_dict(self):
        return {"place": self.place, "scorer": self.scorer.state_dict(), "optimizer": self.optimizer.state_dict()}


class ListCursor(Cursor):
    def state_dict(self):
        return [0, self.place]

    def load_state_dict(self, state):
        _, self.place = state


class SlotCursor:
    __slots__ = ("place", "share")
    __init__, __iter__ = Cursor.__init__, Cursor.__iter__
    state_dict, load_state_dict = Cursor.state_dict, Cursor.load_state_dict


class Run:
    """Keeps a loader's state in its own, in some form."""

    def __init__(self, loader, pack=copy.deepcopy, unpack=copy.deepcopy):
        self.loader, self.pack, self.unpack, self.step = loader, pack, unpack, 0

    def state_dict(self):
        return {"where": self.pack(self.loader.state_dict()), "step": self.step, "note": b"unrelated"}

    def load_state_dict(self, state):
        self.step = state["step"]
        self.loader.load_state_dict(self.unpack(state["where"]))


class Task(torch.nn.Module):
    def __init__(self, loader):
        super().__init__()
        self.loader = loader

    def get_extra_state(self):
        return self.loader.state_dict()

    def set_extra_state(self, state):
        self.loader.load_state_dict(state)


KINDS = {
    "extra state": lambda rank, ranks: Task(Cursor(rank, ranks)),
    "iterable": Cursor,
    "data set": Dataset,
    "epochs": EpochCursor,
    "nested epochs": lambda rank, ranks: Run(EpochCursor(rank, ranks)),
    "learning": Curriculum,
    "nested learning": lambda rank, ranks: Run(Curriculum(rank, ranks), dict, dict),
    "attributes": lambda rank, ranks: Run(OpenCursor(rank, ranks)),
    "nested": lambda rank, ranks: Trainer(Cursor(rank, ranks)),
    "copied": lambda rank, ranks: Run(Cursor(rank, ranks)),
    "pickled": lambda rank, ranks: Run(distributed(rank, ranks), pickle.dumps, pickle.loads),
    "text": lambda rank, ranks: Run(Cursor(rank, ranks), json.dumps, json.loads),
    "list": lambda rank, ranks: Run(ListCursor(rank, ranks)),
    "encoded": lambda rank, ranks: Run(
        Cursor(rank, ranks),
        lambda state: base64.b64encode(pickle.dumps(state)).decode(),
        lambda text: pickle.loads(base64.b64decode(text)),
    ),
    "slots": lambda rank, ranks: Run(SlotCursor(rank, ranks)),
    "torchdata's": streamed,
}


def batches_of(given):
    return endless(given.loader if isinstance(given, Run | Task) else given)


def save_kinds(folder, mesh):
    """Saves each kind alone, and checks that it goes on in the same job."""

    def job(backend):
        dp = fmesh.bind(mesh, backend)["dp"]
        place = dp.axis_index("dp"), dp.mesh.size
        for name, make in KINDS.items():
            take(batches := batches_of(loader := make(*place)), 3)
            fmesh.save(folder / name, {"data": loader}, backend)
            fmesh.restore_into(folder / name, {"data": (resumed := make(*place))}, backend)
            assert take(batches_of(resumed), 8) == take(batches, 8), name

    bound_run(mesh.size, job)


def check_kinds_are_refused(folder, backend, why):
    for name, make in KINDS.items():
        assert why in assert_is_refused(folder / name, {"data": (loader := make(0, 2))}, backend), name
        assert take(batches_of(loader), 2) == take(batches_of(make(0, 2)), 2), name


def test_any_loader_is_refused_on_another_number_of_ranks(tmp_path):
    def job(backend):
        check_kinds_are_refused(tmp_path, backend, " 3 ranks")
        for name in ("copied", "attributes", "pickled", "text"):
            run = KINDS[name](backend.rank, 2)
            run.step = 7
            fmesh.restore_into(tmp_path / name, {"data": run}, backend, skip=["data.where"])
            assert run.step == 0 and not hasattr(run.loader.state_dict, "__wrapped__")

    save_kinds(tmp_path, fmesh.make_mesh((3,), ("dp",)))
    bound_run(2, job)


@pytest.mark.parametrize(
    ("before", "after", "why"),
    [
        (DP, [DP_TP], "the axes dp=4, and this one has the axes dp=2 (stride 2), tp=2"),
        (DP_TP, [fmesh.make_mesh((2, 2), ("tp", "dp"))], "has the axes dp=2, tp=2 (stride 2)"),
        (DP_TP, [], "has no mesh"),
    ],
    ids=["gains tp", "swaps axes", "drops tp"],
)
def test_and_on_other_meshes_of_as_many(tmp_path, before, after, why):
    def job(backend):
        fmesh.bind(after, backend)
        check_kinds_are_refused(tmp_path, backend, why)

    save_kinds(tmp_path, before)
    bound_run(4, job)


@pytest.mark.parametrize("meshes", [[], [fmesh.make_mesh((2,), ("world",))]], ids=["no mesh", "one axis"])
def test_and_in_a_job_that_begins_with_a_further_axis(tmp_path, meshes):
    def save(backend):
        fmesh.bind(meshes, backend)
        fmesh.save(tmp_path, {"w": grid(2, 2), "data": Cursor(backend.rank, 2)}, backend)

    def resume(backend):
        fmesh.restore_into(tmp_path, {"w": grid(2, 2)}, backend, partial=True)
        fmesh.bind([*meshes, fmesh.make_mesh((2,), ("tp",))], backend)
        assert "tp=2" in assert_is_refused(tmp_path, {"w": grid(2, 2), "data": Cursor(0, 1)}, backend)
        assert "tp=2" in assert_is_refused(tmp_path, {"data": Cursor(0, 1)}, backend, partial=True)

    bound_run(2, save)
    bound_run(2, resume)


def test_a_mesh_for_the_shares_counts_only_if_both_jobs_name_one(tmp_path):
    def save(backend):
        fmesh.bind(DP_TP, backend)
        take(endless(loader := streamed(backend.rank // 2, 2)), 3)
        fmesh.save(tmp_path / "bare", {"data": loader}, backend)
        fmesh.save(tmp_path / "over", {"data": PerRank(loader, over=DP_TP["dp"])}, backend)

    def resume(backend):
        mesh, share = fmesh.make_mesh((2, 2), ("cp", "dp")), backend.rank % 2
        fmesh.bind([mesh, DP], backend)
        assert_is_refused(tmp_path / "bare", {"data": PerRank(streamed(backend.rank, 4), over=DP)}, backend)
        assert_is_refused(tmp_path / "over", {"data": None}, backend)
        fmesh.restore_into(tmp_path / "over", {"data": PerRank(loader := streamed(share, 2), over=mesh["dp"])}, backend)
        assert take(endless(loader), 4) == take(endless(streamed(share, 2)), 7)[3:]

    bound_run(4, save)
    bound_run(4, resume)


def test_a_loader_that_states_its_shares_goes_to_other_meshes_and_a_restart_may_have_bound_less(tmp_path):
    makers = {"sampler": distributed, "keyed": KeyedLoader, "stream": streamed}

    def save(backend):
        fmesh.bind([DP, fmesh.make_mesh((2, 2), ("ep", "rest"))], backend)
        run = {name: make(backend.rank, 4) for name, make in makers.items()}
        for loader in run.values():
            take(endless(loader), 3)
        fmesh.save(tmp_path, run | {"w": put(grid(8, 2), DP, backend, "dp")}, backend)

    def resume(backend):
        hybrid = fmesh.make_mesh((2, 2), ("replicate", "shard"))
        for mesh, axis, skip in [(DP, "dp", []), (hybrid, "shard", ["stream"])]:
            run = {name: make(backend.rank, 4) for name, make in makers.items()}
            weight = fmesh.reshard(put(grid(8, 2), mesh, backend, axis), backend, like=mesh.sharding(axis))
            fmesh.restore_into(tmp_path, run | {"w": weight}, backend, skip=skip)
            for name in run.keys() - skip:
                assert take(endless(run[name]), 2) == take(endless(makers[name](backend.rank, 4)), 5)[3:]

    bound_run(4, save)
    bound_run(4, resume)


def test_where_no_meshes_were_recorded_the_tensors_show_a_change(tmp_path):
    def run_on(shape, placements):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])
        return {"w": distribute_tensor(grid(8, 2), mesh, placements), "data": Cursor(0, 1)}

    def job(backend):
        old = run_on((4,), [Shard(0)])
        old["data"].place = 6
        fmesh.save(tmp_path / "ours", old, backend)
        dcp.save(old, checkpoint_id=tmp_path / "torch")
        sources = [tmp_path / "ours", tmp_path / "torch"]
        for source in [*sources, *(fmesh.load(each, lazy=True) for each in sources)]:
            fmesh.restore_into(source, same := run_on((4,), [Shard(0)]), backend)
            assert same["data"].place == 6
            for other in (run_on((2, 2), [Shard(0), Shard(1)]), run_on((2, 2), [Shard(0), Replicate()])):
                assert "on other meshes" in assert_is_refused(source, other, backend)
        assert "on other meshes" in message_of(CheckpointError, fmesh.reshard_into, old, other, backend)

    def in_two_calls(backend):
        for name in ("ours", "torch"):
            assert_is_refused(tmp_path / name, {"w": grid(8, 2), "data": Cursor(0, 1)}, backend)
        run = run_on((2, 2), [Shard(0), Shard(1)])
        fmesh.restore_into(tmp_path / "ours", {"w": run["w"]}, backend, partial=True)
        assert_is_refused(tmp_path / "ours", {"data": run["data"]}, backend, partial=True)

    bound_run(4, job)
    bound_run(4, in_two_calls)


def test_torchs_folder_is_listed_no_more_often_for_more_tensors(tmp_path):
    def listings(count):
        run = {"data": Cursor(0, 1)} | {f"w{number}": grid(2, 2) for number in range(count)}
        dcp.save(run, checkpoint_id=tmp_path / str(count), no_dist=True)
        with (
            mock.patch("os.listdir", wraps=os.listdir) as listed,
            mock.patch("os.scandir", wraps=os.scandir) as scanned,
        ):
            fmesh.restore_into(tmp_path / str(count), run)
        return listed.call_count + scanned.call_count

    assert 0 < listings(20) <= listings(1)


def test_a_run_may_bind_its_one_axis_after_a_resume_and_roll_back_once_it_has_more(tmp_path):
    def job(backend):
        series, loader = fmesh.Series(tmp_path), Cursor(backend.rank, 2)
        is_resumed = series.resume({"data": loader}, backend) is not None
        assert loader.place == 4 * is_resumed
        fmesh.bind(fmesh.make_mesh((2,), ("dp",)), backend)
        loader.place = 4
        series.save(1, {"data": loader}, backend)
        fmesh.bind(fmesh.make_mesh((2,), ("tp",)), backend)
        series.resume({"data": (again := Cursor(backend.rank, 2))}, backend)
        return is_resumed, again.place

    assert [bound_run(2, job) for _ in range(2)] == [[(False, 4)] * 2, [(True, 4)] * 2]


def test_a_resumed_run_may_roll_back_before_it_has_saved(tmp_path):
    def save(backend):
        (loader := Cursor(backend.rank, 2)).place = 4
        fmesh.save(tmp_path, {"data": loader}, backend)

    def resume(backend):
        for meshes in ([], [fmesh.make_mesh((2,), ("eval",))]):
            fmesh.bind(meshes, backend)
            fmesh.restore_into(tmp_path, run := {"data": Cursor(backend.rank, 2)}, backend)
            assert run["data"].place == 4

    bound_run(2, save)
    bound_run(2, resume)


@dataclasses.dataclass
class Fields:
    place: int = 0
    state_dict, load_state_dict = Cursor.state_dict, Cursor.load_state_dict


class FieldCursor(Fields):
    __iter__ = Cursor.__iter__


def test_a_dataclass_is_a_loader_if_it_is_iterable(tmp_path):
    fmesh.save(tmp_path, {"data": FieldCursor(4), "counter": Fields(4)})
    fmesh.restore_into(tmp_path, same := {"data": FieldCursor(), "counter": Fields()})
    assert same["data"].place == 4

    def job(backend):
        assert_is_refused(tmp_path, run := {"data": FieldCursor(), "counter": Fields()}, backend)
        fmesh.restore_into(tmp_path, run, backend, skip=["data"])
        assert (run["data"].place, run["counter"].place) == (0, 4)

    bound_run(2, job)


def test_a_loaders_keys_are_found_among_others_and_only_their_skip_counts(tmp_path):
    class Flat:
        def __init__(self):
            self.model, self.loader = torch.nn.Linear(1, 1), Cursor(0, 1)

        def state_dict(self):
            return {"model": self.model.state_dict(), "rng": PerRank(0), **self.loader.state_dict()}

        def load_state_dict(self, state):
            self.model.load_state_dict(state["model"]), self.loader.load_state_dict(state)

    (old := Flat()).loader.place = 6
    fmesh.save(tmp_path, {"run": old, "theirs": {"examples_iterable": {"shard_idx": 0}, "epoch": 0}})

    def job(backend):
        run = {"run": Flat(), "theirs": {}}
        assert_is_refused(tmp_path, run, backend, "run.place", skip=["run.rng"])
        assert_is_refused(tmp_path, run, backend, "theirs", skip=["run.rng", "run.place"])
        fmesh.restore_into(tmp_path, run, backend, skip=["run.rng", "run.place", "theirs"])
        assert run["run"].model.weight.equal(old.model.weight) and run["run"].loader.place == 0

    bound_run(2, job)


def test_a_release_that_recorded_no_meshes_is_not_taken_to_have_had_none():
    def job(backend):
        fmesh.bind(fmesh.make_mesh((3,), ("dp",)), backend)
        fmesh.restore_into(FIXTURE, run := {"stream": streamed(backend.rank, 3)}, backend, partial=True)
        assert take(endless(run["stream"]), 2) == take(endless(streamed(backend.rank, 3)), 5)[3:]

    bound_run(3, job)


class Progress:
    """It has a loader, but leaves that out of its state."""

    def __init__(self, step=0):
        self.loader, self.step = Cursor(0, 1), step

    def state_dict(self):
        return {"place": self.step}

    def load_state_dict(self, state):
        self.step = state["place"]


class Group:
    def __init__(self, rate=0.5):
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), rate)
        self.parts = {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}

    def __iter__(self):
        return iter(self.parts.values())

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


class Epochs:
    """A group of schedulers that keeps only their count, as torchtitan's does."""

    def __init__(self, count=0):
        self.schedulers = [Group().parts["scheduler"]]
        self.schedulers[0].last_epoch = count

    def __iter__(self):
        return iter(self.schedulers)

    def state_dict(self):
        return {"last_epoch": self.schedulers[0].last_epoch}

    def load_state_dict(self, state):
        self.schedulers[0].last_epoch = state["last_epoch"]


class Pair:
    """Its state has the objects themselves, and not their states."""

    def __init__(self, rate=0.5):
        (_, self.first), (_, self.second) = Group(rate), Group(rate)

    def __iter__(self):
        return iter((self.first, self.second))

    def state_dict(self):
        return {"first": self.first, "second": self.second}

    def load_state_dict(self, state):
        pass


class Stateless(Cursor):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.place = len(state)


class Stages:
    def __init__(self):
        self.model = torch.nn.Linear(1, 1)
        self.state_dict, self.load_state_dict = self.model.state_dict, self.model.load_state_dict

    def __iter__(self):
        return iter([self.model])


class KeyedCursor(Cursor):
    """Its state has the layout of torchtitan 0.4's loader."""

    def state_dict(self):
        return {"dp_world_size": self.share.step, f"dp_rank_{self.share.start}": self.place}

    def load_state_dict(self, state):
        self.place = state[f"dp_rank_{self.share.start}"]


def test_what_is_no_loader_or_is_loaded_by_hand_goes_to_any_ranks(tmp_path):
    counters, loader, keyed, stages = {"yielded": 3, "dropped": 1}, Cursor(0, 1), KeyedCursor(0, 1), Stages()
    loader.place = keyed.place = 12
    old = {"progress": Progress(5), "group": Group(0.25), "stages": stages, "keyed": keyed}
    old |= {"pair": Pair(0.125), "stateless": Stateless(0, 1)}
    fmesh.save(tmp_path, old | {"data": loader, "counters": counters, "epochs": Epochs(9)})

    def job(backend):
        progress = Progress()
        run = {"progress": weakref.proxy(progress), "group": Group(), "stages": Stages(), "keyed": KeyedCursor(0, 1)}
        run |= {"data": None, "counters": {}, "epochs": Epochs(), "pair": Pair(), "stateless": Stateless(0, 1)}
        fmesh.restore_into(tmp_path, run, backend)
        assert run["epochs"].schedulers[0].last_epoch == 9 and run["pair"].second.get_last_lr() == [0.125]
        assert (progress.step, run["group"].parts["scheduler"].get_last_lr(), run["keyed"].place) == (5, [0.25], 12)
        assert run["stages"].model.weight.equal(stages.model.weight)
        assert (run["data"], run["counters"]) == ({"place": 12}, counters)
        assert_is_refused(tmp_path, {"keyed": KeyedCursor(backend.rank, 2)}, backend, "keyed", partial=True)

    bound_run(2, job)


def test_an_object_may_take_all_its_loaders_attributes(tmp_path):
    class Whole(Progress):
        def state_dict(self):
            return {"pickled": pickle.dumps(self.loader), "attributes": dict(vars(self.loader))}

        def load_state_dict(self, state):
            self.loader = pickle.loads(state["pickled"])
            vars(self.loader).update(state["attributes"])

    old, new = Whole(), Whole()
    old.loader.place, new.stream = 4, streamed(0, 1)
    new.stream.collate_fn = lambda batch: batch  # It is no part of the state, and does not pickle.
    fmesh.save(tmp_path, old)
    fmesh.restore_into(tmp_path, new)
    assert vars(new.loader) == vars(old.loader)
    fmesh.restore_into(tmp_path, new, skip=["attributes"])
    assert vars(new.loader) == vars(old.loader)


def test_a_model_may_be_sharded_after_its_restore_if_the_mesh_is_bound_before(tmp_path):
    def job(backend):
        (loader := Cursor(backend.rank, 4)).place = 2
        fmesh.save(tmp_path / "before any mesh", {"data": loader}, backend)
        fmesh.save(tmp_path / "both", {"data": loader, "w": put(grid(8, 2), DP, backend, "dp")}, backend)
        for name in ("both", "before any mesh"):
            run = {"data": Cursor(backend.rank, 4)} | ({"w": torch.zeros(8, 2)} if name == "both" else {})
            fmesh.restore_into(tmp_path / name, run, backend)
            assert run["data"].place == 2

    bound_run(4, job)
