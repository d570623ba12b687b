"""The union of the ranks' trees: who holds each leaf, which leaves are tied, and the name and writer of each array.

Ranks with equal trees make one *offer*, so the work follows the number of distinct trees and not of ranks. A rank may
be in two offers, each with a part of its tree, if the parts meet only in mappings.
"""

import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from fmesh._binding.claims import absent_from_copies
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path, name_ranks
from fmesh._mesh import rank_order
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text
from fmesh._mesh.rank_order import RankOrder
from fmesh._outline.nodes import (
    ALL_RANKS,
    STORED,
    ArrayForm,
    ArrayNode,
    ContainerForm,
    ContainerNode,
    Form,
    KeyOrder,
    Names,
    Node,
    PerRankNode,
    PickleNode,
    RankSet,
    Words,
    child_name,
    describe,
    leaf_nodes,
    mesh_of,
)
from fmesh._tree.traversal import Path
from fmesh._union.copies import MismatchPolicy, cures_for, cutting_of, same_path_rule
from fmesh._union.writers import choose_holder, writing_rank

OfferNumbers: TypeAlias = tuple[int, ...]


@attrs.frozen
class Offer:
    """An outline, and the ranks that have it, in ascending order."""

    ranks: Sequence[int]
    root: Node
    outside: Container[Node] = frozenset()
    """The arrays whose mesh leaves these ranks out."""


class Offered(NamedTuple):
    """What one offer has at some path."""

    offer: int
    node: Node


@attrs.frozen(eq=False)
class UnionLeaf:
    path: Path
    usual_name: str | None
    saved_by: RankSet
    held: Sequence[Offered]
    """The offers that have its data, in order. The first is that of the lowest rank."""
    offers: OfferNumbers
    """The numbers of the offers in `held`."""
    forms: dict[Form, list[int]]
    """The offers that have it in each form. Forms may differ in their mesh alone."""


@attrs.frozen(eq=False)
class _Branch:
    form: ContainerForm
    children: dict[Any, "UnionLeaf | _Branch"]
    saved_by: RankSet
    key_orders: Sequence[KeyOrder]


def _form(node: Node) -> Form:
    if isinstance(node, PickleNode):
        raise TypeError("a live tree holds no pickle.")
    return node.form


def _without_mesh(form: ArrayForm) -> object:
    return attrs.evolve(form, sharding=None), cutting_of(form.sharding)


def _alike(first: Node, second: Node) -> bool:
    """Whether two ranks may have these nodes at the same path."""
    if isinstance(first, ArrayNode) and isinstance(second, ArrayNode):
        return first.form == second.form or _without_mesh(first.form) == _without_mesh(second.form)
    if isinstance(first, PerRankNode) and isinstance(second, PerRankNode):
        return (first.form.over and first.form.over.size) == (second.form.over and second.form.over.size)
    if isinstance(first, ContainerNode) and isinstance(second, ContainerNode) and not first.form.takes_any_keys:
        return first.form == second.form and list(first.children) == list(second.children)
    return _form(first) == _form(second)


