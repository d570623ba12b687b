"""Decides which box of a saved array a rank gets, where it goes, and what it is tied to."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh

from fmesh._core.errors import CheckpointError, LayoutError
from fmesh._core.text import name_path
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text
from fmesh._sharding.boxes import Box, Shape, box_shape, whole
from fmesh._sharding.holders import held_box
from fmesh._sharding.spec import NamedSharding, P
from fmesh._state.like import Like, LikeContainer, LikeInfo, LikeTensor, Template, unusable
from fmesh._state.outline import ArrayNode, Keeps, form_for
from fmesh._state.plan import (
    CPU,
    NO_BOX,
    Constant,
    Donation,
    EqualityCheck,
    JobRank,
    KeptTensor,
    NewArray,
    NewContainer,
    NoRank,
    Result,
    Wanted,
)
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._tensors.shard import LocalShard
from fmesh._tensors.views import view_key
from fmesh._tree.traversal import Path


class _Tie(NamedTuple):
    wanted: int
    is_donated: bool


def _tie_key(like: LikeTensor) -> Hashable:
    return (like.shape, like.sharding and like.sharding.spec.partitions, *view_key(like.local))


def saved_untied(path: Path, first: Path) -> CheckpointError:
    return CheckpointError(
        f"`like` ties {name_path(path)} to {name_path(first)}, but they were saved untied, so one would be lost. "
        "Untie them, or skip one.",
        path=path,
    )


def _misfit(node: ArrayNode, dtype: object, shape: Shape, path: Path) -> CheckpointError:
    return CheckpointError(
        f"{name_path(path)} was saved as {node.form.dtype} {node.form.shape}, but `like` has "
        f"{str(dtype).removeprefix('torch.')} {shape}. Restore it as it was saved, then convert it.",
        path=path,
    )


class Placement:
    """Each public method gives the result for one saved array, and adds to the lists that make up the plan."""

    def __init__(self, template: Template, keeps: Keeps, *, donate: bool) -> None:
        self._reader, self._like_meshes, self._keeps, self._donate = template.reader, template.meshes, keeps, donate
        self.wanted: list[Wanted] = []
        self.donations: list[Donation] = []
        self.equality_checks: list[EqualityCheck] = []
        self.meshes: dict[Mesh[Any], None] = {}
        self.tied_results: dict[Hashable, Result] = {}
        self._boxes: dict[tuple[int, Shape], tuple[Box, Shape, NamedSharding | None]] = {}
        self._by_name: dict[Hashable, int] = {}
        self._ties: dict[Hashable, _Tie] = {}

    def as_saved(self, node: ArrayNode, path: Path) -> Result:
        """As the reader's rank had it."""
        return self.on_sharding(self._own_sharding(node), node, path)

    def unasked(self, node: ArrayNode, path: Path) -> Result:
        """An array in a part of `like` that has no tensors."""
        reader = self._reader
        own = self._own_sharding(node)
        if isinstance(reader, NoRank) or (own is None and not node.form.chunked):
            return self.on_sharding(None, node, path)
        for sharding in (own, node.form.sharding, *(form.sharding for _, form in node.other_forms)):
            if sharding is not None and sharding.mesh in self._like_meshes:
                return self._tied_as_saved(node, path, sharding, reader.device, self._like_meshes[sharding.mesh])
        how = "in pieces" if own is None else f"on mesh {mesh_text(own.mesh)}, which `like` does not use"
        raise CheckpointError(
            f"{name_path(path)} was saved {how}, and `like` has no tensor there to say how to shard it now. "
            "Put a tensor or a NamedSharding there. For an optimizer, save fmesh.optimizer_state(model, optimizer) "
            "and restore it with like=dict(model.named_parameters()).",
            path=path,
        )

    def on_sharding(self, sharding: NamedSharding | None, node: ArrayNode, path: Path) -> Result:
        return self._tied_as_saved(node, path, sharding, CPU if sharding is None else self._reader.device, None)

    def as_info(self, like: LikeInfo, node: ArrayNode, path: Path) -> Result:
        dtype, saved = like.given.dtype, node.form.live_dtype
        if like.shape != node.form.shape or type(dtype) is not type(saved) or dtype != saved:
            raise _misfit(node, dtype, like.shape, path)
        if like.sharding is not None and not node.form.is_tensor:
            raise unusable(path, ValueError(f"only a tensor can be sharded, but {node.form.kind} was saved there"))
        return self.on_sharding(like.sharding, node, path)

    def beside(self, like: LikeTensor, node: ArrayNode, path: Path) -> Result:
        """An array in a subtree for which `like` has one tensor, such as one parameter's optimizer state."""
        form, sharding, device = node.form, like.sharding, self._device_of(like)
        is_split = form.sharding is not None or form.chunked
        if form.is_tensor and form.shape == like.shape and (form.shape or is_split):
            return self._tied_as_saved(node, path, sharding, device, like.device_mesh)
        if is_split and form.shape:
            replicated = sharding and NamedSharding(sharding.mesh, P())
            return self._tied_as_saved(node, path, replicated, device, like.device_mesh)
        return self.on_sharding(None, node, path)

    def as_tensor(self, like: LikeTensor, node: ArrayNode, path: Path) -> Result:
        local, form = like.local, node.form
        if like.shape != form.shape or DTYPE_NAMES[local.dtype] != form.dtype:
            raise _misfit(node, local.dtype, like.shape, path)
        key, wanted = _tie_key(like), self._want(node, path, like.sharding, self._device_of(like))
        tie = earlier = self._ties.get(key)
        if earlier is not None and (first := self.wanted[earlier.wanted]).array.name != node.name:
            if not local.numel():
                tie = None  # Empty shards may only look tied.
            elif self._keeps.ties:
                raise saved_untied(path, first.path)
            else:
                self.equality_checks.append(EqualityCheck(earlier.wanted, wanted))
        if tie is None:
            tie = _Tie(len(self.wanted), self._donate and not local.is_meta and local.device == wanted.device)
            self.wanted.append(wanted)
            if tie.is_donated:
                self.donations.append(Donation(tie.wanted, local, like.given))
        result: Result
        if tie.is_donated and type(like.given) is not LocalShard:
            result = Constant(like.given)
        else:
            result = self._new_array(tie.wanted, node, like.sharding, like.device_mesh)
        if earlier is None:
            self._ties[key], self.tied_results[key] = tie, result
        return result

    def kept(self, like: Like) -> Result:
        """A skipped part of `like`."""
        if isinstance(like, LikeContainer) and like.is_explicit:
            return NewContainer(like.shell, list(map(self.kept, like.children)))
        return KeptTensor(like.given, _tie_key(like)) if isinstance(like, LikeTensor) else Constant(like.given)

    def _own_sharding(self, node: ArrayNode) -> NamedSharding | None:
        reader = self._reader
        return None if isinstance(reader, NoRank) else form_for(reader.rank, node.form, node.other_forms).sharding

    def _device_of(self, like: LikeTensor) -> torch.device:
        """A tensor stays where its `like` is. A shard that has no place yet, or no job, goes to the reader's device."""
        if like.sharding is None:
            return CPU if like.local.is_meta else like.local.device
        if like.local.is_meta or type(like.given) is LocalShard or not isinstance(self._reader, JobRank):
            return self._reader.device
        return like.local.device

    def _want(self, node: ArrayNode, path: Path, sharding: NamedSharding | None, device: torch.device) -> Wanted:
        key = id(sharding), node.form.shape
        found = self._boxes.get(key)
        if found is None:
            box = self._box(sharding, node.form.shape, path)
            # The sharding is kept so that its id stays its own.
            found = self._boxes[key] = box, box_shape(box), sharding
        return Wanted(node, found[0], found[1], device, path)

    def _box(self, sharding: NamedSharding | None, shape: Shape, path: Path) -> Box:
        if sharding is None:
            return whole(shape)
        if isinstance(self._reader, NoRank):
            text = f"`like` asks for a shard of {name_path(path)}, so say whose: pass rank=..."
            raise CheckpointError(text, path=path)
        try:
            box = held_box(sharding, shape, self._reader.rank)
        except LayoutError as error:
            raise unusable(path, error) from None
        return NO_BOX if box is None else box

    def _tied_as_saved(
        self,
        node: ArrayNode,
        path: Path,
        sharding: NamedSharding | None,
        device: torch.device,
        device_mesh: DeviceMesh | None,
    ) -> Result:
        form = node.form
        key = node.name, node.writer, form.dtype, form.shape, form.is_tensor, sharding, device
        index = self._by_name.setdefault(key, len(self.wanted))
        if index == len(self.wanted):
            self.wanted.append(self._want(node, path, sharding, device))
        return self._new_array(index, node, sharding, device_mesh)

    def _new_array(
        self, wanted: int, node: ArrayNode, sharding: NamedSharding | None, device_mesh: DeviceMesh | None
    ) -> Result:
        if sharding is not None and device_mesh is None:
            self.meshes[sharding.mesh] = None
        return NewArray(wanted, node.form, sharding, device_mesh)
