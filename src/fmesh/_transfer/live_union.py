"""The union of the trees that the ranks pass to a reshard, and the steps in which all ranks learn it.

A repeated call finds its union among the recent ones. Plain values travel apart from the outline and on every call, so
a counter that goes up needs no new union.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import attrs

from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, name_path, name_ranks
from fmesh._job import messages
from fmesh._job.failures import ranks_by
from fmesh._job.messages import digest, message
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._mesh import rank_order
from fmesh._mesh.rank_order import RankOrder
from fmesh._outline import document, values
from fmesh._outline.document import Document
from fmesh._outline.nodes import (
    DICT,
    SENT,
    AllRanks,
    ArrayForm,
    ArrayNode,
    ContainerNode,
    Node,
    PerRankNode,
    ValueNode,
    map_leaf_nodes,
    walk,
)
from fmesh._outline.scan import Scan, ValueLeaf
from fmesh._sharding.holders import same_replica
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._transfer.routes import RankShards, ShardTable, Supply
from fmesh._tree.traversal import Path
from fmesh._union.copies import CURES, MismatchPolicy, has_copies
from fmesh._union.exchange import TreePart, exchange_outlines
from fmesh._union.union import MergedTree, Offer

T = TypeVar("T")

_KEPT_CALLS = 12


class Recent(Generic[T]):
    """What the last few calls worked out, by a token that the leader derives from the arguments of all ranks."""

    def __init__(self) -> None:
        self._entries: dict[str, T] = {}

    def tokens(self) -> list[str]:
        return sorted(self._entries)

    def get(self, token: str) -> T:
        self._entries[token] = found = self._entries.pop(token)
        return found

    def add(self, token: str, value: T) -> None:
        self._entries[token] = value
        if len(self._entries) > _KEPT_CALLS:
            del self._entries[next(iter(self._entries))]


@message
@attrs.frozen
class TreeSummary:
    """What each rank sends first."""

    digest: str | None
    """The digest of its outline, or None if it has nothing."""
    values: Mapping[str, Any]
    """Its plain values, by the `ascii` of their paths."""
    known_tokens: Sequence[str]
    on_mismatch: str
    """The policy, in words."""


@message
@attrs.frozen
class UnionReply:
    """What the leader answers."""

    token: str
    """The name of this union of these ranks' outlines."""
    document: Document | None
    """The union's outline, unless every rank knows the token."""
    values: Mapping[str, Any]


class LiveUnion:
    """The outline of all ranks' trees, with who holds each array. Arrays are numbered, and tied ones share a number."""

    def __init__(self, token: str, root: Node, everyone: RankOrder, policy: MismatchPolicy) -> None:
        self.token, self._bare_root = token, root
        self.nodes: dict[Path, Node] = dict(walk(root))
        self.numbers: dict[str, int] = {}
        """The number of each array, by its name."""
        self.supplies: list[Supply] = []
        self.has_inner_trees = False
        self.shared_by: dict[Node, str] = {}
        """A name for the holders of each array whose copies are to be compared."""
        self._value_nodes = {node: ascii(path) for path, node in self.nodes.items() if type(node) is ValueNode}
        self._filled: tuple[str, Node] = "", root
        for path, node in self.nodes.items():
            self.has_inner_trees |= type(node) is PerRankNode or (type(node) is ArrayNode and node.in_parts)
            if type(node) is ArrayNode:
                holders = _holders(
                    everyone if isinstance(node.saved_by, AllRanks) else node.saved_by,
                    node.form,
                    tuple(node.other_forms),
                )
                if not policy.must_agree(path):
                    holders = one_replica(node.form.sharding, node.writer)
                elif (name := _name_if_shared(holders)) is not None:
                    self.shared_by[node] = name
                self._add(node, self.numbers.setdefault(node.name, len(self.numbers)), holders)

    def _add(self, node: ArrayNode, number: int, holders: tuple[RankShards, ...]) -> None:
        if number < len(self.supplies):
            self.supplies[number] = supply_of(node.form, tuple(dict.fromkeys(self.supplies[number].holders + holders)))
        else:
            self.supplies.append(supply_of(node.form, holders))

    def with_values(self, encoded: Mapping[str, Any]) -> Node:
        """Returns the root with a call's plain values. Its other leaves are this union's own nodes."""
        if (text := messages.encode(encoded)) != self._filled[0]:
            filled = {node: ValueNode(encoded[key], node.saved_by) for node, key in self._value_nodes.items()}
            self._filled = text, map_leaf_nodes(self._bare_root, filled)
        return self._filled[1]


def supply_of(form: ArrayForm, holders: tuple[RankShards, ...]) -> Supply:
    """An array that is no tensor travels as its bytes."""
    return Supply(form.shape if form.is_tensor else (form.nbytes,), DTYPE_NAMES[form.read_as], holders)


