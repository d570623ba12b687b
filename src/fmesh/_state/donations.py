"""The tensors of `like` that a restore reads into."""

import contextlib
import operator
from collections.abc import Iterator

import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._state.build import Read
from fmesh._tree.traversal import Path


def _span(tensor: torch.Tensor, path: Path) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    steps = [(size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    if 0 in steps:
        raise CheckpointError(
            f"cannot read into {name_path(path)}: it is expanded, so its elements share memory. "
            "Clone it in `like`, or pass donate=False."
        )
    return (1 + sum(steps)) * tensor.itemsize


class Donations:
    def __init__(self) -> None:
        self._tensors: list[torch.Tensor] = []
        self._places: list[tuple[int, int, Read, torch.Tensor, Path]] = []

    def add(self, read: Read, local: torch.Tensor, given: object, path: Path) -> None:
        start, span = local.data_ptr(), local.nbytes if local.is_contiguous() else _span(local, path)
        data = read.data = local.detach() if local.requires_grad else local
        self._tensors += (local, given) if given is not local and isinstance(given, torch.Tensor) else (local,)
        if span:
            self._places.append((start, start + span, read, data, path))

    def _suspects(self) -> Iterator[tuple[Read, Path]]:
        """Those that may share memory. Column slices of one tensor do not, and `w` and `w.T` may be consistent."""
        places, reach = sorted(self._places, key=operator.itemgetter(0)), 0
        for index, (start, stop, read, data, path) in enumerate(places, start=1):
            if start < reach or (index < len(places) and places[index][0] < stop) or stop - start < data.nbytes:
                yield read, path
            reach = max(reach, stop)

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        # Writes that go past torch must still invalidate what autograd has saved of these tensors.
        torch.autograd.graph.increment_version(self._tensors)
        suspects = [(read, read.fill, path) for read, path in self._suspects() if read.fill is not None]
        yield
        for read, fill, path in suspects:
            if not read.holds(fill):
                raise CheckpointError(
                    f"{name_path(path)} shares memory within `like`, but was saved with values of its own, so they "
                    "cannot all be there. Clone it in `like`, or pass donate=False."
                )
