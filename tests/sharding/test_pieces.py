"""The pieces that make up a box, against slices of an array."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fmesh._sharding.boxes import slices
from fmesh._sharding.holders import box_of, same_replica
from fmesh._sharding.pieces import pieces_of

from strategies import shardings


@given(st.data(), st.lists(st.integers(0, 9), max_size=3).map(tuple))
def test_the_pieces_make_up_each_wanted_block_exactly_once(data, shape):
    saved, wanted = data.draw(shardings(len(shape))), data.draw(shardings(len(shape)))
    anchor = data.draw(st.sampled_from(saved.mesh.universe.ranks))
    array = np.arange(1, 1 + math.prod(shape)).reshape(shape)
    writers = [rank for rank in saved.mesh.ranks(anchor) if same_replica(saved, anchor, rank)]
    files = {rank: array[saved.indices(shape, rank)] for rank in writers}
    assert sum(block.size for block in files.values()) == array.size
    for rank in wanted.mesh.universe.ranks:
        expected = array[wanted.indices(shape, rank)]
        found = np.zeros_like(expected)
        pieces = list(pieces_of(shape, saved, anchor, box_of(wanted, shape, rank)))
        for piece in pieces:
            assert piece.shape == files[piece.rank].shape
            found[slices(piece.target)] += files[piece.rank][slices(piece.source)]
        assert np.array_equal(found, expected)
        needed = [writer for writer, block in files.items() if np.isin(block, expected).any()]
        assert sorted(piece.rank for piece in pieces) == sorted(needed)
