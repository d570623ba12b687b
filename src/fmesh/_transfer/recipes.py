"""How a deferred tensor of one rank becomes known to all: as a *recipe*, which is its expression in JSON.

Before its tree is scanned, a rank puts a small dict in the place of each such tensor, with the recipe and the live
tensors that go into it. The union of the ranks' trees then finds the holders of those and compares their replicas, as
for any tensor. Every rank turns the dicts of the union back into one array each.
"""

import json
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, name_path, name_ranks
from fmesh._formats.lazy.deferred import (
    Deferred,
    Expression,
    Given,
    HeldLeaf,
    LiveLeaf,
    OpCall,
    all_within,
    deferred_in,
    depth_of,
    inputs_of,
    map_arguments,
)
from fmesh._formats.lazy.live import current_tensors, with_leaves
from fmesh._formats.lazy.moves import INDEXING, is_index
from fmesh._outline.nodes import AllRanks, ArrayForm, ArrayNode, ContainerNode, Node
from fmesh._tensors.dtypes import DTYPE_NAMES, TORCH_DTYPES
from fmesh._torch.dispatch import operation_on_tensors
from fmesh._tree.traversal import Path

_RECIPE = "@fmesh recipe "
"""How the key that holds a recipe begins. A key is sent once for each outline, but a plain value on every call."""
_TIE = "tie"
"""The key of an empty tensor that stands for the result, so that the union finds which results are tied."""
_CONSTANTS = torch.dtype | torch.layout | torch.memory_format


class _WrittenRecipe(NamedTuple):
    text: str
    inputs: Sequence[Expression]


_recipes: weakref.WeakKeyDictionary[Expression, _WrittenRecipe] = weakref.WeakKeyDictionary()


def _input_key(number: int) -> str:
    return f"input {number}"


def _recipe_of(root: OpCall) -> _WrittenRecipe:
    """A recipe lists its steps, each after its inputs. A step is the number of an input, an index or a call."""
    if root in _recipes:
        return _recipes[root]
    within = all_within([root])
    # A receiver must know an index's values to know what to pull, so those are written out.
    calls = [each for each in within if isinstance(each, OpCall)]
    indices = list({each: None for call in calls if call.op in INDEXING for each in inputs_of(call) if is_index(each)})
    inputs = [each for each in within if not isinstance(each, OpCall) and each not in indices]
    places = {each: place for place, each in enumerate([*inputs, *indices, *calls])}

    def encoded(value: object) -> object:
        if isinstance(value, Expression):
            return {"step": places[value]}
        if isinstance(value, _CONSTANTS):
            return {"constant": str(value).removeprefix("torch.")}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        return {"device": "cpu"} if isinstance(value, torch.device) else value

    steps: list[object] = list(range(len(inputs)))
    steps += [{"index": each.tensor.tolist(), "dtype": DTYPE_NAMES[each.meta.dtype]} for each in indices]
    for call in calls:
        arguments, meta = map_arguments(encoded, call.args, call.kwargs), call.meta
        result = call.output, DTYPE_NAMES.get(meta.dtype), meta.shape, meta.stride()
        steps.append([str(call.op), *arguments, DTYPE_NAMES[call.default_dtype], *result])

    def refuse(value: object) -> None:
        raise CheckpointError(f"the operations on a deferred tensor are sent as JSON, but one got {brief(value)}.")

    text = json.dumps(steps, separators=(",", ":"), sort_keys=True, default=refuse)
    return _recipes.setdefault(root, _WrittenRecipe(text, inputs))


def with_recipes(tree: object) -> object:
    """Returns a tree in which each tensor from `defer` has given way to its live tensor, or to a dict with its recipe.

    It runs the code of the deferred objects, so call it between collective calls.
    """
    roots = dict.fromkeys([each.expression for each in deferred_in(tree)])
    recipes = {root: _recipe_of(root) for root in roots if isinstance(root, OpCall)}
    inputs = [*roots, *[each for recipe in recipes.values() for each in recipe.inputs]]
    if not (live := current_tensors(dict.fromkeys(inputs), tree)):
        return tree
    ties = {root: torch.empty(0, device="cpu") for root in recipes}

    def replaced(path: Path, leaf: object) -> object:
        if not isinstance(leaf, Deferred):
            return leaf
        if (root := leaf.expression) in live:
            return live[root]
        if not (isinstance(root, OpCall) and all(isinstance(each, LiveLeaf | Given) for each in recipes[root].inputs)):
            raise CheckpointError(
                f"ranks send only what they hold, but {name_path(path)} comes from files, in a tree with tensors from "
                "fmesh.defer. Read what comes from files first, with fmesh.load or fmesh.restore.",
                path=path,
            )
        tensors = [each.tensor if isinstance(each, Given) else live[each] for each in recipes[root].inputs]
        keyed = {_input_key(number): tensor for number, tensor in enumerate(tensors)}
        return {_RECIPE + recipes[root].text: {}, _TIE: ties[root], **keyed}

    return with_leaves(tree, replaced)


