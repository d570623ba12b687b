"""A checkpoint is the union of the ranks' trees, whichever ranks hold what and whichever write a file."""

import random
from unittest import mock

import attrs
import pytest
import torch

from fmesh import CheckpointError, load, restore, save
from fmesh._cli import main
from fmesh._save.duties import Duties
from fmesh._union import exchange

from compare import assert_same, data_files
from harness import bound_run, grid

WORLD, CASES = 4, 40


def test_equal_values_under_keys_of_their_own_are_all_kept(tmp_path):
    bound_run(WORLD, lambda backend: save(tmp_path, {f"dp_rank_{backend.rank}": {"epoch": 3}}, backend))
    assert_same(load(tmp_path), {f"dp_rank_{rank}": {"epoch": 3} for rank in range(WORLD)})
    assert not data_files(tmp_path) and main(["verify", str(tmp_path)]) == 0


def random_trees(seed):
    """A tree for each rank. Few distinct values occur, so that ranks often report the same things."""
    rng = random.Random(seed)
    without_arrays = set(rng.sample(range(WORLD), rng.randrange(1, WORLD + 1)))

    def fill(trees, depth):
        for number in range(rng.randrange(5) + (depth == 0)):
            key, is_own = rng.choice([f"key {number}", number]), rng.random() < 0.4
            ranks = rng.sample(sorted(trees), rng.randrange(1, len(trees) + 1))
            kind = rng.choice(["value", "value", "array", "dict" if depth < 3 else "value"])
            if kind == "dict" and not is_own:
                fill({rank: trees[rank].setdefault(key, {}) for rank in ranks}, depth + 1)
                continue
            value, array = rng.choice([3, 3, None, "a", [1, 2]]), grid(2) + rng.randrange(3)
            for rank in ranks:
                if kind != "array" or rank not in without_arrays:
                    leaf = {"value": value, "array": array.clone(), "dict": {"epoch": value}}[kind]
                    trees[rank][f"{key} of {rank}" if is_own else key] = leaf

    def shuffled(tree):
        items = [(key, shuffled(child) if isinstance(child, dict) else child) for key, child in tree.items()]
        return dict(rng.sample(items, len(items)) if rng.random() < 0.2 else items)

    trees = {rank: {} for rank in range(WORLD)}
    fill(trees, 0)
    return [shuffled(tree) for tree in trees.values()]


def plain_merge(trees):
    if not isinstance(trees[0], dict):
        return trees[0]
    keys = dict.fromkeys(key for tree in trees for key in tree)
    return {key: plain_merge([tree[key] for tree in trees if key in tree]) for key in keys}


@pytest.mark.parametrize("on_mismatch", ["error", "first"])
def test_random_trees_load_as_their_plain_merge(on_mismatch, tmp_path):
    def job(backend):
        for seed in range(CASES):
            tree = random_trees(seed)[backend.rank]
            save(tmp_path / str(seed), tree, backend, on_mismatch=on_mismatch)
            assert_same(restore(tmp_path / str(seed), backend), tree, (seed,))

    bound_run(WORLD, job)
    for seed in range(CASES):
        assert_same(load(tmp_path / str(seed)), plain_merge(random_trees(seed)), (seed,))
    counts = {len(data_files(tmp_path / str(seed))) for seed in range(CASES)}
    assert counts >= {0, 1, 2} and WORLD not in counts
    assert any(torch.is_tensor(leaf) for seed in range(CASES) for leaf in random_trees(seed)[0].values())


@pytest.mark.slow
@pytest.mark.parametrize("on_mismatch", ["error", "first"])
def test_random_trees_come_back_when_ranks_offer_their_own_keys_apart(on_mismatch, tmp_path, monkeypatch):
    """As in a job with more distinct trees than rank 0 reads whole."""
    monkeypatch.setattr(exchange, "FEW_OUTLINES", 0)
    monkeypatch.setattr(exchange, "_FAMILY_SAMPLE", 0)

    def job(backend):
        with mock.patch.object(exchange, "TreePart", wraps=exchange.TreePart) as parts:
            for seed in range(CASES):
                tree = random_trees(seed)[backend.rank]
                save(tmp_path / str(seed), tree, backend, on_mismatch=on_mismatch)
                assert_same(restore(tmp_path / str(seed), backend), tree, (seed,))
        return parts.call_count - CASES

    assert all(count > CASES for count in bound_run(WORLD, job)[1:])
    for seed in range(CASES):
        assert_same(in_one_order(load(tmp_path / str(seed))), in_one_order(plain_merge(random_trees(seed))), (seed,))


def in_one_order(tree):
    return {key: in_one_order(tree[key]) for key in sorted(tree, key=repr)} if isinstance(tree, dict) else tree


@pytest.mark.parametrize("lost", [{"values": {}}, {"array_bytes": 0}], ids=str)
def test_a_save_with_a_hole_is_not_committed(lost, tmp_path, monkeypatch):
    report = Duties.report
    save(tmp_path, "old")
    monkeypatch.setattr(Duties, "report", lambda *args: attrs.evolve(report(*args), **lost))
    with pytest.raises(CheckpointError, match="Nothing was replaced"):
        save(tmp_path, {"step": 1, "w": grid(2)}, overwrite=True)
    assert load(tmp_path) == "old"
