"""How the leader learns the outlines of all ranks. A save and a reshard both begin with `exchange_outlines`.

Ranks name their outlines by digest, and each distinct outline is sent once, so no message grows as tensors times ranks.
The exchange takes one step if all ranks have the same tree, and two for pipeline stages. If ranks also have keys of
their own, every outline differs. The leader then reads one outline of each *family* of similar ones, and the other
ranks split off the keys that it has not seen, so that the rest of their outlines is equal again.
"""

import functools
import heapq
import zlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import attrs
from xxhash import xxh3_64_intdigest

from fmesh._core.collector import without_collector
from fmesh._job.failures import ranks_by
from fmesh._job.messages import digest, message
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._mesh.rank_order import Strided
from fmesh._outline import document
from fmesh._outline.document import Document
from fmesh._outline.nodes import ATTRIBUTES, ContainerNode, KeyOrder, Node, leaf_nodes
from fmesh._outline.scan import ArrayLeaf, Leaf, Scan
from fmesh._union.union import Offer

D = TypeVar("D")

_NO_OFFERS: Mapping[str, Offer] = {}
_FAMILY_SAMPLE = 4
_SOME_RANK = Strided(0, ())  # The leader replaces this with the ranks that made the offer.
FEW_OUTLINES = 16
"""If the leader lacks at most this many outlines, it asks for them whole."""


@message
@attrs.frozen
class OfferedOutline:
    document: Document
    outside: Sequence[int]
    """The indices, among the leaves, of the arrays whose mesh leaves the sender out."""


@message
@attrs.frozen
class Proposal:
    """What each rank sends in each step, until the leader has every outline."""

    options: object
    digests: Sequence[str]
    """The digest of the rank's whole outline or, after a SplitOff, those of the common part and of its own part."""
    family: str
    """A digest that is likely to be equal on ranks that have nearly the same arrays."""
    outlines: Mapping[str, OfferedOutline]
    """The outlines that the leader needs from this rank, by digest."""


@message
@attrs.frozen
class SendOutlines:
    """The leader's request that these ranks send their outlines, which it lacks."""

    ranks: Sequence[int]


@message
@attrs.frozen
class SplitOff:
    """The leader's request, when many outlines differ, that ranks offer the keys that it has not seen separately."""

    known_keys: Sequence[int]


@attrs.frozen
class TreePart:
    """A rank's tree, or a part of it that is offered by itself."""

    root: Node
    leaves: Sequence[Leaf]

    @functools.cached_property
    def outline(self) -> OfferedOutline:
        outside = [index for index, leaf in enumerate(self.leaves) if type(leaf) is ArrayLeaf and leaf.is_outside]
        return OfferedOutline(document.encode(self.root, with_values=False), outside)

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.outline)

    def array_names(self) -> set[str]:
        return {leaf.node.name for leaf in self.leaves if type(leaf) is ArrayLeaf}


class Proposer:
    """One rank's side of the exchange."""

    def __init__(self, scan: Scan, options: object, rank: int, leader: int = 0) -> None:
        self._options, self._rank, self._leader = options, rank, leader
        self.parts = [TreePart(scan.root, scan.leaves)]

    @functools.cached_property
    def _family(self) -> str:
        """Digests the array names with the lowest hashes, among which a few keys of a rank's own are unlikely to be."""
        hashes = [xxh3_64_intdigest(name.encode()) for name in self.parts[0].array_names()]
        return digest(heapq.nsmallest(_FAMILY_SAMPLE, hashes))

    def first(self, known: Container[str] = ()) -> Proposal:
        """`known` has the digests of the outlines that the leader has from earlier calls."""
        is_needed = self._rank == self._leader and self.parts[0].digest not in known
        return self._proposal(self.parts if is_needed else [])

    def answer(self, request: SendOutlines | SplitOff) -> Proposal:
        if isinstance(request, SendOutlines):
            return self._proposal(self.parts if self._rank in request.ranks else [])
        self.parts = _split(self.parts[0], set(request.known_keys))
        return self._proposal(self.parts[1:])

    def _proposal(self, sent: Sequence[TreePart]) -> Proposal:
        digests = [part.digest for part in self.parts]
        return Proposal(self._options, digests, self._family, {part.digest: part.outline for part in sent})


def _keyed_children(node: Node, parent_hash: int) -> Iterator[tuple[Any, Node, int]]:
    """Yields the children that other ranks may lack, each with its key and a hash of its path."""
    if isinstance(node, ContainerNode) and node.form.takes_any_keys:
        for key, child in node.children.items():
            if key is not ATTRIBUTES:
                yield key, child, zlib.crc32(ascii(key).encode(), parent_hash)


def _key_hashes(node: Node, parent_hash: int = 0) -> Iterator[int]:
    for _, child, path_hash in _keyed_children(node, parent_hash):
        yield path_hash
        yield from _key_hashes(child, path_hash)


