"""Who does what in a save. The leader makes a `SavePlan` of the offers, and each rank works out its `Duties` from that.

Nothing here reads data or calls other ranks, and no message grows as tensors times ranks.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._formats.native import manifest
from fmesh._formats.native.manifest import FileRecord
from fmesh._job.messages import digest, message
from fmesh._job.verdicts import Vote
from fmesh._mesh import rank_order
from fmesh._mesh.queries import holds, rank_in_copy
from fmesh._mesh.rank_order import RankOrder
from fmesh._outline import document
from fmesh._outline.document import Document
from fmesh._outline.nodes import ArrayForm, ArrayNode, Node, PerRankNode, ValueNode, leaf_nodes, walk
from fmesh._outline.scan import ArrayLeaf, PerRankLeaf
from fmesh._sharding.holders import shard_index
from fmesh._tree.traversal import Path
from fmesh._union import writers
from fmesh._union.copies import CopyGroup, Digests, Fingerprint, MismatchPolicy, has_copies
from fmesh._union.exchange import TreePart
from fmesh._union.union import MergedTree, Offer, OfferNumbers, UnionLeaf
from fmesh._union.writers import ArrayRole, Contribution, shard_identity

Metrics: TypeAlias = Sequence[tuple[str, float]]


@message
@attrs.frozen
class Held:
    """A run of consecutive leaves that the same ranks hold."""

    count: int
    rank_set: int
    """An index into `Instructions.rank_sets`."""


@message
@attrs.frozen
class Idle:
    """A run of leaves that need no work: the rank is outside their mesh, another rank's were kept, or they are tied."""

    count: int


@message
@attrs.frozen
class Assignment:
    """What the ranks of one offer do with its leaves, each of which is named by its index in the offer's outline."""

    runs: Sequence[Held | Idle]
    """Together the runs cover all the leaves, in order."""
    renamed: Sequence[tuple[int, str]] = ()
    tied: Sequence[int] = ()
    """Arrays that are compared but not written, because another name has their data."""
    on_several_meshes: Sequence[tuple[int, int]] = ()
    """Arrays that other holders have on another mesh, each with a number that is the same for all its holders."""


@message
@attrs.frozen
class Instructions:
    """The leader's assignments for all offers, which it sends once it has their union."""

    rank_sets: Sequence[RankOrder]
    assignments: Mapping[str, Assignment]
    """The key is the offer's digest. An offer is left out if a single rank made it and holds all its leaves alone."""


@message
@attrs.frozen
class Report:
    """What each rank tells the leader after writing."""

    file: FileRecord | None
    array_bytes: int
    """How many bytes of the manifest's arrays the rank wrote."""
    values: Mapping[str, Sequence[Any]]
    """The plain values of which the rank is the lowest holder, by the digest of their offer."""
    digests: Digests
    metrics: Metrics = ()
    milliseconds: int = 0
    sample_orders: Sequence[str] = ()
    bound_axes: Sequence[str] = ()


class SavePlan:
    """The leader's view of a save, from which it makes the Instructions and, after the writing, the manifest.

    Later saves of the same tree use it again, so it must keep nothing of any one save.
    """

    def __init__(self, offers: Mapping[str, Offer], savers: RankOrder, policy: MismatchPolicy) -> None:
        self._digests = list(offers)
        merged = MergedTree(list(offers.values()), savers, policy)
        self._union, self._ties, self._nodes = merged.union, merged.ties, merged.nodes
        self._array_bytes = merged.array_bytes
        self._awaited: dict[str, list[UnionLeaf]] = {}
        self.instructions = self._instruct()

    def _instruct(self) -> Instructions:
        sets: dict[OfferNumbers, int] = {}
        numbers: dict[UnionLeaf, int] = {}
        assignments = {}
        for number, key in enumerate(self._digests):
            if (assignment := self._assign(number, sets, numbers)) is not None:
                assignments[key] = assignment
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
        is_sole_holder = len(offer.ranks) == 1 and all(offers == (number,) for offers, _ in runs)
        if is_sole_holder and not (renamed or tied or on_several_meshes):
            return None
        numbered = [
            Held(count, sets.setdefault(offers, len(sets))) if offers else Idle(count) for offers, count in runs
        ]
        return Assignment(numbered, renamed, tied, on_several_meshes)

    def manifest(self, reports: Sequence[Vote[Report]], head: manifest.Head) -> bytes:
        """Returns the manifest. Raises unless every value has arrived and every array is written."""
        values: dict[UnionLeaf, Any] = {}
        for _, report in reports:
            for key, sent in report.values.items():
                values.update(zip(self._awaited[key], sent, strict=True))
        written = sum(len(ranks) * report.array_bytes for ranks, report in reports)
        if written != self._array_bytes:
            raise CheckpointError(
                f"the ranks wrote {written:,} bytes of arrays, but the tree has {self._array_bytes:,}. "
                "Nothing was replaced. Check that all ranks spell each key with the same type."
            )

        tree, rows = self._tree
        if lost := [leaf.path for leaf in rows if leaf not in values]:
            raise CheckpointError(f"no rank sent {name_path(lost[0])}. Nothing was replaced.", path=lost[0])
        files = {ranks[0]: report.file for ranks, report in reports if report.file is not None}
        return manifest.encode(head, files, document.with_values(tree, {rows[leaf]: values[leaf] for leaf in rows}))

    @functools.cached_property
    def _tree(self) -> tuple[Document, dict[UnionLeaf, int]]:
        """The manifest's tree without its plain values, and the row of each."""
        blanks: dict[Node, UnionLeaf] = {}

        def make_node(leaf: UnionLeaf) -> Node:
            if leaf in self._nodes:
                return self._nodes[leaf]
            blanks[blank := ValueNode(None, leaf.saved_by)] = leaf
            return blank

        root = self._union.outline(make_node)
        nodes = enumerate(node for _, node in walk(root)) if blanks else ()
        return document.encode(root), {blanks[node]: row for row, node in nodes if node in blanks}


