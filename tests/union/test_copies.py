"""Wherever ranks are taken to hold the same values, a difference is an error on all, and equal values pass."""

import io
import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import fmesh
from fmesh import BindError, CheckpointError, LocalShard, NamedSharding, P, PerRank, load, make_mesh, reshard, save
from fmesh._tensors import fingerprints
from fmesh._union import copies

import stand_in
from harness import bound_run, grid, put, run, same_on_all

MESH = make_mesh((2, 2), ("replicate", "shard"))
CPU = torch.device("cpu")
METHODS = {
    "host": lambda array: fingerprints.fingerprints([array], CPU),
    "device": lambda array: fingerprints.row_sums(array, CPU).tolist(),
}
each_method = pytest.mark.parametrize("of", METHODS.values(), ids=METHODS)


def changed(tensor, how):
    copy = tensor.clone()
    flat = copy.view(-1)
    if how == "rows":
        copy[[0, -1]] = copy[[-1, 0]]
    elif how == "signs":
        flat[[1, -1]] *= -1
    else:
        flat.view(torch.uint8)[-tensor.itemsize] ^= 1
    return copy


@each_method
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_swapped_rows_flipped_signs_and_a_last_bit_show_at_any_size(of, dtype, monkeypatch):
    monkeypatch.setattr(fingerprints, "_RUN", 100_000)
    for shape in [(2, 2), (3, 5), (2, 4096), (64, 4096), (2, 70_001)]:
        tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
        assert all(of(changed(tensor, how)) != of(tensor) for how in ("rows", "signs", "bit")), shape
        tensor[0, 0] = torch.nan
        assert of(tensor) == of(tensor.clone()) == of(tensor.T.contiguous().T)
        assert dtype == torch.bfloat16 or of(tensor) == of(tensor.numpy())


@each_method
def test_only_the_elements_count(of):
    complex_ = torch.complex(grid(3), grid(3) + 1)
    assert of(complex_.conj()) == of(complex_.conj().resolve_conj()) != of(complex_)
    assert of(torch.ones(1).expand(5)) == of(torch.ones(5)) and of(torch.tensor(3)) != of(torch.tensor(4))
    assert of(grid(9).byte()[1:4]) == of(b"\1\2\3") and of(torch.ones(0, 3)) == of(b"")


def test_no_two_flipped_signs_cancel_in_a_rows_sum():
    low = [int(weight) % 2**33 for weight in fingerprints.weights()]
    assert len({min(each, 2**33 - each) for each in low}) == len(low) == 4096


def test_row_sums_are_those_of_pythons_integers():
    words = np.random.default_rng(0).integers(-(2**31), 2**31, 5000, dtype=np.int32)
    rows = [zip(words[n : n + 4096].tolist(), fingerprints.weights().tolist(), strict=False) for n in (0, 4096)]
    expected = [sum(word * weight for word, weight in row) % 2**64 for row in rows]
    assert [each % 2**64 for each in fingerprints.row_sums(words, CPU).tolist()] == expected


def held(whole, backend, *spec, mesh=MESH):
    """This rank's shard of its own `whole`, whatever the others have."""
    sharding = NamedSharding(mesh, P(*spec))
    return LocalShard(whole[sharding.indices(whole.shape, backend.rank)].clone(), sharding, whole.shape, backend.rank)


def refusal(call, *args, **options):
    with pytest.raises((CheckpointError, BindError)) as caught:
        call(*args, **options)
    return caught.value.path, caught.value.ranks, str(caught.value)


def ways(folder, backend):
    """Each call that takes a tree of all ranks, as a function that gives the whole result."""
    series = fmesh.Series(folder / "series")

    def saved(call):
        def way(tree, **options):
            step = len(series.list(backend))
            call(step, tree, options)
            return fmesh.restore(series.latest(backend), backend)

        return way

    def path(step):
        return folder / "series" / f"step-{step}"

    return {
        "save": saved(lambda step, tree, options: save(path(step), tree, backend, **options)),
        "async": saved(lambda step, tree, options: fmesh.save_async(path(step), tree, backend, **options).result()),
        "series": saved(lambda step, tree, options: series.save_async(step, tree, backend, **options).result()),
        "reshard": lambda tree, **options: reshard(tree, backend, like=None, **options),
    }