def check_not_in_parts(node: ArrayNode, path: Path) -> None:
    if node.in_parts:
        raise CheckpointError(
            f"a tensor subclass that is stored in parts can only be moved as it is, with fmesh.reshard, but "
            f"{name_path(path)} is one. Convert it to a plain tensor first, or pass its parts.",
            path=path,
        )


class RecipeReader:
    """Reads the recipes in a union's outline. Equal steps of different recipes become one expression."""

    def __init__(self, numbers: Mapping[str, int]) -> None:
        """`numbers` has the number of each array of the union, by its name."""
        self._numbers = numbers
        self._made: dict[object, Expression] = {}
        self.expressions: dict[str, Expression] = {}
        """The expression of each array that a recipe makes, by that array's name."""

    def with_results(self, node: Node, path: Path = ()) -> Node:
        """Returns the outline with an unsharded array in the place of each dict that has a recipe."""
        if not isinstance(node, ContainerNode):
            return node
        texts = [key for key in node.children if type(key) is str and key.startswith(_RECIPE)]
        if not texts:
            children = {key: self.with_results(child, (*path, key)) for key, child in node.children.items()}
            return attrs.evolve(node, children=children)
        if len(texts) > 1:
            makers = [node.children[text].saved_by for text in texts[:2]]
            first, second = ([] if isinstance(each, AllRanks) else list(each.expand()) for each in makers)
            raise CheckpointError(
                f"ranks that pass one path must make it by the same operations, but {name_path(path)} is made in one "
                f"way on {name_ranks(first)} and in another on {name_ranks(second)}. A deferred tensor stands for the "
                "whole tensor, so what is done to it must not depend on the rank.",
                path=path,
                ranks=[*first, *second],
            )
        arrays = {key: child for key, child in node.children.items() if isinstance(child, ArrayNode)}
        tie, steps = arrays[_TIE], list[Expression]()
        for step in json.loads(texts[0].removeprefix(_RECIPE)):
            if type(step) is int:
                steps.append(self._input(arrays[_input_key(step)], path))
            elif type(step) is dict:
                index = torch.tensor(step["index"], dtype=TORCH_DTYPES[step["dtype"]], device="cpu")
                steps.append(self._made.setdefault(("index", repr(step)), Given(index.to("meta"), index)))
            else:
                steps.append(self._call(step, steps, path))
        result = self.expressions[tie.name] = steps[-1]
        form = ArrayForm("tensor", DTYPE_NAMES[result.meta.dtype], tuple(result.meta.shape))
        return ArrayNode(form, tie.name, tie.writer, node.saved_by)

    def _input(self, node: ArrayNode, path: Path) -> Expression:
        check_not_in_parts(node, (*path, "input"))
        if node.name not in self._made:
            meta = torch.empty(node.form.shape, dtype=node.form.read_as, device="meta")
            self._made[node.name] = HeldLeaf(meta, self._numbers[node.name])
        return self._made[node.name]

    def _call(self, step: Sequence[Any], earlier: Sequence[Expression], path: Path) -> Expression:
        name, args, kwargs, default_dtype, output, dtype, shape, stride = step
        inputs: list[Expression] = []

        def decoded(value: object) -> object:
            match value:
                case {"step": int(place)}:
                    inputs.append(earlier[place])
                    return earlier[place]
                case {"constant": str(constant)} if isinstance(found := vars(torch).get(constant), _CONSTANTS):
                    return found
                case {"complex": [real, imaginary]}:
                    return complex(real, imaginary)
                case {"device": _}:
                    return torch.device("cpu")
            return value

        args, kwargs = map_arguments(decoded, args, kwargs)
        described = map_arguments(lambda each: id(each) if isinstance(each, Expression) else [each], args, kwargs)
        if (key := (name, repr(described), default_dtype, output)) not in self._made:
            try:
                op, meta_dtype = operation_on_tensors(name), TORCH_DTYPES[dtype]
            except (AttributeError, KeyError):
                raise CheckpointError(
                    f"every rank must be able to make {name_path(path)}, but this one lacks {name} or its dtype. "
                    "Import the package that defines it on all ranks.",
                    path=path,
                ) from None
            meta = torch.empty_strided(shape, stride, dtype=meta_dtype, device="meta")
            depth = 1 + max(map(depth_of, inputs))
            self._made[key] = OpCall(meta, op, args, kwargs, output, TORCH_DTYPES[default_dtype], depth)
        return self._made[key]
