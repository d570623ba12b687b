"""fmesh's own format as a Sink. Each shard goes to the file of the rank that had it, so the outline stays as it is."""

import collections
import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

import attrs
import torch

from fmesh._formats.file_names import generation_for_copy, new_generation
from fmesh._formats.native import data_file, manifest
from fmesh._formats.native.manifest import FileRecord, Head
from fmesh._formats.native.source import NativeSource
from fmesh._formats.native.transaction import Transaction
from fmesh._formats.sink import ReadBoxes, Sink
from fmesh._formats.source import Source, opened_outline, whole_array
from fmesh._formats.streaming import bytes_in, slab_size, slabs_of
from fmesh._outline import document
from fmesh._outline.nodes import ArrayNode, Names, Node, PerRankNode, map_leaf_nodes, walk
from fmesh._outline.parts import saved_shards
from fmesh._plan.plan import CPU, Wanted
from fmesh._sharding.boxes import Region, Shape, boxes_in, region_shape
from fmesh._storage.interface import Storage, cache_patience, until_written
from fmesh._tensors.dtypes import Element
from fmesh._tensors.memory import memory_of
from fmesh._tree.traversal import Path


class _CopiedShard(NamedTuple):
    element: Element
    shape: Shape
    slabs: Sequence[Wanted]


@attrs.frozen
class _RankFile:
    """What goes into one rank's data file, by name."""

    shards: dict[str, _CopiedShard] = attrs.Factory(dict)
    per_rank: dict[str, Node] = attrs.Factory(dict)


class NativeSink(Sink):
    def __init__(self, source: Source, storage: Storage) -> None:
        self._source, self._storage = source, storage
        self._files: dict[int, _RankFile] = collections.defaultdict(_RankFile)
        self._records: dict[int, FileRecord] = {}
        if isinstance(source, NativeSource):
            self._head = attrs.evolve(source.head, generation=generation_for_copy(source.head.generation))
            self._root, self._names = source.root, {}
        else:
            self._head = Head(new_generation(), 1, source.savers, time=time.time_ns() // 1000)
            self._root = opened_outline(source, source.root)
            self._names = _names_for(self._root)
        self._plan(self._root, ())
        shards = [shard for file in self._files.values() for shard in file.shards.values()]
        self.size = sum(bytes_in(slab) for shard in shards for slab in shard.slabs)
        self._transaction = Transaction(storage, self._head, cache_patience(timedelta.max))

    def _plan(self, root: Node, prefix: Path) -> None:
        for path, node in walk(root, prefix):
            if isinstance(node, ArrayNode):
                self._plan_array(node, path)
            elif isinstance(node, PerRankNode):
                indices = range(len(node.writers))
                values = self._source.per_rank_values(node, indices, path)
                for rank, value in zip(node.writers.take(indices), values, strict=True):
                    self._files[rank].per_rank[node.name] = value
                    self._plan(value, path)

    def _plan_array(self, node: ArrayNode, path: Path) -> None:
        """Tied arrays have one name, and so are written once."""
        name = self._names.get(node.name, node.name)
        for rank, region in saved_shards(node, whole_array(node, path).region).items():
            file = self._files[rank]
            if node.in_parts and (parts := self._source.saved_parts(node, rank, path)) is not None:
                file.per_rank[name] = parts.as_node()
                for part in parts.arrays.values():
                    self._plan_array(part, path)
            elif name not in file.shards:
                slabs = self._slabs(node, region, path)
                file.shards[name] = _CopiedShard(node.form.element, region_shape(region), slabs)

    def _slabs(self, node: ArrayNode, region: Region, path: Path) -> list[Wanted]:
        (box, _), *others = boxes_in(region)
        if others:  # The boxes of a packed shard interleave in its bytes.
            return [Wanted(node, region, region_shape(region), CPU, path)]
        return slabs_of(node, box, path, slab_size(self._source, node))

    def begin(self) -> None:
        self._transaction.begin(overwrite=False, is_copy=True)

    def write(self, read: ReadBoxes) -> None:
        for rank in sorted(self._files):
            self._records[rank] = until_written(functools.partial(self._write_file, rank, read))

    def _write_file(self, rank: int, read: ReadBoxes) -> FileRecord:
        file = self._files[rank]
        # All the shards draw on one stream, so they are listed in the order in which the file takes them.
        shards = sorted(file.shards.items(), key=lambda pair: data_file.place_in_file(pair[1].element))
        tensors = read([slab for _, shard in shards for slab in shard.slabs])
        items = [data_file.Item(name, shard.element, _streamed(shard, tensors)) for name, shard in shards]
        generation = self._head.generation
        return data_file.write(self._storage, generation, rank, items, file.per_rank, is_snapshot=True, replacing=())

    def commit(self) -> None:
        arrays = [node for _, node in walk(self._root) if isinstance(node, ArrayNode) and node.name in self._names]
        root = map_leaf_nodes(self._root, {node: attrs.evolve(node, name=self._names[node.name]) for node in arrays})
        text = manifest.encode(self._head, self._records, document.encode(root), self._source.keeps)
        self._transaction.commit(text, list(self._records))

    def end(self) -> None:
        self._transaction.end()


def _names_for(root: Node) -> dict[str, str]:
    """Maps each name from another format to one that a data file can have."""
    names, theirs = Names(), {node.name: None for _, node in walk(root) if isinstance(node, ArrayNode)}
    return {name: names.take(name) for name in theirs}


def _streamed(shard: _CopiedShard, tensors: Iterator[torch.Tensor]) -> data_file.Streamed:
    return data_file.Streamed(shard.shape, map(memory_of, itertools.islice(tensors, len(shard.slabs))))
