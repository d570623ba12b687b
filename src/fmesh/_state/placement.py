"""Decides which block of a saved array a rank gets, where it goes, and what it is tied to."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh

from fmesh._checkpoint.formats.native.source import Source
from fmesh._core.errors import CheckpointError, LayoutError
from fmesh._core.text import name_path
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text
from fmesh._sharding.boxes import Box, Shape, box_shape, whole
from fmesh._sharding.holders import held_box
from fmesh._sharding.spec import NamedSharding, P
from fmesh._state.build import CPU, Builder, Constant, Donated, Filled, Fresh, Read, Result
from fmesh._state.donations import Donations
from fmesh._state.like import Branch, Like, Target
from fmesh._state.outline import Array, Node
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._tensors.shard import LocalShard
from fmesh._tensors.views import view_key
from fmesh._tree.traversal import Path


@attrs.define
class _Kept:
    """A skipped leaf of `like`. If it is tied to one that is restored, it follows that one."""

    target: Target
    ties: dict[tuple[Any, ...], tuple[Result, Read, Path]]

    def build(self, builder: Builder) -> Any:
        tie = None if self.target.local is None else self.ties.get(_tie_key(self.target, self.target.local))
        return self.target.given if tie is None else tie[0].build(builder)


def _tie_key(target: Target, local: torch.Tensor) -> tuple[Any, ...]:
    return (target.shape, target.sharding and target.sharding.spec.partitions, *view_key(local))


class Blocks:
    """`device` is the Backend's, or None for `load`. `homes` are the meshes that occur in `like`."""

    def __init__(
        self,
        source: Source,
        rank: int | None,
        device: torch.device | None,
        homes: dict[Mesh[Any], DeviceMesh | None],
        *,
        donate: bool = False,
    ) -> None:
        self._source, self._device, self._donate = source, device, donate
        self.rank, self.homes = rank, homes
        self.meshes: dict[Mesh[Any], None] = {}
        """The meshes that must be bound before the result is built."""
        self.donations = Donations()
        self._boxes: dict[tuple[int, Shape], tuple[NamedSharding | None, Box | None, Shape]] = {}
        self._by_name: dict[tuple[Any, ...], Read] = {}
        self._ties: dict[tuple[Any, ...], tuple[Result, Read, Path]] = {}

    def _box(self, sharding: NamedSharding | None, shape: Shape, path: Path) -> tuple[Box | None, Shape]:
        found = self._boxes.get((id(sharding), shape))
        if found is None:
            if sharding is None:
                box: Box | None = whole(shape)
            elif self.rank is None:
                raise CheckpointError(f"`like` asks for a shard of {name_path(path)}, so say whose: pass rank=...")
            else:
                try:
                    box = held_box(sharding, shape, self.rank)
                except LayoutError as error:
                    raise CheckpointError(f"`like` cannot be used at {name_path(path)}: {error}") from None
            found = self._boxes[id(sharding), shape] = sharding, box, (0,) if box is None else box_shape(box)
        return found[1], found[2]

    def _read(self, node: Node, form: Array, sharding: NamedSharding | None, device: torch.device, path: Path) -> Read:
        box, shape = self._box(sharding, form.shape, path)
        return Read(node.name, form, None if box is None else self._source.locate(node, form, box), shape, device)

    def _fresh(self, read: Read, form: Array, sharding: NamedSharding | None, home: DeviceMesh | None) -> Result:
        if sharding is not None and home is None:
            self.meshes[sharding.mesh] = None
        return Fresh(read, form, sharding, self.rank or 0, home)

    def _tied_as_saved(
        self,
        node: Node,
        form: Array,
        path: Path,
        sharding: NamedSharding | None,
        device: torch.device,
        home: DeviceMesh | None = None,
    ) -> Result:
        key = node.name, node.anchor, form.dtype, form.shape, form.is_tensor, sharding, device
        read = self._by_name.get(key)
        if read is None:
            read = self._by_name[key] = self._read(node, form, sharding, device, path)
        return self._fresh(read, form, sharding, home)

    def as_saved(self, node: Node, form: Array, path: Path) -> Result:
        own = form if self.rank is None or not node.others else node.form_for(self.rank)
        if self.rank is None or not isinstance(own, Array) or own.sharding is None:
            return self._tied_as_saved(node, form, path, None, CPU)
        return self._tied_as_saved(node, form, path, own.sharding, self._device or CPU)

    def unasked(self, node: Node, form: Array, path: Path) -> Result:
        """An array in a part of `like` that has no tensors."""
        forms = [form if self.rank is None else node.form_for(self.rank), form, *(other for _, other in node.others)]
        shardings = [each.sharding for each in forms if isinstance(each, Array)]
        if (shardings[0] is None and not form.chunked) or self.rank is None:
            return self._tied_as_saved(node, form, path, None, CPU)
        for sharding in shardings:
            if sharding is not None and sharding.mesh in self.homes:
                return self._tied_as_saved(node, form, path, sharding, self._device or CPU, self.homes[sharding.mesh])
        where = (
            "in pieces"
            if shardings[0] is None
            else f"on mesh {mesh_text(shardings[0].mesh)}, which `like` does not use"
        )
        raise CheckpointError(
            f"{name_path(path)} was saved {where}, and `like` has no tensor there to say how to shard it now. "
            "Put a tensor or a NamedSharding there. For an optimizer, save fmesh.optimizer_state(model, optimizer) "
            "and restore it with like=dict(model.named_parameters())."
        )

    def _device_of(self, target: Target) -> torch.device:
        """A DTensor or a plain tensor stays where its `like` is. What `restore` binds goes to the Backend's device."""
        if self._device is None and target.sharding is not None:
            return CPU
        if target.local is None or target.local.is_meta or type(target.given) is LocalShard:
            return CPU if target.sharding is None else self._device or CPU
        return target.local.device

    def around(self, target: Target) -> Callable[[Node, Array, Path], Result]:
        """For a tensor in `like` where the checkpoint has a subtree, such as one parameter's optimizer state."""
        device, sharding = self._device_of(target), target.sharding

        def place(node: Node, form: Array, path: Path) -> Result:
            is_split = form.sharding is not None or form.chunked
            if form.is_tensor and form.shape == target.shape and (form.shape or is_split):
                return self._tied_as_saved(node, form, path, sharding, device, target.home)
            if is_split and form.shape:
                return self._tied_as_saved(
                    node, form, path, sharding and NamedSharding(sharding.mesh, P()), device, target.home
                )
            return self._tied_as_saved(node, form, path, None, CPU)

        return place

    def kept(self, like: Like) -> Result:
        if isinstance(like, Branch) and like.is_explicit:
            return Filled(like.shell, list(map(self.kept, like.children)))
        return _Kept(like, self._ties) if isinstance(like, Target) else Constant(like.given)

    def as_target(self, target: Target, node: Node, form: Array, path: Path) -> Result:
        local, sharding, device = target.local, target.sharding, self._device_of(target)
        if local is None:
            return self._tied_as_saved(node, form, path, sharding, device)
        if target.shape != form.shape or DTYPE_NAMES[local.dtype] != form.dtype:
            raise CheckpointError(
                f"{name_path(path)} was saved as {form.dtype} {form.shape}, but `like` has {DTYPE_NAMES[local.dtype]} "
                f"{target.shape}. Restore it as it was saved, then convert it."
            )
        key = _tie_key(target, local)
        tie = self._ties.get(key)
        if tie is not None and (tie[1].name == node.name or local.numel()):
            read = tie[1]
            if read.name != node.name:
                self._tie_untied(read, tie[2], self._read(node, form, sharding, device, path), path)
        else:
            read = self._read(node, form, sharding, device, path)
            if self._donate and not local.is_meta and local.device == device:
                self.donations.add(read, local, target.given, path)
        if read.data is None or type(target.given) is LocalShard:
            result = self._fresh(read, form, sharding, target.home)
        else:
            result = Donated(read, target.given)
        if tie is None:
            self._ties[key] = result, read, path
        return result

    def _tie_untied(self, read: Read, first: Path, other: Read, path: Path) -> None:
        complaint = (
            f"`like` ties {name_path(path)} to {name_path(first)}, but they were saved untied, so one would be lost. "
            "Untie them, or skip one."
        )
        # torch's format stores tied tensors twice, so there only the values can tell.
        if self._source.world_size is not None or other.fill is None:
            raise CheckpointError(complaint)
        read.twins += ((other.fill, complaint),)
