"""What the ranks tell each other during a save, in the order in which it is sent.

No message grows as tensors times ranks. Outlines go by digest, and each distinct one is sent once.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._formats.native import manifest
from fmesh._formats.native.data_file import Item
from fmesh._formats.native.manifest import FileRecord
from fmesh._job.messages import digest, message
from fmesh._job.verdicts import Vote
from fmesh._mesh import rank_order
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import flat_index, holds, rank_in_copy
from fmesh._mesh.rank_order import RankOrder
from fmesh._outline import document, values
from fmesh._outline.nodes import (
    ArrayForm,
    ArrayNode,
    Node,
    PerRankNode,
    SavedParts,
    ValueNode,
    leaf_nodes,
    map_leaf_nodes,
)
from fmesh._outline.scan import ArrayLeaf, PerRankLeaf
from fmesh._sharding.holders import same_replica, shard_index
from fmesh._sharding.spec import NamedSharding, written
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._tensors.memory import Data
from fmesh._tensors.subclasses import Parts
from fmesh._tree.traversal import Path
from fmesh._union import writers
from fmesh._union.copies import Copies, Digests, Fingerprint, Group, MismatchPolicy, has_copies
from fmesh._union.exchange import TreePart
from fmesh._union.union import MergedTree, Offer, OfferNumbers, UnionLeaf

Metrics: TypeAlias = Sequence[tuple[str, float]]
"""Names and numbers."""


@message
@attrs.frozen
class SaveOptions:
    overwrite: bool
    on_mismatch: str
    """The policy, in words."""
    step: int | None = None
    rewind: bool = False

    def __str__(self) -> str:
        own = f"overwrite={self.overwrite}" if self.step is None else f"step {self.step}, rewind={self.rewind}"
        return f"{own}, on_mismatch={self.on_mismatch!r}"


@message
@attrs.frozen
class Held:
    """So many leaves in a row, which the same ranks hold."""

    count: int
    rank_set: int
    """A place in the Instructions' `rank_sets`."""


@message
@attrs.frozen
class Idle:
    """So many leaves in a row with nothing to do: they lie outside the mesh, lost to another rank's, or are tied."""

    count: int


@message
@attrs.frozen
class Assignment:
    """For the ranks of one offer. Leaves go by their place in its outline."""

    runs: Sequence[Held | Idle]
    """They cover the leaves in order."""
    renamed: Sequence[tuple[int, str]] = ()
    tied: Sequence[int] = ()
    """Arrays that are compared but not written, because another name has their data."""
    on_several_meshes: Sequence[tuple[int, int]] = ()
    """Arrays that other holders have on another mesh, each with a number that is the same for all its holders."""


@message
@attrs.frozen
class Instructions:
    """From rank 0, once it has the union."""

    rank_sets: Sequence[RankOrder]
    assignments: Mapping[str, Assignment]
    """By digest. One rank's offer that shares nothing with another is left out: it holds all its leaves alone."""


@message
@attrs.frozen
class Go:
    location: str
    generation: str
    instructions: Instructions
    replacing: Sequence[str]
    """Files of the checkpoint that is overwritten. The new data files are no more open than these."""


@message
@attrs.frozen
class Report:
    """From each rank, after writing."""

    file: FileRecord | None
    array_bytes: int
    """What it wrote of the manifest's arrays."""
    values: Mapping[str, Sequence[Any]]
    """For each of its offers, the plain values that it is the lowest holder of."""
    digests: Digests
    metrics: Metrics = ()
    milliseconds: int = 0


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
            for key, sent in report.values.items():
                values.update(zip(self._awaited[key], sent, strict=True))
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


class _Holders(NamedTuple):
    number: int
    """The same on all of them."""
    ranks: RankOrder


class _Role(NamedTuple):
    writes: bool
    groups: Sequence[Group]


def _shard(sharding: NamedSharding | None, rank: int) -> list[Any]:
    """Equal on ranks that hold the same shard of the same sharding."""
    return [] if sharding is None else [sharding.mesh, written(sharding.spec), shard_index(sharding, rank)]


def _held_leaves(assignment: Assignment, rank_sets: Sequence[RankOrder]) -> Iterator[tuple[int, _Holders]]:
    start = 0
    for run in assignment.runs:
        if isinstance(run, Held):
            holders = _Holders(run.rank_set, rank_sets[run.rank_set])
            yield from zip(range(start, start + run.count), itertools.repeat(holders))
        start += run.count


