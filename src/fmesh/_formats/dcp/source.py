"""torch's distributed checkpoint as a Source."""

import contextlib
import functools
import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.text import some
from fmesh._formats.dcp import metadata
from fmesh._formats.dcp.chunks import ChunkPart, digests_of, load_blob, tiles, unpickling
from fmesh._formats.file_names import TORCH_METADATA
from fmesh._formats.filling import fill, whole_array
from fmesh._formats.source import Format, InStorage, LoadedPart, Part, PlainOutline, Progress, about
from fmesh._mesh.rank_order import first_ranks
from fmesh._outline import values
from fmesh._outline.nodes import (
    LIST,
    ArrayNode,
    ContainerNode,
    Keeps,
    Node,
    PickleNode,
    ValueNode,
    map_leaf_nodes,
    walk,
)
from fmesh._outline.scan import ArrayLeaf, scan_tree
from fmesh._plan.plan import Wanted, allocate
from fmesh._sharding.boxes import box_shape, boxes_in, moved_into, overlap, relative
from fmesh._storage.batch import find_file, read_spans, read_whole
from fmesh._storage.interface import Storage, where
from fmesh._storage.json_text import require
from fmesh._storage.spans import File, Range
from fmesh._tensors.memory import Data
from fmesh._tensors.subclasses import Parts
from fmesh._torch import pickles
from fmesh._tree.traversal import map_leaves

MAX_METADATA = 2 << 30  # It grows with tensors times ranks.


def _each_ranks_metadata(storage: Storage) -> list[str]:
    """Nothing records how many ranks there were, so every rank that left a file must have finished."""
    names = storage.list()
    highest = max(int(found[1]) for name in names if (found := re.fullmatch(r"__([0-9]{1,8})[._].*", name)))
    listed = set(names)
    missing = next((rank for rank in range(highest + 1) if f"__{rank}.metadata" not in listed), None)
    if missing is not None:
        raise CheckpointDamaged(f"{where(storage, f'__{missing}.metadata')} is missing, so that rank did not finish.")
    return [f"__{rank}.metadata" for rank in range(highest + 1)]


