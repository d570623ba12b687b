"""One rank's part of a save, as a value: what it writes, what it sends, and what it compares. No data is touched."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fmesh._checkpoint.formats.native import document
from fmesh._checkpoint.formats.native.manifest import FileRecord
from fmesh._checkpoint.formats.native.writer import Item
from fmesh._checkpoint.saving import writer_choice
from fmesh._checkpoint.saving.messages import Assignment, Held, Instructions, Report
from fmesh._checkpoint.saving.proposing import TreePart
from fmesh._job.messages import digest
from fmesh._mesh import rank_order
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import flat_index, holds, rank_in_copy
from fmesh._mesh.rank_order import RankOrder
from fmesh._sharding.holders import same_replica, shard_index
from fmesh._sharding.spec import NamedSharding, written
from fmesh._state import values
from fmesh._state.copies import Copies, Digests, Fingerprint, Group, has_copies
from fmesh._state.forms import ArrayForm
from fmesh._state.mismatch import MismatchPolicy
from fmesh._state.outline import ArrayNode, Node, SavedParts, ValueNode, map_leaf_nodes
from fmesh._state.scan import ArrayLeaf, PerRankLeaf
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._tensors.memory import Data
from fmesh._tensors.subclasses import Parts
from fmesh._tree.traversal import Path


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
                if role is None or form.nbytes >= writer_choice.LARGE:  # Only a large array's role depends on its path.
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
        answers = writer_choice.answers_for_array(rank, form, path, must_agree=must_agree)
        if must_agree and leaf_number is not None:
            groups.append(Group(digest([leaf_number, shard_index(sharding, rank) if sharding else 0])))
        elif must_agree and has_copies(sharding, len(holders.ranks)):
            groups.append(Group(digest([holders.number, _shard(sharding, rank)])))
        holder = writer_choice.choose_holder(holders.ranks, form, path, must_agree=must_agree)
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
