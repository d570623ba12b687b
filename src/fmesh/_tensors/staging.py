"""Host memory that a snapshot is copied into. It is reused, since fresh pages cost several times the copy."""

import contextlib
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Sequence

import torch

from fmesh._torch import cuda

KEPT_SETS = 2
_PAGE, _ALIGNMENT = 4096, 64
_MADV_WIPEONFORK = 18  # Python has no name for this constant.


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit


def _own_pages(size: int) -> torch.Tensor:
    """Allocates memory that is not copied to a forked child, such as a data loader's worker.

    Linux copies pinned pages at the fork, and others once they are reused. The child sees zeros instead. MADV_DONTFORK
    would leave it a hole, which it might fill with other memory, and then unmap along with this tensor.
    """
    pages = mmap.mmap(-1, max(size, _PAGE), flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Linux has this flag only since 4.14.
            pages.madvise(_MADV_WIPEONFORK)
    return torch.frombuffer(pages, dtype=torch.uint8)[:size]


def _unpin(unpin: Callable[[], None], memory: torch.Tensor, pid: int) -> None:
    """Unpins the memory, except in a forked child, which must not call CUDA. Taking `memory` keeps it alive."""
    if os.getpid() == pid:
        unpin()


class BufferSet:
    """One allocation, of whole pages, for all the tensors of a snapshot."""

    def __init__(self, size: int, *, pinned: bool) -> None:
        self.size, self.is_pinned = _round_up(size, _PAGE), pinned
        with torch.inference_mode(False):  # An inference tensor could be reused only in that mode.
            self._memory = _own_pages(self.size)
        if pinned and size:
            weakref.finalize(self, _unpin, cuda.pin(self._memory), self._memory, os.getpid()).atexit = False

    def copy(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns dense host copies of the tensors. All copies from a GPU are started before any is waited for."""
        copies, used = [], 0
        with torch.no_grad():
            for tensor in tensors:
                place = self._memory[used : used + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                copies.append(place.copy_(tensor, non_blocking=tensor.is_cuda))
                used += _round_up(tensor.nbytes, _ALIGNMENT)
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            cuda.wait_for_copies(device)
        return copies


class BufferPool:
    """Lends sets of buffers, and keeps at most `most` of them, counting those that are lent.

    Other threads and signal handlers may borrow at any moment, so a set is claimed by one `pop`, without a lock.
    """

    def __init__(self, most: int) -> None:
        self._idle: list[BufferSet | None] = [None] * most
        """One entry for each set that may be kept and is not lent, or None if it is unallocated. The newest is last."""
        self._lent: set[BufferSet] = set()

    def lend(self, tensors: Sequence[torch.Tensor]) -> BufferSet:
        """Returns a set with room for these tensors."""
        size = sum([_round_up(tensor.nbytes, _ALIGNMENT) for tensor in tensors])
        pinned = any(tensor.is_cuda for tensor in tensors)
        try:
            found = self._idle.pop()
        except IndexError:
            # Pinning takes about as long as a copy into pageable memory, so it pays only for a set that is kept.
            return BufferSet(size, pinned=False)
        if found is None or found.size < size or (pinned and not found.is_pinned):
            del found  # The old memory is freed before more is taken.
            try:
                found = BufferSet(size, pinned=pinned)
            except BaseException:
                self._idle.insert(0, None)
                raise
        self._lent.add(found)
        return found

    def take_back(self, buffers: BufferSet) -> None:
        if buffers in self._lent:
            self._lent.remove(buffers)
            self._idle.append(buffers)

    def free(self) -> None:
        self._idle.clear()
