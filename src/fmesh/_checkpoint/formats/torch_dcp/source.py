"""torch's distributed checkpoint as a Source."""

import contextlib
import functools
import hashlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fmesh._checkpoint.formats.native import manifest
from fmesh._checkpoint.formats.native.data_file import Descriptors
from fmesh._checkpoint.formats.native.document import checked_shape, require
from fmesh._checkpoint.formats.native.source import Fill
from fmesh._core.errors import CheckpointError
from fmesh._sharding.boxes import Box, Shape, box_shape, overlap, relative, slices
from fmesh._state.outline import Array, Container, Node, Simple, walk
from fmesh._state.scan import Scanner
from fmesh._storage import locations as paths
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._tensors.memory import bytes_of, memory_of
from fmesh._torch import pickles
from fmesh._tree.traversal import MAX_DEPTH, map_leaves

_DICT, _LIST = Container("dict"), Container("list")
_MAX_METADATA = 8 * manifest.MAX_BYTES  # It grows with tensors times ranks.
_MAX_GAP = 10_000


class _Blob(NamedTuple):
    file: str
    offset: int
    length: int


@contextlib.contextmanager
def _unpickling(what: object) -> Iterator[None]:
    """A damaged pickle can raise nearly anything."""
    try:
        yield
    except pickles.Refused as error:
        raise CheckpointError(f"{what} is refused: {error}.") from None
    except Exception as error:
        raise CheckpointError(f"{what} is damaged: {str(error)[:300].rstrip('.') or type(error).__name__}.") from error


def _tiles(boxes: list[Box], shape: Shape) -> bool:
    """Whether the boxes cover the shape exactly once.

    Give each box's corners alternating signs: the boxes add up to the whole if and only if only the corners of
    the whole remain. Dims that no box cuts are left out, so the cost is linear in the number of boxes.
    """
    cut = [dim for dim, size in enumerate(shape) if any(box[dim] != (0, size) for box in boxes)]
    require(len(cut) <= 12, "it is cut along too many dims")
    weights: dict[tuple[int, ...], int] = {}
    for box, sign in [*((box, 1) for box in boxes), (tuple((0, size) for size in shape), -1)]:
        for ends in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple([box[dim][end] for dim, end in zip(cut, ends, strict=True)])
            weights[corner] = weights.get(corner, 0) + sign * (-1) ** sum(ends)
    return not any(weights.values())


def _insert(root: Node, path: tuple[Any, ...], leaf: Node) -> None:
    require(0 < len(path) <= MAX_DEPTH and all(type(key) in (str, int) for key in path), "it has a bad path")
    node = root
    for key, following in itertools.zip_longest(path, path[1:]):
        if node.children is None or (type(key) is int) != (node.form == _LIST):
            raise ValueError(f"the path {path} runs through another")
        child = leaf if following is None else Node(_LIST if type(following) is int else _DICT, {})
        node = node.children.setdefault(key, child)
    require(node is leaf, f"the path {path} occurs twice")


def _close_gaps(root: Node) -> None:
    """torch drops the empty dicts in a list, which must not shift their neighbours."""
    for _, node in walk(root):
        if node.form == _LIST and node.children:
            count = max(node.children) + 1
            require(min(node.children) >= 0 and count <= len(node.children) + _MAX_GAP, "a list has bad indices")
            node.children = {index: node.children.get(index) or Node(_DICT, {}) for index in range(count)}


