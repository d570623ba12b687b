"""The live trees of all ranks as one Outline, which a template is matched against as it would be against a checkpoint.

The union leaves PerRank values and the parts of tensor subclasses closed. Each rank describes its own in the inner
outlines that a save would write, and all ranks get all of those.

A repeated call finds its union among the recent ones. Plain values travel apart from the outline and on every call, so
a counter that goes up needs no new union.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import attrs
import torch

from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, name_path, name_ranks
from fmesh._formats.lazy.deferred import Expression, HeldLeaf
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
    Keeps,
    Node,
    Outline,
    PerRankNode,
    SavedParts,
    ValueNode,
    leaf_nodes,
    map_leaf_nodes,
    walk,
)
from fmesh._outline.scan import ArrayLeaf, PerRankLeaf, Scan, ValueLeaf
from fmesh._sharding.holders import same_replica, shard_index
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import DTYPE_NAMES, TORCH_DTYPES
from fmesh._tensors.memory import as_tensor
from fmesh._transfer.fetch import Fetch
from fmesh._transfer.recipes import RecipeReader
from fmesh._transfer.routes import HeldArray, RankShards, ShardTable
from fmesh._tree.traversal import Path
from fmesh._union.copies import CopyGroup, MismatchPolicy, cures_for, has_copies, mismatch_error
from fmesh._union.exchange import TreePart, exchange_outlines
from fmesh._union.union import MergedTree, Offer
from fmesh._union.writers import Contribution, WrittenArray

T = TypeVar("T")
InnerOutlines: TypeAlias = Sequence[tuple[str, Document]]
"""One rank's inner outlines, each with the name of its PerRank or tensor."""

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

    def __init__(
        self, token: str, encoded: Document, everyone: RankOrder, world_size: int, must_agree: Callable[[Path], bool]
    ) -> None:
        self.token, self.document, root = token, encoded, document.decode(encoded, world_size)
        self.nodes: dict[Path, Node] = dict(walk(root))
        self.numbers: dict[str, int] = {}
        """The number of each array, by its name."""
        self.held_arrays: list[HeldArray] = []
        self.has_inner_trees = False
        self.holders_digests: dict[Node, str] = {}
        """A digest of the holders of each array whose copies are to be compared."""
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
                if not must_agree(path):
                    holders = _one_replica(node.form.sharding, node.writer)
                elif (name := _digest_if_shared(holders)) is not None:
                    self.holders_digests[node] = name
                self._add(node, self.numbers.setdefault(node.name, len(self.numbers)), holders)
        reader = RecipeReader(self.numbers)
        self._bare_root = reader.with_results(root)
        self.expressions = reader.expressions
        """How each deferred array is made, by its name. No rank holds such an array."""
        self.fetches: dict[str, Fetch] = {}
        """What `stream` and the exports have planned, by a digest of what the ranks asked for."""

    def expression_of(self, name: str) -> Expression:
        if name in self.expressions:
            return self.expressions[name]
        shape, dtype, _ = self.held_arrays[self.numbers[name]]
        return HeldLeaf(torch.empty(shape, dtype=TORCH_DTYPES[dtype], device="meta"), self.numbers[name])

    def _add(self, node: ArrayNode, number: int, holders: tuple[RankShards, ...]) -> None:
        if number < len(self.held_arrays):
            self.held_arrays[number] = _held_array(
                node.form, tuple(dict.fromkeys(self.held_arrays[number].holders + holders))
            )
        else:
            self.held_arrays.append(_held_array(node.form, holders))

    def with_values(self, encoded: Mapping[str, Any]) -> Node:
        """Returns the root with a call's plain values. Its other leaves are this union's own nodes."""
        if (text := messages.encode(encoded)) != self._filled[0]:
            filled = {node: ValueNode(encoded[key], node.saved_by) for node, key in self._value_nodes.items()}
            self._filled = text, map_leaf_nodes(self._bare_root, filled)
        return self._filled[1]


def _held_array(form: ArrayForm, holders: tuple[RankShards, ...]) -> HeldArray:
    """An array that is no tensor travels as its bytes."""
    return HeldArray(form.shape if form.is_tensor else (form.nbytes,), DTYPE_NAMES[form.read_as], holders)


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
    """Returns the replica that `rank` lies in."""
    ranks = [rank] if sharding is None else [r for r in sharding.mesh.ranks(rank) if same_replica(sharding, r, rank)]
    return (RankShards(rank_order.listed(sorted(ranks)), sharding),)


@functools.lru_cache(maxsize=256)
def _digest_if_shared(holders: tuple[RankShards, ...]) -> str | None:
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
                        f"on {name_ranks(ranks)}. {cures_for([path])}",
                        path=path,
                        ranks=[*first_ranks, *ranks],
                    )
        return {key: value for key, (_, value) in firsts.items()}


def _unite(
    session: Session, scan: Scan | None, recent: Recent[LiveUnion], policy: MismatchPolicy
) -> tuple[LiveUnion, Mapping[str, Any]]:
    """Returns the union, and this call's plain values. Collective; a rank that has nothing has no `scan`."""
    leader = _UnionLeader(session, recent, policy)

    def summary() -> TreeSummary:
        if scan is None:
            return TreeSummary(None, {}, recent.tokens(), str(policy))
        own = {ascii(leaf.path): leaf.node.encoded for leaf in scan.leaves if type(leaf) is ValueLeaf}
        return TreeSummary(TreePart(scan.root, scan.leaves).digest, own, recent.tokens(), str(policy))

    reply = session.step(summary, leader.begin) or exchange_outlines(session, scan, leader.unite)[0]
    if reply.document is not None:
        arguments = reply.token, reply.document, session.ranks, session.world_size, policy.must_agree
        recent.add(reply.token, without_collector(LiveUnion, *arguments))
    return recent.get(reply.token), reply.values


