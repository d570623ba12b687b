"""torchdata's loaders as programs make them, and what tests/fixtures/loaders holds.

python tests/support/data_loaders.py    # wrote that fixture with release 0.1.0, so it is never run again
"""

import itertools
import pickle
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import fmesh

from harness import bound_run, message_of

FIXTURE = Path(__file__).parents[1] / "fixtures" / "loaders"
DATA = range(48)


class Stream(IterableDataset):
    """One share of the data. It has no state, so a loader resumes it by reading up to its place."""

    def __init__(self, rank, ranks):
        self.share = DATA[rank::ranks]

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.share[worker.id :: worker.num_workers] if worker else self.share)


class KeyedLoader(StatefulDataLoader):
    """Its state has the layout of torchtitan's loader."""

    def __init__(self, rank, ranks):
        super().__init__(Stream(rank, ranks), 2)
        self.key, self.ranks = f"dp_rank_{rank}", ranks

    def state_dict(self):
        return {self.key: pickle.dumps(super().state_dict()), "world_size": self.ranks}

    def load_state_dict(self, state):
        super().load_state_dict(pickle.loads(state[self.key]))


class OpaqueLoader(StatefulDataLoader):
    """Only its class shows what its state is."""

    def state_dict(self):
        return {"pickled": pickle.dumps(super().state_dict())}

    def load_state_dict(self, state):
        super().load_state_dict(pickle.loads(state["pickled"]))


class Trainer:
    """An object that has a loader's state within its own."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)

    def state_dict(self):
        return {"data": self.loader.state_dict()}

    def load_state_dict(self, state):
        self.loader.load_state_dict(state["data"])


class Cursor:
    """Another library's loader. Its state is equal on all ranks, and says nothing of shares."""

    def __init__(self, rank, ranks):
        self.share, self.place = DATA[rank::ranks], 0

    def __iter__(self):
        while self.place < len(self.share):
            self.place += 2
            yield self.share[self.place - 2 : self.place]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def streamed(rank, ranks):
    return StatefulDataLoader(Stream(rank, ranks), 2)


def distributed(rank, ranks, cls=StatefulDataLoader, **options):
    return cls(DATA, 2, sampler=DistributedSampler(DATA, ranks, rank), **options)


def of_nodes(rank, ranks):
    return nodes.Loader(nodes.Batcher(nodes.SamplerWrapper(DistributedSampler(DATA, ranks, rank)), 2))


def sampler(rank, ranks):
    return StatefulDistributedSampler(DATA, ranks, rank)


EQUAL_ON_ALL = {
    "distributed": distributed,
    "stream": streamed,
    "opaque": lambda rank, ranks: distributed(rank, ranks, OpaqueLoader),
    "keyed": KeyedLoader,
    "sampler": sampler,
    "nested": lambda rank, ranks: Trainer(distributed(rank, ranks)),
    "nodes": of_nodes,
    "nested nodes": lambda rank, ranks: Trainer(of_nodes(rank, ranks)),
}
"""Makers of objects that every release can save without a PerRank."""


def endless(source):
    """The batches of epoch after epoch, as lists."""
    loader = DataLoader(DATA, 2, sampler=source) if isinstance(source, DistributedSampler) else source
    while True:
        yield from (torch.as_tensor(batch).tolist() for batch in loader)


def take(batches, count):
    return list(itertools.islice(batches, count))


def assert_is_refused(source, target, backend, key="data", **options):
    text = message_of(fmesh.CheckpointError, fmesh.restore_into, source, target, backend, **options)
    assert "a data loader's state" in text and f"skip=['{key}" in text and "fmesh.batches" in text, text
    return text


def write_fixture(backend):
    run = {name: make(backend.rank, backend.world_size) for name, make in EQUAL_ON_ALL.items()}
    run["own"] = distributed(backend.rank, backend.world_size)
    for each in run.values():
        take(endless(each), 3)
    fmesh.save(FIXTURE, run | {"own": fmesh.PerRank(run["own"])}, backend)


if __name__ == "__main__":
    bound_run(3, write_fixture)
