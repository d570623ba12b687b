"""The steps in which all ranks learn the union of their trees. They are a save's first ones, and are spared on repeats.

Plain values travel apart from the outline and on every call, so a counter that goes up needs no new plan.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, name_path, name_ranks
from fmesh._job import messages
from fmesh._job.messages import digest, message
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._mesh import rank_order
from fmesh._mesh.rank_order import RankOrder
from fmesh._outline import document, values
from fmesh._outline.document import Document
from fmesh._outline.nodes import (
    DICT,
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
from fmesh._save.driver import SaveOptions
from fmesh._sharding.holders import same_replica
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._transfer.old_recent import Recent
from fmesh._transfer.routes import RankShards, ShardTable, Supply
from fmesh._tree.traversal import Path
from fmesh._union.copies import CURES, MismatchPolicy, has_copies
from fmesh._union.exchange import OutlineInbox, Proposal, Proposer, SendOutlines, SplitOff, TreePart
from fmesh._union.union import MergedTree

_OPTIONS = SaveOptions(overwrite=False, on_mismatch="error")


@message
@attrs.frozen
class Having:
    """From each rank, first."""

    digest: str | None
    """Of its outline, or None if it has nothing."""
    values: Mapping[str, Any]
    """By the `ascii` of their paths."""
    known: Sequence[str]
    on_mismatch: str
    """The policy, in words."""


@message
@attrs.frozen
class United:
    """From the leader."""

    token: str
    """Names this union of these ranks' outlines."""
    document: Document | None
    """Left out if every rank knows the token."""
    values: Mapping[str, Any]


class Union:
    """The outline of all ranks' trees. Its arrays are numbered, and tied ones share a number."""

    def __init__(self, token: str, root: Node, everyone: RankOrder, policy: MismatchPolicy) -> None:
        self.token, self._bare_root = token, root
        self.nodes: dict[Path, Node] = dict(walk(root))
        self.number_of: dict[Node, int] = {}
        self.supplies: list[Supply] = []
        self.has_inner_trees = False
        self.shared_by: dict[Node, str] = {}
        """For each array whose copies are to be compared, a name for its holders."""
        self._value_nodes = {node: ascii(path) for path, node in self.nodes.items() if type(node) is ValueNode}
        self._filled: tuple[str, Node] = "", root
        numbers: dict[str, int] = {}
        for path, node in self.nodes.items():
            self.has_inner_trees |= type(node) is PerRankNode or (type(node) is ArrayNode and node.in_parts)
            if type(node) is ArrayNode:
                holders = _holders(
                    everyone if isinstance(node.saved_by, AllRanks) else node.saved_by,
                    node.form,
                    tuple(node.other_forms),
                )
                if not policy.must_agree(path):
                    holders = _one_replica(node.form.sharding, node.writer)
                elif not node.in_parts and (name := _name_if_shared(holders)) is not None:
                    self.shared_by[node] = name
                self._add(node, numbers.setdefault(node.name, len(numbers)), holders)

    def _add(self, node: ArrayNode, number: int, holders: tuple[RankShards, ...]) -> None:
        self.number_of[node], form = number, node.form
        if number < len(self.supplies):
            shape, dtype, earlier = self.supplies[number]
            self.supplies[number] = Supply(shape, dtype, tuple(dict.fromkeys(earlier + holders)))
        else:
            shape = form.shape if form.is_tensor else (math.prod(form.shape) * form.element.size,)
            self.supplies.append(Supply(shape, DTYPE_NAMES[form.read_as], holders))

    def with_values(self, encoded: Mapping[str, Any]) -> Node:
        """The root. Its other leaves are this union's own nodes."""
        if (text := messages.encode(encoded)) != self._filled[0]:
            filled = {node: ValueNode(encoded[key], node.saved_by) for node, key in self._value_nodes.items()}
            self._filled = text, map_leaf_nodes(self._bare_root, filled)
        return self._filled[1]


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
def _one_replica(sharding: NamedSharding | None, rank: int) -> tuple[RankShards, ...]:
    """That of this rank."""
    ranks = [rank] if sharding is None else [r for r in sharding.mesh.ranks(rank) if same_replica(sharding, r, rank)]
    return (RankShards(rank_order.listed(sorted(ranks)), sharding),)


