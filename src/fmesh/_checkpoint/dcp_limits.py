"""Refuses, by path, what would not come back from torch's distributed checkpoint."""

from collections.abc import Iterator
from typing import Any

from fmesh._checkpoint.dcp_layout import torch_items
from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, dotted, name_path, some
from fmesh._outline import values
from fmesh._outline.nodes import (
    ATTRIBUTES,
    ArrayNode,
    ContainerNode,
    Node,
    PerRankNode,
    ValueNode,
    describe,
    leaf_nodes,
    walk,
)
from fmesh._tree.traversal import Path

_NEEDS_A_CLASS = {
    "mesh": "a mesh, which only fmesh can load",
    "bound_mesh": "a mesh, which only fmesh can load",
    "spec": "a P, which only fmesh can load",
    "sharding": "a NamedSharding, which only fmesh can load",
    "enum": "an enum, whose class would be lost",
    "subclass": "a subclass of str or int, whose class would be lost",
}
"""The tags of the plain values that a pickle could hold only by naming a class of fmesh's or of the user's."""


def check_nothing_is_lost(root: Node) -> None:
    if not (isinstance(root, ContainerNode) and root.form.is_mapping):
        raise CheckpointError(
            f"torch's format holds a dict, but this tree is {describe(root)}. Give it a key, by copying "
            "{'key': fmesh.load(source, lazy=True)}.",
            path=(),
        )
    losses = [(path, loss) for path, node in walk(root) for loss in _losses_at(node)]
    losses += _losses_of_items(root)
    if losses:
        found = some([f"{name_path(path)} {loss}" for path, loss in losses], 8, "; ")
        raise CheckpointError(
            f"a copy must lose nothing, but torch's format cannot hold all of this tree: {found}. Delete or replace "
            "each in the tree from fmesh.load(source, lazy=True), and copy that tree.",
            path=losses[0][0],
        )


def _losses_at(node: Node) -> Iterator[str]:
    if isinstance(node, PerRankNode):
        yield "has a value for each rank, and torch keeps one for all"
    elif isinstance(node, ArrayNode) and node.in_parts:
        yield "is a tensor subclass that is stored in parts"
    elif isinstance(node, ValueNode):
        yield from (f"holds {what}" for tag, what in _NEEDS_A_CLASS.items() if any(values.tagged(node.encoded, tag)))
    elif isinstance(node, ContainerNode):
        if node.form.kind == "namedtuple":
            yield "is a namedtuple, whose class would be lost"
        # torch turns an int key into text when it loads, just as when it saves, so it finds the value again.
        if odd := [key for key in node.without_attributes() if type(key) not in (str, int)]:
            yield f"has the key {brief(odd[0])}, which is neither a str nor an int"
        if names := _own_attributes(node):
            yield f"has the attributes {some(names)}"


def _own_attributes(node: ContainerNode) -> list[Any]:
    """A module that loads has the `_metadata` of its own state dict, so that one is no loss."""
    attributes = node.children.get(ATTRIBUTES)
    return (
        [name for name in attributes.children if name != "_metadata"] if isinstance(attributes, ContainerNode) else []
    )


def _losses_of_items(root: Node) -> Iterator[tuple[Path, str]]:
    names: set[str] = set()
    for path, node in torch_items(root):
        if dotted(path) in names:
            yield path, "would be the name of two leaves"
        names.add(dotted(path))
        inside = leaf_nodes(node) if isinstance(node, ContainerNode) else []
        if any(isinstance(each, ArrayNode) and each.form.sharding is not None for each in inside):
            yield path, "has a sharded tensor in a tuple or a deque, which torch would load unsharded"