@functools.lru_cache(maxsize=256)
def _holders(
    ranks: RankOrder, form: ArrayForm, others: tuple[tuple[RankOrder, ArrayForm], ...]
) -> tuple[RankShards, ...]:
    if others:
        elsewhere = {rank for theirs, _ in others for rank in theirs.expand()}
        usual = [rank for rank in ranks.expand() if rank not in elsewhere]
        others = ((rank_order.listed(usual), form), *others) if usual else others
    return tuple([RankShards(theirs, each.sharding) for theirs, each in others or [(ranks, form)]])


@functools.lru_cache(maxsize=256)
def one_replica(sharding: NamedSharding | None, rank: int) -> tuple[RankShards, ...]:
    """Returns the replica that `rank` lies in."""
    ranks = [rank] if sharding is None else [r for r in sharding.mesh.ranks(rank) if same_replica(sharding, r, rank)]
    return (RankShards(rank_order.listed(sorted(ranks)), sharding),)


@functools.lru_cache(maxsize=256)
def _name_if_shared(holders: tuple[RankShards, ...]) -> str | None:
    return digest(holders) if has_copies(holders[0].sharding, len(ShardTable(holders).shard_of)) else None


class _UnionLeader:
    _votes: Sequence[Vote[TreeSummary]]
    _token: str

    def __init__(self, session: Session, recent: Recent[LiveUnion], policy: MismatchPolicy) -> None:
        self._session, self._recent, self._policy = session, recent, policy

    def begin(self, votes: Sequence[Vote[TreeSummary]]) -> UnionReply | None:
        """Returns None if some rank lacks the union, so that the outlines must be exchanged."""
        policy = votes[0].message.on_mismatch
        if odd := [rank for senders, summary in votes if summary.on_mismatch != policy for rank in senders]:
            raise CheckpointError(
                f"all ranks must pass the same on_mismatch, but that of {name_ranks(odd)} is not {policy!r}.", ranks=odd
            )
        ranks = ranks_by((senders, summary.digest) for senders, summary in votes)
        self._votes, self._token = votes, digest([policy, *[(each, sorted(found)) for each, found in ranks.items()]])
        if not all(self._token in summary.known_tokens for _, summary in votes):
            return None
        return UnionReply(self._token, None, self._values(self._recent.get(self._token).nodes))

    def unite(self, offers: Mapping[str, Offer]) -> UnionReply:
        root: Node = ContainerNode(DICT, {})
        if offers:
            merged = MergedTree(list(offers.values()), self._session.ranks, self._policy, SENT)
            root = merged.union.outline(lambda leaf: merged.nodes.get(leaf) or ValueNode(None, leaf.saved_by))
        return UnionReply(self._token, document.encode(root), self._values(dict(walk(root))))

    def _values(self, nodes: Mapping[Path, Node]) -> dict[str, Any]:
        firsts: dict[str, tuple[Sequence[int], Any]] = {}
        paths = functools.cache(lambda: {ascii(path): path for path in nodes})
        for ranks, summary in self._votes:
            for key, value in summary.values.items():
                first_ranks, first = firsts.setdefault(key, (ranks, value))
                if first is value or repr(first) == repr(value):
                    continue
                # A path that the union lacks lies in a subtree that gave way to another rank's.
                if (path := paths().get(key)) is not None and self._policy.must_agree(path):
                    raise CheckpointError(
                        f"ranks that pass one path must pass the same value, but {name_path(path)} is "
                        f"{brief(values.decode(first))} on {name_ranks(first_ranks)} and {brief(values.decode(value))} "
                        f"on {name_ranks(ranks)}. {CURES}",
                        path=path,
                        ranks=[*first_ranks, *ranks],
                    )
        return {key: value for key, (_, value) in firsts.items()}


def unite(
    session: Session, scan: Scan | None, recent: Recent[LiveUnion], policy: MismatchPolicy
) -> tuple[LiveUnion, Node]:
    """Returns the union, and its root with this call's values. Collective; a rank that has nothing has no `scan`."""
    leader = _UnionLeader(session, recent, policy)

    def summary() -> TreeSummary:
        if scan is None:
            return TreeSummary(None, {}, recent.tokens(), str(policy))
        own = {ascii(leaf.path): leaf.node.encoded for leaf in scan.leaves if type(leaf) is ValueLeaf}
        return TreeSummary(TreePart(scan.root, scan.leaves).digest, own, recent.tokens(), str(policy))

    reply = session.step(summary, leader.begin) or exchange_outlines(session, scan, leader.unite)[0]
    if reply.document is not None:
        root = document.decode(reply.document, session.world_size)
        recent.add(reply.token, without_collector(LiveUnion, reply.token, root, session.ranks, policy))
    union = recent.get(reply.token)
    return union, union.with_values(reply.values)