@functools.lru_cache(maxsize=256)
def _equal_holders(holders: tuple[RankShards, ...], rank: int) -> tuple[RankShards, ...]:
    """Returns the holders whose shard is the same as that of `rank`."""
    table = ShardTable(holders)
    return (RankShards(rank_order.listed(table.ranks_at[table.shard_of[rank]]), None),)


class UnitedOutline(Outline):
    """A union with one call's plain values and inner outlines. The ranks of another job can have it too."""

    keeps = Keeps(ranks=True, key_types=True, empty_containers=True, ties=True)
    words = SENT
    location = "the ranks' trees"

    def __init__(self, union: LiveUnion, plain_values: Mapping[str, Any], savers: RankOrder) -> None:
        self.union, self.plain_values, self.savers = union, plain_values, savers
        self.root = union.with_values(plain_values)
        self.held_arrays: list[HeldArray] = list(union.held_arrays)
        """Who holds each array, by its number. The arrays of the inner outlines follow the union's."""
        self.gathered: Sequence[tuple[Sequence[int], InnerOutlines]] = ()
        self._inner_numbers: dict[ArrayNode, int] = {}
        self._inner: dict[tuple[int, str], Node] = {}
        """The inner outlines, by rank and name."""

    def take_inner(self, gathered: Sequence[tuple[Sequence[int], InnerOutlines]], world_size: int) -> None:
        """Numbers the arrays of the inner outlines. Every rank gets the same numbers."""
        self.gathered, numbers = gathered, dict[tuple[str, tuple[RankShards, ...]], int]()
        for ranks, outlines in gathered:
            for name, encoded in outlines:
                root, whole = document.decode(encoded, world_size, is_per_rank=True), self.union.numbers.get(name)
                self._inner |= {(rank, name): root for rank in ranks}
                for node in (each for each in leaf_nodes(root) if isinstance(each, ArrayNode)):
                    if whole is None:
                        holders = _one_replica(node.form.sharding, node.writer)
                    else:  # Any rank that has the same shard of the whole tensor can send this part of it.
                        holders = _equal_holders(self.held_arrays[whole].holders, node.writer)
                    number = self._inner_numbers[node] = numbers.setdefault((node.name, holders), len(self.held_arrays))
                    if number == len(self.held_arrays):
                        self.held_arrays.append(_held_array(node.form, holders))

    def number_of(self, node: ArrayNode) -> int:
        return self._inner_numbers[node] if node in self._inner_numbers else self.union.numbers[node.name]

    @property
    def identity(self) -> str:
        return digest([self.union.token, [list(each) for each in self.held_arrays[len(self.union.held_arrays) :]]])

    def per_rank_values(self, node: PerRankNode, indices: Sequence[int], path: Path) -> list[Node]:
        return [self._inner[rank, node.name] for rank in node.writers.take(indices)]

    def saved_parts(self, node: ArrayNode, rank: int, path: Path) -> SavedParts | None:
        parts = self._inner.get((rank, node.name))
        return None if parts is None else SavedParts.of_node(parts)


class LiveOutline(UnitedOutline):
    """Making one is collective, and compares what several ranks hold."""

    def __init__(
        self,
        session: Session,
        scan: Scan | None,
        recent: Recent[LiveUnion],
        policy: MismatchPolicy,
        device: torch.device,
    ) -> None:
        super().__init__(*_unite(session, scan, recent, policy), session.ranks)
        self._rank, self.policy = session.rank, policy
        self.own: dict[int, WrittenArray] = {}
        """This rank's shard of each array that it holds, by number."""
        self._contribution = Contribution(session.rank, policy, {})
        described = self._contribute(scan)
        if self.union.has_inner_trees or self.union.holders_digests:
            error = functools.partial(mismatch_error, SENT)
            gathered = self._contribution.copies.check(session, device, error, lambda: described, _with_outlines)
            self.take_inner(gathered, session.world_size)
            held = {each.name: each for each in self._contribution.arrays} if gathered else {}
            for node, number in self._inner_numbers.items():
                if node.name in held and self._rank in self.held_arrays[number].holders[0].ranks:
                    self.own[number] = held[node.name]

    def _contribute(self, scan: Scan | None) -> InnerOutlines:
        """Notes what this rank holds and must compare, and returns the inner outlines that it has to describe."""
        union, contribution, rank = self.union, self._contribution, self._rank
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
                if node.in_parts and rank not in _one_replica(node.form.sharding, node.writer)[0].ranks:
                    copies.add(node.name)
                if (name := union.holders_digests.get(node)) is not None:
                    if (group := groups.get(key := (name, id(form)))) is None:
                        shard = 0 if form.sharding is None else shard_index(form.sharding, rank)
                        group = groups[key] = CopyGroup(digest([name, shard]))
                    contribution.compare(group, leaf.path, leaf.node, leaf.data)
        self.own = {union.numbers[each.name]: each for each in contribution.arrays if each.name in union.numbers}
        inner = contribution.inner_outlines
        return [(name, document.encode(root)) for name, root in inner.items() if name not in copies]

    def shards(self) -> dict[int, torch.Tensor]:
        return {number: as_tensor(each.data) for number, each in self.own.items()}


def _with_outlines(votes: Sequence[Vote[InnerOutlines]]) -> list[tuple[Sequence[int], InnerOutlines]]:
    return [(list(ranks), outlines) for ranks, outlines in votes if outlines]
