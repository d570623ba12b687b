"""Brings a saved optimizer into the layout with one entry for each parameter, whichever layout it was saved in."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fmesh._objects.optimizers import NOT_OPTIONS, OTHER
from fmesh._outline import values
from fmesh._outline.nodes import (
    DICT,
    ArrayNode,
    ContainerNode,
    Node,
    Outline,
    PickleNode,
    ValueNode,
    Words,
    describe,
    leaf_nodes,
)
from fmesh._sharding.boxes import Shape


def opened(outline: Outline, node: Node) -> Node:
    return outline.unpickled(node) if isinstance(node, PickleNode) else node


def children_of(outline: Outline, node: Node | None) -> dict[Any, Node]:
    found = None if node is None else opened(outline, node)
    return found.without_attributes() if isinstance(found, ContainerNode) else {}


def value_of(outline: Outline, node: Node | None) -> Any:
    found = None if node is None else opened(outline, node)
    return values.decode(found.encoded) if isinstance(found, ValueNode) else None


def _entry(state: Node | None, options: Mapping[Any, Node]) -> Node:
    kept = ContainerNode(DICT, {key: node for key, node in options.items() if key not in NOT_OPTIONS})
    return ContainerNode(DICT, {"state": state or ContainerNode(DICT, {}), "options": kept})


def by_parameter(outline: Outline, node: Node, groups: Sequence[Mapping[str, Shape]]) -> ContainerNode:
    """Raises ValueError for a misfit. `groups` name the live parameters, for a state that only numbers them."""
    children = children_of(outline, node)
    entries = [child for key, child in children.items() if key != OTHER]
    if isinstance(node, ContainerNode) and node.form.is_mapping:
        if all(isinstance(entry, ContainerNode) and "shape" in entry.children for entry in entries):
            return node
        if "param_groups" in children:
            return _from_packed(outline, children, groups)
        if any(str(key).startswith("param_groups.") for key in children):
            return _from_flat(children, outline.words)
    raise ValueError(
        f"it has an optimizer there, but {outline.words.source} has {describe(node)}, which is no optimizer's state"
    )


def _check_order(states: Sequence[Node | None], live: Mapping[str, Shape], words: Words) -> None:
    """Refuses states that were saved by position if their shapes show that the parameters have a new order."""
    saved: dict[str, Shape] = {}
    for name, state in zip(live, states, strict=True):
        arrays = [each for each in (leaf_nodes(state) if state else ()) if isinstance(each, ArrayNode)]
        if len(shapes := {each.form.shape for each in arrays} - {()}) == 1:
            saved[name] = shapes.pop()
    # Some optimizers keep state in shapes of their own, so only the very shapes of the parameters count.
    is_permuted = sorted(saved.values()) == sorted(live[name] for name in saved)
    if is_permuted and (moved := next((name for name in saved if saved[name] != live[name]), None)):
        raise ValueError(
            f"its state was {words.saved} by position, but {moved!r} of shape {live[moved]} would get state of shape "
            f"{saved[moved]}. Give the optimizer its parameters in the order that they had"
        )


def _from_packed(outline: Outline, children: dict[Any, Node], live: Sequence[Mapping[str, Shape]]) -> ContainerNode:
    """Reads the layout of `Optimizer.state_dict`, and of torch's `get_optimizer_state_dict`, which has names."""
    all_states = children.pop("state", ContainerNode(DICT, {}))
    states = children_of(outline, all_states)
    groups = [children_of(outline, group) for group in children_of(outline, children.pop("param_groups")).values()]
    members = [value_of(outline, group.get("params")) or [] for group in groups]
    names = [value_of(outline, group.get("param_names")) or keys for group, keys in zip(groups, members, strict=True)]
    if any(type(name) is not str for each in names for name in each):
        if list(map(len, members)) != list(map(len, live)):
            raise ValueError(
                f"its state was {outline.words.saved} by position, for groups of {list(map(len, members))} parameters, "
                f"but it has groups of {list(map(len, live))}"
            )
        shapes = {name: shape for group in live for name, shape in group.items()}
        _check_order([states.get(key) for keys in members for key in keys], shapes, outline.words)
        names = [list(each) for each in live]
    entries: dict[Any, Node] = {}
    for group, keys, group_names in zip(groups, members, names, strict=True):
        for key, name in zip(keys, group_names, strict=True):
            state = states.pop(key, None)
            if isinstance(state, ContainerNode):  # A rank that had no state for it had an empty one, in effect.
                state = attrs.evolve(state, saved_by=all_states.saved_by)
            entries[name] = _entry(state, group)
    # Of the groups of pipeline stages, torch's format keeps only one stage's list of names.
    for name in [key for key, state in states.items() if type(key) is str and isinstance(state, ContainerNode)]:
        if len(groups) == 1:
            entries[name] = _entry(states.pop(name), groups[0])
    if states or children:
        entries[OTHER] = ContainerNode(DICT, children | ({"state": ContainerNode(DICT, states)} if states else {}))
    return ContainerNode(DICT, entries)


def _from_flat(children: Mapping[Any, Node], words: Words) -> ContainerNode:
    """Reads torch's `flatten_optimizer_state_dict`: "param_groups.<name>.<option>" and "state.<name>.<key>"."""
    options: dict[str, dict[str, Node]] = {}
    for key, node in children.items():
        if key.startswith("param_groups."):
            name, _, option = key.removeprefix("param_groups.").rpartition(".")
            options.setdefault(name, {})[option] = node
    states: dict[str, dict[str, Any]] = {name: {} for name in options}
    for key, node in children.items():
        if not key.startswith("param_groups."):
            parts = key.removeprefix("state.").split(".")
            cut = next((at for at in range(len(parts) - 1, 0, -1) if ".".join(parts[:at]) in states), None)
            if cut is None:
                raise ValueError(f"{words.source} has {key!r} there, which belongs to no parameter")
            level = states[".".join(parts[:cut])]
            for part in parts[cut:-1]:
                level = level.setdefault(part, {})
            level[parts[-1]] = node
    return ContainerNode(DICT, {name: _entry(_nested(states[name]), options[name]) for name in options})


def _nested(tree: Any) -> Node:
    return ContainerNode(DICT, {key: _nested(each) for key, each in tree.items()}) if isinstance(tree, dict) else tree