class _Holders(NamedTuple):
    number: int
    """A number for this set of ranks, which is the same on all of them."""
    ranks: RankOrder


def _held_leaves(assignment: Assignment, rank_sets: Sequence[RankOrder]) -> Iterator[tuple[int, _Holders]]:
    start = 0
    for run in assignment.runs:
        if isinstance(run, Held):
            holders = _Holders(run.rank_set, rank_sets[run.rank_set])
            yield from zip(range(start, start + run.count), itertools.repeat(holders))
        start += run.count


class Duties(Contribution):
    """One rank's part of a save: what it contributes, given the leader's Instructions."""

    def __init__(
        self,
        parts: Sequence[TreePart],
        instructions: Instructions,
        rank: int,
        policy: MismatchPolicy,
        fingerprints: Mapping[ArrayNode, Fingerprint],
    ) -> None:
        super().__init__(rank, policy, fingerprints)
        self._values: dict[str, list[Any]] = {}
        self._array_bytes = 0
        for part in parts:
            if (assignment := instructions.assignments.get(part.digest)) is None:
                self._add_part(part, Assignment([Held(len(part.leaves), 0)]), [rank_order.listed([rank])])
            else:
                self._add_part(part, assignment, instructions.rank_sets)

    def report(self, file: FileRecord | None, digests: Digests) -> Report:
        return Report(file, self._array_bytes, self._values, digests)

    def _add_part(self, part: TreePart, assignment: Assignment, rank_sets: Sequence[RankOrder]) -> None:
        renamed, tied, numbers = dict(assignment.renamed), set(assignment.tied), dict(assignment.on_several_meshes)
        roles: dict[tuple[ArrayForm, int, int | None, bool], ArrayRole] = {}
        for index, holders in _held_leaves(assignment, rank_sets):
            leaf = part.leaves[index]
            must_agree = self.policy.must_agree(leaf.path)
            if isinstance(leaf, ArrayLeaf):
                form = leaf.node.form
                key = form, holders.number, numbers.get(index), must_agree
                role = roles.get(key)
                if role is None or form.nbytes >= writers.LARGE:  # Only a large array's role depends on its path.
                    role = roles[key] = self._role(form, leaf.path, holders, numbers.get(index))
                if role.writes and index not in tied:
                    self.add_array(renamed.get(index, leaf.node.name), form, leaf.data, leaf.path)
                    self._array_bytes += len(leaf.data) if isinstance(leaf.data, bytes) else leaf.data.nbytes
                for group in role.groups:
                    self.compare(group, leaf.path, leaf.node, leaf.data)
            elif isinstance(leaf, PerRankLeaf):
                self.add_per_rank(leaf, renamed.get(index, leaf.node.name), holders.ranks)
            else:
                if holders.ranks[0] == self.rank:
                    self._values.setdefault(part.digest, []).append(leaf.node.encoded)
                if must_agree and len(holders.ranks) > 1:
                    self.copies.add_value(CopyGroup(f"values {holders.number}"), leaf.path, leaf.node.encoded)

    def _role(self, form: ArrayForm, path: Path, holders: _Holders, leaf_number: int | None) -> ArrayRole:
        """An array has a `leaf_number` if its holders have it on different meshes."""
        rank, must_agree, sharding, groups = self.rank, self.policy.must_agree(path), form.sharding, []
        answers = writers.answers_for_array(rank, form, path, must_agree=must_agree)
        if must_agree and leaf_number is not None:
            groups.append(CopyGroup(digest([leaf_number, shard_index(sharding, rank) if sharding else 0])))
        elif must_agree and has_copies(sharding, len(holders.ranks)):
            groups.append(CopyGroup(digest([holders.number, shard_identity(sharding, rank)])))
        holder = writers.choose_holder(holders.ranks, form, path, must_agree=must_agree)
        if sharding is None:
            return ArrayRole(holder == rank, groups)
        mesh = sharding.mesh
        is_in_copy = holds(mesh, holder) and rank_in_copy(mesh, holder, 0) == rank_in_copy(mesh, rank, 0)
        return ArrayRole(answers and is_in_copy, groups)