def test_every_call_names_the_path_and_ranks_of_copies_that_differ(tmp_path):
    def job(backend):
        found, dp = [], MESH["replicate"]
        for rows, how in [(4, "signs"), (600, "rows"), (600, "bit")]:  # 600 rows are more than a MiB.
            whole = grid(rows, 512) + 1
            own = torch.cat([whole[: rows // 2], changed(whole[rows // 2 :], how)]) if backend.rank == 3 else whole
            leaves = [
                (held(own, backend, "shard"), (1, 3)),
                (held(own, backend, "shard", mesh=MESH["shard"]), (1, 3)),
                (own, (0, 3)),
                (own.numpy(), (0, 3)),
                (PerRank(held(own, backend, mesh=MESH["shard"]), over=dp), (2, 3)),
                (PerRank(own, over=dp), (2, 3)),
            ]
            for name, way in ways(tmp_path, backend).items():
                for leaf, ranks in leaves if how == "bit" else leaves[:1]:
                    tree = {"fine": held(whole, backend, "shard"), "odd": leaf}
                    found.append(refused := refusal(way, tree))
                    assert refused[:2] == (("odd",), ranks) and "'fine'" not in refused[2], (name, refused)
        own = io.BytesIO(b"ab" if backend.rank else b"ba")
        assert refusal(reshard, {"odd": own}, backend, like={}, partial=True)[:2] == (("odd",), (0, 1))
        return found

    assert "'odd' differs between rank 1 and rank 3" in same_on_all(bound_run(4, job))[0][2]
    assert not list(tmp_path.rglob("*.safetensors"))


def test_first_takes_one_replica_throughout_and_compares_nothing(tmp_path):
    def job(backend):
        replica, dp = MESH.coordinate(backend.rank)["replicate"], MESH["replicate"]
        fmesh.bind(MESH, backend)
        whole = grid(600, 512)
        tree = {f"w{n}": held(whole + n + replica, backend, "shard") for n in range(6)}
        tree |= {"plain": whole + backend.rank, "value": backend.rank, "shape": grid(backend.rank + 1)}
        inner = {"tensor": grid(2) + backend.rank, "value": backend.rank, "same": grid(2) + replica}
        for name, way in ways(tmp_path, backend).items():
            with mock.patch.object(copies, "fingerprints", wraps=copies.fingerprints) as spy:
                found = way(tree | {"own": PerRank(inner, over=dp)}, on_mismatch="first")
            assert not any(call.args[0] for call in spy.call_args_list), name
            assert all(found[f"w{n}"].full_tensor().equal(whole + n) for n in range(6)), name
            assert found["plain"].equal(whole) and found["value"] == 0 and found["shape"].shape == (1,)
            assert found["own"].value["value"] == found["own"].value["tensor"][0] == 2 * replica

            some = {"own.tensor": "first", "own.value": "first", "w0": "first"}
            found = way({"own": PerRank(inner, over=dp), "w0": tree["w0"]}, on_mismatch=some)
            assert found["own"].value["value"] == found["own"].value["tensor"][0] == 2 * replica, name
            assert found["w0"].full_tensor().equal(whole) and found["own"].value["same"][0] == replica
            odd = {"own": PerRank(inner | {"same": grid(2) + backend.rank}, over=dp), "w0": tree["w0"]}
            assert refusal(way, odd, on_mismatch=some)[0] == ("own", "same"), name
        odd = refusal(reshard, {"a": 1}, backend, like=None, on_mismatch="first" if backend.rank else "error")
        assert "the same on_mismatch" in odd[2]

    bound_run(4, job)


def test_hsdp_and_ddp_pass_with_a_seed_and_are_refused_without(tmp_path):
    def job(backend):
        mesh = fmesh.bind(MESH, backend).device_mesh
        torch.manual_seed(backend.rank)
        unseeded = fully_shard(torch.nn.Linear(8, 8), mesh=mesh)
        ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))  # It broadcasts its weights.
        torch.manual_seed(0)
        seeded = fully_shard(torch.nn.Linear(8, 8), mesh=mesh)
        optimizer = torch.optim.AdamW([*seeded.parameters(), *ddp.parameters()], foreach=False)
        seeded(ddp(grid(2, 8) + backend.rank)).square().sum().backward()
        optimizer.step()
        for way in ways(tmp_path, backend).values():
            assert "torch.manual_seed" in refusal(way, {"model": unseeded})[2]
            found = way({"hsdp": seeded, "ddp": ddp, "optimizer": optimizer, "nan": torch.tensor(torch.nan)})
            assert found["hsdp"]["weight"].full_tensor().equal(seeded.weight.full_tensor())

    bound_run(4, job)


def test_nothing_is_fingerprinted_where_there_are_no_copies(tmp_path):
    def job(backend):
        replica = MESH.coordinate(backend.rank)["replicate"]
        tree = {
            "all": held(grid(8, 2), backend, ("replicate", "shard")),
            f"stage {replica}": held(grid(8, 2), backend, "shard", mesh=MESH["shard"]),
            f"rank {backend.rank}": grid(3),
            "own": PerRank(grid(2) + backend.rank),
            "own shards": PerRank(
                held(grid(8) + replica, backend, "shard", mesh=MESH["shard"]), over=MESH["replicate"]
            ),
        }
        with (
            mock.patch.object(copies, "fingerprints", wraps=copies.fingerprints) as spy,
            mock.patch.object(copies, "start_fingerprint", side_effect=AssertionError),
        ):
            for way in ways(tmp_path, backend).values():
                way(tree)
        return spy.called and not any(call.args[0] for call in spy.call_args_list)

    assert all(bound_run(4, job))


def test_device_put_compares_whole_inputs_and_ties_within_a_copy_of_the_mesh():
    def job(backend):
        rank, rows = backend.rank, NamedSharding(MESH, P(("replicate", "shard")))
        whole = grid(8, 2)
        own = torch.cat([whole[:1] + (rank == 3), whole[1:]])  # Rank 3 keeps none of the row in which it differs.
        found = [refusal(fmesh.device_put, {"fine": whole, "odd": odd}, rows, backend) for odd in (own, own.numpy())]
        found.append(refusal(fmesh.device_put, {"fine": whole, "odd": whole.clone() if rank else whole}, rows, backend))
        found.append(refusal(fmesh.device_put, {"odd": whole.to("meta" if rank else "cpu")}, rows, backend))
        assert [each[:2] for each in found] == [(("odd",), (0, 3))] * 2 + [(("odd",), (0, 1))] * 2

        stage = MESH.coordinate(rank)["replicate"]
        assert put(whole + stage, MESH["shard"], backend, "shard").full_tensor().equal(whole + stage)
        pair = make_mesh((2,), ("x",), ranks=[0, 1])
        put(whole if rank < 2 else whole + rank, pair, backend, "x")
        with_nan = whole.masked_fill(whole == 3, torch.nan)
        spellings = [with_nan, with_nan.T.contiguous().T, with_nan.numpy(), with_nan.numpy().astype(">f4")]
        tree = {"a": spellings[rank], "b": whole, "c": whole, "meta": whole.to("meta")}
        fmesh.device_put(dict(reversed(tree.items())) if rank else tree, rows, backend)
        return found

    same_on_all(bound_run(4, job))


def test_a_history_of_gradients_is_refused_and_values_alone_pass():
    def job(backend):
        weight = torch.nn.Parameter(grid(4, 2))
        sharded = put(weight, MESH, backend, "shard")
        shard = LocalShard(weight * 2, NamedSharding(MESH, P()), (4, 2), backend.rank)
        assert "detach()" in refusal(put, weight * 2, MESH, backend, "shard")[2]
        for leaf in (weight * 2, sharded * 2, shard, PerRank(weight * 2)):
            assert refusal(reshard, {"leaf": weight, "odd": leaf}, backend, like=None)[0] == ("odd",)
        doubled = weight * 2
        with torch.no_grad():
            assert put(doubled, MESH, backend, "shard").full_tensor().equal(doubled)
            assert reshard({"w": doubled}, backend, like=None)["w"].equal(doubled)
        assert reshard({"w": sharded, "d": doubled.detach()}, backend, like=None)["w"].requires_grad

    bound_run(4, job)


class ToHost(TorchDispatchMode):
    """Counts the bytes that fmesh brings from the device. The stand-in's own kernels work below this."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_cpu and any(getattr(a, "is_cuda", False) for a in args):
            self.size += result.nbytes
        return result


def test_on_a_gpu_a_replica_is_compared_without_coming_to_the_host(tmp_path):
    library, whole = stand_in.build(), grid(1000, 1000)

    def job(rank):
        stand_in.StandIn(library)
        with fmesh.Backend("cuda") as backend:
            mesh = make_mesh((2,), ("x",))
            tree = {"replica": held(whole.cuda(), backend, mesh=mesh), "mixed": grid(3).cuda() if rank else grid(3)}
            with ToHost() as now:
                save(tmp_path / "now", tree, backend)
            with ToHost() as later:
                fmesh.save_async(tmp_path / "later", tree, backend).result()
            odd = {"odd": (changed(whole, "bit") if rank else whole).cuda()}
            assert refusal(save, tmp_path / "odd", odd, backend)[0] == ("odd",)
            assert refusal(fmesh.save_async(tmp_path / "odd", odd, backend).result)[0] == ("odd",)
            dist.barrier()
        return now.size, later.size

    for sizes in zip(*run(2, job), strict=True):
        assert whole.nbytes <= sum(sizes) < 1.01 * whole.nbytes
    assert sorted(os.listdir(tmp_path)) == ["later", "now"] and load(tmp_path / "later")["replica"].equal(whole)


def test_replicas_within_different_values_of_a_per_rank_may_differ(tmp_path):
    def job(backend):
        fmesh.bind(MESH, backend)
        replica, whole = MESH.coordinate(backend.rank)["replicate"], grid(4, 2)
        tree = {
            "each": PerRank(held(whole + backend.rank, backend)),
            "rows": PerRank(held(whole + replica, backend, "shard"), over=MESH["replicate"]),
        }
        for name, way in ways(tmp_path, backend).items():
            for key, found in way(tree).items():
                assert fmesh.unbind(found.value).sharding == tree[key].value.sharding, (name, key)
                assert found.value.to_local().equal(tree[key].value.data), (name, key)
        like = {"rows": PerRank(torch.empty(4, 2), over=MESH["shard"])}
        found = reshard(tree, backend, like=like, partial=True)["rows"].value
        assert found.equal(whole + MESH.coordinate(backend.rank)["shard"])

    bound_run(4, job)
