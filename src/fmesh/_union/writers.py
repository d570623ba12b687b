"""Which of an array's holders write it, and the `Contribution` of one rank: what it writes and what it compares.

The leader and each holder choose the writers by the same rule. In each copy of a mesh, one replica *answers* for an
array, and in one of the copies that replica writes it. A rank can tell by itself whether it answers, so `save_async`
copies no more than it needs.

The value of a PerRank and the parts of a tensor subclass differ between ranks, so the union leaves them closed. Their
writers describe them in *inner outlines*, which a save puts in the data files and a reshard sends to all.
"""

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fmesh._core.text import dotted
from fmesh._job.messages import digest
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import flat_index, holds, rank_in_copy
from fmesh._mesh.rank_order import RankOrder
from fmesh._outline import document, values
from fmesh._outline.nodes import ArrayForm, ArrayNode, Node, SavedParts, ValueNode, map_leaf_nodes
from fmesh._outline.scan import ArrayLeaf, PerRankLeaf
from fmesh._sharding.holders import same_replica, shard_index
from fmesh._sharding.spec import NamedSharding, written
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._tensors.memory import Data
from fmesh._tensors.subclasses import Parts
from fmesh._tree.traversal import Path
from fmesh._union.copies import Copies, CopyGroup, Fingerprint, MismatchPolicy, has_copies

LARGE = 1 << 20
"""Arrays of at least this size are spread over their holders. The rest stay together, so readers open few files."""


def _draw(path: Path) -> int:
    """Returns a number that looks random, but is the same on every rank."""
    return zlib.crc32(ascii(dotted(path)).encode())


def _is_spread(form: ArrayForm, *, must_agree: bool) -> bool:
    """Whether any holder may write an array. If their copies may differ, the lowest rank's is the one to keep."""
    return must_agree and form.nbytes >= LARGE


def choose_holder(holders: RankOrder, form: ArrayForm, path: Path, *, must_agree: bool) -> int:
    """Returns the holder in whose copy of the mesh the array is written."""
    if not _is_spread(form, must_agree=must_agree):
        return holders.lowest
    return holders[_draw(path) % len(holders)]


def _answering_rank(mesh: Mesh[Any], peer: int, form: ArrayForm, path: Path, *, must_agree: bool) -> int:
    """Returns a rank of the replica that answers for the array, in the copy of the mesh that has `peer`."""
    if not _is_spread(form, must_agree=must_agree):
        return _lowest_in_copy(mesh, peer)
    return rank_in_copy(mesh, peer, (_draw(path) >> 8) % mesh.size)


@functools.lru_cache(maxsize=256)
def _lowest_in_copy(mesh: Mesh[Any], peer: int) -> int:
    return min(mesh.ranks(peer))


def answers_for_array(rank: int, form: ArrayForm, path: Path, *, must_agree: bool) -> bool:
    """Whether a rank that holds the array is in the replica that answers for it."""
    if form.sharding is None:
        return True
    answering = _answering_rank(form.sharding.mesh, rank, form, path, must_agree=must_agree)
    return same_replica(form.sharding, answering, rank)


def writing_rank(holder: int, form: ArrayForm, path: Path, *, must_agree: bool) -> int:
    """Returns the writer to record, given the holder that `choose_holder` picked and that holder's form."""
    if form.sharding is None or not _is_spread(form, must_agree=must_agree):
        return holder
    return _answering_rank(form.sharding.mesh, holder, form, path, must_agree=must_agree)


class ArrayRole(NamedTuple):
    """Whether a rank writes its shard of an array, and the groups in which it compares that shard."""

    writes: bool
    groups: Sequence[CopyGroup]


def shard_identity(sharding: NamedSharding | None, rank: int) -> list[Any]:
    """Returns a value that is equal on the ranks that hold the same shard of the same sharding."""
    return [] if sharding is None else [sharding.mesh, written(sharding.spec), shard_index(sharding, rank)]


def _twins_share_out(sharding: NamedSharding | None, over: Mesh[Any] | None, rank: int, twins: int) -> bool:
    """Whether a rank's twins are just the ranks of the tensor's mesh, each with a shard of its own."""
    if sharding is None or over is None or sharding.mesh.size != twins or has_copies(sharding, twins):
        return False
    return all(
        holds(over, peer) and flat_index(over, peer) == flat_index(over, rank) for peer in sharding.mesh.ranks(rank)
    )


