"""A rank's side of telling rank 0 what it has. Nothing here acts."""

import functools
import heapq
import zlib
from collections.abc import Container, Iterator, Sequence
from typing import Any

import attrs
from xxhash import xxh3_64_intdigest

from fmesh._checkpoint.formats.native import document
from fmesh._checkpoint.saving.messages import OfferedOutline, Proposal, SaveOptions, SendOutlines, SplitOff
from fmesh._job.messages import digest
from fmesh._mesh.rank_order import Strided
from fmesh._state.outline import ATTRIBUTES, ContainerNode, KeyOrder, Node, leaf_nodes
from fmesh._state.scan import ArrayLeaf, Leaf, Scan

_FAMILY_SAMPLE = 4
_SOME_RANK = Strided(0, ())  # Rank 0 puts in the ranks that made the offer.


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
    def __init__(self, scan: Scan, options: SaveOptions, rank: int, leader: int = 0) -> None:
        self._options, self._rank, self._leader = options, rank, leader
        self.parts = [TreePart(scan.root, scan.leaves)]
        # A few keys of a rank's own are unlikely to be among the names with the lowest hashes.
        hashes = [xxh3_64_intdigest(name.encode()) for name in self.parts[0].array_names()]
        self._family = digest(heapq.nsmallest(_FAMILY_SAMPLE, hashes))

    def first(self) -> Proposal:
        return self._proposal(self.parts if self._rank == self._leader else [])

    def answer(self, request: SendOutlines | SplitOff) -> Proposal:
        if isinstance(request, SendOutlines):
            return self._proposal(self.parts if self._rank in request.ranks else [])
        self.parts = _split(self.parts[0], set(request.known_keys))
        return self._proposal(self.parts[1:])

    def _proposal(self, sent: Sequence[TreePart]) -> Proposal:
        digests = [part.digest for part in self.parts]
        return Proposal(self._options, digests, self._family, {part.digest: part.outline for part in sent})


def _keyed_children(node: Node, parent_hash: int) -> Iterator[tuple[Any, Node, int]]:
    """The children that other ranks may lack, each with a hash of its path."""
    if isinstance(node, ContainerNode) and node.form.takes_any_keys:
        for key, child in node.children.items():
            if key is not ATTRIBUTES:
                yield key, child, zlib.crc32(ascii(key).encode(), parent_hash)


def key_hashes(node: Node, parent_hash: int = 0) -> Iterator[int]:
    for _, child, path_hash in _keyed_children(node, parent_hash):
        yield path_hash
        yield from key_hashes(child, path_hash)


def _split(whole: TreePart, known: Container[int]) -> list[TreePart]:
    """The common part and the rank's own, or the whole if it has no keys of its own or a tie would be cut."""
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