class TorchSource(InStorage, PlainOutline):
    keeps = Keeps(ranks=False, key_types=False, empty_containers=False, ties=False)
    format = Format("torch", "torch's distributed checkpoint", "torch's format has no checksum for its metadata.")
    savers = first_ranks(1)

    def __init__(self, storage: Storage, first: str, fetched: bytes | None = None) -> None:
        """`first` is the name of its metadata, or of rank 0's. `fetched` is that file, if another rank has read it."""
        super().__init__(storage)
        self._where = where(storage, first)
        self._metadata_files = [first] if first == TORCH_METADATA else _each_ranks_metadata(storage)
        self._files: dict[str, File] = {}
        self._unpickled: dict[PickleNode, Node] = {}
        self._loaded: dict[ArrayNode, Data] = {}
        self._compared: set[metadata.Blob] = set()
        if not fetched:
            self.watch_files(self._metadata_files)
        with self.blaming_changes():
            raws = [fetched] if fetched else [read_whole(storage, name, MAX_METADATA) for name in self._metadata_files]
            self._digest = hashlib.sha256(b"".join(raws))
            with unpickling(self._where):
                self._metadata = metadata.decode(raws)
            self.root = self._renumbered(self._metadata.root)

    @functools.cached_property
    def identity(self) -> str:
        """Without the id of a save, two steps of one run have equal metadata. A blob of each entry then counts too."""
        digest, found = self._digest.copy(), self._metadata
        if not found.has_save_id:
            one_each = {name: blobs for (name, _), blobs in found.chunk_blobs.items()} | dict(found.pickle_blobs)
            ranges = []
            for name, blobs in one_each.items():
                with contextlib.suppress(CheckpointDamaged):  # Only whoever reads this entry is told of its damage.
                    ranges.append(self._range(name, blobs[0]))
            with self.blaming_changes():
                digest.update(b"".join(digests_of(ranges, self.limits)))
        return digest.hexdigest()[:16]

    def _renumbered(self, node: Node) -> Node:
        """torch made strings of the keys of an optimizer's state, and `load_state_dict` would silently ignore those."""
        if not isinstance(node, ContainerNode):
            return node
        children = {key: self._renumbered(child) for key, child in node.children.items()}
        state, groups = children.get("state"), children.get("param_groups")
        if (
            isinstance(state, ContainerNode)
            and isinstance(groups, ContainerNode)
            and groups.form == LIST
            and all(type(key) is str and key.isdecimal() for key in state.children)
        ):
            numbers = {str(number): number for group in groups.children.values() for number in self._members(group)}
            renamed = {numbers.get(key, key): child for key, child in state.children.items()}
            children["state"] = ContainerNode(state.form, renamed)
        return ContainerNode(node.form, children)

    def _members(self, group: Node) -> list[int]:
        params = group.children.get("params") if isinstance(group, ContainerNode) else None
        inner = self.unpickled(params) if isinstance(params, PickleNode) else None
        listed = values.decode(inner.encoded) if isinstance(inner, ValueNode) else None
        return [number for number in listed if type(number) is int] if type(listed) is list else []

    def _only_range(self, name: str, blobs: Sequence[metadata.Blob], at_least: int = 1) -> Range:
        """Where ranks each wrote a copy, all are compared with the first."""
        first = self._range(name, blobs[0] if blobs else None, at_least)
        if len(blobs) > 1 and blobs[0] not in self._compared:
            digests = digests_of([self._range(name, blob) for blob in blobs], self.limits)
            if odd := [blob.file for blob, digest in zip(blobs, digests, strict=True) if digest != digests[0]]:
                raise CheckpointError(
                    f"{name!r} differs between {blobs[0].file} and {some(odd)}, and fmesh cannot tell whose is whose. "
                    "Leave it out, and read it with torch's own loader."
                )
            self._compared.add(blobs[0])
        return first

    def _range(self, name: str, blob: metadata.Blob | None, at_least: int = 1) -> Range:
        if blob is None or blob.length < at_least:
            raise CheckpointDamaged(f"{self._where} is damaged: it lacks data for {name!r}.")
        if blob.file not in self._files:
            try:
                self.watch_files([blob.file])  # torch overwrites it in place, with blobs whose checksums hold.
                self._files[blob.file] = find_file(self.storage, blob.file)
            except CheckpointError as error:
                raise type(error)(f"cannot read {name!r}: {error}") from error.__cause__
        file = self._files[blob.file]
        if blob.offset + blob.length > file.size:
            raise CheckpointDamaged(f"cannot read {name!r}: {file} is cut short.")
        return Range(file, blob.offset, blob.length)

    def watch(self) -> None:
        """torch overwrites its data files in place, before their metadata."""
        blobs = itertools.chain(*self._metadata.chunk_blobs.values())
        self.watch_files({*self._metadata_files, *(blob.file for blob in blobs)})

    def is_gone(self) -> bool:
        return not self.storage.exists(self._metadata_files[0])

    def unpickled(self, node: PickleNode) -> Node:
        if node not in self._unpickled:
            self._unpickled[node] = self._unpickle(node.name)
        return self._unpickled[node]

    def _unpickle(self, name: str) -> Node:
        blob = self._only_range(name, self._metadata.pickle_blobs.get(name, ()))
        raw = memoryview(bytearray(blob.length))
        read_spans([Range(blob.file, blob.offset, blob.length, raw)], self.storage.limits, lambda index, data: None)
        value = load_blob(name, blob.file, raw)
        with unpickling(f"{name!r} in {blob.file}"):
            value = map_leaves(lambda leaf: leaf.array if isinstance(leaf, pickles.PendingArray) else leaf, value)
            try:
                scan = scan_tree(value, 0, 1)
            except CheckpointError as error:
                raise pickles.RefusedPickle(str(error.__cause__ or error).rstrip(".")) from None
        arrays = [leaf for leaf in scan.leaves if isinstance(leaf, ArrayLeaf)]
        renamed = {leaf.node: ArrayNode(leaf.node.form, f"{name}/{leaf.node.name}") for leaf in arrays}
        self._loaded |= {renamed[leaf.node]: leaf.data for leaf in arrays if not isinstance(leaf.data, Parts)}
        return map_leaf_nodes(scan.root, renamed)

    def locate(self, wanted: Sequence[Wanted]) -> list[Sequence[Part]]:
        located = []
        for each in wanted:
            try:
                located.append(self._parts(each))
            except CheckpointError as error:
                raise about(each.path, error) from error.__cause__
        return located

    def _parts(self, wanted: Wanted) -> Sequence[Part]:
        node, form, parts = wanted.array, wanted.array.form, []
        if 0 in wanted.shape:
            return []
        if node in self._loaded:
            return [LoadedPart(self._loaded[node], box, place) for box, place in boxes_in(wanted.region)]
        chunks = self._metadata.chunks[node.name]
        with unpickling(self._where):
            require(tiles(chunks, form.shape), f"the chunks of {node.name!r} do not make up the tensor")
        for chunk, (box, place) in itertools.product(chunks, boxes_in(wanted.region)):
            if (both := overlap(chunk, box)) is not None:
                blobs = self._metadata.chunk_blobs.get((node.name, tuple([start for start, _ in chunk])), ())
                size = math.prod(box_shape(chunk)) * form.element.size
                if (found := self._only_range(node.name, blobs, size)).length == size:  # `torch.save` would add to it.
                    raise CheckpointError(
                        f"{self.location} was written with SerializationFormat.SAFETENSORS, a variant of torch's "
                        "format that fmesh does not read. Save it in torch's default one."
                    )
                target = moved_into(relative(both, box), place)
                parts.append(ChunkPart(node, found, chunk, relative(both, chunk), target))
        return parts

    def check_data(self, progress: Progress) -> Iterator[CheckpointError]:
        arrays = [whole_array(node, path) for path, node in walk(self.root) if isinstance(node, ArrayNode)]
        total = sum(wanted.array.form.nbytes for wanted in arrays)
        for wanted in arrays:
            try:
                fill(self, [wanted], self.locate([wanted]), [allocate(wanted)])
            except CheckpointError as error:
                yield error
            progress(wanted.array.form.nbytes, total)
