import re
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor, ShardedTensorMetadata, ShardMetadata
from torch.distributed._shard.sharded_tensor.metadata import TensorProperties

import fmesh
from fmesh import BindError, CheckpointError, NamedSharding, P, TensorRow, describe, make_mesh, visualize

from harness import bound_run, grid, message_of, put
from strategies import shardings

MESH = make_mesh((3, 2), ("dp", "tp"))


def cells(picture):
    return [[cell.text or "" for cell in row] for row in ElementTree.fromstring(picture._repr_html_()).iter("tr")]


@given(shardings(2))
def test_a_mesh_is_drawn_as_its_copies(sharding):
    mesh = sharding.mesh
    picture = visualize(mesh)
    drawn = [text for row in cells(picture)[1:] for text in row[1:]]
    if "..." not in drawn:
        assert list(map(int, drawn)) == [rank for copy in mesh.copies() for rank in copy]
    assert str(picture).split("\n", 1)[1].split() == " ".join(" ".join(row) for row in cells(picture)).split()


@given(shardings(3))
def test_each_block_is_drawn_with_ranks_that_hold_it(sharding):
    shape = (7, 5, 3)
    head, *rows = cells(visualize(sharding, shape))
    for row in rows:
        for label, text in zip(head[1:], row[1:], strict=True):
            if text == "...":
                continue
            spans = [(0, size) for size in shape]
            for dim, span in [*enumerate(label.split(",")), *enumerate(row[0].split(","))]:
                spans[dim] = tuple(map(int, re.findall(r"\d+", span))) or spans[dim]
            named, _, more = text.partition("+")
            block = tuple(slice(*span) for span in spans)
            holders = {rank for rank in sharding.mesh.universe.ranks if sharding.indices(shape, rank) == block}
            ranks = set(map(int, re.findall(r"\d+", named)))
            assert ranks and ranks <= holders
            assert "empty" in text or len(ranks) + int(more or 0) == len(holders)


def test_large_ones_are_elided():
    mesh = make_mesh((16, 1024, 1024), ("pp", "dp", "tp"))
    for picture in (visualize(mesh), visualize(NamedSharding(mesh, P("dp", "tp")), (1 << 20, 1 << 20))):
        assert len(picture.splitlines()) == 18 and "..." in picture
    assert cells(visualize(mesh))[-1][-1] == str((1 << 24) - 1)


def test_names_are_escaped():
    name = "<script>\x1b[2J"
    for shown in (visualize(make_mesh((2,), (name,), universe=name)), describe({name: grid(1)})):
        assert "<script>" not in shown._repr_html_() and "&lt;script&gt;" in shown._repr_html_()
        assert "\x1b" not in str(shown) + repr(shown) + shown._repr_html_()


@pytest.mark.parametrize("arguments", [[grid(2)], [{}], [NamedSharding(MESH, P())], [MESH, (2,)]])
def test_anything_else_is_refused(arguments):
    with pytest.raises(TypeError, match="visualize"):
        visualize(*arguments)


def test_live_values_are_drawn_and_described():
    def job(backend):
        tensor, bound = put(grid(7, 2), MESH, backend, ("tp", "dp")), fmesh.bind(MESH, backend)
        sharding, shard = NamedSharding(MESH, P(("tp", "dp"))), fmesh.unbind(tensor)
        assert visualize(tensor) == visualize(shard) == visualize(sharding, (7, 2))
        assert visualize(bound) == visualize(bound.device_mesh) == visualize(MESH)
        outside = put(grid(2), make_mesh((1,), ("first",)), backend)
        rows = describe({"model": {"w": tensor}, "step": 1, "more": (shard, fmesh.PerRank(grid(3)), outside)})
        assert [(row.path, row.kind) for row in rows] == [
            (("model", "w"), "DTensor"),
            (("more", 0), "LocalShard"),
            (("more", 1), "Tensor"),
            (("more", 2), "DTensor"),
        ]
        assert (rows[0].shape, rows[0].dtype, rows[0].sharding) == ((7, 2), torch.float32, sharding)
        assert grid(7, 2).narrow(0, rows[0].offset[0], rows[0].local_shape[0]).equal(tensor.to_local())
        assert rows[3].offset == (None if backend.rank else (0,))
        return str(rows)

    line = bound_run(6, job)[5].splitlines()[1]
    assert line.split() == "model.w (7, 2) float32 P(('tp', 'dp')) on (dp=3, tp=2) (6, 0) (1, 2)".split()  # noqa: SIM905


def sharded_tensor(rank, piece):
    """8 x 4, of which each of two ranks holds `piece`, 4 x 4."""
    places = [ShardMetadata([4 * each, 0], [4, 4], f"rank:{each}/cpu") for each in range(2)]
    metadata = ShardedTensorMetadata(places, torch.Size([8, 4]), TensorProperties(dtype=torch.float32))
    with mock.patch.object(type(piece), "is_pinned", lambda self: False):  # torch 2.11 lacks it for a DTensor.
        return ShardedTensor._init_from_local_shards_and_global_metadata([Shard(piece, places[rank])], metadata)


def test_a_sharded_tensor_is_described_but_not_stored(tmp_path):
    def job(backend):
        rank = backend.rank
        old = sharded_tensor(rank, grid(4, 4))
        nested = sharded_tensor(rank, put(grid(4, 4), make_mesh((2,), ("tp",)), backend, None, "tp"))
        assert describe({"old": old, "nested": nested}) == (
            TensorRow(("old",), "ShardedTensor", (8, 4), torch.float32, None, (4 * rank, 0), (4, 4)),
            TensorRow(("nested",), "ShardedTensor", (8, 4), torch.float32, None, (4 * rank, 2 * rank), (4, 2)),
        )
        for text in (
            message_of(BindError, fmesh.unbind, {"old": old}),
            message_of(CheckpointError, fmesh.save, tmp_path, {"old": old}, backend),
        ):
            assert "'old'" in text and "To get DTensors instead" in text

    bound_run(2, job)


@pytest.mark.parametrize("tree", [{"model": torch.nn.Linear(1, 1)}, torch.nn.Linear(1, 1).named_parameters()])
def test_describe_does_not_pass_over_what_is_no_tree(tree):
    with pytest.raises(TypeError, match="Pass a state_dict"):
        describe(tree)