class WrittenArray(NamedTuple):
    name: str
    form: ArrayForm
    data: Data
    path: Path


class Contribution:
    """The arrays and inner outlines that one rank writes, and the copies that it compares. No data is touched."""

    def __init__(self, rank: int, policy: MismatchPolicy, fingerprints: Mapping[ArrayNode, Fingerprint]) -> None:
        """`fingerprints` are those that a snapshot has taken already."""
        self.rank, self.policy, self._fingerprints = rank, policy, fingerprints
        self.arrays: list[WrittenArray] = []
        self.inner_outlines: dict[str, Node] = {}
        """This rank's value of each PerRank that it writes, and the parts of each such tensor, by name."""
        self.copies = Copies()

    def compare(self, group: CopyGroup, path: Path, node: ArrayNode, data: Data | Parts) -> None:
        self.copies.add_array(group, path, self._fingerprints.get(node, data))

    def add_array(self, name: str, form: ArrayForm, data: Data | Parts, path: Path) -> None:
        if not isinstance(data, Parts):
            self.arrays.append(WrittenArray(name, form, data, path))
            return
        nodes = {}
        for part, tensor in data.tensors.items():
            part_form = ArrayForm("tensor", DTYPE_NAMES[tensor.dtype], tuple(tensor.shape))
            nodes[part] = ArrayNode(part_form, f"@{name}/{part}", self.rank)
            self.arrays.append(WrittenArray(nodes[part].name, part_form, tensor, path))
        self.inner_outlines[name] = SavedParts(values.encode(data.recipe), nodes).as_node()

    def add_per_rank(self, leaf: PerRankLeaf, name: str, holders: RankOrder) -> None:
        """Adds a PerRank. The leader does not see inside it, so the ranks name and check its arrays among themselves.

        Ranks at one `place` in different copies of the PerRank's mesh are *twins*, and must have equal values.
        """
        over, rank = leaf.node.form.over, self.rank
        writers = [rank] if over is None else over.ranks(holders[0])
        twins = len(holders) // over.size if over is not None and self.policy.must_agree(leaf.path) else 1
        place = [name, over and flat_index(over, rank)]
        arrays = [each for each in leaf.inner.leaves if isinstance(each, ArrayLeaf)]
        # Other ranks' shards are found by name, so a name must not depend on the order of the keys.
        paths = dict(sorted((each.node.name, repr(each.path)) for each in arrays))
        roles: dict[NamedSharding | None, ArrayRole] = {}
        names: dict[ArrayNode, str] = {}
        done: set[str] = set()
        for path, node, data, _ in arrays:
            form, sharding = node.form, node.form.sharding
            if sharding not in roles:
                roles[sharding] = self._inner_role(sharding, name, writers)
                if twins > 1 and not _twins_share_out(sharding, over, rank, twins):
                    equal = CopyGroup(digest([place, shard_identity(sharding, rank)]))
                    roles[sharding] = ArrayRole(roles[sharding].writes, [equal, *roles[sharding].groups])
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
                self.add_array(stored, form, data, path)
            for group in roles[sharding].groups:
                if group.size:
                    self.copies.add_value(group, path, stored)
                elif self.policy.must_agree(path):
                    self.compare(group, path, node, data)
        if twins > 1:
            compared: dict[Node, Node] = {node: ArrayNode(node.form, stored) for node, stored in names.items()}
            free = [each.node for each in leaf.inner.leaves if not self.policy.must_agree(each.path)]
            outline = map_leaf_nodes(leaf.inner.root, compared | dict.fromkeys(free, ValueNode(None)))
            self.copies.add_value(CopyGroup(digest(place)), leaf.path, document.encode(outline))
        if rank in writers:
            nodes = {node: ArrayNode(node.form, stored, rank, in_parts=node.in_parts) for node, stored in names.items()}
            self.inner_outlines[name] = map_leaf_nodes(leaf.inner.root, nodes)

    def _inner_role(self, sharding: NamedSharding | None, name: str, writers: Sequence[int]) -> ArrayRole:
        if sharding is None:
            return ArrayRole(self.rank in writers, [])
        rank, mesh = self.rank, sharding.mesh
        complete = CopyGroup(digest([name, mesh, rank_in_copy(mesh, rank, 0)]), mesh.size)
        return ArrayRole(any(same_replica(sharding, writer, rank) for writer in writers), [complete])
