"""Chains of mesh operations, checked against the same operations on a plain array of ranks."""

import itertools
import math
import pickle

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import fmesh
from fmesh._binding.plan import partition_of


@st.composite
def roots(draw):
    """A root and its ranks, as an array whose first dim counts copies."""
    sizes = draw(
        st.lists(st.sampled_from([1, 2, 2, 3, 4, 6]), min_size=1, max_size=4).filter(lambda s: math.prod(s) < 150)
    )
    ranks = np.arange(math.prod(sizes))
    style = draw(st.sampled_from(["default", "shuffled", "spaced", "reversed", "transposed"]))
    if style == "shuffled":
        ranks = np.random.default_rng(draw(st.integers(0, 99))).permutation(ranks)
    elif style == "spaced":
        ranks = 5 + 3 * ranks
    elif style == "reversed":
        ranks = ranks[::-1]
    elif style == "transposed":
        ranks = ranks.reshape(draw(st.permutations(sizes))).T.reshape(-1)
    names = [f"r{i}" for i in range(len(sizes))]
    return fmesh.make_mesh(sizes, names, ranks=None if style == "default" else ranks), ranks.reshape(1, *sizes)


def some_dims(draw, mesh):
    return draw(st.lists(st.sampled_from(range(len(mesh.axis_names))), min_size=1, unique=True))


def take(array, dims):
    rest = [dim for dim in range(array.ndim - 1) if dim not in dims]
    moved = array.transpose(0, *(dim + 1 for dim in rest + dims))
    return moved.reshape(-1, *(array.shape[dim + 1] for dim in dims))


def do_slice(draw, mesh, array, fresh):
    dims = some_dims(draw, mesh)
    return mesh[tuple(mesh.axis_names[dim] for dim in dims)], take(array, dims)


def do_concatenate(draw, mesh, array, fresh):
    dims = some_dims(draw, mesh)
    return fmesh.concatenate(*(mesh[mesh.axis_names[dim]] for dim in dims)), take(array, dims)


def do_flatten(draw, mesh, array, fresh):
    dims = some_dims(draw, mesh)
    before = list(range(min(dims)))
    after = [dim for dim in range(min(dims), array.ndim - 1) if dim not in dims]
    moved = take(array, before + dims + after)
    shape = (*moved.shape[: len(before) + 1], -1, *moved.shape[len(before) + len(dims) + 1 :])
    return mesh.flatten([mesh.axis_names[dim] for dim in dims], next(fresh)), moved.reshape(shape)


def do_unflatten(draw, mesh, array, fresh):
    dim = some_dims(draw, mesh)[0]
    size = array.shape[dim + 1]
    major = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    split = array.reshape(*array.shape[: dim + 1], major, -1, *array.shape[dim + 2 :])
    try:
        return mesh.unflatten(mesh.axis_names[dim], (major, -1), (next(fresh), next(fresh))), split
    except fmesh.LayoutError:
        # A refusal is right only if the positions really are not the sum of a row and a column offset.
        positions = np.vectorize(mesh.universe.ranks.index)(take(split, [dim, dim + 1])[0])
        assert (positions != positions[:, :1] + positions[:1, :] - positions[0, 0]).any()
        return mesh, array


def do_select(draw, mesh, array, fresh):
    if len(array) > 1:
        return mesh, array
    dim = some_dims(draw, mesh)[0]
    size = array.shape[dim + 1]
    choices = st.slices(size).filter(lambda chosen: range(size)[chosen])
    index = draw(choices | st.integers(-size, size - 1) if array.ndim > 2 else choices)
    chosen = array[(slice(None),) * (dim + 1) + (index,)]
    selected = mesh.select(mesh.axis_names[dim], index)
    assert selected == selected.root == fmesh.make_mesh(chosen.shape[1:], selected.axis_names, ranks=chosen[0])
    return selected, chosen


@st.composite
def chains(draw):
    """A derived mesh, its array, and the root that it must lead back to."""
    mesh, array = draw(roots())
    root, fresh = mesh, (f"n{i}" for i in itertools.count())
    steps = st.sampled_from([do_slice, do_concatenate, do_flatten, do_flatten, do_unflatten, do_unflatten, do_select])
    for step in draw(st.lists(steps, max_size=6)):
        before = mesh
        mesh, array = step(draw, mesh, array, fresh)
        if step is do_select and mesh is not before:
            root = mesh
    return mesh, array, root


@settings(max_examples=600)
@given(chains())
def test_a_chain_matches_the_array(chain):
    mesh, array, root = chain
    copies = [tuple(copy) for copy in array.reshape(len(array), -1).tolist()]
    assert mesh.root == root
    assert (mesh.num_copies, *mesh.axis_sizes) == array.shape
    assert mesh.size == len(copies[0])
    assert sorted(mesh.copies()) == sorted(copies)
    for (copy, *coordinate), rank in np.ndenumerate(array):
        assert mesh.ranks(rank) == copies[copy]
        assert mesh.coordinate(rank) == dict(zip(mesh.axis_names, coordinate, strict=True))
    for outsider in set(range(-1, array.max() + 3)) - set(array.flat):
        assert mesh.coordinate(outsider) is None


@given(chains(), st.data())
def test_unflatten_undoes_flatten(chain, data):
    mesh = chain[0]
    start = data.draw(st.integers(0, len(mesh.axis_names) - 1))
    run = slice(start, data.draw(st.integers(start + 1, len(mesh.axis_names))))
    again = mesh.flatten(mesh.axis_names[run], "flat").unflatten("flat", mesh.axis_sizes[run], mesh.axis_names[run])
    assert again == mesh
    assert hash(again) == hash(mesh)
    assert repr(again) == repr(mesh)


@given(chains())
def test_pickling_round_trips(chain):
    mesh = chain[0]
    loaded = pickle.loads(pickle.dumps(mesh))
    assert (loaded, hash(loaded), loaded.copies(), loaded.root) == (mesh, hash(mesh), mesh.copies(), mesh.root)


@given(chains(), chains())
def test_repr_tells_meshes_apart(first, second):
    assert (repr(first[0]) == repr(second[0])) == (first[0] == second[0])


@given(chains())
def test_axes_with_the_same_groups_have_the_same_partition(chain):
    mesh = chain[0]
    for name in mesh.axis_names:
        if mesh.shape[name] > 1:
            groups = sorted(mesh[name].copies())
            partition = partition_of(mesh[name], 1000)
            assert [partition.ranks(number) for number in range(len(groups))] == groups
            other = fmesh.make_mesh((len(groups), -1), ("copy", "x"), ranks=groups[1:] + groups[:1])
            assert partition_of(other["x"], 1000) == partition
