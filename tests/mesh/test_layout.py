import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmesh import Layout, LayoutError


def positions(layout):
    factors = [
        range(0, size * stride, stride)
        for sizes, strides in zip(layout.sizes, layout.strides, strict=True)
        for size, stride in zip(sizes, strides, strict=True)
    ]
    return [sum(steps) for steps in itertools.product(*factors)]


@st.composite
def layouts(draw):
    """Some of the factors of a row-major space, shuffled and grouped into axes, with the size of that space."""
    sizes = draw(st.lists(st.sampled_from([1, 2, 2, 3, 4]), min_size=1, max_size=5))
    factors = draw(st.permutations([(size, math.prod(sizes[i + 1 :])) for i, size in enumerate(sizes)]))
    axes = [[], [], []]
    for factor in factors[: draw(st.integers(1, len(factors)))]:
        axes[draw(st.integers(0, 2))].append(factor)
    return Layout(*([[factor[i] for factor in axis] for axis in axes] for i in (0, 1))), math.prod(sizes)


def test_the_form_is_canonical():
    assert Layout([[2, 1, 3]], [[3, 7, 1]]) == Layout(((6,),), ((1,),))
    assert Layout([[1]], [[5]]).sizes == ((),)
    assert Layout([[2, 3]], [[1, 2]]).sizes == ((2, 3),)


@given(layouts())
def test_a_layout_and_its_complement_tile_the_space(drawn):
    layout, size = drawn
    starts = positions(layout.complement(size))
    assert starts == sorted(starts)
    assert sorted(start + step for start in starts for step in positions(layout)) == list(range(size))


@given(layouts(), layouts())
def test_compose_indexes_the_outer_positions_or_refuses(first, second):
    outer, inner = first[0], second[0]
    try:
        composed = outer.compose(inner)
    except LayoutError:
        whole = positions(outer)
        assert whole != list(range(len(whole))) or inner._extent > len(whole)
    else:
        assert positions(composed) == [positions(outer)[index] for index in positions(inner)]
        assert list(map(math.prod, composed.sizes)) == list(map(math.prod, inner.sizes))


def test_splice_replaces_axes():
    layout = Layout([[2], [4]], [[4], [1]])
    assert layout.splice(1, 2, Layout([[2], [2]], [[2], [1]])) == Layout([[2], [2], [2]], [[4], [2], [1]])
    with pytest.raises(LayoutError, match="0 <= start <= stop <= 2"):
        layout.splice(1, 3, layout)
    with pytest.raises(LayoutError, match="overlap"):
        layout.splice(0, 1, Layout([[2]], [[1]]))


@pytest.mark.parametrize(
    ("sizes", "strides", "error", "text"),
    [
        ((2, 2), (2, 1), TypeError, "must be a tuple"),
        (((2, (2, 2)),), ((4, (2, 1)),), TypeError, "tuple of tuples"),
        (((2.0,),), ((1,),), TypeError, "must be an int"),
        (((2,),), ((1, 2),), LayoutError, "each size needs one stride"),
        (((0,),), ((1,),), LayoutError, "positive"),
        (((2,),), ((0,),), LayoutError, "positive"),
        (((2,), (2,)), ((1,), (1,)), LayoutError, "overlap"),
        (((2,), (3,)), ((3,), (2,)), LayoutError, "interleave"),
        (((10**30,),), ((1,),), LayoutError, "16,777,216"),
    ],
)
def test_bad_layouts(sizes, strides, error, text):
    with pytest.raises(error, match=text):
        Layout(sizes, strides)


def test_complement_needs_a_space_that_copies_fill():
    with pytest.raises(LayoutError, match="multiples of 4"):
        Layout([[2]], [[2]]).complement(6)
