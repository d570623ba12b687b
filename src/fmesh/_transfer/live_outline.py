"""The live trees of all ranks as one Outline, which a `like` is matched against as it would be against a checkpoint.

The value of a PerRank and the parts of a tensor subclass differ between ranks, so the union leaves them closed. Each
rank then offers these *inner trees* in a second tree, under keys that say whose they are, and that is united likewise.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from fmesh._job.messages import digest
from fmesh._job.session import Session
from fmesh._mesh.mesh import Mesh, make_mesh
from fmesh._mesh.queries import flat_index, holds
from fmesh._outline import values
from fmesh._outline.nodes import (
    DICT,
    ArrayForm,
    ArrayNode,
    ContainerNode,
    Keeps,
    Node,
    Outline,
    PerRankNode,
    PickleNode,
    SavedParts,
    ValueNode,
    leaf_nodes,
    map_leaf_nodes,
    walk,
)
from fmesh._outline.scan import ArrayLeaf, Leaf, PerRankLeaf, Scan, ValueLeaf
from fmesh._sharding.holders import shard_index
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._tensors.memory import Data, bytes_of
from fmesh._tensors.subclasses import Parts
from fmesh._transfer.old_recent import Recent
from fmesh._transfer.old_uniting import Union, unite
from fmesh._transfer.routes import Supply
from fmesh._tree.selection import Selection
from fmesh._tree.traversal import Path
from fmesh._union.copies import Copies, CopyGroup, MismatchPolicy

_ELSEWHERE = "the tensor at"
"""Tags the value that stands for a leaf of a PerRank which is offered apart from it.

