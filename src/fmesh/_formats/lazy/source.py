"""A tree of deferred tensors, plain tensors and values as a Source."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence

import attrs
import torch
from torch.distributed.tensor import DTensor
from xxhash import xxh3_64

from fmesh._core.errors import CheckpointError
from fmesh._core.progress import Progress
from fmesh._core.text import name_path
from fmesh._formats.lazy.deferred import (
    Deferred,
    Expression,
    Given,
    LiveLeaf,
    OpCall,
    Stored,
    all_within,
    deferred_in,
    map_arguments,
    promoted_dtype,
)
from fmesh._formats.lazy.evaluation import LazyPart, SharedWork
from fmesh._formats.lazy.live import LiveTensor, current_tensors
from fmesh._formats.source import Format, LoadedPart, Part, Source
from fmesh._outline.nodes import ArrayNode, ContainerNode, ValueNode, walk
from fmesh._outline.scan import ArrayLeaf, PerRankLeaf, scan_tree
from fmesh._plan.plan import Wanted
from fmesh._sharding.boxes import boxes_in
from fmesh._storage.interface import ReadLimits
from fmesh._tensors.memory import Data, bytes_of
from fmesh._tensors.shard import LocalShard
from fmesh._tensors.subclasses import Parts, contents
from fmesh._torch.dtensor import waited
from fmesh._tree.traversal import Path

_WITHOUT_FILES = ReadLimits(gap=0, request=1 << 20, parallel=1, buffer=1 << 20, budget=1 << 20)


def _digest(*facts: object) -> str:
    return xxh3_64(ascii(facts).encode()).hexdigest()


def _digests_of(expressions: Sequence[Expression], live: Mapping[Expression, torch.Tensor]) -> dict[Expression, str]:
    """Returns digests that are equal for expressions that were made alike. Each must be listed after its inputs."""
    digests: dict[Expression, str] = {}

    def described(value: object) -> object:
        return ("expression", digests[value]) if isinstance(value, Expression) else value

    for each in expressions:
        origin: object
        if isinstance(each, OpCall):
            args, kwargs = map_arguments(described, each.args, each.kwargs)
            origin = str(each.op), args, sorted(kwargs.items()), each.output, promoted_dtype(each)
        elif isinstance(each, Stored):
            origin = each.source.identity, each.array.name, each.array.writer
        else:
            origin = xxh3_64(bytes_of(each.tensor if isinstance(each, Given) else live[each])).hexdigest()
        digests[each] = _digest(origin, each.meta.dtype, each.meta.shape)
    return digests


def _refusal(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(
        f"a tree that is a source holds deferred tensors, whole plain ones and values, but {name_path(path)} is none "
        f"of those: {str(cause).rstrip('.')}.",
        path=path,
    )


def _whole(expression: LiveLeaf, tensor: LiveTensor) -> torch.Tensor:
    """Returns the plain tensor behind a live one, which one process can read only if it has all of it."""
    path = expression.path
    if isinstance(tensor, DTensor | LocalShard):
        raise CheckpointError(
            f"this call reads a lazy tree in each process alone, but {name_path(path)} of the tree that was passed to "
            "fmesh.defer is sharded. Use fmesh.reshard, reshard_into or stream, or an export with a Backend.",
            path=path,
        )
    try:
        found = contents(waited(tensor))
    except ValueError as error:
        raise _refusal(path, error) from None
    if isinstance(found, Parts) or found.is_meta:
        raise _refusal(path, "it is a subclass, or on the meta device")
    return found


class LazySource(Source):
    format = Format("lazy", "a lazy tree")
    location = "a lazy tree"

    def __init__(self, tree: object) -> None:
        """Scans the tree with an empty stand-in for each deferred tensor. One that occurs twice is a tie."""
        deferred = list(deferred_in(tree))
        self._expressions = all_within(dict.fromkeys([each.expression for each in deferred]))
        now = current_tensors(self._expressions, tree)
        self.live: dict[Expression, torch.Tensor] = {e: _whole(e, now[e]) for e in now if isinstance(e, LiveLeaf)}
        """The tensor that each expression from `defer` stands for now."""
        stand_ins: dict[Expression, torch.Tensor] = dict(self.live)
        by_id = {}
        for tensor in deferred:
            if tensor.expression not in stand_ins:
                stand_ins[tensor.expression] = torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
            by_id[id(tensor)] = stand_ins[tensor.expression]
        try:
            scan = scan_tree(tree, rank=0, world_size=1, states=by_id)
        except CheckpointError as error:
            raise _refusal(error.path or (), error.__cause__ or error) from None
        self.root = scan.root
        expressions = {id(stand_in): each for each, stand_in in stand_ins.items() if each not in self.live}
        self._arrays: dict[str, Expression | Data] = {}
        for leaf in scan.leaves:
            if isinstance(leaf, PerRankLeaf):
                raise _refusal(leaf.path, "it is a PerRank")
            if isinstance(leaf, ArrayLeaf):
                if isinstance(leaf.data, Parts) or leaf.node.form.sharding is not None:
                    raise _refusal(leaf.path, "it is sharded, or a subclass")
                self._arrays[leaf.node.name] = expressions.get(id(leaf.data), leaf.data)
        self.origins = list({id(e.source): e.source for e in self._expressions if isinstance(e, Stored)}.values())
        self.keeps = attrs.evolve(self.keeps, drops_empty_dicts=any(e.keeps.drops_empty_dicts for e in self.origins))
        self.sample_orders = [order for origin in self.origins for order in origin.sample_orders]
        recorded = {tuple(origin.bound_axes) for origin in self.origins if origin.bound_axes is not None}
        self.bound_axes = recorded.pop() if len(recorded) == 1 else None
        self.check_unchanged()

    def origin_of(self, node: ArrayNode) -> tuple[Source, ArrayNode] | None:
        array = self._arrays[node.name]
        return (array.source, array.array) if isinstance(array, Stored) else None

    def count_savers(self) -> int | None:
        counts = {origin.count_savers() for origin in self.origins} - {None}
        return counts.pop() if len(counts) == 1 else None

    @property
    def limits(self) -> ReadLimits:
        return self.origins[0].limits if self.origins else _WITHOUT_FILES

    @functools.cached_property
    def identity(self) -> str:
        """A digest that is equal for trees made alike from the same files and values, in any order of keys."""
        made = _digests_of(self._expressions, self.live)
        facts, tied_paths = [], collections.defaultdict(list)
        for path, node in walk(self.root):
            if isinstance(node, ArrayNode):
                tied_paths[node.name].append(ascii(path))
                facts.append(_digest(path, node.form.is_tensor, node.form.dtype, node.form.shape))
            elif isinstance(node, ValueNode):
                facts.append(_digest(path, node.encoded))
            elif isinstance(node, ContainerNode):
                facts.append(_digest(path, node.form.is_mapping))
        for name, array in self._arrays.items():
            contents = made[array] if isinstance(array, Expression) else xxh3_64(bytes_of(array)).hexdigest()
            facts.append(_digest(sorted(tied_paths[name]), contents))
        return _digest(sorted(facts))

    def watch(self) -> None:
        """Does nothing: the sources of its tensors have been watched since they were opened."""

    def check_unchanged(self) -> None:
        for origin in self.origins:
            origin.check_unchanged()

    def smallest_read(self, node: ArrayNode) -> int:
        """Most operations are computed whole."""
        array = self._arrays[node.name]
        return array.source.smallest_read(array.array) if isinstance(array, Stored) else node.form.nbytes

    def locate(self, wanted: Sequence[Wanted]) -> list[Sequence[Part]]:
        arrays = [
            self._arrays[each.array.name] for each in wanted if 0 not in each.shape for _ in boxes_in(each.region)
        ]
        work = SharedWork([each for each in arrays if isinstance(each, Expression)], self.live)
        return [[] if 0 in each.shape else self._parts(each, work) for each in wanted]

    def _parts(self, wanted: Wanted, work: SharedWork) -> Sequence[Part]:
        array = self._arrays[wanted.array.name]
        if isinstance(array, Expression):
            return [LazyPart(array, wanted.region, wanted.path, work)]
        return [LoadedPart(array, box, place) for box, place in boxes_in(wanted.region)]

    def check_data(self, progress: Progress) -> Iterator[CheckpointError]:
        for origin in self.origins:
            yield from origin.check_data(progress)


def deferred_for(source: Source, array: ArrayNode, path: Path) -> Deferred:
    meta = torch.empty(array.form.shape, dtype=array.form.read_as, device="meta")
    return Deferred.of(Stored(meta, source, array, path))