class TreeUnion:
    """The offers, merged into one tree. The constructor raises if they do not fit together."""

    def __init__(self, offers: Sequence[Offer], savers: RankOrder, policy: MismatchPolicy, words: Words) -> None:
        """`offers` are ordered by lowest rank. Where the policy lets them differ, that rank's subtree wins."""
        self.offers, self.policy, self._words = offers, policy, words
        self.leaves: list[UnionLeaf] = []
        self.leaf_of: dict[Node, UnionLeaf] = {}
        """The leaf that each offered node became, unless the node has no data or gave way to another rank's."""
        self._savers, self._saver_count = savers, len(savers)
        self._ranks: dict[OfferNumbers, RankOrder] = {}
        self._complete: set[tuple[OfferNumbers, Mesh[Any]]] = set()
        self._root = self._merge([Offered(number, offer.root) for number, offer in enumerate(offers)], (), None, ())

    def ranks(self, offers: OfferNumbers) -> RankOrder:
        """Returns the ranks of all these offers, in ascending order."""
        found = self._ranks.get(offers)
        if found is None:
            lists = [self.offers[number].ranks for number in offers]
            if len(lists[0]) == self._saver_count:
                found = self._savers
            else:
                found = rank_order.listed(sorted(set(itertools.chain(*lists))))
            self._ranks[offers] = found
        return found

    def outline(self, make_node: Callable[[UnionLeaf], Node]) -> Node:
        return _finish(self._root, make_node)

    def _merge(self, found: list[Offered], path: Path, name: str | None, losers: OfferNumbers) -> UnionLeaf | _Branch:
        """`losers` are offers whose own subtree gave way to another, here or above. They get the winner's back."""
        first = found[0]
        if len(found) > 1:
            first = next((each for each in found if each.node not in self.offers[each.offer].outside), first)
            if odd := [each for each in found if not _alike(first.node, each.node)]:
                if self.policy.must_agree(path):
                    raise self._mismatch(path, first, odd[0])
                lost = {each.offer for each in odd}
                found, losers = [each for each in found if each.offer not in lost], (*losers, *lost)
        numbers = tuple([each.offer for each in found])
        ranks = self.ranks(tuple(sorted(numbers + losers)) if losers else numbers)
        saved_by = ALL_RANKS if len(ranks) == self._saver_count else ranks
        if not isinstance(first.node, ContainerNode):
            return self._add_leaf(found, path, name, saved_by)
        containers = [(offer, node) for offer, node in found if isinstance(node, ContainerNode)]
        by_key: dict[Any, list[Offered]] = {}
        for offer, node in containers:
            for key, child in node.children.items():
                by_key.setdefault(key, []).append(Offered(offer, child))
        children = {
            key: self._merge(each, path + (key,), child_name(name, key), losers) for key, each in by_key.items()
        }
        return _Branch(first.node.form, children, saved_by, self._key_orders(containers, list(by_key)))

    def _key_orders(self, containers: list[tuple[int, ContainerNode]], merged: list[Any]) -> list[KeyOrder]:
        """Returns a KeyOrder for each offer whose keys would not otherwise come back in its own order."""
        if len(containers) == 1:
            return []
        places = {key: place for place, key in enumerate(merged)}
        whole: list[KeyOrder] = []
        added: list[KeyOrder] = []
        for offer, node in containers:
            keys = list(node.children)
            if node.key_orders:  # The node was split off a rank's container, and says where its keys go among the rest.
                added += [attrs.evolve(order, ranks=self.ranks((offer,))) for order in node.key_orders if order.keys]
            elif keys != sorted(keys, key=places.__getitem__):
                whole.append(KeyOrder(self.ranks((offer,)), keys, range(len(keys))))
        return whole + added

    def _mismatch(self, path: Path, first: Offered, odd: Offered) -> CheckpointError:
        ours, theirs = (self.offers[each.offer].ranks for each in (first, odd))
        return CheckpointError(
            f"{same_path_rule(self._words)}, but {name_path(path)} is {describe(first.node)} on {name_ranks(ours)} "
            f"and {describe(odd.node)} on {name_ranks(theirs)}. {cures_for([path])}",
            path=path,
            ranks=[*ours, *theirs],
        )

    def _add_leaf(self, found: list[Offered], path: Path, name: str | None, saved_by: RankSet) -> UnionLeaf:
        held = [each for each in found if each.node not in self.offers[each.offer].outside]
        if not held:
            text = f"cannot {self._words.save} {name_path(path)}: only ranks outside its mesh passed it."
            raise CheckpointError(text, path=path)
        forms: dict[Form, list[int]] = {}
        for offer, node in found:
            forms.setdefault(_form(node), []).append(offer)
        for form, offers in forms.items():
            if (len(self.offers) > 1 or saved_by is not ALL_RANKS) and (mesh := mesh_of(form)) is not None:
                self._check_complete(tuple(offers), mesh, path)
        leaf = UnionLeaf(path, name, saved_by, held, tuple([each.offer for each in held]), forms)
        self.leaves.append(leaf)
        for each in held:
            self.leaf_of[each.node] = leaf
        return leaf

    def _check_complete(self, offers: OfferNumbers, mesh: Mesh[Any], path: Path) -> None:
        if (offers, mesh) in self._complete:
            return
        present = self.ranks(offers)
        if len(present) < self._saver_count and (absent := absent_from_copies(mesh, present.expand())):
            raise CheckpointError(
                f"every rank in a mesh must {self._words.save} what lies on it, but {name_ranks(present.expand())} "
                f"passed {name_path(path)} on {mesh_text(mesh)}, and {name_ranks(absent)} did not.",
                path=path,
                ranks=absent,
            )
        self._complete.add((offers, mesh))


def _finish(part: UnionLeaf | _Branch, make_node: Callable[[UnionLeaf], Node]) -> Node:
    if isinstance(part, UnionLeaf):
        return make_node(part)
    children = {key: _finish(child, make_node) for key, child in part.children.items()}
    return ContainerNode(part.form, children, part.saved_by, part.key_orders)


