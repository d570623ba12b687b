"""Trees under `torch.compile(fullgraph=True)`. The oracle is the same function, run eagerly."""

import collections
import dataclasses
import typing
import warnings

import attrs
import pytest
import torch

import fmesh
from fmesh import P, tree
from fmesh._core.text import name_path
from fmesh._sharding.spec import written
from fmesh._tree.traversal import broadcast

from compiling import Compiled, forked
from harness import TORCH, put, start_fake

pytestmark = pytest.mark.slow


class Pair(typing.NamedTuple):
    a: object
    b: object


def as_dataclass(**options):
    return dataclasses.make_dataclass("Fields", ["a", "b"], **options)


def as_attrs(**options):
    return attrs.make_class("Fields", ["a", "b"], **options)


class Output(collections.OrderedDict):
    """Its first key is an attribute too, as in transformers' outputs."""

    def __init__(self, a, b):
        super().__init__(a=a, b=b)
        self.a = a


BUILDABLE = {
    "dict": lambda a, b: {"a": a, 2: b},
    "OrderedDict": lambda a, b: collections.OrderedDict(b=a, a=b),
    "list": lambda a, b: [a, b],
    "tuple": lambda a, b: (a, b),
    "NamedTuple": Pair,
    "dataclass": as_dataclass(),
    "frozen dataclass": as_dataclass(frozen=True),
    "frozen dataclass with slots": as_dataclass(frozen=True, slots=True),
    "attrs": as_attrs(),
    "attrs with slots": as_attrs(slots=True),
    "subclass of dict": Output,
}
MAKERS = BUILDABLE | {"frozen attrs": as_attrs(frozen=True), "attrs.frozen": as_attrs(frozen=True, slots=True)}
X, Y = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 5.0])


def walk_in_every_way(weights, specs):
    leaves, structure = tree.flatten(weights)
    return (
        tree.map(torch.neg, tree.map(torch.mul, weights, weights)),
        tree.map_with_path(lambda path, leaf: leaf + len(path), weights),
        tree.unflatten(structure, [leaf + number for number, leaf in enumerate(leaves)]),
        sum(tree.leaves(weights)),
        tree.map(lambda leaf, spec, x, n: leaf * x + len(spec.partitions) + n, weights, specs, X, 2),
        [(name_path(path), leaf + 1) for path, leaf in tree.leaves_with_path(weights)],
        [(path, leaf + 1, written(spec)) for path, leaf, spec in broadcast(specs, weights)],
    )


@pytest.mark.parametrize("name", MAKERS)
@forked
def test_arguments_and_trees_that_are_closed_over(name):
    make = MAKERS[name]
    weights, specs = make(X, make(Y, X + Y)), make(P("dp"), P(None, (2, "tp")))
    with warnings.catch_warnings(action="error", category=UserWarning):
        Compiled(walk_in_every_way).check(weights, specs)
        Compiled(lambda: walk_in_every_way(weights, specs)).check()


@pytest.mark.parametrize("name", BUILDABLE)
@forked
def test_trees_that_are_built_in_compiled_code(name):
    make = BUILDABLE[name]
    Compiled(lambda x, y: walk_in_every_way(make(x + 1, make(y, x * y)), make(P("dp"), P()))).check(X, Y)


@forked
def test_another_structure_or_spec_compiles_again_and_an_equal_one_does_not():
    compiled, first, second = Compiled(walk_in_every_way), as_dataclass(), as_dataclass()
    cases = [
        lambda: ({"a": X + 1, "b": Y}, P("dp")),
        lambda: ({"a": X + 1, "b": Y}, P("tp")),
        lambda: ({"a": X + 1, "b": Y}, P((2, "tp"))),
        lambda: ({"a": X + 1, "b": Y}, P((3, "tp"))),
        lambda: ({"a": X + 1, "b": Y}, {"b": P("tp"), "a": P()}),
        lambda: ({"b": X + 1, "a": Y}, P("dp")),
        lambda: ({"a": X + 1, "c": Y}, P("dp")),
        lambda: ({"a": X + 1, "b": Y, "c": X}, P("dp")),
        lambda: ({"a": X + 1, "b": [Y]}, P("dp")),
        lambda: ({"a": X + 1, "b": (Y,)}, P("dp")),
        lambda: (collections.OrderedDict(a=X + 1, b=Y), P("dp")),
        lambda: (collections.OrderedDict(b=X + 1, a=Y), P("dp")),
        lambda: ((X + 1, Y), P("dp")),
        lambda: (Pair(X + 1, Y), P("dp")),
        lambda: (first(X + 1, Y), P("dp")),
        lambda: (second(X + 1, Y), P("dp")),
    ]
    for case in cases:
        compiled.check(*case())
    count = compiled.count
    for case in cases:
        compiled.check(*case())
    assert compiled.count == count


