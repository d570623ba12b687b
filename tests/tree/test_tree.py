import collections
import dataclasses
import gc
import types
import typing

import attrs
import pytest
import torch

import fmesh
from fmesh import TreeError, tree


class Pair(typing.NamedTuple):
    left: object
    right: object


@dataclasses.dataclass(frozen=True, slots=True)
class Doubling:
    value: int
    twice: int = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "twice", 2 * self.value)


@attrs.frozen(cache_hash=True)
class Private:
    _hidden: object


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Mirror(collections.OrderedDict):
    def __init__(self, loss):
        super().__init__(loss=loss)
        self.loss = loss


CONTAINERS = [
    {},
    [],
    (),
    {"b": 1, 2: [3, (4, {})], (5, "c"): None, "a": []},
    collections.OrderedDict(z=1, a=2),
    collections.Counter({2: 1}),
    collections.defaultdict(list, a=[1]),
    collections.deque([1, 2], maxlen=3),
    Pair(1, Pair(2, 3)),
    Doubling(4),
    Private((1, 2)),
    AttrDict(a=1),
]


@pytest.mark.parametrize("value", CONTAINERS, ids=repr)
def test_nothing_is_lost(value):
    leaves, structure = tree.flatten(value)
    for rebuilt in (tree.unflatten(structure, leaves), tree.map(lambda leaf: leaf, value)):
        assert (type(rebuilt), rebuilt, repr(rebuilt)) == (type(value), value, repr(value))
    pairs = tree.leaves_with_path(value)
    assert [leaf for _, leaf in pairs] == leaves == [tree.get(value, path) for path, _ in pairs]
    assert {structure} == {tree.flatten(tree.map(str, value))[1]}


def test_attributes_follow_their_container():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert tree.map(torch.clone, state)._metadata == tree.set(state, ("bias",), 0)._metadata == state._metadata
    assert tree.map(str, AttrDict(a=1)).a == tree.map(str, Mirror(1)).loss == "1"
    original = Private(1)
    assert hash(original) != hash(tree.map(str, original)) == hash(Private("1"))


def test_what_counts_as_a_leaf():
    mesh = fmesh.make_mesh((2,), ("x",))
    leaves = [None, "ab", mesh, mesh.layout, fmesh.P("x"), fmesh.PerRank([1]), torch.Size([1, 2]), Doubling, {1}]
    assert tree.flatten(leaves)[0] == leaves
    pairs = tree.leaves_with_path({"a": (1, 2), "b": [3]}, is_leaf=lambda node: isinstance(node, tuple))
    assert pairs == [(("a",), (1, 2)), (("b", 0), 3)]


def test_map_over_several_trees():
    assert tree.map_with_path(lambda *args: args, {"a": [1]}, {"a": [{"x": 2}]}) == {"a": [(("a", 0), 1, {"x": 2})]}
    with pytest.raises(TreeError, match="at 'a' the (first|other) lacks 1"):
        tree.map(max, {"a": [1]}, {"a": [1, 2]})
    with pytest.raises(TreeError, match="at 'a' the first has a sequence"):
        tree.map(max, {"a": [1]}, {"a": {0: 1}})
    with pytest.raises(ZeroDivisionError, match="at 'a.1'"):
        tree.map(lambda x: 1 / x, {"a": [1, 0]})


def test_the_other_trees_may_be_prefixes_of_the_first():
    weights = {"body": [Pair(1, 2), {"w": 3}], "head": 4, "empty": ()}
    specs = {"head": fmesh.P("tp"), "empty": None, "body": [fmesh.P(), None]}
    assert tree.leaves(tree.map(lambda _, spec: spec, weights, specs)) == [fmesh.P(), fmesh.P(), None, fmesh.P("tp")]
    assert tree.map(pow, weights, 2) == {"body": [Pair(1, 4), {"w": 9}], "head": 16, "empty": ()}
    rows = tree.map_with_path(lambda *args: args, {"a": [1], "b": 2}, {"a": "text", "b": [3]}, None)
    assert rows == {"a": [(("a", 0), 1, "text", None)], "b": (("b",), 2, [3], None)}


def test_the_first_tree_may_be_a_prefix_as_in_jax():
    assert tree.map(lambda rate, part: [rate * x for x in part], {"a": 2}, {"a": (1, 3)}) == {"a": [2, 6]}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": 1}, "at the root the other lacks 'b'"),
        ({"a": 1, "c": 1}, "at the root the first lacks 'c', and the other lacks 'b'"),
        ({"a": [1], "b": 1}, "at 'a' the other lacks 1"),
        ({"a": Pair(1, 2), "b": 1}, "at 'a' the first has a sequence container"),
        ({"a": iter([1, 2]), "b": 1}, "at 'a' the first has a sequence container"),
        ({"a": {0: 1, 1: 2}.values(), "b": 1}, "at 'a' the first has a sequence container"),
        (types.MappingProxyType({"a": 1, "b": 1}), "at the root the first has a mapping container"),
    ],
)
def test_what_is_no_prefix_is_an_error(other, message):
    with pytest.raises(TreeError, match=message):
        tree.map(max, {"a": [1, 2], "b": 3}, other)


