"""Hypothesis strategies that several tests share."""

import math

from hypothesis import strategies as st

from fmesh import NamedSharding, P, make_mesh


@st.composite
def shardings(draw, ndim):
    sizes = draw(st.lists(st.sampled_from([1, 2, 3, 4]), min_size=1, max_size=3))
    names = tuple("abc"[: len(sizes)])
    mesh = make_mesh(sizes, names, ranks=draw(st.permutations(range(math.prod(sizes)))))
    kept = draw(st.permutations(names))[: draw(st.integers(1, len(names)))]
    dims = {name: draw(st.integers(-1, ndim - 1)) for name in draw(st.permutations(kept))}
    return NamedSharding(mesh[kept], P(*[[name for name in dims if dims[name] == dim] for dim in range(ndim)]))
