"""How torch's distributed checkpoint would lay out a saved tree: its items, and optimizers as in `get_state_dict`."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from fmesh._objects.optimizers import GROUP, NOT_OPTIONS, OTHER
from fmesh._outline import values
from fmesh._outline.nodes import DICT, LIST, ArrayNode, ContainerNode, Node, PerRankNode, ValueNode, ends
from fmesh._tree.traversal import Path

_ENTRY_KEYS = {"shape", "state", "options"}


def as_tensor_node(node: Node) -> ArrayNode | None:
    return node if isinstance(node, ArrayNode) and node.form.is_tensor else None


def _is_opened(node: Node) -> bool:
    """Returns whether torch looks inside: it opens every mapping, and a list that leads to a mapping or a tensor."""
    if not isinstance(node, ContainerNode):
        return False
    children = node.children.values()
    leads_on = (as_tensor_node(each) or isinstance(each, PerRankNode) or _is_opened(each) for each in children)
    return node.form.is_mapping or (node.form == LIST and any(leads_on))


def torch_items(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Yields what torch stores under a name each: tensors, and subtrees that it pickles whole."""
    if isinstance(node, ContainerNode) and _is_opened(node):
        for key, child in node.without_attributes().items():
            yield from torch_items(child, path + (key if node.form == LIST else str(key),))
    elif not isinstance(node, PerRankNode):
        yield path, node


def with_torch_optimizers(node: Node) -> Node:
    """Returns the outline with each optimizer as `state` and `param_groups`. The arrays stay the same nodes."""
    if not isinstance(node, ContainerNode):
        return node
    entries = {name: _children(child) for name, child in node.children.items() if name != OTHER}
    if entries and all(type(name) is str and _is_entry(entry) for name, entry in entries.items()):
        return _as_torch_optimizer(entries, _children(node.children.get(OTHER)))
    return attrs.evolve(node, children={key: with_torch_optimizers(child) for key, child in node.children.items()})


def _children(node: Node | None) -> Mapping[Any, Node]:
    return node.children if isinstance(node, ContainerNode) else {}


def _is_entry(entry: Mapping[Any, Node]) -> bool:
    """Returns whether this is what an optimizer saves for one parameter."""
    if entry.keys() - {GROUP} != _ENTRY_KEYS:
        return False
    # `optimizer_state` of earlier releases also listed parameters that the optimizer lacked, with None for options.
    shape, state, options = entry["shape"], entry["state"], entry["options"]
    has_options = isinstance(options, ContainerNode) or (isinstance(options, ValueNode) and options.encoded is None)
    return isinstance(shape, ValueNode) and isinstance(state, ContainerNode) and has_options


def _as_torch_optimizer(entries: Mapping[str, Mapping[Any, Node]], other: Mapping[Any, Node]) -> Node:
    members: dict[frozenset[str], list[str]] = {}
    for name, entry in entries.items():
        if isinstance(entry["options"], ContainerNode):
            members.setdefault(_group_of(entry), []).append(name)
    groups: dict[int, Node] = {}
    for number, names in enumerate(members.values()):
        options = _children(entries[names[0]]["options"])
        # torch asks for "param_names" if the optimizer was made from named parameters, and otherwise ignores it.
        groups[number] = ContainerNode(DICT, {**options, **dict.fromkeys(NOT_OPTIONS, ValueNode(values.encode(names)))})
    states = {name: entry["state"] for name, entry in entries.items() if _children(entry["state"])}
    state = ContainerNode(DICT, {**states, **_children(other.get("state"))})
    return ContainerNode(DICT, {**other, "state": state, "param_groups": ContainerNode(LIST, groups)})


def _group_of(entry: Mapping[Any, Node]) -> frozenset[str]:
    """Returns what the parameters of one group have in common. An option that is a tensor is tied between them."""
    leaves = [pair for key in ("options", GROUP) if key in entry for pair in ends(entry[key], (key,))]
    return frozenset(
        ascii((path, node.encoded if isinstance(node, ValueNode) else isinstance(node, ArrayNode) and node.name))
        for path, node in leaves
    )
