"""An open checkpoint: its tree, and a way to read any block of any array."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeAlias

import torch

from fmesh._checkpoint.formats.native import manifest
from fmesh._checkpoint.formats.native.data_file import DataFile, Descriptors, Entry, Scratch
from fmesh._core.errors import CheckpointError
from fmesh._sharding.boxes import Box, box_shape, slices
from fmesh._sharding.pieces import Piece, pieces_of
from fmesh._state.outline import Array, Node
from fmesh._tensors.memory import is_dense, memory_of

Fill: TypeAlias = Callable[[torch.Tensor], None]
"""Reads a block into a tensor of its shape and dtype, or for ndarrays and bytes into a flat uint8 one."""


class Source(Protocol):
    directory: Path
    root: Node
    identity: str
    """Equal for copies of one checkpoint."""
    world_size: int | None
    """None for torch's format, which records neither ranks nor ties, int keys or empty containers."""

    def locate(self, node: Node, form: Array, box: Box) -> Fill:
        """Checks that the files hold this block. Callers allocate memory only after that."""
        ...

    def inside(self, node: Node, index: int = 0) -> Node:
        """The tree of one value of a PerRank, or of a pickled value."""
        ...

    def close(self) -> None: ...


_Part: TypeAlias = tuple[DataFile, Piece, list[int], int]


class NativeSource:
    """Opens a data file only when a block in it is wanted."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest = manifest.read(directory)
        self.root, self.identity = self.manifest.root, self.manifest.generation
        self.world_size: int | None = self.manifest.world_size
        self._descriptors, self._scratch = Descriptors(directory), Scratch()
        self._files: dict[int, DataFile] = {}
        self._plans: dict[tuple[Array, int, Box], tuple[list[_Part], bool]] = {}

    def file(self, rank: int) -> DataFile:
        if rank not in self._files:
            self._files[rank] = DataFile(self._descriptors, self._scratch, self.manifest, rank)
        return self._files[rank]

    def _plan(self, node: Node, form: Array, box: Box) -> tuple[list[_Part], bool]:
        parts = []
        for piece in pieces_of(form.shape, form.sharding, node.anchor, box):
            try:
                file = self.file(piece.rank)
            except CheckpointError as error:
                raise CheckpointError(f"cannot read tensor {node.name!r}: {error}") from error.__cause__
            parts.append(
                (file, piece, [*piece.shape, *form.element.last_dim], math.prod(piece.shape) * form.element.size)
            )
        return parts, len(parts) == 1 and parts[0][1].shape == box_shape(box)

    def locate(self, node: Node, form: Array, box: Box) -> Fill:
        key = form, node.anchor, box
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = self._plan(node, form, box)
        code = form.element.code
        entries = [file.entry(node.name, code, shape, size) for file, _, shape, size in plan[0]]
        return functools.partial(_fill, *plan, entries)

    def inside(self, node: Node, index: int = 0) -> Node:
        return self.file(node.value[index]).per_rank_value(node.name)

    def close(self) -> None:
        self._descriptors.close()


def _fill(parts: list[_Part], is_one_block: bool, entries: list[Entry], out: torch.Tensor) -> None:
    if is_one_block and is_dense(out):
        parts[0][0].read_range(entries[0], 0, memory_of(out))
        return
    out = out.detach()
    for (file, piece, _, _), entry in zip(parts, entries, strict=True):
        file.read_box(entry, piece.shape, piece.source, out[slices(piece.target)])
