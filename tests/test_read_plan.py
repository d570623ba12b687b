"""The pure read plan, against slices of an array."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fmesh import NamedSharding, P, make_mesh
from fmesh._checkpoint.read_plan import plan_read
from fmesh._sharding import slices


@st.composite
def shardings(draw, ndim):
    sizes = draw(st.lists(st.sampled_from([1, 2, 3, 4]), min_size=1, max_size=3))
    names = tuple("abc"[: len(sizes)])
    mesh = make_mesh(sizes, names, ranks=draw(st.permutations(range(math.prod(sizes)))))
    kept = draw(st.permutations(names))[: draw(st.integers(1, len(names)))]
    dims = {name: draw(st.integers(-1, ndim - 1)) for name in draw(st.permutations(kept))}
    return NamedSharding(mesh[kept], P(*[[name for name in dims if dims[name] == dim] for dim in range(ndim)]))


@given(st.data(), st.lists(st.integers(0, 9), max_size=3).map(tuple))
def test_the_pieces_make_up_each_wanted_block_exactly_once(data, shape):
    saved, wanted = data.draw(shardings(len(shape))), data.draw(shardings(len(shape)))
    anchor = data.draw(st.sampled_from(saved.mesh.universe.ranks))
    array = np.arange(1, 1 + math.prod(shape)).reshape(shape)
    writers = [rank for rank in saved.mesh.ranks(anchor) if saved._same_replica(anchor, rank)]
    files = {rank: array[saved.indices(shape, rank)] for rank in writers}
    assert sum(block.size for block in files.values()) == array.size
    for rank in wanted.mesh.universe.ranks:
        expected = array[wanted.indices(shape, rank)]
        found = np.zeros_like(expected)
        pieces = list(plan_read(shape, saved, anchor, wanted._box(shape, rank)))
        for piece in pieces:
            assert piece.shape == files[piece.rank].shape
            found[slices(piece.target)] += files[piece.rank][slices(piece.source)]
        assert np.array_equal(found, expected)
        needed = [writer for writer, block in files.items() if np.isin(block, expected).any()]
        assert sorted(piece.rank for piece in pieces) == sorted(needed)
