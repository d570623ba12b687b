"""The one rule of `like`: a dict that has keys gives exactly those, at any depth, and the result has its types."""

import argparse
import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import fmesh
from fmesh import BoundMesh, CheckpointError, Mesh, PerRank, load, reshard, restore, restore_into, save

from compare import assert_same
from harness import bound_run, bytes_read, grid, message_of

LARGE = 1 << 20


@dataclasses.dataclass
class Run:
    progress: dict


def saved_tree():
    inner = {"a": 1, "b": 2, "large": grid(LARGE)}
    return {"step": 3, "large": grid(LARGE) + 1, "deep": {"er": inner}, "list": [dict(inner)], "run": Run(dict(inner))}


@pytest.mark.parametrize(
    ("like", "expected"),
    [
        ({"step": 0}, {"step": 3}),
        ({"deep": {"er": {"b": None, "a": 0}}}, {"deep": {"er": {"b": 2, "a": 1}}}),
        ({"list": [{"b": 0}]}, {"list": [{"b": 2}]}),
        ({"run": Run({"a": 0})}, {"run": Run({"a": 1})}),
        (collections.OrderedDict(step=0), collections.OrderedDict(step=3)),
    ],
)
def test_a_dict_gives_exactly_its_keys_and_reads_no_other_bytes(tmp_path, like, expected):
    save(tmp_path, saved_tree())
    with bytes_read() as counts:
        found = load(tmp_path, like=like)
    assert repr(found) == repr(expected)
    assert sum(counts) < LARGE // 100


def test_only_the_named_tensor_is_read(tmp_path):
    save(tmp_path, saved_tree())
    with bytes_read() as counts:
        assert_same(load(tmp_path, like={"large": None}), {"large": grid(LARGE) + 1})
    assert 4 * LARGE <= sum(counts) < 4.1 * LARGE


@pytest.mark.parametrize("anything", [None, {}])
def test_none_and_an_empty_dict_take_whatever_was_saved(tmp_path, anything):
    save(tmp_path, tree := {"deep": {"a": 1, "w": grid(2)}, "step": 3})
    assert_same(load(tmp_path, like={"deep": anything, "step": anything}), tree)
    assert_same(load(tmp_path, like=anything), tree)


@pytest.mark.parametrize(
    ("like", "text"),
    [
        ({"stpe": 0}, "Did you mean 'step'?"),
        ({"deep": {"er": {"c": None}}}, "'deep.er.c', which is not in the checkpoint"),
        ({"list": [{"c": 0}]}, "'list.0.c', which is not in the checkpoint"),
        ({"deep": argparse.Namespace(c=0)}, "'deep.c', which is not in the checkpoint"),
        ({"step": {"a": 0}}, "has a dict at 'step', but the checkpoint has a plain value"),
        ({"deep": torch.empty(LARGE)}, "has a Tensor at 'deep', but the checkpoint has a dict"),
    ],
)
def test_what_was_not_saved_is_an_error(tmp_path, like, text):
    save(tmp_path, saved_tree())
    assert text in message_of(CheckpointError, load, tmp_path, like=like)


def test_restore_and_reshard_lose_no_plain_value_unasked(tmp_path):
    def job(backend):
        save(tmp_path, tree := {"config": {"a": 1, "b": 2}, "own": PerRank({"x": backend.rank, "y": 5})}, backend)
        for call, source in ((restore, tmp_path), (reshard, tree)):
            for like, left in [({"config": {"a": 0}}, "'config.b'"), ({"own": PerRank({"x": 0})}, "'own.y'")]:
                assert left in message_of(CheckpointError, call, source, backend, like=dict.fromkeys(tree) | like)
            like = {"config": {"a": 0}, "own": PerRank({"x": None})}
            found = call(source, backend, like=like, partial=True)
            assert found == {"config": {"a": 1}, "own": PerRank({"x": backend.rank})}

    bound_run(2, job)
    assert load(tmp_path, like={"own": PerRank({"x": None})}) == {"own": ({"x": 0}, {"x": 1})}


def test_all_the_values_of_a_per_rank_stay_apart_under_one_tensor_of_like(tmp_path):
    bound_run(2, lambda backend: save(tmp_path, PerRank({"w": grid(2) + backend.rank, "other": 0}), backend))
    assert_same(load(tmp_path, like=PerRank({"w": torch.empty(2)})), ({"w": grid(2)}, {"w": grid(2) + 1}))


def test_the_plain_dicts_and_lists_of_a_target_get_all_that_was_saved_in_them(tmp_path):
    save(tmp_path, tree := {"seen": {"a": 1, "b": {"c": 2, "d": 3}}, "losses": [1.0, 2.0]})
    restore_into(tmp_path, target := {"seen": {"a": 0, "b": {"c": 0}}, "losses": [0.0]})
    assert target == tree


def test_a_mesh_comes_back_as_the_kind_of_mesh_that_like_has(tmp_path):
    def job(backend):
        mesh, other = fmesh.make_mesh((2,), ("dp",)), fmesh.make_mesh((2,), ("other",))
        bound = fmesh.bind(other, backend)
        tree = {"plain": mesh, "bound": fmesh.bind(mesh, backend)}
        save(tmp_path, tree, backend)
        for call, source in ((restore, tmp_path), (reshard, tree)):
            found = call(source, backend, like=dict.fromkeys(tree))
            assert (type(found["plain"]), type(found["bound"])) == (Mesh, BoundMesh)
            for like, expected in [
                (bound, tree["bound"]),
                (other, mesh),
                (bound.device_mesh, tree["bound"].device_mesh),
            ]:
                assert call(source, backend, like=dict.fromkeys(tree, like)) == dict.fromkeys(tree, expected)
        restore_into(tmp_path, target := {"plain": bound, "bound": bound.device_mesh}, backend)
        assert target["plain"].axis_index("dp") == backend.rank and isinstance(target["bound"], DeviceMesh)
        assert load(tmp_path, like={"plain": tree["bound"]})["plain"] is tree["bound"]
        assert "Put None there" in message_of(CheckpointError, load, tmp_path, like={"plain": bound})

    bound_run(2, job)


def test_a_parameter_comes_back_where_like_has_one(tmp_path):
    save(tmp_path, {"trained": grid(2), "frozen": grid(2) + 1})
    like = {"trained": nn.Parameter(torch.empty(2)), "frozen": nn.Parameter(torch.empty(2), requires_grad=False)}
    found = load(tmp_path, like=like)
    assert [(type(each), each.requires_grad) for each in found.values()] == [
        (nn.Parameter, True),
        (nn.Parameter, False),
    ]
    assert found["frozen"].equal(grid(2) + 1)