class TorchSource:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.world_size: int | None = None
        self.root = Node(_DICT, {})
        self._descriptors = Descriptors(directory)
        self._blobs: dict[tuple[str, Shape | None], _Blob] = {}
        self._chunks: dict[str, list[Box]] = {}
        self._values: dict[Node, Node] = {}
        raw = paths.read_inside(directory, paths.TORCH_METADATA, _MAX_METADATA)
        self.identity = hashlib.sha256(raw).hexdigest()[:16]
        with _unpickling(directory / paths.TORCH_METADATA):
            self._read_metadata(pickles.load_metadata(raw).state)
        try:
            for _, node in walk(self.root):
                self._renumber_optimizer(node)
        finally:
            self.close()

    def _renumber_optimizer(self, node: Node) -> None:
        """torch made strings of the keys of an optimizer's state, and `load_state_dict` would silently ignore those."""
        state, groups = ((node.children or {}).get(key) for key in ("state", "param_groups"))
        if not (state and state.children and groups and groups.children and groups.form == _LIST):
            return
        if all(type(key) is str and key.isdecimal() for key in state.children):
            members = [(group.children or {}).get("params") for group in groups.children.values()]
            lists = [self.inside(each).value for each in members if each and each.form is Simple.PICKLE]
            numbers = {str(n): n for each in lists if type(each) is list for n in each if type(n) is int}
            state.children = {numbers.get(key, key): child for key, child in state.children.items()}

    def _read_metadata(self, metadata: dict[str, Any]) -> None:
        for index, info in metadata["storage_data"].items():
            if extensions := info.state.get("transform_descriptors"):
                raise pickles.Refused(f"its data was written through {list(extensions)}, which only torch can undo")
            offset = index.state.get("offset")
            blob = _Blob(info.state["relative_path"], info.state["offset"], info.state["length"])
            require(list(map(type, blob)) == [str, int, int] and min(blob[1:]) >= 0, "it has a bad place in a file")
            self._blobs[index.state["fqn"], None if offset is None else tuple(offset)] = blob
        nesting = metadata.get("planner_data") or {}
        for name, item in metadata["state_dict_metadata"].items():
            fields = getattr(item, "state", None)
            node = Node(self._tensor_form(name, fields) if fields else Simple.PICKLE, name=name)
            _insert(self.root, tuple(nesting.get(name, (name,))), node)
        _close_gaps(self.root)

    def _tensor_form(self, name: str, fields: dict[str, Any]) -> Array:
        shape, properties = checked_shape(fields["size"]), fields["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        boxes = []
        for chunk in fields["chunks"]:
            pairs = zip(chunk.state["offsets"], chunk.state["sizes"], shape, strict=True)
            boxes.append(tuple([(int(start), int(start + size)) for start, size, _ in pairs]))
        self._chunks[name] = [box for box in boxes if all(start < stop for start, stop in box)]
        return Array("tensor", DTYPE_NAMES[dtype], shape, chunked=len(boxes) > 1)

    def _blob(self, name: str, offset: Shape | None, at_least: int = 0) -> _Blob:
        blob = self._blobs.get((name, offset))
        if blob is None or blob.length < at_least:
            raise CheckpointError(f"{self.directory / paths.TORCH_METADATA} is damaged: it lacks data for {name!r}.")
        try:
            size = self._descriptors.get(blob.file)[1]
        except CheckpointError as error:
            raise CheckpointError(f"cannot read {name!r}: {error}") from error.__cause__
        if blob.offset + blob.length > size:
            raise CheckpointError(f"cannot read {name!r}: {self.directory / blob.file} is cut short.")
        return blob

    def _unpickle(self, name: str, blob: _Blob) -> Any:
        raw = self._descriptors.read(blob.file, blob.offset, blob.length)
        with _unpickling(f"{name!r} in {self.directory / blob.file}"):
            return pickles.load_saved(raw)

    def locate(self, node: Node, form: Array, box: Box) -> Fill:
        if node.data is not None:
            return functools.partial(_copy_from_memory, node.data, box)
        chunks = self._chunks[node.name]
        with _unpickling(self.directory / paths.TORCH_METADATA):
            require(
                not form.nbytes or _tiles(chunks, form.shape), f"the chunks of {node.name!r} do not make up the tensor"
            )
        parts = [
            (
                self._blob(
                    node.name, tuple([start for start, _ in chunk]), math.prod(box_shape(chunk)) * form.element.size
                ),
                chunk,
                part,
            )
            for chunk in chunks
            if (part := overlap(chunk, box)) is not None
        ]

        def fill(out: torch.Tensor) -> None:
            for blob, chunk, part in parts:
                found = self._unpickle(node.name, blob)
                if not isinstance(found, torch.Tensor) or (found.shape, found.dtype) != (box_shape(chunk), out.dtype):
                    raise CheckpointError(
                        f"{node.name!r} in {self.directory / blob.file} is not the {form.dtype} {box_shape(chunk)} "
                        "that the metadata promises. torch writes such files for some uneven shapes under FSDP2 + TP."
                    )
                out.detach()[slices(relative(part, box))].copy_(found.detach()[slices(relative(part, chunk))])

        return fill

    def inside(self, node: Node, index: int = 0) -> Node:
        if node not in self._values:
            blob = self._blob(node.name, None)
            value = self._unpickle(node.name, blob)
            with _unpickling(f"{node.name!r} in {self.directory / blob.file}"):
                value = map_leaves(lambda leaf: leaf.array if isinstance(leaf, pickles.PendingArray) else leaf, value)
                try:
                    scan = Scanner(value, 0, 1)
                except CheckpointError as error:
                    raise pickles.Refused(str(error).partition(": ")[2].partition(". ")[0]) from None
            for _, leaf in scan.leaves:
                leaf.name = f"{node.name}/{leaf.name}"
            self._values[node] = scan.root
        return self._values[node]

    def close(self) -> None:
        self._descriptors.close()


def _copy_from_memory(data: Any, box: Box, out: torch.Tensor) -> None:
    if isinstance(data, torch.Tensor):
        out.detach().copy_(data.detach()[slices(box)])
    elif out.numel():
        memory_of(out)[:] = bytes_of(data)
