"""A tree of deferred tensors, plain tensors and values as a Source."""

import functools
from collections.abc import Iterator, Sequence

import torch
from xxhash import xxh3_64

from fmesh._checkpoint.formats.lazy.deferred import Deferred
from fmesh._checkpoint.formats.lazy.evaluation import LastComputed, LazyPart
from fmesh._checkpoint.formats.lazy.expressions import Call, Expression, Given, Stored, all_within, map_arguments
from fmesh._checkpoint.formats.source import Format, LoadedPart, Part, PlainOutline, Progress, Source
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._mesh.rank_order import first_ranks
from fmesh._sharding.boxes import boxes_in
from fmesh._state.outline import ArrayNode, Keeps, ValueNode, walk
from fmesh._state.plan import Wanted
from fmesh._state.scan import ArrayLeaf, PerRankLeaf, scan_tree
from fmesh._storage.interface import ReadLimits
from fmesh._tensors.memory import Data, bytes_of
from fmesh._tensors.subclasses import Parts
from fmesh._tree.containers import entries, saved_kind_of
from fmesh._tree.traversal import MAX_DEPTH, Path

_WITHOUT_FILES = ReadLimits(gap=0, request=1 << 20, parallel=1, buffer=1 << 20, budget=1 << 20)


def _deferred_in(tree: object, depth: int = 0) -> Iterator[Deferred]:
    if isinstance(tree, Deferred):
        yield tree
    elif depth < MAX_DEPTH and (kind := saved_kind_of(tree)) is not None:
        for child in entries(tree, kind)[1]:
            yield from _deferred_in(child, depth + 1)


def _refusal(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(
        f"a tree that is a source holds deferred tensors, whole plain ones and values, but {name_path(path)} is none "
        f"of those: {str(cause).rstrip('.')}.",
        path=path,
    )


class LazySource(PlainOutline):
    # Its origins may have lost these, so matching makes the same allowances.
    keeps = Keeps(ranks=False, key_types=False, empty_containers=False, ties=False)
    format = Format("lazy", "a lazy tree")
    location = "a lazy tree"
    savers = first_ranks(1)

    def __init__(self, tree: object) -> None:
        """The scan sees an empty stand-in for each deferred tensor. One that occurs twice is a tie."""
        stand_ins: dict[Expression, torch.Tensor] = {}
        by_id = {}
        for tensor in _deferred_in(tree):
            if tensor.expression not in stand_ins:
                stand_ins[tensor.expression] = torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
            by_id[id(tensor)] = stand_ins[tensor.expression]
        try:
            scan = scan_tree(tree, rank=0, world_size=1, states=by_id)
        except CheckpointError as error:
            raise _refusal(error.path or (), error.__cause__ or error) from None
        self.root, expressions = scan.root, {id(stand_in): each for each, stand_in in stand_ins.items()}
        self._arrays: dict[str, Expression | Data] = {}
        for leaf in scan.leaves:
            if isinstance(leaf, PerRankLeaf):
                raise _refusal(leaf.path, "it is a PerRank")
            if isinstance(leaf, ArrayLeaf):
                if isinstance(leaf.data, Parts) or leaf.node.form.sharding is not None:
                    raise _refusal(leaf.path, "it is sharded, or a subclass")
                self._arrays[leaf.node.name] = expressions.get(id(leaf.data), leaf.data)
        self._expressions = list(all_within(stand_ins))
        self._origins = list({id(e.source): e.source for e in self._expressions if isinstance(e, Stored)}.values())
        self.check_unchanged()

    @property
    def limits(self) -> ReadLimits:
        return self._origins[0].limits if self._origins else _WITHOUT_FILES

    @functools.cached_property
    def identity(self) -> str:
        """Equal for trees that were made alike from the same files and the same values."""
        numbers, digest = {each: number for number, each in enumerate(self._expressions)}, xxh3_64()

        def add(*facts: object) -> None:
            digest.update(ascii(facts).encode())

        def number_of(value: object) -> object:
            return ("expression", numbers[value]) if isinstance(value, Expression) else value

        for each in self._expressions:
            if isinstance(each, Call):
                add(str(each.op), map_arguments(number_of, each.args, each.kwargs), each.output)
            elif isinstance(each, Given):
                digest.update(bytes_of(each.tensor))
            else:
                add(each.source.identity, each.array.name)
        for path, node in walk(self.root):
            add(path, node.encoded if isinstance(node, ValueNode) else isinstance(node, ArrayNode) and node.name)
        for array in self._arrays.values():
            digest.update(b"%d " % numbers[array] if isinstance(array, Expression) else bytes_of(array))
        return digest.hexdigest()

    def watch(self) -> None:
        """Its origins have been watched since they were opened."""

    def check_unchanged(self) -> None:
        for origin in self._origins:
            origin.check_unchanged()

    def locate(self, wanted: Sequence[Wanted]) -> list[Sequence[Part]]:
        last: LastComputed = {}
        return [[] if 0 in each.shape else self._parts(each, last) for each in wanted]

    def _parts(self, wanted: Wanted, last: LastComputed) -> Sequence[Part]:
        array = self._arrays[wanted.array.name]
        if isinstance(array, Expression):
            return [LazyPart(array, wanted.region, wanted.path, last)]
        return [LoadedPart(array, box, place) for box, place in boxes_in(wanted.region)]

    def check_data(self, progress: Progress) -> Iterator[CheckpointError]:
        for origin in self._origins:
            yield from origin.check_data(progress)


def deferred_for(source: Source, array: ArrayNode, path: Path) -> Deferred:
    meta = torch.empty(array.form.shape, dtype=array.form.read_as, device="meta")
    return Deferred.of(Stored(meta, source, array, path))
