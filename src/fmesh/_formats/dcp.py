"""torch's distributed checkpoint as a Source: a `.metadata` pickle, and a `torch.save` blob for each chunk or value."""

import contextlib
import functools
import hashlib
import itertools
import math
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from xxhash import xxh3_64_digest

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.progress import Progress
from fmesh._core.text import some
from fmesh._formats.file_names import TORCH_METADATA
from fmesh._formats.source import Format, InStorage, LoadedPart, Part, Read, about, fill, whole_array
from fmesh._outline import values
from fmesh._outline.nodes import (
    DICT,
    LIST,
    ArrayForm,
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
from fmesh._sharding.boxes import Box, Shape, box_shape, boxes_in, moved_into, overlap, relative, slices, whole
from fmesh._storage.batch import find_file, map_spans, read_spans, read_whole
from fmesh._storage.interface import ReadLimits, Storage, not_all_there, where
from fmesh._storage.json_text import checked_shape, require
from fmesh._storage.spans import File, Range
from fmesh._tensors.dtypes import DTYPE_NAMES, TORCH_DTYPES
from fmesh._tensors.memory import Data
from fmesh._tensors.subclasses import Parts
from fmesh._torch import pickles
from fmesh._tree.traversal import MAX_DEPTH, map_leaves

_MAX_GAP = 10_000
_TAIL = 4096
_ENTRY_WITHOUT_CRC = re.compile(rb"PK\x01\x02.{12}\0{4}(?!\0{4})", re.DOTALL)
"""An entry of a zip file's directory whose CRC is 0 although its size is not."""
MAX_METADATA = 2 << 30  # The metadata grows with tensors times ranks.


class _Blob(NamedTuple):
    file: str
    offset: int
    length: int


@attrs.frozen
class _Metadata:
    root: Node
    chunks: Mapping[str, list[Box]]
    """The boxes that each tensor was saved in, less the empty ones."""
    chunk_blobs: Mapping[tuple[str, Shape], Sequence[_Blob]]
    """The blobs for a tensor's name and a chunk's corner. Ranks that save without collectives each write a copy."""
    pickle_blobs: Mapping[str, Sequence[_Blob]]
    has_save_id: bool
    """Whether the metadata holds the random id of its save. Older writers left none."""


def _decode_metadata(raws: Iterable[bytes]) -> _Metadata:
    """Decodes the one metadata file, or those of all ranks. A damaged pickle can raise nearly anything."""
    chunk_blobs: dict[tuple[str, Shape], list[_Blob]] = {}
    pickle_blobs: dict[str, list[_Blob]] = {}
    forms: dict[str, ArrayForm | None] = {}
    boxes: dict[str, dict[Box, None]] = {}
    nesting: dict[str, Any] = {}
    has_save_id = False
    for raw in raws:
        fields = pickles.load_metadata(raw).state
        has_save_id |= bool(getattr(fields.get("storage_meta"), "state", {}).get("save_id"))
        nesting |= fields.get("planner_data") or {}
        for index, info in fields["storage_data"].items():
            if extensions := info.state.get("transform_descriptors"):
                raise pickles.RefusedPickle(
                    f"its data was written through {list(extensions)}, which only torch can undo"
                )
            blob = _Blob(info.state["relative_path"], info.state["offset"], info.state["length"])
            require(list(map(type, blob)) == [str, int, int] and min(blob[1:]) >= 0, "it has a bad place in a file")
            if (corner := index.state.get("offset")) is None:
                pickle_blobs.setdefault(index.state["fqn"], []).append(blob)
            else:
                chunk_blobs.setdefault((index.state["fqn"], tuple(corner)), []).append(blob)
        for name, item in fields["state_dict_metadata"].items():
            form, own = _tensor(tensor) if (tensor := getattr(item, "state", None)) else (None, [])
            require(forms.setdefault(name, form) == form, f"the ranks saved different things as {name!r}")
            boxes.setdefault(name, {}).update(dict.fromkeys(own))
    tree: dict[Any, Any] = {}
    for name, form in forms.items():
        node = PickleNode(name) if form is None else ArrayNode(attrs.evolve(form, chunked=len(boxes[name]) > 1), name)
        _insert(tree, tuple(nesting.get(name, (name,))), node)
    require(int not in map(type, tree), "its root is a list")
    chunks = {name: [box for box in each if 0 not in box_shape(box)] for name, each in boxes.items()}
    return _Metadata(_as_node(tree), chunks, chunk_blobs, pickle_blobs, has_save_id)


def _tensor(fields: dict[str, Any]) -> tuple[ArrayForm, list[Box]]:
    shape, properties = checked_shape(fields["size"]), fields["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    boxes = []
    for chunk in fields["chunks"]:
        dims = zip(chunk.state["offsets"], chunk.state["sizes"], shape, strict=True)
        boxes.append(tuple([(int(start), int(start + size)) for start, size, _ in dims]))
    return ArrayForm("tensor", DTYPE_NAMES[dtype], shape), boxes


def _insert(tree: dict[Any, Any], path: tuple[Any, ...], leaf: Node) -> None:
    require(0 < len(path) <= MAX_DEPTH and all(type(key) in (str, int) for key in path), "it has a bad path")
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
        require(type(tree) is dict, f"the path {path} runs through another")
    require(tree.setdefault(path[-1], leaf) is leaf, f"the path {path} occurs twice")


def _as_node(tree: Node | dict[Any, Any]) -> Node:
    """Returns the outline of nested dicts. torch makes strings of a mapping's keys, so int keys are a list's."""
    if not isinstance(tree, dict):
        return tree
    if int not in map(type, tree):
        return ContainerNode(DICT, {key: _as_node(child) for key, child in tree.items()})
    require(str not in map(type, tree), "a container is both a list and a dict")
    require(min(tree) >= 0 and max(tree) < len(tree) + _MAX_GAP, "a list has bad indices")
    # torch drops the empty dicts in a list, which must not shift their neighbours.
    return ContainerNode(LIST, {index: _as_node(tree.get(index, {})) for index in range(max(tree) + 1)})


def _ranks_with_files(names: Iterable[str]) -> set[int]:
    return {int(found[1]) for name in names if (found := re.fullmatch(r"__([0-9]{1,8})[._].*", name))}


def _each_ranks_metadata(storage: Storage) -> list[str]:
    """Returns the ranks' metadata files. Their number is not recorded, so each rank that left a file must have one."""
    names = storage.list()
    highest = max(_ranks_with_files(names))
    listed = set(names)
    missing = next((rank for rank in range(highest + 1) if f"__{rank}.metadata" not in listed), None)
    if missing is not None:
        name = where(storage, f"__{missing}.metadata")
        raise not_all_there(storage, f"{name} is missing, so that rank did not finish.")
    return [f"__{rank}.metadata" for rank in range(highest + 1)]


@contextlib.contextmanager
def _unpickling(what: object) -> Iterator[None]:
    """Reports any exception as damage to `what`, since a damaged pickle can raise nearly anything."""
    try:
        yield
    except pickles.RefusedPickle as error:
        raise CheckpointError(f"{what} is refused: {error}.") from None
    except Exception as error:
        cause = str(error)[:300].rstrip(".") or type(error).__name__
        raise CheckpointDamaged(f"{what} is damaged: {cause}.") from error


def _load_blob(name: str, file: File, data: memoryview) -> Any:
    """Unpickles a blob. The tensors in the result share the memory of `data`."""
    with _unpickling(f"{name!r} in {file}"):
        return pickles.load_saved(data)


class _ChunkPart(NamedTuple):
    array: ArrayNode
    blob: Range
    chunk: Box
    source: Box
    """The part of the chunk to take."""
    target: Box
    """The place of that part in the wanted box."""

    def reads(self, out: torch.Tensor, limits: ReadLimits) -> Iterable[Read]:
        return (_ChunkRead(self.blob.file, self.blob.offset, self.blob.length, self, out),)


class _ChunkRead(NamedTuple):
    file: File
    offset: int
    length: int
    part: _ChunkPart
    out: torch.Tensor
    into: None = None

    def check(self, data: memoryview) -> None:
        """Does nothing: unpickling checks the CRCs in the blob."""

    def deliver(self, data: memoryview) -> None:
        part, name, dtype = self.part, self.part.array.name, self.part.array.form.dtype
        found, shape = _load_blob(name, self.file, data), box_shape(part.chunk)
        if not isinstance(found, torch.Tensor) or (found.shape, found.dtype) != (shape, TORCH_DTYPES[dtype]):
            raise CheckpointDamaged(
                f"{name!r} in {self.file} is not the {dtype} {shape} that the metadata promises. "
                "torch writes such files for some uneven shapes under FSDP2 + TP."
            )
        self.out[slices(part.target)].copy_(found.detach()[slices(part.source)])


def _tiles(boxes: list[Box], shape: Shape) -> bool:
    """Returns whether the boxes cover the shape exactly once.

    Give each box's corners alternating signs: the boxes add up to the whole if and only if only the corners of
    the whole remain. Dims that no box cuts are left out, so the cost is linear in the number of boxes.
    """
    cut = [dim for dim, size in enumerate(shape) if any(box[dim] != (0, size) for box in boxes)]
    require(len(cut) <= 12, "it is cut along too many dims")
    weights: dict[tuple[int, ...], int] = {}
    for box, sign in [*((box, 1) for box in boxes), (whole(shape), -1)]:
        for ends in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple([box[dim][end] for dim, end in zip(cut, ends, strict=True)])
            weights[corner] = weights.get(corner, 0) + sign * (-1) ** sum(ends)
    return not any(weights.values())


def _digests_of(blobs: Sequence[Range], limits: ReadLimits) -> list[bytes]:
    """Returns a digest of each blob, which is equal for blobs with equal contents.

    A zip file ends with its directory, which has the CRC of each member, so the end stands for the whole. A blob is
    read whole only if torch was told to compute no CRCs.
    """
    tails = [Range(blob.file, blob.offset + max(blob.length - _TAIL, 0), min(blob.length, _TAIL)) for blob in blobs]
    by_tail = map_spans(lambda tail: None if _ENTRY_WITHOUT_CRC.search(tail) else xxh3_64_digest(tail), tails, limits)
    without_crc = [blob for blob, digest in zip(blobs, by_tail, strict=True) if digest is None]
    by_whole = iter(map_spans(xxh3_64_digest, without_crc, limits))
    return [digest or next(by_whole) for digest in by_tail]


class TorchSource(InStorage):
    format = Format("torch", "torch's distributed checkpoint", "torch's format has no checksum for its metadata.")
    keeps = Keeps(ranks=False, key_types=False, empty_containers=False, drops_empty_dicts=True, ties=False)

    def __init__(self, storage: Storage, first: str, fetched: bytes | None = None) -> None:
        """`first` names the metadata file, or rank 0's. `fetched` is its contents, if another rank has read them."""
        super().__init__(storage)
        self._where = where(storage, first)
        self._metadata_files = [first] if first == TORCH_METADATA else _each_ranks_metadata(storage)
        self._files: dict[str, File] = {}
        self._unpickled: dict[PickleNode, Node] = {}
        self._loaded: dict[ArrayNode, Data] = {}
        self._compared: set[_Blob] = set()
        if not fetched:
            self.watch_files(self._metadata_files)
        with self.blaming_changes():
            raws = [fetched] if fetched else [read_whole(storage, name, MAX_METADATA) for name in self._metadata_files]
            if not all(raw.endswith(pickle.STOP) for raw in raws):
                raise not_all_there(storage, f"{self._where} is damaged or cut short.")
            self._digest = hashlib.sha256(b"".join(raws))
            with _unpickling(self._where):
                self._metadata = _decode_metadata(raws)
            self.root = self._renumbered(self._metadata.root)

    @functools.cached_property
    def identity(self) -> str:
        """A digest of the metadata, and without a save id of blobs too, since two steps can have equal metadata."""
        digest, found = self._digest.copy(), self._metadata
        if not found.has_save_id:
            one_each = {name: blobs for (name, _), blobs in found.chunk_blobs.items()} | dict(found.pickle_blobs)
            ranges = []
            for name, blobs in one_each.items():
                with contextlib.suppress(CheckpointDamaged):  # Only whoever reads this entry is told of its damage.
                    ranges.append(self._range(name, blobs[0]))
            with self.blaming_changes():
                digest.update(b"".join(_digests_of(ranges, self.limits)))
        return digest.hexdigest()[:16]

    def count_savers(self) -> int | None:
        return self._savers_with_files

    @functools.cached_property
    def _savers_with_files(self) -> int | None:
        """torch's writer leaves a file for each rank, even for one that had nothing to write."""
        return len(_ranks_with_files(self.storage.list())) or None

    def _renumbered(self, node: Node) -> Node:
        """Turns the keys of optimizers' states back into ints. `load_state_dict` silently ignores torch's strings."""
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

    def _only_range(self, name: str, blobs: Sequence[_Blob], at_least: int = 1) -> Range:
        """Returns the range of the first blob. Where several ranks wrote a copy, it raises unless all are equal."""
        first = self._range(name, blobs[0] if blobs else None, at_least)
        if len(blobs) > 1 and blobs[0] not in self._compared:
            digests = _digests_of([self._range(name, blob) for blob in blobs], self.limits)
            if odd := [blob.file for blob, digest in zip(blobs, digests, strict=True) if digest != digests[0]]:
                raise CheckpointError(
                    f"{name!r} differs between {blobs[0].file} and {some(odd)}, and fmesh cannot tell whose is whose. "
                    "Leave it out, and read it with torch's own loader."
                )
            self._compared.add(blobs[0])
        return first

    def _range(self, name: str, blob: _Blob | None, at_least: int = 1) -> Range:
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
            raise not_all_there(self.storage, f"cannot read {name!r}: {file} is cut short.")
        return Range(file, blob.offset, blob.length)

    def watch(self) -> None:
        """Watches the data files too, since torch overwrites those in place before their metadata."""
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
        value = _load_blob(name, blob.file, raw)
        with _unpickling(f"{name!r} in {blob.file}"):
            value = map_leaves(lambda leaf: leaf.array if isinstance(leaf, pickles.PendingArray) else leaf, value)
            try:
                scan = scan_tree(value, 0, 1)
            except CheckpointError as error:
                raise pickles.RefusedPickle(str(error.__cause__ or error).rstrip(".")) from None
        arrays = [leaf for leaf in scan.leaves if isinstance(leaf, ArrayLeaf)]
        prefix = f"{name}/"
        while any(prefix + leaf.node.name in self._metadata.chunks for leaf in arrays):  # One name would mean a tie.
            prefix += "/"
        renamed = {leaf.node: ArrayNode(leaf.node.form, prefix + leaf.node.name) for leaf in arrays}
        self._loaded |= {renamed[leaf.node]: leaf.data for leaf in arrays if not isinstance(leaf.data, Parts)}
        return map_leaf_nodes(scan.root, renamed)

    def stored_boxes(self, node: ArrayNode) -> list[Box]:
        if node in self._loaded or 0 in node.form.shape:
            return super().stored_boxes(node)
        chunks = self._metadata.chunks[node.name]
        with _unpickling(self._where):
            require(_tiles(chunks, node.form.shape), f"the chunks of {node.name!r} do not make up the tensor")
        return chunks

    def is_chunk(self, node: ArrayNode, box: Box) -> bool:
        return box in self._metadata.chunks[node.name] if node.form.chunked else super().is_chunk(node, box)

    def smallest_read(self, node: ArrayNode) -> int:
        """A chunk is one blob, which is read whole."""
        chunks = self._metadata.chunks.get(node.name, ())
        return max((math.prod(box_shape(chunk)) for chunk in chunks), default=0) * node.form.element.size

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
        for chunk, (box, place) in itertools.product(self.stored_boxes(node), boxes_in(wanted.region)):
            if (both := overlap(chunk, box)) is not None:
                blobs = self._metadata.chunk_blobs.get((node.name, tuple([start for start, _ in chunk])), ())
                size = math.prod(box_shape(chunk)) * form.element.size
                if (found := self._only_range(node.name, blobs, size)).length == size:  # `torch.save` would add bytes.
                    raise CheckpointError(
                        f"{self.location} was written with SerializationFormat.SAFETENSORS, a variant of torch's "
                        "format that fmesh does not read. Save it in torch's default one."
                    )
                target = moved_into(relative(both, box), place)
                parts.append(_ChunkPart(node, found, chunk, relative(both, chunk), target))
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
