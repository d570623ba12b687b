"""Lets `torch.distributed.checkpoint.load` read an fmesh checkpoint.

Import it as `fmesh.dcp`. `import fmesh` leaves it out, because torch's package is slow to import.
"""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any, final

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from fmesh._checkpoint.formats.opening import open_checkpoint
from fmesh._core.errors import CheckpointError
from fmesh._core.text import dotted
from fmesh._state.build import Builder
from fmesh._state.like import Other
from fmesh._state.match import Matcher
from fmesh._state.outline import ATTRIBUTES, Array, Container, Marked, Node
from fmesh._state.placement import Blocks
from fmesh._storage import locations as paths
from fmesh._storage.locations import PathLike
from fmesh._tensors.dtypes import TORCH_DTYPES
from fmesh._tree.selection import Skips
from fmesh._tree.traversal import Path

__all__ = ["StorageReader"]


def _is_opened(node: Node) -> bool:
    """torch looks inside every mapping, and inside a list that leads to a mapping or a tensor."""
    form = node.form
    if not isinstance(form, Container):
        return False
    children = (node.children or {}).values()
    return form.is_mapping or (
        form.kind == "list"
        and any(_tensor_form(each) or type(each.form) is Marked or _is_opened(each) for each in children)
    )


def _tensor_form(node: Node) -> Array | None:
    return node.form if isinstance(node.form, Array) and node.form.is_tensor else None


def _items(node: Node, path: Path) -> Iterator[tuple[Path, Node]]:
    if _is_opened(node):
        for key, child in (node.children or {}).items():
            if key is not ATTRIBUTES:
                yield from _items(child, path + (key if node.form == Container("list") else str(key),))
    elif not isinstance(node.form, Marked):
        yield path, node


@final
class StorageReader(dcp.StorageReader):
    """Pass it as `dcp.load(state_dict, storage_reader=StorageReader(path))`.

    Checksums are verified, and a tensor of another dtype is an error. A PerRank is not offered, since torch has
    one value for each key; read it with `fmesh.load`.
    """

    def __init__(self, path: PathLike) -> None:
        self.reset(path)

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        # torch swallows what `read_metadata` raises, so all that can fail happens here.
        if checkpoint_id is None:
            return
        source = open_checkpoint(checkpoint_id)
        self._source, directory = source, source.directory
        if source.world_size is None:
            source.close()
            raise CheckpointError(f"{directory} is in torch's own format. Read it with checkpoint_id=... alone.")
        self._items: dict[str, tuple[Path, Node]] = {}
        for path, node in _items(self._source.root, ()):
            if self._items.setdefault(dotted(path), (path, node))[1] is not node:
                raise CheckpointError(
                    f"torch would give two paths in {directory} the name {dotted(path)!r}. Use fmesh.restore."
                )

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return os.path.lexists(paths.resolve(checkpoint_id) / paths.MANIFEST)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        described: dict[str, dcp.TensorStorageMetadata | dcp.BytesStorageMetadata] = {}
        for name, (_, node) in self._items.items():
            if (form := _tensor_form(node)) is None:
                described[name] = dcp.BytesStorageMetadata()
                continue
            # One chunk, so that torch asks for whole blocks, and our plan finds the files.
            size = torch.Size(form.shape)
            chunk = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            described[name] = dcp.TensorStorageMetadata(TensorProperties(TORCH_DTYPES[form.dtype]), size, [chunk])
        return dcp.Metadata(described, planner_data={name: path for name, (path, _) in self._items.items()})

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """No rank has a special part in reading."""

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return dcp.LoadPlan(plan.items, self._source.identity, plan.planner_data)

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise CheckpointError("every rank must load the same checkpoint, but they opened different ones.")
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        with contextlib.closing(self._source):
            for item in plan.items:
                (self._read_value if item.type is LoadItemType.BYTE_IO else self._read_block)(item, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read_value(self, item: dcp.ReadItem, planner: dcp.LoadPlanner) -> None:
        source, (path, node) = self._source, self._items[item.storage_index.fqn]
        matcher = Matcher(source, Blocks(source, None, None, {}), None, Skips())
        buffer = io.BytesIO()
        torch.save(matcher.match(Other(None), node, path).build(Builder(None)), buffer)
        buffer.seek(0)
        planner.load_bytes(item, buffer)

    def _read_block(self, item: dcp.ReadItem, planner: dcp.LoadPlanner) -> None:
        name = item.storage_index.fqn
        node, target = self._items[name][1], planner.resolve_tensor(item).detach()
        form = _tensor_form(node)
        if form is None or (target.dtype, target.shape) != (TORCH_DTYPES[form.dtype], item.lengths):
            raise CheckpointError(
                f"{name!r} has a {form and form.dtype} block of shape {tuple(item.lengths)} for this rank, but the "
                f"state dict has {target.dtype} {tuple(target.shape)} there. Load it as it was saved, then convert it."
            )
        if target.is_meta:
            raise CheckpointError(f"{name!r} is on the meta device, so it cannot be filled. Use fmesh.restore.")
        box = tuple([(start, start + size) for start, size in zip(item.storage_offsets, item.lengths, strict=True)])
        self._source.locate(node, form, box)(target)
        torch.autograd.graph.increment_version(target)
        planner.commit_tensor(item, target)
