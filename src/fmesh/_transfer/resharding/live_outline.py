"""The live trees of all ranks as one Outline, which a `like` is matched against as it would be against a checkpoint.

The value of a PerRank and the parts of a tensor subclass differ between ranks, so the union leaves them closed. Each
rank then offers these *inner trees* in a second tree, under keys that say whose they are, and that is united likewise.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from fmesh._checkpoint.saving.messages import digest
from fmesh._job.session import Session
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import flat_index, holds
from fmesh._sharding.holders import shard_index
from fmesh._state import values
from fmesh._state.forms import DICT, ArrayForm
from fmesh._state.outline import (
    ArrayNode,
    ContainerNode,
    Keeps,
    Node,
    PerRankNode,
    PickleNode,
    SavedParts,
    ValueNode,
    leaf_nodes,
    map_leaf_nodes,
    walk,
)
from fmesh._state.scan import ArrayLeaf, Leaf, PerRankLeaf, Scan, ValueLeaf
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._tensors.memory import Data, bytes_of
from fmesh._tensors.subclasses import Parts
from fmesh._transfer.resharding.recent import Recent
from fmesh._transfer.resharding.traffic import Supply
from fmesh._transfer.resharding.uniting import Union, unite
from fmesh._tree.traversal import Path

_ELSEWHERE = "the tensor at"
"""Tags the value that stands for a DTensor within a PerRank. Its shards may lie within several of the values."""


def _value_key(path: Path, index: int) -> str:
    return f"value {index} of the PerRank at {path!a}"


def _parts_key(path: Path, node: ArrayNode, rank: int) -> str:
    sharding = node.form.sharding
    return f"the parts of shard {0 if sharding is None else shard_index(sharding, rank)} at {path!a}"


def _as_tensor(data: Data) -> torch.Tensor:
    return data if isinstance(data, torch.Tensor) else torch.from_numpy(np.array(bytes_of(data), dtype=np.uint8))


class _InnerTrees:
    """One rank's."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._children: dict[str, Node] = {}
        self._data: dict[Node, Data | Parts] = {}

    def add_parts(self, leaf: ArrayLeaf, parts: Parts) -> None:
        key, arrays = _parts_key(leaf.path, leaf.node, self._rank), {}
        for name, tensor in parts.tensors.items():
            arrays[name] = ArrayNode(ArrayForm("tensor", DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)), key + name)
            self._data[arrays[name]] = tensor
        self._children[key] = SavedParts(values.encode(parts.recipe), arrays).as_node()

    def add_value(self, leaf: PerRankLeaf, united: PerRankNode) -> None:
        over, replaced = leaf.node.form.over, {}
        indices = {rank: index for index, rank in enumerate(united.writers.expand())} if over is None else {}

        def index_of(rank: int) -> int:
            """Of the value that a rank has, or -1."""
            return indices.get(rank, -1) if over is None else flat_index(over, rank) if holds(over, rank) else -1

        key = _value_key(leaf.path, index_of(self._rank))
        spans = functools.cache(lambda mesh: digest(sorted(set(map(index_of, mesh.ranks(self._rank))))))
        for inner in leaf.inner.leaves:
            if isinstance(inner, ArrayLeaf):
                replaced[inner.node] = self._inner_array(inner, key, spans)
        self._children[key] = map_leaf_nodes(leaf.inner.root, replaced)

    def _inner_array(self, leaf: ArrayLeaf, key: str, spans: Callable[[Mesh[Any]], str]) -> Node:
        """`spans` gives a name for the values that this rank's copy of a mesh reaches into."""
        node = attrs.evolve(leaf.node, name=key + leaf.node.name)
        self._data[node] = leaf.data
        if (sharding := node.form.sharding) is None:
            return node
        place = f"{leaf.path!a} of the values {spans(sharding.mesh)}"
        self._children[place] = node
        return ValueNode([_ELSEWHERE, place])

    def scan(self) -> Scan | None:
        root, leaves = ContainerNode(DICT, self._children), list[Leaf]()
        for path, node in walk(root):
            if isinstance(node, ArrayNode):
                leaves.append(ArrayLeaf(path, node, self._data[node]))
            elif isinstance(node, ValueNode):
                leaves.append(ValueLeaf(path, node))
        return Scan(root, leaves) if self._children else None


class LiveOutline:
    """Making one is collective."""

    keeps = Keeps(ranks=True, key_types=True, empty_containers=True, ties=True)
    location = "the ranks' trees"

    def __init__(self, session: Session, scan: Scan | None, recent: Recent[Union]) -> None:
        self.savers = session.ranks
        self.own: dict[int, tuple[torch.Tensor, ArrayLeaf]] = {}
        """This rank's shard of each array that it holds, by number."""
        self._unions: list[Union] = []
        self._inner: dict[str, Node] = {}
        union, self.root = unite(session, scan, recent)
        while True:
            inner = self._take(union, scan, session.rank)
            if not union.has_inner_trees:
                break
            scan = inner.scan()
            union, root = unite(session, scan, recent)
            self._inner |= root.children if isinstance(root, ContainerNode) else {}
        self.identity = " ".join([each.token for each in self._unions])

    def _take(self, union: Union, scan: Scan | None, rank: int) -> _InnerTrees:
        first, inner = sum([len(each.supplies) for each in self._unions]), _InnerTrees(rank)
        self._unions.append(union)
        for leaf in () if scan is None else scan.leaves:
            node = union.nodes[leaf.path]
            if type(leaf) is ArrayLeaf and not leaf.is_outside:
                if isinstance(leaf.data, Parts):
                    inner.add_parts(leaf, leaf.data)
                else:
                    self.own[first + union.number_of[node]] = _as_tensor(leaf.data), leaf
            elif type(leaf) is PerRankLeaf and isinstance(node, PerRankNode):
                inner.add_value(leaf, node)
        return inner

    def supplies(self) -> list[Supply]:
        """By number."""
        return [supply for union in self._unions for supply in union.supplies]

    def number_of(self, node: ArrayNode) -> int:
        first = 0
        for union in self._unions:
            if (number := union.number_of.get(node)) is not None:
                return first + number
            first += len(union.supplies)
        raise LookupError(node.name)

    @functools.cached_property
    def _paths(self) -> dict[Node, Path]:
        return {node: path for union in self._unions for path, node in union.nodes.items()}

    def per_rank_values(self, node: PerRankNode, indices: Sequence[int], path: Path) -> list[Node]:
        found = []
        for index in indices:
            root = self._inner[_value_key(self._paths[node], index)]
            marks = [each for each in leaf_nodes(root) if isinstance(each, ValueNode) and type(each.encoded) is list]
            arrays = {mark: self._inner[mark.encoded[1]] for mark in marks if mark.encoded[0] == _ELSEWHERE}
            found.append(map_leaf_nodes(root, arrays))
        return found

    def saved_parts(self, node: ArrayNode, rank: int, path: Path) -> SavedParts | None:
        parts = self._inner.get(_parts_key(self._paths[node], node, rank))
        return None if parts is None else SavedParts.of_node(parts)

    def unpickled(self, node: PickleNode) -> Node:
        raise TypeError("a live tree holds no pickle.")