@forked
def test_a_structure_goes_in_and_comes_out():
    make = MAKERS["attrs.frozen"]
    leaves, structure = Compiled(lambda weights: tree.flatten(tree.map(torch.neg, weights))).check(make(X, {"w": Y}))
    assert structure == tree.flatten(make(0, {"w": 0}))[1]
    compiled = Compiled(lambda structure, leaves: tree.unflatten(structure, [leaf + 1 for leaf in leaves]))
    for like in (make(0, {"w": 0}), make(0, {"v": 0}), [0, 0], Pair(0, [0])):
        compiled.check(tree.flatten(like)[1], leaves)


@forked
def test_leaves_of_other_kinds_and_is_leaf():
    def step(state):
        state = {**state, "made": [None, 1, "text", torch.float16, X.shape, P("dp"), X + 1]}
        moved = tree.map(lambda leaf: leaf + 1 if isinstance(leaf, torch.Tensor) else leaf, state)
        return moved, tree.leaves(moved, is_leaf=lambda node: isinstance(node, list))

    compiled = Compiled(step)
    for number in range(3):
        compiled.check({"w": torch.nn.Parameter(X), "step": number, "rate": 0.5, "act": torch.relu, "bias": None})


@forked
def test_a_state_dict_keeps_its_class_and_keys_but_not_its_metadata():
    state = torch.nn.BatchNorm1d(2).state_dict()
    doubled = Compiled(lambda state: tree.map(lambda leaf: leaf * 2, state)).check(state)
    assert not hasattr(doubled, "_metadata")
    torch.nn.BatchNorm1d(2).load_state_dict(doubled)


@forked
def test_attributes_that_are_no_fields_are_kept_or_absent_but_never_wrong():
    @dataclasses.dataclass
    class Scaled:
        weight: object
        scale = 1

    given, double = Scaled(X), Compiled(lambda given: tree.map(lambda leaf: leaf * 2, given))
    given.note = "kept"
    for given.scale in (2, 3):
        doubled = double.check(given)
        assert doubled.scale == given.scale
        assert getattr(doubled, "note", None) == ("kept" if TORCH >= (2, 13) else None)
    assert torch.equal(double.check(Output(X, Y)).a, X * 2)


@forked
def test_gradients_pass_through():
    make = MAKERS["frozen dataclass"]
    weights = make(X.clone().requires_grad_(), [Y.clone().requires_grad_()])
    loss = Compiled(lambda weights: sum(tree.leaves(tree.map(lambda w: (w * w).sum(), weights))), "aot_eager")
    loss.check(weights).backward()
    assert torch.equal(weights.a.grad, 2 * X) and torch.equal(weights.b[0].grad, 2 * Y)


@forked
def test_dtensors_with_a_tree_of_shardings():
    def step(weights, shardings):
        doubled = tree.map(lambda weight: weight * 2, weights)
        moved = tree.map(lambda weight, to: weight.redistribute(placements=to.placements), doubled, shardings)
        return tree.map(lambda weight: weight.to_local(), moved)

    start_fake(4, 3)
    mesh, make = fmesh.make_mesh((2, 2), ("dp", "tp")), MAKERS["attrs.frozen"]
    whole = put(torch.arange(16.0).reshape(4, 4), mesh, fmesh.Backend("cpu"))
    compiled = Compiled(step, "aot_eager")
    for specs in ([("dp",), (None, "tp")], [("tp", "dp"), ()]):
        first, second = (mesh.sharding(*spec) for spec in specs)
        compiled.check(make(whole, {"w": whole + 1}), make(first, {"w": second}))


@forked
def test_trees_that_do_not_match_are_an_error_that_says_where():
    def add(*trees):
        return tree.map(torch.add, *trees)

    with pytest.raises(torch._dynamo.exc.Unsupported, match="TreeError"):
        Compiled(add).compiled({"a": [X]}, {"a": [X, Y]})
    with pytest.raises(fmesh.TreeError, match="at 'a' the first lacks 1"):
        torch.compile(add, backend="eager")({"a": [X]}, {"a": [X, Y]})


@forked
def test_torch_cannot_trace_the_init_of_a_frozen_attrs_class():
    """Once this fails, fmesh's values need no `__init__` of their own, and the manual can drop that limit."""
    make = MAKERS["attrs.frozen"]
    with pytest.raises(torch._dynamo.exc.Unsupported):
        Compiled(lambda x: make(x + 1, x)).compiled(X)
