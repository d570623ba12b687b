"""torch's `.metadata` pickle as an outline, and where each blob lies."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from fmesh._outline.nodes import DICT, LIST, ArrayForm, ArrayNode, ContainerNode, Node, PickleNode
from fmesh._sharding.boxes import Box, Shape, box_shape
from fmesh._storage.json_text import checked_shape, require
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._torch import pickles
from fmesh._tree.traversal import MAX_DEPTH

_MAX_GAP = 10_000


class Blob(NamedTuple):
    file: str
    offset: int
    length: int


@attrs.frozen
class Metadata:
    root: Node
    chunks: Mapping[str, list[Box]]
    """The boxes that each tensor was saved in, less the empty ones."""
    chunk_blobs: Mapping[tuple[str, Shape], Sequence[Blob]]
    """By the tensor's name and the chunk's corner. Ranks that save without collectives each write their copy."""
    pickle_blobs: Mapping[str, Sequence[Blob]]
    has_save_id: bool
    """Whether it holds the random id of its save. Older writers left none."""


def decode(raws: Iterable[bytes]) -> Metadata:
    """From the one file, or from each rank's. A damaged pickle can raise nearly anything."""
    chunk_blobs: dict[tuple[str, Shape], list[Blob]] = {}
    pickle_blobs: dict[str, list[Blob]] = {}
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
            blob = Blob(info.state["relative_path"], info.state["offset"], info.state["length"])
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
    return Metadata(_as_node(tree), chunks, chunk_blobs, pickle_blobs, has_save_id)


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
    """torch makes strings of a mapping's keys, so int keys are a list's."""
    if not isinstance(tree, dict):
        return tree
    if int not in map(type, tree):
        return ContainerNode(DICT, {key: _as_node(child) for key, child in tree.items()})
    require(str not in map(type, tree), "a container is both a list and a dict")
    require(min(tree) >= 0 and max(tree) < len(tree) + _MAX_GAP, "a list has bad indices")
    # torch drops the empty dicts in a list, which must not shift their neighbours.
    return ContainerNode(LIST, {index: _as_node(tree.get(index, {})) for index in range(max(tree) + 1)})
