"""`fmesh.dcp.StorageReader`, through which torch's own loader reads an fmesh checkpoint."""

import io
from typing import Any, final

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from fmesh._checkpoint.dcp_layout import as_tensor_node, torch_items, with_torch_optimizers
from fmesh._checkpoint.restore import read_value
from fmesh._core.errors import CheckpointError
from fmesh._core.text import dotted
from fmesh._formats.dcp import TorchSource
from fmesh._formats.file_names import MANIFEST
from fmesh._formats.native import generations
from fmesh._formats.native.source import NativeSource
from fmesh._formats.opening import open_source, unless_replaced
from fmesh._formats.source import fill
from fmesh._outline.nodes import Node
from fmesh._plan.plan import Wanted
from fmesh._sharding.boxes import as_region
from fmesh._storage import locations
from fmesh._storage.locations import PathLike
from fmesh._tensors.dtypes import TORCH_DTYPES
from fmesh._tree.traversal import Path


@final
class StorageReader(dcp.StorageReader):
    """Pass it as `dcp.load(state_dict, storage_reader=StorageReader(path))`.

    Making one is local. `dcp.load` is collective.

    Checksums are verified, and a tensor of another dtype is an error. An optimizer is offered as `get_state_dict` lays
    it out. A PerRank is not offered, since torch has one value for each key; read it with `fmesh.load`.
    """

    def __init__(self, path: PathLike) -> None:
        self.reset(path)

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        # torch swallows what `read_metadata` raises, so all that can fail happens here.
        if checkpoint_id is None:
            return
        self._source = open_source(checkpoint_id)
        directory = self._source.location
        if isinstance(self._source, TorchSource):
            raise CheckpointError(f"{directory} is in torch's own format. Read it with checkpoint_id=... alone.")
        if not isinstance(self._source, NativeSource):
            raise CheckpointError(
                f"this reader takes an fmesh checkpoint, but was given {self._source.format.title} ({directory}). "
                "Read that with fmesh.restore_into or fmesh.load."
            )
        self._source.watch()
        self._generation = self._source.head.generation
        self._items: dict[str, tuple[Path, Node]] = {}
        for path, node in torch_items(with_torch_optimizers(self._source.root)):
            if self._items.setdefault(dotted(path), (path, node))[1] is not node:
                raise CheckpointError(
                    f"torch would give two paths in {directory} the name {dotted(path)!r}. Use fmesh.restore."
                )
        for path, node in torch_items(self._source.root):  # A template may also ask for an optimizer as it is stored.
            self._items.setdefault(dotted(path), (path, node))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return locations.storage_at(checkpoint_id).exists(MANIFEST)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        described: dict[str, dcp.TensorStorageMetadata | dcp.BytesStorageMetadata] = {}
        for name, (_, node) in self._items.items():
            if (array := as_tensor_node(node)) is None:
                described[name] = dcp.BytesStorageMetadata()
                continue
            # The tensor is offered as one chunk, so that torch asks for whole shards and our plan finds the files.
            form, size = array.form, torch.Size(array.form.shape)
            chunk = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            described[name] = dcp.TensorStorageMetadata(TensorProperties(TORCH_DTYPES[form.dtype]), size, [chunk])
        return dcp.Metadata(described, planner_data={name: path for name, (path, _) in self._items.items()})

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Does nothing: no rank has a special part in reading."""

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return dcp.LoadPlan(plan.items, self._source.identity, plan.planner_data)

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise CheckpointError("every rank must load the same checkpoint, but they opened different ones.")
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        with unless_replaced(self._source):
            for item in plan.items:
                (self._read_value if item.type is LoadItemType.BYTE_IO else self._read_box)(item, planner)
        generations.note_familiar(self._generation)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read_value(self, item: dcp.ReadItem, planner: dcp.LoadPlanner) -> None:
        buffer = io.BytesIO()
        torch.save(read_value(self._source, self._items[item.storage_index.fqn][1]), buffer)
        buffer.seek(0)
        planner.load_bytes(item, buffer)

    def _read_box(self, item: dcp.ReadItem, planner: dcp.LoadPlanner) -> None:
        name = item.storage_index.fqn
        (path, node), target = self._items[name], planner.resolve_tensor(item).detach()
        array, shape = as_tensor_node(node), tuple(item.lengths)
        if array is None or (target.dtype, target.shape) != (TORCH_DTYPES[array.form.dtype], shape):
            raise CheckpointError(
                f"{name!r} has a {array and array.form.dtype} shard of shape {shape} for this rank, but the state "
                f"dict has {target.dtype} {tuple(target.shape)} there. Load it as it was saved, then convert it.",
                path=path,
            )
        if target.is_meta:
            text = f"{name!r} is on the meta device, so it cannot be filled. Use fmesh.restore."
            raise CheckpointError(text, path=path)
        box = tuple([(start, start + size) for start, size in zip(item.storage_offsets, shape, strict=True)])
        wanted = [Wanted(array, as_region(box), shape, target.device, path)]
        fill(self._source, wanted, self._source.locate(wanted), [target])
        torch.autograd.graph.increment_version(target)
        planner.commit_tensor(item, target)
