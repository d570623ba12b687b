"""Rank 0 names the union's arrays, tells each offer who shares its leaves, and builds the manifest."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fmesh._checkpoint.formats.native import manifest
from fmesh._checkpoint.saving.messages import Assignment, Held, Idle, Instructions, Report
from fmesh._checkpoint.saving.writer_choice import choose_holder, writing_rank
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._job.verdicts import Vote
from fmesh._mesh import rank_order
from fmesh._mesh.rank_order import RankOrder
from fmesh._state.forms import ArrayForm, Form
from fmesh._state.mismatch import MismatchPolicy
from fmesh._state.names import Names
from fmesh._state.outline import ArrayNode, Node, PerRankNode, ValueNode, leaf_nodes
from fmesh._state.union import Offer, OfferNumbers, Union, UnionLeaf
from fmesh._state.union_ties import find_ties


class SavePlan:
    def __init__(self, offers: Mapping[str, Offer], savers: RankOrder, policy: MismatchPolicy) -> None:
        """`offers` are by digest."""
        self._digests = list(offers)
        self._union = Union(list(offers.values()), savers, policy)
        self._ties = find_ties(self._union)
        self._nodes: dict[UnionLeaf, ArrayNode | PerRankNode] = {}
        self._array_bytes = 0
        self._awaited: dict[str, list[UnionLeaf]] = {}
        names = Names()
        for leaf in self._union.leaves:
            offered = leaf.held[0].node
            if isinstance(offered, ArrayNode):
                self._nodes[leaf] = self._array_node(leaf, offered.form, names)
            elif isinstance(offered, PerRankNode):
                self._nodes[leaf] = self._per_rank_node(leaf, offered, names.take(leaf.usual_name))

    def _array_node(self, leaf: UnionLeaf, form: ArrayForm, names: Names) -> ArrayNode:
        union = self._union
        must_agree = union.policy.must_agree(leaf.path)
        if (tied_to := self._ties.get(leaf)) is not None and isinstance(first := self._nodes[tied_to], ArrayNode):
            name, writer, form = first.name, first.writer, attrs.evolve(form, sharding=first.form.sharding)
        else:
            holder = choose_holder(union.ranks(leaf.offers), form, leaf.path, must_agree=must_agree)
            if len(leaf.forms) > 1:
                theirs = next(node for offer, node in leaf.held if holder in union.ranks((offer,)))
                form = theirs.form if isinstance(theirs, ArrayNode) else form
            name, writer = names.take(leaf.usual_name), writing_rank(holder, form, leaf.path, must_agree=must_agree)
            self._array_bytes += form.nbytes
        in_parts = any(isinstance(node, ArrayNode) and node.in_parts for _, node in (tied_to or leaf).held)
        return ArrayNode(form, name, writer, leaf.saved_by, self._other_forms(leaf, form), in_parts)

    def _per_rank_node(self, leaf: UnionLeaf, offered: PerRankNode, name: str) -> PerRankNode:
        holders, over = self._union.ranks(leaf.offers), offered.form.over
        writers = holders if over is None else rank_order.listed(over.ranks(holders[0]))
        return PerRankNode(offered.form, name, writers, leaf.saved_by, self._other_forms(leaf, offered.form))

    def _other_forms(self, leaf: UnionLeaf, form: Form) -> Sequence[tuple[RankOrder, Any]]:
        if len(leaf.forms) == 1 and form in leaf.forms:
            return ()
        return [(self._union.ranks(tuple(offers)), other) for other, offers in leaf.forms.items() if other != form]

    def instructions(self) -> Instructions:
        sets: dict[OfferNumbers, int] = {}
        numbers: dict[UnionLeaf, int] = {}
        assignments = {}
        for number, digest in enumerate(self._digests):
            if (assignment := self._assign(number, sets, numbers)) is not None:
                assignments[digest] = assignment
        return Instructions(list(map(self._union.ranks, sets)), assignments)

    def _assign(self, number: int, sets: dict[OfferNumbers, int], numbers: dict[UnionLeaf, int]) -> Assignment | None:
        offer, awaited = self._union.offers[number], []
        holders: list[OfferNumbers] = []
        renamed, tied, on_several_meshes = [], [], []
        for index, node in enumerate(leaf_nodes(offer.root)):
            leaf = self._union.leaf_of.get(node)
            tied_to = None if leaf is None else self._ties.get(leaf)
            if leaf is None or (tied_to is not None and tied_to.offers == leaf.offers):
                holders.append(())
                continue
            holders.append(leaf.offers)
            if tied_to is not None:
                tied.append(index)
            elif isinstance(node, ArrayNode | PerRankNode):
                if node.name != self._nodes[leaf].name:
                    renamed.append((index, self._nodes[leaf].name))
            elif leaf.offers[0] == number:
                awaited.append(leaf)
            if len(leaf.forms) > 1:
                on_several_meshes.append((index, numbers.setdefault(leaf, len(numbers))))
        self._awaited[self._digests[number]] = awaited
        runs = [(offers, len(list(run))) for offers, run in itertools.groupby(holders)]
        if (
            len(offer.ranks) == 1
            and not (renamed or tied or on_several_meshes)
            and all(r[0] == (number,) for r in runs)
        ):
            return None
        numbered = [
            Held(count, sets.setdefault(offers, len(sets))) if offers else Idle(count) for offers, count in runs
        ]
        return Assignment(numbered, renamed, tied, on_several_meshes)

    def manifest(self, reports: Sequence[Vote[Report]], head: manifest.Head) -> bytes:
        """Refuses unless every value has arrived and every array is written, so that no commit has a hole."""
        values: dict[UnionLeaf, Any] = {}
        for _, report in reports:
            for digest, sent in report.values.items():
                values.update(zip(self._awaited[digest], sent, strict=True))
        written = sum(len(ranks) * report.array_bytes for ranks, report in reports)
        if written != self._array_bytes:
            raise CheckpointError(
                f"the ranks wrote {written:,} bytes of arrays, but the tree has {self._array_bytes:,}. "
                "Nothing was replaced. Check that all ranks spell each key with the same type."
            )

        def make_node(leaf: UnionLeaf) -> Node:
            if leaf in self._nodes:
                return self._nodes[leaf]
            if leaf not in values:
                raise CheckpointError(f"no rank sent {name_path(leaf.path)}. Nothing was replaced.", path=leaf.path)
            return ValueNode(values[leaf], leaf.saved_by)

        files = {ranks[0]: report.file for ranks, report in reports if report.file is not None}
        return manifest.encode(head, files, self._union.outline(make_node))
