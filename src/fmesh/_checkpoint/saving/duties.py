"""One rank's part of a save: what it writes, what it sends, and what it compares with other holders."""

import functools
import hashlib
import itertools
import zlib
from operator import itemgetter
from typing import Any

from fmesh._checkpoint.formats import json_text
from fmesh._checkpoint.formats.native import document
from fmesh._checkpoint.formats.native.writer import Item
from fmesh._core.text import name_path
from fmesh._mesh import rank_order
from fmesh._mesh.queries import flat_index
from fmesh._mesh.rank_order import RankOrder
from fmesh._sharding.holders import replica_index, same_replica, shard_index
from fmesh._sharding.spec import NamedSharding
from fmesh._state.outline import Array, Container, Marked, Node, Simple
from fmesh._state.scan import Scanner
from fmesh._state.union import IDLE, SPREAD_FROM, choose_anchor
from fmesh._tensors.memory import Data, bytes_of
from fmesh._tree.traversal import Path

WHOLE_COPY = "all "
"""Starts the name of a class that a given number of ranks must report. Rank 0 cannot see inside a PerRank."""


def _digest(value: object) -> str:
    return hashlib.blake2b(json_text.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()


def _sharding_digest(sharding: NamedSharding) -> str:
    return _digest([sharding.mesh.__getstate__(), sharding.spec.partitions])


class Share:
    """Planning touches no data; `fingerprints` does.

    Leaves that the same ranks hold in the same way form a *class*, and a rank reports one digest for each
    class. Rank 0 therefore receives classes times ranks, never tensors times ranks.
    """

    def __init__(self, scan: Scanner, instructions: dict[str, Any], rank: int, *, verified: bool) -> None:
        self._rank, self._verified = rank, verified
        self._classes: dict[str, list[tuple[Path, Node]]] = {}
        self.items: list[Item] = []
        self.values: list[Any] = []
        self._marked: dict[str, Node] = {}

        sets = list(map(rank_order.from_state, instructions["sets"]))
        own = next(
            own for own, ranks in zip(instructions["parties"], sets, strict=False) if ranks.position(rank) is not None
        )
        for index, name in own["renamed"]:
            scan.leaves[index][1].name = name
        mixed, tied = dict(own["mixed"]), set(own["tied"])
        roles: dict[tuple[Array, int, int | None], tuple[bool, str | None]] = {}
        numbers = itertools.chain.from_iterable(itertools.repeat(*run) for run in own["holders"])
        for index, ((path, node), number) in enumerate(zip(scan.leaves, numbers, strict=True)):
            if number == IDLE:
                continue
            form, holders = node.form, sets[number]
            if type(form) is Array:
                key = form, number, mixed.get(index)
                if (role := roles.get(key)) is None:
                    role = roles[key] = self._writes(node, form, holders), self._class(form, holders, *key[1:])
                writes = self._writes(node, form, holders) if form.nbytes >= SPREAD_FROM else role[0]
                if writes and index not in tied:
                    self.items.append(Item(node.name, form.element, node.data))
                if role[1] is not None:
                    self._compare(role[1], path, node)
            elif type(form) is Marked:
                self._add_marked(path, node, form, holders)
            else:
                if holders[0] == rank:
                    self.values.append(node.value)
                self._compare(f"{number}" if len(holders) > 1 else None, path, node)

    def _compare(self, name: str | None, path: Path, node: Node) -> None:
        if name is not None and self._verified:
            self._classes.setdefault(name, []).append((path, node))

    def _block(self, sharding: NamedSharding | None) -> int | None:
        """Which block this rank answers for. Replicas that a sharding declares are trusted, so they get None."""
        if sharding is None:
            return 0
        replica = replica_index(sharding, self._rank)
        return None if replica else shard_index(sharding, self._rank)

    def _writes(self, node: Node, form: Array, holders: RankOrder) -> bool:
        anchor = choose_anchor(holders, node.name, form, verified=self._verified)
        return anchor == self._rank if form.sharding is None else same_replica(form.sharding, anchor, self._rank)

    def _class(self, form: Array, holders: RankOrder, number: int, mixed: int | None) -> str | None:
        sharding, block = form.sharding, self._block(form.sharding)
        if block is None:
            return None
        if mixed is not None:
            return f"mixed {mixed} {block}"
        if len(holders) <= (1 if sharding is None else sharding.mesh.size):
            return None
        return f"{number}" if sharding is None else f"{number} {_sharding_digest(sharding)} {block}"

    def _add_marked(self, path: Path, node: Node, form: Marked, holders: RankOrder) -> None:
        inner: Scanner = node.data
        over, rank = form.over, self._rank
        sources = [rank] if over is None else over.ranks(holders[0])
        prefix = f"@{len(node.name)}:{node.name}/"
        group = None if over is None or len(holders) == over.size else f"{prefix}{flat_index(over, rank)}"
        is_source, arrays = rank in sources, [(at, leaf) for at, leaf in inner.leaves if isinstance(leaf.form, Array)]
        # Other ranks' blocks are found by name, so a name must not depend on the order of the keys.
        last_paths = {leaf.name: text for text, leaf in sorted(((repr(p), n) for p, n in arrays), key=itemgetter(0))}

        @functools.cache
        def place(sharding: NamedSharding | None) -> tuple[bool, str, str | None]:
            """Whether this rank writes, a digest of the sharding, and the class of the ranks in its copy."""
            if sharding is None:
                return is_source, "", None
            mesh, digest = sharding.mesh, _sharding_digest(sharding)
            copy = f"{WHOLE_COPY}{mesh.size} {prefix}{_digest([mesh.__getstate__(), mesh.ranks(rank)[0]])}"
            return any(same_replica(sharding, source, rank) for source in sources), digest, copy

        written = set()
        for inner_path, leaf in arrays:
            array: Any = leaf.form
            writes, digest, copy = place(array.sharding)
            leaf.name = prefix + _digest([last_paths[leaf.name], digest, array.shape, array.dtype])
            if writes and leaf.name not in written:
                written.add(leaf.name)
                self.items.append(Item(leaf.name, array.element, leaf.data))
            if copy is not None:
                self._classes.setdefault(copy, []).append((inner_path, Node(Simple.VALUE, value=leaf.name)))
            block = self._block(array.sharding)
            self._compare(None if group is None or block is None else f"{group} {digest} {block}", inner_path, leaf)
        self._compare(group, path, Node(Simple.VALUE, value=document.encode(inner.root)))
        if is_source:
            for _, leaf in arrays:
                leaf.anchor = rank
            self._marked[node.name] = inner.root

    def per_rank_document(self) -> dict[str, Any] | None:
        return document.encode(Node(Container("dict"), self._marked)) if self._marked else None

    def fingerprints(self) -> dict[str, dict[str, list[Any]]]:
        """For each class, each leaf's path and what stands for its contents."""
        return {
            name: {
                repr(path): [name_path(path), node.value if node.data is None else _crc(node.data)]
                for path, node in leaves
            }
            for name, leaves in self._classes.items()
        }


def _crc(data: Data) -> int:
    return zlib.crc32(bytes_of(data))


def class_digests(fingerprints: dict[str, dict[str, list[Any]]]) -> dict[str, str]:
    return {name: _digest(leaves) for name, leaves in fingerprints.items()}
