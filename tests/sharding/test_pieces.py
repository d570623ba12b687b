"""The pieces that make up a box, against slices of an array."""

import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from fmesh import NamedSharding, P
from fmesh._sharding.boxes import boxes_in, moved_into, slices
from fmesh._sharding.holders import region_of, same_replica
from fmesh._sharding.pieces import pieces_of

from strategies import shardings


@st.composite
def perhaps_packed(draw, ndim):
    sharding = draw(shardings(ndim))
    factors = st.sampled_from([1, 1, 2, 3])
    dims = [(draw(factors), *axes) if len(axes) == 1 else axes for axes in sharding.spec.partitions]
    return NamedSharding(sharding.mesh, P(*dims)), dims


def held(array, sharding, dims, rank):
    """From torch's `chunk`, one dim at a time."""

    def chunk(indices, count, index):
        return (*indices.chunk(count), *[indices[:0]] * count)[index]

    place = sharding.mesh.coordinate(rank)
    for dim, written in enumerate(dims):
        factor = written[0] if written and isinstance(written[0], int) else 1
        parts = [chunk(torch.arange(array.shape[dim]), factor, part) for part in range(factor)]
        for axis in (each for each in written if isinstance(each, str)):
            parts = [chunk(part, sharding.mesh.shape[axis], place[axis]) for part in parts]
        array = array.take(torch.cat(parts).numpy(), axis=dim)
    return array


@given(st.data(), st.lists(st.integers(0, 9), max_size=3).map(tuple))
def test_the_pieces_make_up_each_wanted_block_exactly_once(data, shape):
    (saved, saved_dims), (wanted, wanted_dims) = (data.draw(perhaps_packed(len(shape))) for _ in range(2))
    anchor = data.draw(st.sampled_from(saved.mesh.universe.ranks))
    array = np.arange(1, 1 + math.prod(shape)).reshape(shape)
    writers = [rank for rank in saved.mesh.ranks(anchor) if same_replica(saved, anchor, rank)]
    files = {rank: held(array, saved, saved_dims, rank) for rank in writers}
    assert sum(block.size for block in files.values()) == array.size
    for rank in wanted.mesh.universe.ranks:
        expected = held(array, wanted, wanted_dims, rank)
        found, boxes = np.zeros_like(expected), boxes_in(region_of(wanted, shape, rank))
        assert wanted.boxes(shape, rank) == tuple(slices(box) for box, _ in boxes)
        senders = set()
        for box, place in boxes:
            for piece in pieces_of(shape, saved, anchor, box):
                assert piece.shape == files[piece.rank].shape
                found[slices(moved_into(piece.target, place))] += files[piece.rank][slices(piece.source)]
                senders.add(piece.rank)
        assert np.array_equal(found, expected)
        assert senders == {writer for writer, block in files.items() if np.isin(block, expected).any()}
