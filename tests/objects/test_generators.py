"""A resumed run draws the very numbers that an unbroken one does."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import fmesh
from fmesh import CheckpointError, PerRank

from data_loaders import Trainer
from harness import alone, bound_run, message_of

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

BITS = [np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64]


def generators(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return {
        "python": random.Random(seed),
        "legacy": [np.random.RandomState(seed), np.random.RandomState(np.random.PCG64(seed))],
        "numpy": [np.random.Generator(bits(seed)) for bits in BITS],
        "bits": [bits(seed) for bits in BITS],
        "global": [random, np.random, torch.default_generator],
    }


def draw(made):
    """One normal number and one of 32 bits, each of which leaves another behind in the state."""
    found = [made["python"].gauss(), random.gauss(), np.random.normal(), torch.randn(()).item()]
    found += [each.normal() for each in made["legacy"]]
    found += [each.random(dtype=np.float32) + each.spawn(1)[0].random() for each in made["numpy"]]
    return found + [each.random_raw() / 2**64 for each in made["bits"]]


def test_every_kind_of_generator_goes_on(tmp_path):
    def job():
        draw(old := generators(0))
        future = fmesh.save_async(tmp_path, old)
        expected = [draw(old) for _ in range(3)]
        future.result()
        new = generators(1)
        kept = new["numpy"][0]
        fmesh.restore_into(tmp_path, new)
        assert [draw(new) for _ in range(3)] == expected and new["numpy"][0] is kept

    alone(job)


def test_states_that_were_saved_by_hand_go_into_generators(tmp_path):
    old = [random.Random(0), np.random.RandomState(0), np.random.default_rng(0)]
    new = [random.Random(1), np.random.RandomState(1), np.random.default_rng(1)]
    fmesh.save(tmp_path, [old[0].getstate(), old[1].get_state(), old[2].bit_generator.state])
    fmesh.restore_into(tmp_path, new)
    assert [each.random() for each in new] == [each.random() for each in old]


def test_the_state_of_another_kind_is_refused_before_anything_changes(tmp_path):
    kinds = [random.Random(0), np.random.RandomState(0), np.random.default_rng(0), torch.Generator()]
    kinds.append(np.random.Generator(np.random.Philox(0)))
    for number, kind in enumerate(kinds):
        fmesh.save(tmp_path / str(number), {"a": torch.ones(1), "rng": kind})
    for (number, _), (_, other) in itertools.permutations(enumerate(kinds), 2):
        target = {"a": torch.zeros(1), "rng": other}
        assert "'rng'" in message_of(CheckpointError, fmesh.restore_into, tmp_path / str(number), target)
        assert target["a"] == 0
    text = message_of(CheckpointError, fmesh.restore_into, tmp_path / "4", {"rng": kinds[2]}, partial=True)
    assert "a generator of PCG64, but one of Philox was saved" in text
    assert "is not a tree" in message_of(CheckpointError, fmesh.load, tmp_path / "0", like={"rng": kinds[0]})
    assert "SystemRandom at 'rng'" in message_of(CheckpointError, fmesh.save, tmp_path, {"rng": random.SystemRandom()})


class Drawing:
    """It draws whenever it gives or takes its state."""

    def __init__(self, generator):
        self.generator = generator

    def state_dict(self):
        return {"drawn": self.generator.random()}

    def load_state_dict(self, state):
        self.generator.random()


def test_what_other_objects_draw_meanwhile_does_not_count(tmp_path):
    old, new = random.Random(0), random.Random(1)
    fmesh.save(tmp_path, {"a": Drawing(old), "m": old, "z": Drawing(old)})
    fmesh.restore_into(tmp_path, {"a": Drawing(new), "m": new, "z": Drawing(new)})
    assert new.random() == old.random()


class Noisy(IterableDataset):
    """It has no state, so a loader that resumes reads it up to its place, and draws all that again."""

    def __iter__(self):
        return (index + random.random() + np.random.rand() + torch.rand(()).item() for index in range(8))


LOADERS = {
    "shuffled": lambda: StatefulDataLoader(range(8), 2, shuffle=True),
    "noisy": lambda: StatefulDataLoader(Noisy(), 2),
    "nested": lambda: Trainer(StatefulDataLoader(Noisy(), 2)),
    "nodes": lambda: nodes.Loader(nodes.Batcher(nodes.IterableWrapper(Noisy()), 2)),
}
WITH_WORKERS = {
    "workers": lambda: StatefulDataLoader(range(8), 2, shuffle=True, num_workers=1),
    "persistent": lambda: StatefulDataLoader(range(8), 2, shuffle=True, num_workers=1, persistent_workers=True),
}


def train(make_loader, backend, series, *, resume_from=None):
    """Trains for 10 steps in epochs of 4, and returns the losses by step and the last weights."""
    made = generators(backend.rank + (0 if resume_from is None else 100))
    layers = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))
    model, loader, losses = DistributedDataParallel(layers), make_loader(), {}
    optimizer = torch.optim.AdamW(model.parameters())
    run = {"model": model, "optimizer": optimizer, "data": PerRank(loader), "rng": PerRank(made), "step": 0}
    if resume_from is not None:
        fmesh.restore_into(series / str(resume_from), run, backend)
    else:
        fmesh.save(series / "0", run, backend)
    while run["step"] < 10:
        for batch in loader:
            loss = (model(torch.as_tensor(batch).float()[:, None]) - sum(draw(made))).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run["step"] += 1
            losses[run["step"]] = loss.item()
            if resume_from is None and run["step"] in (2, 4):
                fmesh.save(series / str(run["step"]), run, backend)
            if run["step"] == 10:
                break
        if resume_from is None and run["step"] == 8:
            fmesh.save(series / "8", run, backend)
    return losses, [each.tolist() for each in model.parameters()]


@pytest.mark.parametrize("loaders", [LOADERS, pytest.param(WITH_WORKERS, marks=pytest.mark.slow)], ids=["0", "1"])
def test_a_run_with_dropout_and_shuffling_resumes_bit_for_bit(loaders, tmp_path):
    """It resumes before the first batch, within an epoch, after an epoch's last batch, and between two epochs."""
    unbroken = bound_run(2, lambda backend: {n: train(make, backend, tmp_path / n) for n, make in loaders.items()})

    def resume(backend):
        for name, make in loaders.items():
            losses, weights = unbroken[backend.rank][name]
            for step in sorted(int(folder.name) for folder in (tmp_path / name).iterdir()):
                later = {key: loss for key, loss in losses.items() if key > step}
                assert train(make, backend, tmp_path / name, resume_from=step) == (later, weights), (name, step)

    bound_run(2, resume)