class Duties:
    def __init__(
        self,
        parts: Sequence[TreePart],
        instructions: Instructions,
        rank: int,
        policy: MismatchPolicy,
        fingerprints: Mapping[ArrayNode, Fingerprint],
    ) -> None:
        """`fingerprints` are those that a snapshot has taken already."""
        self._rank, self._policy, self._fingerprints = rank, policy, fingerprints
        self.items: list[Item] = []
        self.per_rank: dict[str, Node] = {}
        """The outline of this rank's value, for each PerRank that it writes, and the list of a tensor's parts."""
        self.copies = Copies()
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
        roles: dict[tuple[ArrayForm, int, int | None, bool], _Role] = {}
        for index, holders in _held_leaves(assignment, rank_sets):
            leaf = part.leaves[index]
            must_agree = self._policy.must_agree(leaf.path)
            if isinstance(leaf, ArrayLeaf):
                form = leaf.node.form
                key = form, holders.number, numbers.get(index), must_agree
                role = roles.get(key)
                if role is None or form.nbytes >= writers.LARGE:  # Only a large array's role depends on its path.
                    role = roles[key] = self._role(form, leaf.path, holders, numbers.get(index))
                if role.writes and index not in tied:
                    self._write(renamed.get(index, leaf.node.name), form, leaf.data)
                    self._array_bytes += len(leaf.data) if isinstance(leaf.data, bytes) else leaf.data.nbytes
                for group in role.groups:
                    self.copies.add_array(group, leaf.path, self._fingerprints.get(leaf.node, leaf.data))
            elif isinstance(leaf, PerRankLeaf):
                self._add_per_rank(leaf, renamed.get(index, leaf.node.name), holders.ranks)
            else:
                if holders.ranks[0] == self._rank:
                    self._values.setdefault(part.digest, []).append(leaf.node.encoded)
                if must_agree and len(holders.ranks) > 1:
                    self.copies.add_value(Group(f"values {holders.number}"), leaf.path, leaf.node.encoded)

    def _write(self, name: str, form: ArrayForm, data: Data | Parts) -> None:
        if not isinstance(data, Parts):
            self.items.append(Item(name, form.element, data))
            return
        arrays = {}
        for part, tensor in data.tensors.items():
            part_form = ArrayForm("tensor", DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))
            arrays[part] = ArrayNode(part_form, f"@{name}/{part}", self._rank)
            self.items.append(Item(arrays[part].name, part_form.element, tensor))
        self.per_rank[name] = SavedParts(values.encode(data.recipe), arrays).as_node()

    def _role(self, form: ArrayForm, path: Path, holders: _Holders, leaf_number: int | None) -> _Role:
        """An array has a `leaf_number` if its holders have it on different meshes."""
        rank, must_agree, sharding, groups = self._rank, self._policy.must_agree(path), form.sharding, []
        answers = writers.answers_for_array(rank, form, path, must_agree=must_agree)
        if must_agree and leaf_number is not None:
            groups.append(Group(digest([leaf_number, shard_index(sharding, rank) if sharding else 0])))
        elif must_agree and has_copies(sharding, len(holders.ranks)):
            groups.append(Group(digest([holders.number, _shard(sharding, rank)])))
        holder = writers.choose_holder(holders.ranks, form, path, must_agree=must_agree)
        if sharding is None:
            return _Role(holder == rank, groups)
        mesh = sharding.mesh
        is_in_copy = holds(mesh, holder) and rank_in_copy(mesh, holder, 0) == rank_in_copy(mesh, rank, 0)
        return _Role(answers and is_in_copy, groups)

    def _add_per_rank(self, leaf: PerRankLeaf, name: str, holders: RankOrder) -> None:
        """Rank 0 does not see inside a PerRank, so the ranks name its arrays, and check them, among themselves.

        Ranks at one `place` in different copies of the PerRank's mesh are *twins*, and must have equal values.
        """
        over, rank = leaf.node.form.over, self._rank
        writers = [rank] if over is None else over.ranks(holders[0])
        twins = len(holders) // over.size if over is not None and self._policy.must_agree(leaf.path) else 1
        place = [name, over and flat_index(over, rank)]
        arrays = [each for each in leaf.inner.leaves if isinstance(each, ArrayLeaf)]
        # Other ranks' shards are found by name, so a name must not depend on the order of the keys.
        paths = dict(sorted((each.node.name, repr(each.path)) for each in arrays))
        roles: dict[NamedSharding | None, _Role] = {}
        names: dict[ArrayNode, str] = {}
        done: set[str] = set()
        for path, node, data, _ in arrays:
            form, sharding = node.form, node.form.sharding
            if sharding not in roles:
                roles[sharding] = self._inner_role(sharding, name, writers)
                if twins > 1 and not _twins_share_out(sharding, over, rank, twins):
                    equal = Group(digest([place, _shard(sharding, rank)]))
                    roles[sharding] = _Role(roles[sharding].writes, [equal, *roles[sharding].groups])
            identity = [
                paths[node.name],
                sharding and [sharding.mesh, written(sharding.spec)],
                form.shape,
                form.dtype,
                *(["in parts"] if node.in_parts else []),
            ]
            stored = names[node] = f"@{name}/{digest(identity)}"
            if roles[sharding].writes and stored not in done:
                done.add(stored)
                self._write(stored, form, data)
            for group in roles[sharding].groups:
                if group.size:
                    self.copies.add_value(group, path, stored)
                elif self._policy.must_agree(path):
                    self.copies.add_array(group, path, self._fingerprints.get(node, data))
        if twins > 1:
            compared: dict[Node, Node] = {node: ArrayNode(node.form, stored) for node, stored in names.items()}
            free = [each.node for each in leaf.inner.leaves if not self._policy.must_agree(each.path)]
            outline = map_leaf_nodes(leaf.inner.root, compared | dict.fromkeys(free, ValueNode(None)))
            self.copies.add_value(Group(digest(place)), leaf.path, document.encode(outline))
        if rank in writers:
            nodes = {node: ArrayNode(node.form, stored, rank, in_parts=node.in_parts) for node, stored in names.items()}
            self.per_rank[name] = map_leaf_nodes(leaf.inner.root, nodes)

    def _inner_role(self, sharding: NamedSharding | None, name: str, writers: Sequence[int]) -> _Role:
        if sharding is None:
            return _Role(self._rank in writers, [])
        rank, mesh = self._rank, sharding.mesh
        complete = Group(digest([name, mesh, rank_in_copy(mesh, rank, 0)]), mesh.size)
        return _Role(any(same_replica(sharding, writer, rank) for writer in writers), [complete])


def _twins_share_out(sharding: NamedSharding | None, over: Mesh[Any] | None, rank: int, twins: int) -> bool:
    """Whether a rank's twins are just the ranks of the tensor's mesh, each with a shard of its own."""
    if sharding is None or over is None or sharding.mesh.size != twins or has_copies(sharding, twins):
        return False
    return all(
        holds(over, peer) and flat_index(over, peer) == flat_index(over, rank) for peer in sharding.mesh.ranks(rank)
    )
