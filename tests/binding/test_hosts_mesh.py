"""`host_mesh`."""

import os
from unittest import mock

import fmesh
from fmesh import BindError, NamedSharding, P, host_mesh, make_mesh

from harness import bound_run, grid, message_of, put, same_on_all

LAYOUTS = {
    "n1 n1 n0 n0 n2 n2": [[0, 1], [2, 3], [4, 5]],
    "a b a b a b": [[0, 2, 4], [1, 3, 5]],
    "s1.l1.a s2.l1.a s1.l2.b s1.l1.c s2.l1.d s1.l2.e": [[0], [3], [2], [5], [1], [4]],
    "x.a y.b x.c x.a y.b x.c": [[0, 3], [2, 5], [1, 4]],
    "x y x.b x y x.b": [[0, 3], [2, 5], [1, 4]],
}


def test_ranks_are_grouped_by_host_and_hosts_by_switch():
    def job(backend):
        for places, expected in LAYOUTS.items():
            place, mesh = (
                places.split()[backend.rank],
                make_mesh((len(expected), -1), ("host", "local"), ranks=expected),
            )
            assert host_mesh(backend, location=place) == mesh
            with mock.patch.dict(os.environ, SLURM_TOPOLOGY_ADDR=place):
                assert host_mesh(backend) == mesh
        os.environ.pop("SLURM_TOPOLOGY_ADDR", None)
        assert host_mesh(backend).axis_sizes == (1, 6)
        with mock.patch("socket.gethostname", return_value=f"10.0.{backend.rank % 2}.{backend.rank}"):
            assert host_mesh(backend).universe.ranks == tuple(range(6))
        return [
            message_of(BindError, host_mesh, backend, location=odd if backend.rank == 5 else "a") for odd in ("b", " ")
        ]

    unequal, empty = same_on_all(bound_run(6, job))
    assert "5 ranks on a; 1 rank on b" in unequal and "rank 5" in empty and "is empty" in empty


def test_a_checkpoint_from_one_layout_of_hosts_restores_on_another(tmp_path):
    def job(backend):
        def laid_out(host):
            mesh = host_mesh(backend, location=f"node{host}").flatten().unflatten("host_local", (-1, 2), ("dp", "tp"))
            return fmesh.bind(mesh, backend)

        old, new = laid_out(backend.rank // 2), laid_out(backend.rank % 2)
        assert {rank % 2 for rank in new.mesh["tp"].ranks(backend.rank)} == {backend.rank % 2}
        cursor = fmesh.PerRank(old.axis_index("dp"), over=old["dp"])
        fmesh.save(tmp_path, {"w": put(grid(5, 4), old.mesh, backend, "dp", "tp"), "cursor": cursor}, backend)
        like = {"w": NamedSharding(new.mesh, P("dp", "tp")), "cursor": fmesh.PerRank(None, over=new["dp"])}
        found = fmesh.restore(tmp_path, backend, like=like)
        assert found["w"].full_tensor().equal(grid(5, 4)) and found["cursor"].value == new.axis_index("dp")

    bound_run(4, job)
