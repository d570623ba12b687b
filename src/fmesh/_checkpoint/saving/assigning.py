"""Rank 0 tells each offer who shares its leaves, and builds the manifest."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from fmesh._checkpoint.formats.native import manifest
from fmesh._checkpoint.saving.merging import MergedTree
from fmesh._checkpoint.saving.messages import Assignment, Held, Idle, Instructions, Report
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._job.verdicts import Vote
from fmesh._mesh.rank_order import RankOrder
from fmesh._state.mismatch import MismatchPolicy
from fmesh._state.outline import ArrayNode, Node, PerRankNode, ValueNode, leaf_nodes
from fmesh._state.union import Offer, OfferNumbers, UnionLeaf


class SavePlan:
    def __init__(self, offers: Mapping[str, Offer], savers: RankOrder, policy: MismatchPolicy) -> None:
        """`offers` are by digest."""
        self._digests = list(offers)
        merged = MergedTree(list(offers.values()), savers, policy)
        self._union, self._ties, self._nodes = merged.union, merged.ties, merged.nodes
        self._array_bytes = merged.array_bytes
        self._awaited: dict[str, list[UnionLeaf]] = {}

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
