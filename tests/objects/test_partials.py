"""A Partial DTensor is saved as its value, and has the saved value once it is filled."""

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import fmesh
from fmesh import CheckpointError, PerRank

from harness import bound_run, grid, message_of

MESH = fmesh.make_mesh((2, 2), ("dp", "tp"))
REDUCE = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin, "product": torch.prod}


def terms(seed):
    """What each of two ranks holds. The numbers are small and whole, so every reduction is exact."""
    return torch.randint(-9, 9, (2, 5, 3), generator=torch.Generator().manual_seed(seed)).float()


def partials(backend, seed):
    """Returns DTensors, and their values as one process works them out."""
    bound, (dp, tp) = fmesh.bind(MESH, backend), divmod(backend.rank, 2)

    def made(local, *placements, mesh=bound.device_mesh):
        return DTensor.from_local(local.clone(), mesh, placements, shape=torch.Size((5, 3)), stride=(3, 1))

    found, values, parts = {}, {}, terms(seed)
    for op, reduce in REDUCE.items():
        found[op] = [
            made(parts[dp], Partial(op), Replicate()),
            made(parts[tp].chunk(2)[dp], Shard(0), Partial(op)),
            made(parts[dp], Partial(op), mesh=bound["dp"].device_mesh),
            made(parts[dp] + tp, Partial(op), Partial(op)),
        ]
        values[op] = [reduce(parts, 0)] * 3 + [reduce(torch.cat([parts, parts + 1]), 0)]
    return found, values


def assert_has_values(tree, values):
    torch.testing.assert_close(fmesh.tree.map(DTensor.full_tensor, tree), values, rtol=0, atol=0)


def placements(tree):
    return [each.placements for each in fmesh.tree.leaves(tree)]


class Copying:
    def __init__(self, tensors):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, state):
        for own, saved in zip(fmesh.tree.leaves(self.tensors), fmesh.tree.leaves(state), strict=True):
            own.to_local().copy_(saved.to_local())


def as_module(tensors):
    module = torch.nn.Module()
    for number, tensor in enumerate(fmesh.tree.leaves(tensors)):
        module.register_buffer(f"statistic{number}", tensor)
    return module


def test_it_is_saved_as_its_value_and_filled_with_it(tmp_path):
    def job(backend):
        tree, values = partials(backend, 0)
        fmesh.save(tmp_path / "now", tree, backend)
        assert_has_values(tree, values)
        spoilt, _ = partials(backend, 0)
        futures = [fmesh.save_async(tmp_path / "later", spoilt, backend)]
        futures.append(fmesh.Series(tmp_path / "series").save_async(1, Copying(spoilt), backend))
        fmesh.tree.map(lambda each: each.to_local().zero_(), spoilt)
        for future, name in zip([*futures, futures[0]], ["later", "series/step-1", "now"], strict=True):
            future.result()
            torch.testing.assert_close(fmesh.load(tmp_path / name), values, rtol=0, atol=0)

        for wrap in (lambda tensors: tensors, Copying):
            fmesh.save(tmp_path / "wrapped", wrap(tree), backend, overwrite=True)
            (first, _), (second, _) = partials(backend, 1), partials(backend, 2)
            fmesh.restore_into(tmp_path / "wrapped", wrap(first), backend)
            fmesh.reshard_into(wrap(tree), wrap(second), backend)
            for target in (first, second):
                assert placements(target) == placements(tree)
                assert_has_values(target, values)
        for op in ("sum", "avg", "max", "min"):  # torch's `copy_`, which a module loads with, takes no product.
            fmesh.reshard_into(as_module(tree[op]), as_module(target := partials(backend, 1)[0][op]), backend)
            assert placements(target) == placements(tree[op])
            assert_has_values(target, values[op])
        like, old_values = partials(backend, 1)
        new = fmesh.restore(tmp_path / "now", backend, like=like)
        assert placements(new) == placements(like)
        assert_has_values(new, values)
        assert_has_values(like, old_values)
        fmesh.reshard_into(tree, tree, backend)
        assert_has_values(tree, values)

    bound_run(4, job)


def test_only_the_ranks_of_its_mesh_need_to_have_it(tmp_path):
    def job(backend):
        stage = fmesh.bind(MESH.select("dp", 1), backend)
        along = fmesh.bind(MESH["tp"], backend).device_mesh
        tree = {"step": 1}
        if stage.coordinate is not None:
            tree["total"] = tree["tied"] = DTensor.from_local(grid(2) + backend.rank, stage.device_mesh, [Partial()])
        fmesh.save(tmp_path / "now", tree, backend)
        fmesh.save_async(tmp_path / "later", tree, backend).result()
        series = fmesh.Series(tmp_path / "series")
        for future in [series.save_async(step, tree, backend) for step in (1, 2)]:
            future.result()
        assert fmesh.reshard(tree, backend, like={"total": torch.zeros(2)}, partial=True)["total"].tolist() == [5, 7]
        own = PerRank(DTensor.from_local(grid(1) + backend.rank, along, [Partial()]), over=MESH["dp"])
        fmesh.save(tmp_path / "own", own, backend)

    bound_run(4, job)
    for name in ("now", "later", "series/step-2"):
        found = fmesh.load(tmp_path / name)
        assert found["total"].tolist() == [5, 7] and found["tied"] is found["total"]
    assert [each.item() for each in fmesh.load(tmp_path / "own")] == [1, 5]


def test_ranks_that_disagree_on_it_all_get_an_error(tmp_path):
    def job(backend):
        mesh = fmesh.bind(fmesh.make_mesh((2,), ("dp",)), backend).device_mesh
        good = DTensor.from_local(grid(2), mesh, [Partial()])
        others = [
            {},
            {"y": good},
            {"x": DTensor.from_local(grid(2), mesh, [Replicate()])},
            {"x": DTensor.from_local(grid(2), mesh, [Partial("max")])},
            {"x": DTensor.from_local(grid(3), mesh, [Partial()])},
            {"x": DTensor.from_local(grid(3), mesh, [Partial()], shape=torch.Size([2]), stride=(1,))},
            {"x": good, "bad": object()},
        ]
        calls = [
            lambda tree: fmesh.save(tmp_path / "a", tree, backend),
            lambda tree: fmesh.save_async(tmp_path / "a", tree, backend).result(),
            lambda tree: fmesh.Series(tmp_path / "a").save_async(1, tree, backend).result(),
            lambda tree: fmesh.reshard(tree, backend, like=None),
        ]
        texts = [
            message_of(CheckpointError, call, other if backend.rank == odd else {"x": good})
            for other in others
            for odd in (0, 1)
            for call in calls
        ]
        fmesh.save(tmp_path / "b", {"x": good}, backend)
        assert "no history" in message_of(CheckpointError, calls[3], {"x": good.detach().requires_grad_() * 2})
        return texts

    first, second = bound_run(2, job)
    assert first == second and "at 'x', and rank 0 did not" in first[0] and "full_tensor()" in first[0]
    assert fmesh.load(tmp_path / "b")["x"].tolist() == [0, 2]