That is a DTensor, whose shards may lie within several of the values, or a leaf that alone may differ between copies.
After the tag come its key and, if only one replica of it is offered there, its whole sharding.
"""
_MAY_DIFFER = "the first copy of "
"""Starts the key of an inner tree whose copies are not compared."""
_INNER_POLICY = MismatchPolicy(exceptions=Selection([re.compile(f"^{_MAY_DIFFER}")]))


def _key(text: str, path: Path, policy: MismatchPolicy) -> str:
    return text if policy.must_agree(path) else _MAY_DIFFER + text


def _value_key(path: Path, index: int, policy: MismatchPolicy) -> str:
    return _key(f"value {index} of the PerRank at {path!a}", path, policy)


def _parts_key(path: Path, node: ArrayNode, rank: int, policy: MismatchPolicy) -> str:
    sharding = node.form.sharding
    return _key(
        f"the parts of shard {0 if sharding is None else shard_index(sharding, rank)} at {path!a}", path, policy
    )


def _own_replica(sharding: NamedSharding) -> NamedSharding | None:
    """The sharding without the axes that replicate, or None if no other is left."""
    splitting = {axis for axes in sharding.spec.partitions for axis in axes}
    kept = tuple([axis for axis in sharding.mesh.axis_names if axis in splitting])
    return NamedSharding(sharding.mesh[kept], sharding.spec) if kept else None


def _as_tensor(data: Data) -> torch.Tensor:
    return data if isinstance(data, torch.Tensor) else torch.from_numpy(np.array(bytes_of(data), dtype=np.uint8))


class _InnerTrees:
    """One rank's."""

    def __init__(self, rank: int, policy: MismatchPolicy) -> None:
        self._rank, self._policy = rank, policy
        self.users_paths: dict[Node, Path] = {}
        """Where each array lies in the tree that the user passed."""
        self._children: dict[str, Node] = {}
        self._data: dict[Node, Data | Parts] = {}

    def add_parts(self, leaf: ArrayLeaf, parts: Parts, users_path: Path) -> None:
        key, arrays = _parts_key(leaf.path, leaf.node, self._rank, self._policy), {}
        for name, tensor in parts.tensors.items():
            arrays[name] = ArrayNode(ArrayForm("tensor", DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)), key + name)
            self._data[arrays[name]], self.users_paths[arrays[name]] = tensor, users_path
        self._children[key] = SavedParts(values.encode(parts.recipe), arrays).as_node()

    def add_value(self, leaf: PerRankLeaf, united: PerRankNode) -> None:
        over, replaced = leaf.node.form.over, dict[Node, Node]()
        indices = {rank: index for index, rank in enumerate(united.writers.expand())} if over is None else {}

        def index_of(rank: int) -> int:
            """Of the value that a rank has, or -1."""
            return indices.get(rank, -1) if over is None else flat_index(over, rank) if holds(over, rank) else -1

        key = _value_key(leaf.path, index_of(self._rank), self._policy)
        spans = functools.cache(lambda mesh: digest(sorted(set(map(index_of, mesh.ranks(self._rank))))))
        for inner in leaf.inner.leaves:
            if isinstance(inner, ArrayLeaf):
                replaced[inner.node] = self._inner_array(inner, key, spans)
            elif self._is_exception(inner.path, key):
                replaced[inner.node] = self._apart(inner.node, inner.path, key)
        self._children[key] = map_leaf_nodes(leaf.inner.root, replaced)

    def _inner_array(self, leaf: ArrayLeaf, key: str, spans: Callable[[Mesh[Any]], str]) -> Node:
        """`spans` gives a name for the values that this rank's copy of a mesh reaches into."""
        node = attrs.evolve(leaf.node, name=key + leaf.node.name)
        self._data[node], self.users_paths[node] = leaf.data, leaf.path
        if (sharding := node.form.sharding) is not None:
            replica = _own_replica(sharding)
            span = spans(replica.mesh) if replica else spans(make_mesh((1,), ("own",), ranks=[self._rank]))
            if span == spans(sharding.mesh):
                return self._apart(node, leaf.path, f"the values {span}")
            # Its replicas lie within different values, so each is an array of its own.
            own = attrs.evolve(node, form=attrs.evolve(node.form, sharding=replica))
            self._data[own], self.users_paths[own] = leaf.data, leaf.path
            return self._apart(own, leaf.path, f"a replica in the values {span}", values.encode(sharding))
        return self._apart(node, leaf.path, key) if self._is_exception(leaf.path, key) else node

    def _is_exception(self, path: Path, key: str) -> bool:
        """Whether a leaf may differ between copies, though the rest of its PerRank may not."""
        return not (key.startswith(_MAY_DIFFER) or self._policy.must_agree(path))

    def _apart(self, node: Node, path: Path, owner: str, *sharding: object) -> Node:
        place = _key(f"{path!a} of {owner}", path, self._policy)
        self._children[place] = node
        return ValueNode([_ELSEWHERE, place, *sharding])

    def scan(self) -> Scan | None:
        root, leaves = ContainerNode(DICT, self._children), list[Leaf]()
        for path, node in walk(root):
            if isinstance(node, ArrayNode):
                leaves.append(ArrayLeaf(path, node, self._data[node]))
            elif isinstance(node, ValueNode):
                leaves.append(ValueLeaf(path, node))
        return Scan(root, leaves) if self._children else None


