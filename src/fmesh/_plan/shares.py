"""Divides what was saved of a `merged` among its objects, so that each is matched only against its own part."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fmesh._objects.members import Member, ModuleMember, shares_of
from fmesh._objects.optimizers import OTHER
from fmesh._outline.nodes import ATTRIBUTES, ContainerNode, Node


def mapped_children(node: Node) -> Mapping[Any, Node] | None:
    return node.children if isinstance(node, ContainerNode) and node.form.is_mapping else None


def _with_children(node: Node, children: dict[Any, Node]) -> Node:
    return attrs.evolve(node, children=children) if isinstance(node, ContainerNode) else node


def saved_shares(members: Sequence[Member], node: Node) -> list[Node]:
    if len(members) == 1 or (saved := mapped_children(node)) is None:
        return [node] * len(members)
    states = [member.state for member in members]
    shares = shares_of(node, states, mapped_children, _with_children, _heirs(members, saved))
    if (attributes := saved.get(ATTRIBUTES)) is None:
        return shares
    return [
        _with_children(share, {**(mapped_children(share) or {}), ATTRIBUTES: _attributes_for(member, attributes)})
        for member, share in zip(members, shares, strict=True)
    ]


def _heirs(members: Sequence[Member], saved: Mapping[Any, Node]) -> list[int]:
    """Numbers the members that must see the saved keys which none of them has.

    A member with fixed keys only reports those as left over, so one of each class is enough. One that lacks a key of
    its own gets them too, since its error suggests a name from among them.
    """
    firsts = {type(member): at for at, member in reversed(list(enumerate(members)))}

    def is_served(member: Member) -> bool:
        state = member.state
        return member.is_closed and isinstance(state, Mapping) and all(key in saved for key in state)

    return [at for at, each in enumerate(members) if OTHER in saved or firsts[type(each)] == at or not is_served(each)]


def _attributes_for(member: Member, attributes: Node) -> Node:
    """Of the versions of all submodules, which are an attribute of the state, a module gets only its own."""
    if not isinstance(member, ModuleMember) or not isinstance(attributes, ContainerNode):
        return attributes
    kept = dict(attributes.children)
    for name, own in vars(member.state).items():
        if name in kept and (saved := mapped_children(kept[name])) is not None:
            kept[name] = _with_children(kept[name], {key: saved[key] for key in own if key in saved})
    return _with_children(attributes, kept)