@functools.lru_cache(maxsize=256)
def _name_if_shared(holders: tuple[RankShards, ...]) -> str | None:
    return digest(holders) if has_copies(holders[0].sharding, len(ShardTable(holders).shard_of)) else None


class _Leader:
    _votes: Sequence[Vote[Having]]
    _token: str

    def __init__(self, session: Session, recent: Recent[Union], policy: MismatchPolicy) -> None:
        self._session, self._recent, self._inbox = session, recent, OutlineInbox(session.world_size)
        self._policy = policy

    def begin(self, votes: Sequence[Vote[Having]]) -> United | None:
        """None asks for the outlines."""
        policy = votes[0].message.on_mismatch
        if odd := [rank for senders, having in votes if having.on_mismatch != policy for rank in senders]:
            raise CheckpointError(
                f"all ranks must pass the same on_mismatch, but that of {name_ranks(odd)} is not {policy!r}.", ranks=odd
            )
        ranks: dict[str | None, list[int]] = {}
        for senders, having in votes:
            ranks.setdefault(having.digest, []).extend(senders)
        self._votes, self._token = votes, digest([policy, *[(each, sorted(found)) for each, found in ranks.items()]])
        if not all(self._token in having.known for _, having in votes):
            return None
        return United(self._token, None, self._values(self._recent.get(self._token).nodes))

    def collect(self, votes: Sequence[Vote[Proposal | None]]) -> SendOutlines | SplitOff | United:
        proposals = [Vote(ranks, proposal) for ranks, proposal in votes if proposal is not None]
        offers = self._inbox.take(proposals) if proposals else {}
        if not isinstance(offers, dict):
            return offers
        root: Node = ContainerNode(DICT, {})
        if offers:
            merged = MergedTree(list(offers.values()), self._session.ranks, self._policy)
            root = merged.union.outline(lambda leaf: merged.nodes.get(leaf) or ValueNode(None, leaf.saved_by))
        return United(self._token, document.encode(root), self._values(dict(walk(root))))

    def _values(self, nodes: Mapping[Path, Node]) -> dict[str, Any]:
        firsts: dict[str, tuple[Sequence[int], Any]] = {}
        paths = functools.cache(lambda: {ascii(path): path for path in nodes})
        for ranks, having in self._votes:
            for key, value in having.values.items():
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


def unite(session: Session, scan: Scan | None, recent: Recent[Union], policy: MismatchPolicy) -> tuple[Union, Node]:
    """Collective. `scan` is None on a rank that has nothing. Gives the union, and its root with this call's values."""
    leader = _Leader(session, recent, policy)

    def having() -> Having:
        if scan is None:
            return Having(None, {}, recent.tokens(), str(policy))
        own = {ascii(leaf.path): leaf.node.encoded for leaf in scan.leaves if type(leaf) is ValueLeaf}
        return Having(TreePart(scan.root, scan.leaves).digest, own, recent.tokens(), str(policy))

    answer = session.step(lambda: without_collector(having), leader.begin) or _send_outlines(session, scan, leader)
    if answer.document is not None:
        root = document.decode(answer.document, session.world_size)
        recent.add(answer.token, without_collector(Union, answer.token, root, session.ranks, policy))
    union = recent.get(answer.token)
    return union, union.with_values(answer.values)


def _send_outlines(session: Session, scan: Scan | None, leader: _Leader) -> United:
    proposer = None if scan is None else Proposer(scan, _OPTIONS, session.rank, session.leader)

    def propose(request: SendOutlines | SplitOff | None) -> Proposal | None:
        return None if proposer is None else proposer.first() if request is None else proposer.answer(request)

    answer = session.step(functools.partial(propose, None), leader.collect)
    while not isinstance(answer, United):
        answer = session.step(functools.partial(propose, answer), leader.collect)
    return answer
