"""The live trees of all ranks as one Outline, which a template is matched against as it would be against a checkpoint.

The union leaves PerRank values and the parts of tensor subclasses closed. Each rank describes its own in the inner
outlines that a save would write, and all ranks get all of those.
"""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch

from fmesh._job.messages import digest
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._mesh import rank_order
from fmesh._outline import document
from fmesh._outline.document import Document
from fmesh._outline.nodes import SENT, AllRanks, ArrayNode, Keeps, Node, Outline, PerRankNode, SavedParts, leaf_nodes
from fmesh._outline.scan import ArrayLeaf, PerRankLeaf, Scan
from fmesh._sharding.holders import shard_index
from fmesh._tensors.memory import Data, bytes_of
from fmesh._transfer.live_union import LiveUnion, Recent, one_replica, supply_of, unite
from fmesh._transfer.routes import RankShards, ShardTable, Supply
from fmesh._tree.traversal import Path
from fmesh._union.copies import CopyGroup, MismatchPolicy, mismatch_error
from fmesh._union.writers import Contribution, WrittenArray

_InnerOutlines: TypeAlias = Sequence[tuple[str, Document]]
"""One rank's inner outlines, each with the name of its PerRank or tensor."""


def as_tensor(data: Data) -> torch.Tensor:
    return data if isinstance(data, torch.Tensor) else torch.from_numpy(np.array(bytes_of(data), dtype=np.uint8))


@functools.lru_cache(maxsize=256)
def _equal_holders(holders: tuple[RankShards, ...], rank: int) -> tuple[RankShards, ...]:
    """Returns the holders whose shard is the same as that of `rank`."""
    table = ShardTable(holders)
    return (RankShards(rank_order.listed(table.ranks_at[table.shard_of[rank]]), None),)


class LiveOutline(Outline):
    """Making one is collective, and compares what several ranks hold."""

    keeps = Keeps(ranks=True, key_types=True, empty_containers=True, ties=True)
    words = SENT
    location = "the ranks' trees"

    def __init__(
        self,
        session: Session,
        scan: Scan | None,
        recent: Recent[LiveUnion],
        policy: MismatchPolicy,
        device: torch.device,
    ) -> None:
        self.savers, self._rank = session.ranks, session.rank
        self._union, self.root = unite(session, scan, recent, policy)
        self.supplies: list[Supply] = list(self._union.supplies)
        """Who holds each array, by its number. The arrays of the inner outlines follow the union's."""
        self._inner_numbers: dict[Node, int] = {}
        self.own: dict[int, WrittenArray] = {}
        """This rank's shard of each array that it holds, by number."""
        self._inner: dict[tuple[int, str], Node] = {}
        """The inner outlines, by rank and name."""
        self._contribution = Contribution(session.rank, policy, {})
        described = self._contribute(scan)
        if self._union.has_inner_trees or self._union.shared_by:
            error = functools.partial(mismatch_error, SENT)
            gathered = self._contribution.copies.check(session, device, error, lambda: described, _with_outlines)
            self._take_inner(gathered, session.world_size)

    def _contribute(self, scan: Scan | None) -> _InnerOutlines:
        """Notes what this rank holds and must compare, and returns the inner outlines that it has to describe."""
        union, contribution, rank = self._union, self._contribution, self._rank
        groups: dict[tuple[str, int], CopyGroup] = {}
        copies: set[str] = set()
        for leaf in () if scan is None else scan.leaves:
            node = union.nodes.get(leaf.path)
            if node is None or rank not in node.saved_by:  # The policy has let another rank's leaf take its place.
                continue
            if type(leaf) is PerRankLeaf and isinstance(node, PerRankNode):
                holders = self.savers if isinstance(node.saved_by, AllRanks) else node.saved_by
                contribution.add_per_rank(leaf, node.name, holders)
            elif type(leaf) is ArrayLeaf and not leaf.is_outside and isinstance(node, ArrayNode):
                form = leaf.node.form
                contribution.add_array(node.name, form, leaf.data, leaf.path)
                if node.in_parts and rank not in one_replica(node.form.sharding, node.writer)[0].ranks:
                    copies.add(node.name)
                if (name := union.shared_by.get(node)) is not None:
                    if (group := groups.get(key := (name, id(form)))) is None:
                        shard = 0 if form.sharding is None else shard_index(form.sharding, rank)
                        group = groups[key] = CopyGroup(digest([name, shard]))
                    contribution.compare(group, leaf.path, leaf.node, leaf.data)
        self.own = {union.numbers[each.name]: each for each in contribution.arrays if each.name in union.numbers}
        inner = contribution.inner_outlines
        return [(name, document.encode(root)) for name, root in inner.items() if name not in copies]

    def _take_inner(self, gathered: Sequence[tuple[Sequence[int], _InnerOutlines]], world_size: int) -> None:
        """Numbers the arrays of the inner outlines. Every rank gets the same numbers."""
        held = {each.name: each for each in self._contribution.arrays}
        numbers: dict[tuple[str, tuple[RankShards, ...]], int] = {}
        for ranks, outlines in gathered:
            for name, encoded in outlines:
                root, whole = document.decode(encoded, world_size, is_per_rank=True), self._union.numbers.get(name)
                self._inner |= {(rank, name): root for rank in ranks}
                for node in (each for each in leaf_nodes(root) if isinstance(each, ArrayNode)):
                    if whole is None:
                        holders = one_replica(node.form.sharding, node.writer)
                    else:  # Any rank that has the same shard of the whole tensor can send this part of it.
                        holders = _equal_holders(self.supplies[whole].holders, node.writer)
                    number = self._inner_numbers[node] = numbers.setdefault((node.name, holders), len(self.supplies))
                    if number == len(self.supplies):
                        self.supplies.append(supply_of(node.form, holders))
                    if self._rank in holders[0].ranks and node.name in held:
                        self.own[number] = held[node.name]

    def number_of(self, node: ArrayNode) -> int:
        return self._inner_numbers[node] if node in self._inner_numbers else self._union.numbers[node.name]

    @property
    def identity(self) -> str:
        return digest([self._union.token, [list(each) for each in self.supplies[len(self._union.supplies) :]]])

    def per_rank_values(self, node: PerRankNode, indices: Sequence[int], path: Path) -> list[Node]:
        return [self._inner[rank, node.name] for rank in node.writers.take(indices)]

    def saved_parts(self, node: ArrayNode, rank: int, path: Path) -> SavedParts | None:
        parts = self._inner.get((rank, node.name))
        return None if parts is None else SavedParts.of_node(parts)


def _with_outlines(votes: Sequence[Vote[_InnerOutlines]]) -> list[tuple[Sequence[int], _InnerOutlines]]:
    return [(list(ranks), outlines) for ranks, outlines in votes if outlines]
