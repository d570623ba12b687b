"""Fills tensors from located parts, all in one batch of reads."""

from collections.abc import Sequence
from typing import NoReturn

import attrs
import torch

from fmesh._core.errors import CheckpointError
from fmesh._formats.source import Part, Read, Source, about
from fmesh._outline.nodes import ArrayNode
from fmesh._plan.plan import CPU, Wanted
from fmesh._sharding.boxes import as_region, whole
from fmesh._storage.batch import Allocate, read_spans
from fmesh._storage.interface import ReadLimits
from fmesh._tensors.memory import host_buffer, pinned_buffer
from fmesh._tree.traversal import Path

_GPU_BUFFER = 32 << 20


def whole_array(node: ArrayNode, path: Path, cast_to: torch.dtype | None = None) -> Wanted:
    return Wanted(node, as_region(whole(node.form.shape)), node.form.shape, CPU, path, cast_to)


def _for_gpu(limits: ReadLimits) -> ReadLimits:
    """Every byte then passes through a buffer, and a copy to the device is fast only if it is large and pinned."""
    buffer = max(limits.buffer, _GPU_BUFFER)
    return attrs.evolve(
        limits, buffer=buffer, request=max(limits.request, buffer), budget=max(limits.budget, 4 * buffer)
    )


def fill(
    source: Source, wanted: Sequence[Wanted], parts: Sequence[Sequence[Part]], outs: Sequence[torch.Tensor]
) -> None:
    """The three lists run side by side. The tensors are outside autograd, and share no memory."""
    limits, allocate = source.limits, host_buffer
    if any(out.is_cuda for out in outs):
        limits, allocate = _for_gpu(limits), pinned_buffer
    reads: list[Read] = []
    paths: list[Path] = []
    for each, located, out in zip(wanted, parts, outs, strict=True):
        for part in located:
            for read in part.reads(out, limits):
                reads.append(read)
                paths.append(each.path)
    run_reads(reads, limits, paths, allocate)


def run_reads(
    reads: Sequence[Read], limits: ReadLimits, paths: Sequence[Path] = (), allocate: Allocate = host_buffer
) -> None:
    """`paths` say for errors which leaf each read is for."""

    def failed(index: int, error: CheckpointError) -> NoReturn:
        raise (about(paths[index], error) if paths else error) from error.__cause__

    def arrived(index: int, data: memoryview) -> None:
        try:
            reads[index].deliver(data)
        except CheckpointError as error:
            failed(index, error)

    read_spans(reads, limits, arrived, failed, allocate)
