"""Rank 0 merges the offers into one tree, and gives each array its name and its writer. Nothing here acts."""

from collections.abc import Sequence
from typing import Any

import attrs

from fmesh._checkpoint.saving.writer_choice import choose_holder, writing_rank
from fmesh._mesh import rank_order
from fmesh._mesh.rank_order import RankOrder
from fmesh._state.forms import ArrayForm, Form
from fmesh._state.mismatch import MismatchPolicy
from fmesh._state.names import Names
from fmesh._state.outline import ArrayNode, PerRankNode
from fmesh._state.union import Offer, Union, UnionLeaf
from fmesh._state.union_ties import find_ties


class MergedTree:
    def __init__(self, offers: Sequence[Offer], savers: RankOrder, policy: MismatchPolicy) -> None:
        self.union = Union(offers, savers, policy)
        self.ties = find_ties(self.union)
        self.nodes: dict[UnionLeaf, ArrayNode | PerRankNode] = {}
        """For each leaf that is no plain value."""
        self.array_bytes = 0
        names = Names()
        for leaf in self.union.leaves:
            offered = leaf.held[0].node
            if isinstance(offered, ArrayNode):
                self.nodes[leaf] = self._array_node(leaf, offered.form, names)
            elif isinstance(offered, PerRankNode):
                self.nodes[leaf] = self._per_rank_node(leaf, offered, names.take(leaf.usual_name))

    def _array_node(self, leaf: UnionLeaf, form: ArrayForm, names: Names) -> ArrayNode:
        union = self.union
        must_agree = union.policy.must_agree(leaf.path)
        if (tied_to := self.ties.get(leaf)) is not None and isinstance(first := self.nodes[tied_to], ArrayNode):
            name, writer, form = first.name, first.writer, attrs.evolve(form, sharding=first.form.sharding)
        else:
            holder = choose_holder(union.ranks(leaf.offers), form, leaf.path, must_agree=must_agree)
            if len(leaf.forms) > 1:
                theirs = next(node for offer, node in leaf.held if holder in union.ranks((offer,)))
                form = theirs.form if isinstance(theirs, ArrayNode) else form
            name, writer = names.take(leaf.usual_name), writing_rank(holder, form, leaf.path, must_agree=must_agree)
            self.array_bytes += form.nbytes
        in_parts = any(isinstance(node, ArrayNode) and node.in_parts for _, node in (tied_to or leaf).held)
        return ArrayNode(form, name, writer, leaf.saved_by, self._other_forms(leaf, form), in_parts)

    def _per_rank_node(self, leaf: UnionLeaf, offered: PerRankNode, name: str) -> PerRankNode:
        holders, over = self.union.ranks(leaf.offers), offered.form.over
        writers = holders if over is None else rank_order.listed(over.ranks(holders[0]))
        return PerRankNode(offered.form, name, writers, leaf.saved_by, self._other_forms(leaf, offered.form))

    def _other_forms(self, leaf: UnionLeaf, form: Form) -> Sequence[tuple[RankOrder, Any]]:
        if len(leaf.forms) == 1 and form in leaf.forms:
            return ()
        return [(self.union.ranks(tuple(offers)), other) for other, offers in leaf.forms.items() if other != form]