def _split(whole: TreePart, known: Container[int]) -> list[TreePart]:
    """Returns the common part and the rank's own part, or just `whole` if no key is its own or a tie would be cut."""
    common_root, own_root = _split_node(whole.root, 0, known)
    if own_root is None:
        return [whole]
    owned = set(leaf_nodes(own_root))
    common = TreePart(common_root, [leaf for leaf in whole.leaves if leaf.node not in owned])
    own = TreePart(own_root, [leaf for leaf in whole.leaves if leaf.node in owned])
    return [whole] if common.array_names() & own.array_names() else [common, own]


def _split_node(node: Node, parent_hash: int, known: Container[int]) -> tuple[Node, Node | None]:
    if not isinstance(node, ContainerNode):
        return node, None
    common, own = dict(node.children), {}
    for key, child, path_hash in _keyed_children(node, parent_hash):
        if path_hash not in known:
            own[key] = common.pop(key)
            continue
        common[key], below = _split_node(child, path_hash, known)
        if below is not None:
            own[key] = below
    if not own:
        return node, None
    placed = {key: place for place, key in enumerate(node.children) if key not in common}
    order = KeyOrder(_SOME_RANK, list(placed), list(placed.values()))
    return ContainerNode(node.form, common), ContainerNode(node.form, own, key_orders=[order])


class OutlineInbox:
    """The leader's side of the exchange."""

    def __init__(self, world_size: int, known: Mapping[str, Offer] = _NO_OFFERS) -> None:
        self._world_size, self._known = world_size, known
        self._outlines: dict[str, tuple[Node, Container[Node]]] = {}
        self._has_split = False

    def take(self, votes: Sequence[Vote[Proposal]]) -> SendOutlines | SplitOff | dict[str, Offer]:
        """Returns the next request or, once no outline is lacking, the offers by digest, ordered by lowest rank."""
        for _, proposal in votes:
            for key, outline in proposal.outlines.items():
                if key not in self._outlines:
                    self._outlines[key] = self._decode(outline)
        by_digest = ranks_by((ranks, key) for ranks, proposal in votes for key in proposal.digests)
        for key in self._known.keys() & by_digest.keys():
            self._outlines.setdefault(key, (self._known[key].root, self._known[key].outside))
        lacking = sorted({ranks[0] for key, ranks in by_digest.items() if key not in self._outlines})
        if not lacking:
            return {key: Offer(sorted(ranks), *self._outlines[key]) for key, ranks in by_digest.items()}
        return SendOutlines(lacking) if self._has_split or len(lacking) <= FEW_OUTLINES else self._toward_split(votes)

    def _decode(self, outline: OfferedOutline) -> tuple[Node, frozenset[Node]]:
        root = document.decode(outline.document, self._world_size)
        leaves = leaf_nodes(root) if outline.outside else []
        return root, frozenset(leaves[index] for index in outline.outside)

    def _toward_split(self, votes: Sequence[Vote[Proposal]]) -> SendOutlines | SplitOff:
        firsts: dict[str, Vote[Proposal]] = {}
        for vote in votes:
            firsts.setdefault(vote.message.family, vote)
        if unread := [ranks[0] for ranks, proposal in firsts.values() if proposal.digests[0] not in self._outlines]:
            return SendOutlines(unread)
        self._has_split = True
        return SplitOff(sorted({key for root, _ in self._outlines.values() for key in _key_hashes(root)}))


def exchange_outlines(
    session: Session,
    scan: Scan | None,
    decide: Callable[[Mapping[str, Offer]], D],
    options: object = None,
    check_votes: Callable[[Sequence[Vote[Any]]], None] = lambda votes: None,
    known: Mapping[str, Offer] = _NO_OFFERS,
) -> tuple[D, Sequence[TreePart]]:
    """Takes steps until the leader has all the offers. Returns its decision, and the parts that this rank offered.

    `scan` is None on a rank that has nothing. `options` travel in each Proposal, for the leader's `check_votes`.
    `known` has offers of earlier calls in a world of this size, whose outlines then need not be sent again.
    """
    inbox = OutlineInbox(session.world_size, known)
    proposer = None if scan is None else Proposer(scan, options, session.rank, session.leader)

    def propose(request: SendOutlines | SplitOff | None) -> Proposal | None:
        if proposer is None:
            return None
        return proposer.first(known) if request is None else proposer.answer(request)

    def collect(votes: Sequence[Vote[Proposal | None]]) -> SendOutlines | SplitOff | D:
        check_votes(votes)
        offers = inbox.take([Vote(ranks, proposal) for ranks, proposal in votes if proposal is not None])
        return decide(offers) if isinstance(offers, dict) else offers

    request = None
    while True:
        answer = session.step(
            functools.partial(without_collector, propose, request), lambda votes: without_collector(collect, votes)
        )
        if not isinstance(answer, SendOutlines | SplitOff):
            return answer, proposer.parts if proposer else []
        request = answer