def test_get_and_set_leave_the_tree_alone():
    value = {"a": Pair([1, 2], 3), "counts": collections.Counter(), "lists": collections.defaultdict(list)}
    before = repr(value)
    assert tree.get(value, ("a", "left", -1)) == tree.get(value, ["a", 0, 1]) == 2
    assert tree.get(value, ("counts", 1), None) is tree.get(value, ("lists", 1), None) is None
    assert tree.set(value, ("a", "left", 0), "x")["a"] == Pair(["x", 2], 3)
    assert tree.set(value, ("new",), 1)["new"] == tree.set(value, (), 1) == 1
    assert repr(value) == before
    with pytest.raises(TreeError, match="Did you mean 'counts'"):
        tree.get(value, ("count",))
    with pytest.raises(TreeError, match="'a.right' is a leaf"):
        tree.set(value, ("a", "right", 0), 1)
    with pytest.raises(TypeError, match="tuple of keys"):
        tree.get(value, "a")


@pytest.mark.parametrize("value", [{"a.b": 1, "a": {"b": 2}}, {1: "x", "1": "y"}])
def test_dotted_names_that_collide_are_an_error(value):
    with pytest.raises(TreeError, match="would both be named"):
        tree.to_flat(value)


def test_unflatten_checks_its_arguments():
    leaves, structure = tree.flatten([1, 2])
    with pytest.raises(TreeError, match="has 2 leaves, but got 1"):
        tree.unflatten(structure, [1])
    with pytest.raises(TypeError, match="structure first"):
        tree.unflatten(leaves, structure)


@pytest.mark.parametrize(
    "walk", [tree.flatten, tree.leaves_with_path, tree.to_flat, lambda t: tree.map(id, t), fmesh.unbind]
)
def test_cycles_and_depth(walk):
    cyclic = {"a": []}
    cyclic["a"] += [cyclic, cyclic]
    with pytest.raises(TreeError, match="'a.0' leads back to the root: it is cyclic"):
        walk(cyclic)
    deep = 1
    for _ in range(100):
        deep = [deep]
    walk(deep)
    with pytest.raises(TreeError, match="100 levels"):
        walk([deep])


@pytest.mark.parametrize("enabled", [True, False])
def test_a_walk_leaves_the_collector_as_it_was(enabled):
    cyclic = []
    cyclic.append(cyclic)
    try:
        gc.enable() if enabled else gc.disable()
        with pytest.raises(fmesh.TreeError):
            fmesh.tree.leaves_with_path(cyclic)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_from_flat_undoes_to_flat():
    nested = {"layers": [{"w": 1}, {"w": {}, "b": None}], "by number": {"0": 1, "2": 2}}
    assert tree.from_flat(tree.to_flat(nested)) == nested | {"layers": [{"w": 1}, {"b": None}]}
    assert tree.from_flat({"b.1": {"0": 1}, "b.0": 3}) == {"b": [3, {"0": 1}]}
    assert tree.from_flat({}) == {} and tree.from_flat(tree.to_flat(5)) == 5
    like = collections.OrderedDict([("a.b", (0, 0)), (7, {}), (8, collections.deque([0]))])
    found = tree.from_flat({"8.0": 3, "a.b.0": 1, "a.b.1": 2}, like)
    assert found == {"a.b": (1, 2), 7: {}, 8: collections.deque([3])} and type(found) is collections.OrderedDict
    assert tree.leaves(found) == [1, 2, 3] and tree.leaves(found, lambda node: type(node) is tuple) == [(1, 2), 3]
    with pytest.raises(TreeError, match="only `like` has 'weight', and only the flat mapping has 'wieght'"):
        tree.from_flat({"wieght": 1}, {"weight": 0})
    for flat in ({"a": 1, "a.b": 2}, {"a.b": 2, "a": 1}):
        with pytest.raises(TreeError, match="both a leaf and"):
            tree.from_flat(flat)


def test_set_creates_what_is_missing_only_if_asked():
    start = {"a": (1,)}
    found = tree.set(tree.set(start, ("b", 1, "w"), 5, create=True), ("b", 0, 0), 6, create=True)
    assert found == {"a": (1,), "b": [[6], {"w": 5}]} and start == {"a": (1,)}
    assert tree.set(start, ("a", 1), 2, create=True) == {"a": (1, 2)}
    for path, create in (
        (("b", "w"), False),
        (("a", 1), False),
        (("a", 0, "w"), True),
        (("a", "w"), True),
        (("b", -1), True),
    ):
        with pytest.raises(TreeError, match="no path"):
            tree.set(start, path, 0, create=create)


def test_set_does_not_push_items_out_of_a_deque():
    with pytest.raises(TreeError, match="at most 2 items"):
        fmesh.tree.set({"a": collections.deque([1], 2)}, ("a", 2), 9, create=True)
    assert fmesh.tree.set(collections.deque([1], 2), (1,), 9, create=True) == collections.deque([1, 9])
