"""Rank 0's part of a save: the union of the trees that ranks propose, and who holds each leaf. Nothing here acts.

Ranks with equal trees are one *party*, so the work follows the number of distinct trees, not of ranks.
"""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs

from fmesh._binding.claims import absent_from_copies
from fmesh._checkpoint.formats.native.document import OUTSIDE
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path, name_ranks, some
from fmesh._mesh import rank_order
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text
from fmesh._mesh.rank_order import RankOrder
from fmesh._state.outline import Array, Container, Form, Marked, Names, Node, Simple, child_name, mesh_of
from fmesh._tree.traversal import Path

Parties: TypeAlias = tuple[int, ...]
Offers: TypeAlias = list[tuple[int, Node]]
"""What each party has at one path."""

IDLE = -1
"""In place of a set of holders: this rank neither writes nor compares the leaf."""

CURES = (
    "If it is meant to differ, wrap it in fmesh.PerRank(value, over=...) or give each its own key; "
    "to keep the lowest rank's, pass on_mismatch='first'."
)
SPREAD_FROM = 1 << 20


def choose_anchor(holders: RankOrder, name: str, form: Array, *, verified: bool) -> int:
    """Large replicated arrays are spread over their holders. Small ones stay together, so readers open few files."""
    if verified and form.nbytes >= SPREAD_FROM:
        return holders[zlib.crc32(name.encode()) % len(holders)]
    return holders.lowest


def _comparable(first: Node, second: Node) -> bool:
    a, b = first.form, second.form
    if isinstance(a, Array) and isinstance(b, Array):
        return attrs.evolve(a, sharding=None) == attrs.evolve(b, sharding=None) and a.cuts == b.cuts
    if isinstance(a, Marked) and isinstance(b, Marked):
        return (a.over and a.over.size) == (b.over and b.over.size)
    if isinstance(a, Container) and (not a.is_mapping or a.kind == "fields"):
        return a == b and list(first.children or ()) == list(second.children or ())
    return a == b


def describe(node: Node) -> str:
    form = node.form
    if isinstance(form, Array):
        grad = " that requires grad" if form.requires_grad else ""
        return f"a {form.dtype} {form.kind} of shape {form.shape}{grad}" + (
            f" as {form.sharding}" if form.sharding else ""
        )
    if isinstance(form, Container):
        return f"a {form.kind} of {len(node.children or ())}"
    return f"a PerRank over {form.over or 'all ranks'}" if isinstance(form, Marked) else "a plain value"


@attrs.define(eq=False)
class _Leaf:
    node: Node
    usual_name: str | None
    holding: Offers
    parties: Parties
    variants: dict[Form, list[int]]
    tied_to: "_Leaf | None" = None


@attrs.define(eq=False)
class _Tie:
    leaves: list[_Leaf]
    names: dict[int, str]
    """What each party calls the one array behind these leaves."""

    def takes(self, other: "_Tie", *, verified: bool) -> bool:
        # Unverified, each leaf is its lowest holder's, so only that party's ties mean equal values.
        if any(self.names.get(party, name) != name for party, name in other.names.items()) or not (
            verified or min(self.names) == min(other.names)
        ):
            return False
        self.leaves += other.leaves
        self.names |= other.names
        return True


