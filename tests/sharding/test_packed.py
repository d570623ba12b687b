"""Packed shards, against what DTensor holds."""

import pickle
import random

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import fmesh
from fmesh import LayoutError, NamedSharding, P, bind, load, make_mesh, restore, save, unbind

from harness import bound_run, grid, put

PAIR = make_mesh((2,), ("tp",))


def test_a_packed_spec_is_a_value_of_its_own():
    spec = P(None, (2, "tp"))
    assert spec != P(None, "tp") == P(None, (1, "tp")) and spec.partitions == ((), ("tp",))
    sharding = NamedSharding(PAIR, spec)
    assert pickle.loads(pickle.dumps([spec, sharding])) == [spec, sharding] and eval(repr(spec)) == spec
    with pytest.raises(LayoutError, match="`boxes`"):
        sharding.indices((2, 8), 0)


@pytest.mark.parametrize("dim", [("tp", 2), (2, "tp", "dp"), (2,), (2, 2), (0, "tp")], ids=str)
def test_a_packed_dim_takes_one_leading_int_and_one_axis(dim):
    with pytest.raises(LayoutError, match="pack"):
        P(dim)


def test_packed_shards_agree_with_dtensor_and_restore_on_any_sharding(tmp_path):
    def job(backend):
        mesh, draw = make_mesh((2, 3), ("dp", "tp")), random.Random(0)
        device_mesh, saved, wholes, like = bind(mesh, backend).device_mesh, {}, {}, {}
        for rows in range(1, 20):
            factor, other = draw.choice([2, 3]), draw.choice([None, "dp"])
            whole = wholes[rows] = grid(rows, 5)
            placements = [Shard(1) if other else Replicate(), _StridedShard(0, split_factor=factor)]
            theirs = distribute_tensor(whole, device_mesh, placements, src_data_rank=None)
            ours = saved[rows] = put(whole, mesh, backend, (factor, "tp"), other)
            assert ours.placements == theirs.placements and ours.to_local().equal(theirs.to_local())
            assert unbind(theirs).sharding.spec == P((factor, "tp"), other)
            assert bind(unbind(theirs), backend).to_local().equal(theirs.to_local())
            assert ours.full_tensor().equal(whole)
            specs = [P(("tp", "dp")), P((2, "dp"), (2, "tp")), P((4, "tp")), P(None, (3, "dp"))]
            like[rows] = NamedSharding(mesh, draw.choice(specs))
        save(tmp_path / "ours", saved, backend)
        for path in (tmp_path / "ours", tmp_path / "torchs"):
            for rows, found in restore(path, backend, like=like).items():
                assert found.to_local().equal(fmesh.device_put(wholes[rows], like[rows], backend).to_local())
        assert all(
            each.placements == saved[rows].placements for rows, each in restore(tmp_path / "ours", backend).items()
        )

    dcp.save({rows: grid(rows, 5) for rows in range(1, 20)}, checkpoint_id=tmp_path / "torchs", no_dist=True)
    bound_run(6, job)
    assert all(found.equal(grid(rows, 5)) for rows, found in load(tmp_path / "ours").items())


def test_the_pictures_show_each_box():
    sharding = NamedSharding(PAIR, P((2, "tp")))
    rows = [line.split() for line in fmesh.visualize(sharding, (7, 2)).splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == [("[0:2,", "0"), ("[2:4,", "1"), ("[4:6,", "0"), ("[6:7,", "1")]
    described = fmesh.describe(fmesh.LocalShard(grid(3, 2), sharding, (7, 2), 1))
    assert [(row.offset, row.local_shape) for row in described] == [((2, 0), (2, 2)), ((6, 0), (1, 2))]