class LiveOutline(Outline):
    """Making one is collective."""

    keeps = Keeps(ranks=True, key_types=True, empty_containers=True, ties=True)
    location = "the ranks' trees"

    def __init__(self, session: Session, scan: Scan | None, recent: Recent[Union], policy: MismatchPolicy) -> None:
        self.savers = session.ranks
        self.own: dict[int, tuple[torch.Tensor, ArrayLeaf]] = {}
        """This rank's shard of each array that it holds, by number."""
        self.copies = Copies()
        """Those of its shards that other ranks hold too."""
        self._unions: list[Union] = []
        self._policies: dict[Union, MismatchPolicy] = {}
        self._inner: dict[str, Node] = {}
        self._stands_for: dict[ArrayNode, ArrayNode] = {}
        union, self.root = unite(session, scan, recent, policy)
        inner = self._take(union, scan, session.rank, policy, {})
        while union.has_inner_trees:
            scan = inner.scan()
            union, root = unite(session, scan, recent, _INNER_POLICY)
            self._inner |= root.children if isinstance(root, ContainerNode) else {}
            inner = self._take(union, scan, session.rank, _INNER_POLICY, inner.users_paths)
        self.has_copies = any(each.shared_by for each in self._unions)
        """It is the same on all ranks."""

    @property
    def identity(self) -> str:
        return " ".join([each.token for each in self._unions])

    def _take(
        self, union: Union, scan: Scan | None, rank: int, policy: MismatchPolicy, users_paths: Mapping[Node, Path]
    ) -> _InnerTrees:
        first, inner = sum([len(each.supplies) for each in self._unions]), _InnerTrees(rank, policy)
        self._unions.append(union)
        self._policies[union] = policy
        groups: dict[tuple[str, int], CopyGroup] = {}
        for leaf in () if scan is None else scan.leaves:
            node = union.nodes.get(leaf.path)  # It may be another rank's, where the policy lets them differ.
            if type(leaf) is PerRankLeaf and isinstance(node, PerRankNode):
                inner.add_value(leaf, node)
            elif type(leaf) is ArrayLeaf and not leaf.is_outside and isinstance(node, ArrayNode):
                path, form = users_paths.get(leaf.node, leaf.path), leaf.node.form
                if isinstance(leaf.data, Parts):
                    inner.add_parts(leaf, leaf.data, path)
                    continue
                self.own[first + union.number_of[node]] = _as_tensor(leaf.data), leaf
                if (holders := union.shared_by.get(node)) is not None:
                    if (group := groups.get(key := (holders, id(form)))) is None:
                        shard = 0 if form.sharding is None else shard_index(form.sharding, rank)
                        group = groups[key] = CopyGroup(digest([first, holders, shard]))
                    self.copies.add_array(group, path, leaf.data)
        return inner

    def supplies(self) -> list[Supply]:
        """By number."""
        return [supply for union in self._unions for supply in union.supplies]

    def number_of(self, node: ArrayNode) -> int:
        first = 0
        for union in self._unions:
            if (number := union.number_of.get(self._stands_for.get(node, node))) is not None:
                return first + number
            first += len(union.supplies)
        raise LookupError(node.name)

    @functools.cached_property
    def _places(self) -> dict[Node, tuple[Path, MismatchPolicy]]:
        return {node: (path, self._policies[union]) for union in self._unions for path, node in union.nodes.items()}

    def per_rank_values(self, node: PerRankNode, indices: Sequence[int], path: Path) -> list[Node]:
        (place, policy), found = self._places[node], []
        for index in indices:
            root = self._inner[_value_key(place, index, policy)]
            marks = [each for each in leaf_nodes(root) if isinstance(each, ValueNode) and type(each.encoded) is list]
            arrays = {mark: self._offered_apart(*mark.encoded[1:]) for mark in marks if mark.encoded[0] == _ELSEWHERE}
            found.append(map_leaf_nodes(root, arrays))
        return found

    def _offered_apart(self, key: str, sharding: object = None) -> Node:
        node = self._inner[key]
        if sharding is None or not isinstance(node, ArrayNode):
            return node
        whole = attrs.evolve(node, form=attrs.evolve(node.form, sharding=values.decode(sharding)))
        self._stands_for[whole], self._places[whole] = node, self._places[node]
        return whole

    def saved_parts(self, node: ArrayNode, rank: int, path: Path) -> SavedParts | None:
        place, policy = self._places[node]
        parts = self._inner.get(_parts_key(place, self._stands_for.get(node, node), rank, policy))
        return None if parts is None else SavedParts.of_node(parts)

    def unpickled(self, node: PickleNode) -> Node:
        raise TypeError("a live tree holds no pickle.")