class Union:
    def __init__(self, proposals: Sequence[tuple[Sequence[int], Node]], *, verified: bool) -> None:
        """`verified` says that differing holders are an error. Otherwise the lowest rank's leaf is kept."""
        self._members = [ranks for ranks, _ in proposals]
        self._roots = [root for _, root in proposals]
        self._verified = verified
        self._orders: dict[Parties, RankOrder] = {}
        self._complete: set[tuple[Parties, Mesh[Any]]] = set()
        self._leaves: list[_Leaf] = []
        self._leaf_of: dict[Node, _Leaf] = {}
        self._awaiting: dict[int, list[Node]] = {}
        self.root = self._merge(list(enumerate(self._roots)), (), None, ())
        self._own_leaves = [_leaves_of(root) for root in self._roots]
        self._find_ties()
        self._place_leaves()

    def _ranks(self, parties: Parties) -> RankOrder:
        if parties not in self._orders:
            members = [self._members[party] for party in parties]
            if len(parties) == len(self._members):
                self._orders[parties] = rank_order.strided(0, [(sum(map(len, members)), 1)])
            else:
                self._orders[parties] = rank_order.listed(sorted(itertools.chain(*members)))
        return self._orders[parties]

    def _merge(self, offers: Offers, path: Path, name: str | None, heirs: Parties) -> Node:
        """`heirs` are parties whose own subtree lost to another here or above, and who get the winner's."""
        first = offers[0][1]
        if len(offers) > 1:
            party, first = next((offer for offer in offers if offer[1].anchor != OUTSIDE), offers[0])
            odd = [offer for offer in offers if offer[1].form != first.form or first.children is not None]
            odd = [offer for offer in odd if not _comparable(first, offer[1])]
            if odd and self._verified:
                raise CheckpointError(
                    f"ranks that save one path must save the same thing, but {name_path(path)} is {describe(first)} on "
                    f"{name_ranks(self._members[party])} and {describe(odd[0][1])} on "
                    f"{name_ranks(self._members[odd[0][0]])}. {CURES}"
                )
            losers = {party for party, _ in odd}
            offers, heirs = [offer for offer in offers if offer[0] not in losers], (*heirs, *losers)
        node = Node(first.form)
        if len(offers) + len(heirs) < len(self._members):
            node.ranks = self._ranks(tuple(sorted([*heirs, *(party for party, _ in offers)])))
        if first.children is None:
            self._add_leaf(node, offers, path, name)
            return node
        by_key: dict[Any, Offers] = {}
        for party, offer in offers:
            for key, child in (offer.children or {}).items():
                by_key.setdefault(key, []).append((party, child))
        node.children = {
            key: self._merge(each, path + (key,), child_name(name, key), heirs) for key, each in by_key.items()
        }
        if len(offers) > 1:
            places = {key: place for place, key in enumerate(by_key)}
            owns = [(party, list(offer.children or ())) for party, offer in offers[1:]]
            node.orders = tuple(
                (self._ranks((party,)), keys) for party, keys in owns if keys != sorted(keys, key=places.__getitem__)
            )
        return node

    def _add_leaf(self, node: Node, offers: Offers, path: Path, name: str | None) -> None:
        holding = [offer for offer in offers if offer[1].anchor != OUTSIDE]
        if not holding:
            raise CheckpointError(f"cannot save {name_path(path)}: only ranks outside its mesh passed it.")
        variants: dict[Form, list[int]] = {}
        for party, offer in offers:
            variants.setdefault(offer.form, []).append(party)
        for form, parties in variants.items():
            if len(parties) < len(self._members) and (mesh := mesh_of(form)) is not None:
                self._check_complete(tuple(parties), mesh, path)
        leaf = _Leaf(node, name, holding, tuple([party for party, _ in holding]), variants)
        self._leaves.append(leaf)
        for _, offer in holding:
            self._leaf_of[offer] = leaf

    def _check_complete(self, parties: Parties, mesh: Mesh[Any], path: Path) -> None:
        if (parties, mesh) not in self._complete:
            present = set(self._ranks(parties).expand())
            if absent := absent_from_copies(mesh, present):
                raise CheckpointError(
                    f"every rank in a mesh must save what lies on it, but {name_ranks(present)} passed "
                    f"{name_path(path)} on {mesh_text(mesh)}, and {name_ranks(absent)} did not."
                )
            self._complete.add((parties, mesh))

    def _find_ties(self) -> None:
        """Leaves are tied if some party ties them and none that has both keeps them apart.

        One party's word is not enough: on one rank alone, empty shards may only look tied.
        """
        groups: dict[_Leaf, _Tie] = {}
        for leaves in self._own_leaves:
            firsts: dict[str, Node] = {}
            for offer in leaves:
                if type(offer.form) is not Array or firsts.setdefault(offer.name, offer) is offer:
                    continue
                pair = [self._leaf_of[each] for each in (firsts[offer.name], offer) if each in self._leaf_of]
                ties = [groups.get(leaf) or _Tie([leaf], {p: n.name for p, n in leaf.holding}) for leaf in pair]
                if len(ties) == 2 and ties[0] is not ties[1] and ties[0].takes(ties[1], verified=self._verified):
                    groups.update(dict.fromkeys([pair[0], *ties[1].leaves], ties[0]))
        roots: dict[_Tie, _Leaf] = {}
        for leaf in self._leaves if groups else ():
            if leaf in groups and roots.setdefault(groups[leaf], leaf) is not leaf:
                leaf.tied_to = roots[groups[leaf]]

    def _place_leaves(self) -> None:
        names = Names()
        for leaf in sorted(self._leaves, key=lambda leaf: leaf.tied_to is not None):
            node, holders = leaf.node, self._ranks(leaf.parties)
            if node.form is Simple.VALUE:
                continue
            if leaf.tied_to is None:
                node.name = names.take(leaf.usual_name)
            if isinstance(node.form, Marked):
                over = node.form.over
                node.value = holders if over is None else rank_order.listed(over.ranks(holders[0]))
            elif isinstance(node.form, Array) and leaf.tied_to is None:
                node.anchor = choose_anchor(holders, node.name, node.form, verified=self._verified)
                if len(leaf.variants) > 1:
                    node.form = next(
                        n.form for p, n in leaf.holding if self._ranks((p,)).position(node.anchor) is not None
                    )
            elif isinstance(node.form, Array) and leaf.tied_to and isinstance(leaf.tied_to.node.form, Array):
                node.name, node.anchor = leaf.tied_to.node.name, leaf.tied_to.node.anchor
                node.form = attrs.evolve(node.form, sharding=leaf.tied_to.node.form.sharding)
            if len(leaf.variants) > 1 or node.form not in leaf.variants:
                others = [(form, parties) for form, parties in leaf.variants.items() if form != node.form]
                node.others = tuple((self._ranks(tuple(parties)), form) for form, parties in others)

    def instructions(self) -> dict[str, Any]:
        """For each party, the holders of its leaves as runs, and the few leaves that need more. See `share.py`."""
        sets: dict[Parties, int] = {(party,): party for party in range(len(self._members))}
        mixed: dict[_Leaf, int] = {}
        parties = []
        for party, leaves in enumerate(self._own_leaves):
            holders, renamed, apart, tied = [], [], [], []
            awaiting = self._awaiting[self._members[party][0]] = []
            for index, offer in enumerate(leaves):
                leaf = self._leaf_of.get(offer)
                if leaf is None or (leaf.tied_to is not None and leaf.tied_to.parties == leaf.parties):
                    holders.append(IDLE)
                    continue
                holders.append(sets.setdefault(leaf.parties, len(sets)))
                if offer.form is Simple.VALUE:
                    if leaf.parties[0] == party:
                        awaiting.append(leaf.node)
                elif leaf.tied_to is not None:
                    tied.append(index)
                elif offer.name != leaf.node.name:
                    renamed.append([index, leaf.node.name])
                if len(leaf.variants) > 1:
                    apart.append([index, mixed.setdefault(leaf, len(mixed))])
            runs = [[number, len(list(run))] for number, run in itertools.groupby(holders)]
            parties.append({"holders": runs, "renamed": renamed, "mixed": apart, "tied": tied})
        return {"sets": [self._ranks(each).state() for each in sets], "parties": parties}

    def fill_values(self, rank: int, sent: list[Any]) -> None:
        """Takes the plain values that `rank` is the lowest holder of."""
        for node, value in zip(self._awaiting.get(rank, []), sent, strict=True):
            node.value = value


def _leaves_of(root: Node) -> list[Node]:
    found, stack = [], [root]
    while stack:
        node = stack.pop()
        if node.children is None:
            found.append(node)
        else:
            stack += reversed(node.children.values())
    return found


def mismatch(first: int, second: int, paths: list[str]) -> CheckpointError:
    return CheckpointError(
        f"ranks that save one path must save the same thing, but {some(paths)} "
        f"differ{'s' if len(paths) == 1 else ''} between rank {first} and rank {second}. {CURES}"
    )