@attrs.define(eq=False)
class _TiedLeaves:
    leaves: list[UnionLeaf]
    names: dict[int, str]
    """What each offer calls the one array behind these leaves."""

    @classmethod
    def of(cls, leaf: UnionLeaf) -> "_TiedLeaves":
        return cls([leaf], {offer: node.name for offer, node in leaf.held if isinstance(node, ArrayNode)})

    def can_join(self, other: "_TiedLeaves", union: TreeUnion) -> bool:
        if any(self.names.get(offer, name) != name for offer, name in other.names.items()):
            return False
        # A rank that has them in two offers keeps them apart too.
        ours, theirs = (tuple(sorted(a.names.keys() - b.names.keys())) for a, b in ((self, other), (other, self)))
        if ours and theirs and not set(union.ranks(ours).expand()).isdisjoint(union.ranks(theirs).expand()):
            return False
        # Where ranks may differ, each leaf is its lowest holder's, so only that rank's ties mean equal values.
        must_agree = all(union.policy.must_agree(leaf.path) for leaf in (*self.leaves, *other.leaves))
        return must_agree or min(self.names) == min(other.names)


def _find_ties(union: TreeUnion) -> dict[UnionLeaf, UnionLeaf]:
    """Maps each leaf that is tied to an earlier one to the earliest.

    Leaves are tied if some offer ties them and none that has both keeps them apart. One offer's word is not enough:
    on one rank alone, empty shards may only look tied.
    """
    ties: dict[UnionLeaf, _TiedLeaves] = {}
    for offer in union.offers:
        firsts: dict[str, UnionLeaf] = {}
        for node in leaf_nodes(offer.root):
            if type(node) is not ArrayNode or (leaf := union.leaf_of.get(node)) is None:
                continue
            if (first := firsts.setdefault(node.name, leaf)) is leaf:
                continue
            kept, added = (ties.get(each) or _TiedLeaves.of(each) for each in (first, leaf))
            if kept is not added and kept.can_join(added, union):
                kept.leaves += added.leaves
                kept.names |= added.names
                ties.update(dict.fromkeys([first, *added.leaves], kept))
    earliest: dict[_TiedLeaves, UnionLeaf] = {}
    found = {leaf: earliest.setdefault(ties[leaf], leaf) for leaf in union.leaves if leaf in ties}
    return {leaf: first for leaf, first in found.items() if first is not leaf}


class MergedTree:
    """A TreeUnion in which each array has been given its name and its writer."""

    def __init__(
        self, offers: Sequence[Offer], savers: RankOrder, policy: MismatchPolicy, words: Words = STORED
    ) -> None:
        self.union = TreeUnion(offers, savers, policy, words)
        self.ties = _find_ties(self.union)
        self.nodes: dict[UnionLeaf, ArrayNode | PerRankNode] = {}
        """The final node of each leaf but the plain values, which the offers do not include."""
        self.array_bytes = 0
        names = Names()
        for leaf in self.union.leaves:
            offered = leaf.held[0].node
            if isinstance(offered, ArrayNode):
                self.nodes[leaf] = self._array_node(leaf, offered.form, names)
            elif isinstance(offered, PerRankNode):
                self.nodes[leaf] = self._per_rank_node(leaf, offered, names.take(leaf.usual_name))

    def _array_node(self, leaf: UnionLeaf, form: ArrayForm, names: Names) -> ArrayNode:
        union = self.union
        must_agree = union.policy.must_agree(leaf.path)
        if (tied_to := self.ties.get(leaf)) is not None and isinstance(first := self.nodes[tied_to], ArrayNode):
            name, writer, form = first.name, first.writer, attrs.evolve(form, sharding=first.form.sharding)
        else:
            holder = choose_holder(union.ranks(leaf.offers), form, leaf.path, must_agree=must_agree)
            if len(leaf.forms) > 1:
                theirs = next(node for offer, node in leaf.held if holder in union.ranks((offer,)))
                form = theirs.form if isinstance(theirs, ArrayNode) else form
            name, writer = names.take(leaf.usual_name), writing_rank(holder, form, leaf.path, must_agree=must_agree)
            self.array_bytes += form.nbytes
        in_parts = any(isinstance(node, ArrayNode) and node.in_parts for _, node in (tied_to or leaf).held)
        return ArrayNode(form, name, writer, leaf.saved_by, self._other_forms(leaf, form), in_parts)

    def _per_rank_node(self, leaf: UnionLeaf, offered: PerRankNode, name: str) -> PerRankNode:
        holders, over = self.union.ranks(leaf.offers), offered.form.over
        writers = holders if over is None else rank_order.listed(over.ranks(holders[0]))
        return PerRankNode(offered.form, name, writers, leaf.saved_by, self._other_forms(leaf, offered.form))

    def _other_forms(self, leaf: UnionLeaf, form: Form) -> Sequence[tuple[RankOrder, Any]]:
        if len(leaf.forms) == 1 and form in leaf.forms:
            return ()
        return [(self.union.ranks(tuple(offers)), other) for other, offers in leaf.forms.items() if other != form]
