"""Which leaves of a union are one array.

Leaves are tied if some offer ties them and none that has both keeps them apart. One offer's word is not enough: on one
rank alone, empty shards may only look tied.
"""

import attrs

from fmesh._state.outline import ArrayNode, leaf_nodes
from fmesh._state.union import Union, UnionLeaf


@attrs.define(eq=False)
class _Tie:
    leaves: list[UnionLeaf]
    names: dict[int, str]
    """What each offer calls the one array behind these leaves."""

    @classmethod
    def of(cls, leaf: UnionLeaf) -> "_Tie":
        return cls([leaf], {offer: node.name for offer, node in leaf.held if isinstance(node, ArrayNode)})

    def can_join(self, other: "_Tie", union: Union) -> bool:
        if any(self.names.get(offer, name) != name for offer, name in other.names.items()):
            return False
        # A rank that has them in two offers keeps them apart too.
        ours, theirs = (tuple(sorted(a.names.keys() - b.names.keys())) for a, b in ((self, other), (other, self)))
        if ours and theirs and not set(union.ranks(ours).expand()).isdisjoint(union.ranks(theirs).expand()):
            return False
        # Where ranks may differ, each leaf is its lowest holder's, so only that rank's ties mean equal values.
        must_agree = all(union.policy.must_agree(leaf.path) for leaf in (*self.leaves, *other.leaves))
        return must_agree or min(self.names) == min(other.names)


def find_ties(union: Union) -> dict[UnionLeaf, UnionLeaf]:
    """For each leaf that is tied to an earlier one, the earliest."""
    ties: dict[UnionLeaf, _Tie] = {}
    for offer in union.offers:
        firsts: dict[str, UnionLeaf] = {}
        for node in leaf_nodes(offer.root):
            if type(node) is not ArrayNode or (leaf := union.leaf_of.get(node)) is None:
                continue
            if (first := firsts.setdefault(node.name, leaf)) is leaf:
                continue
            kept, added = (ties.get(each) or _Tie.of(each) for each in (first, leaf))
            if kept is not added and kept.can_join(added, union):
                kept.leaves += added.leaves
                kept.names |= added.names
                ties.update(dict.fromkeys([first, *added.leaves], kept))
    earliest: dict[_Tie, UnionLeaf] = {}
    found = {leaf: earliest.setdefault(ties[leaf], leaf) for leaf in union.leaves if leaf in ties}
    return {leaf: first for leaf, first in found.items() if first is not leaf}
