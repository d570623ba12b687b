"""Sends a file to a bucket, with bounded memory and no temporary file, for as long as its bytes keep moving.

obstore reports no progress, and its timeout for silence runs through the whole of an upload. So uploads have no such
timeout. They run in a thread, while the caller asks the kernel whether bytes are still moving.
"""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import os
import queue
import socket
import struct
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import Generic, TypeVar

import attrs

from fmesh._storage.object_failures import AttemptError, Cause, Failed, failure_of

LEAST_WATCHED = 32 << 10
"""An upload of fewer bytes is as brief as any request, and a connection that has sent fewer carries no upload."""
_TCP_INFO = 11
_BYTE_COUNTS = struct.Struct("120xQQ")
"""`tcpi_bytes_acked` and `tcpi_bytes_received` in Linux's `struct tcp_info`."""
_SLOWEST_LINK = 100e3
"""The bytes a second that are assumed where the kernel does not count them."""
_LOOKS = 8


def _byte_counts(ports: frozenset[int]) -> Iterator[tuple[int, int, int]]:
    """Yields each of this process's connections to these ports, with the bytes that it has delivered and received.

    It calls libc, since a Python socket would take the descriptor for its own, and might close it.
    """
    libc = ctypes.CDLL(None)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        peer, info = ctypes.create_string_buffer(128), ctypes.create_string_buffer(_BYTE_COUNTS.size)
        peer_size, info_size = ctypes.c_uint(len(peer)), ctypes.c_uint(len(info))
        if libc.getpeername(descriptor, peer, ctypes.byref(peer_size)) or int.from_bytes(peer.raw[2:4]) not in ports:
            continue
        if not libc.getsockopt(descriptor, socket.IPPROTO_TCP, _TCP_INFO, info, ctypes.byref(info_size)):
            delivered, received = _BYTE_COUNTS.unpack(info.raw)
            yield descriptor, delivered, received


def _is_one_way(before: tuple[int, int], now: tuple[int, int]) -> bool:
    """Returns whether bytes moved one way only, as in a slow transfer. Whole exchanges are retries, or a logger's."""
    return (before[0] != now[0]) != (before[1] != now[1])


@attrs.define
class Silence:
    """Watches one wait for an upload. It looks at nothing until the wait has grown long."""

    _limit: float
    """The seconds of silence that are allowed."""
    _ports: frozenset[int]
    _under_way: int
    """The most bytes that the wait can be for."""
    _repeating: float
    """The seconds for which obstore may retry. After that, quick exchanges are taken to be unrelated traffic."""
    _moved: float = attrs.Factory(time.monotonic)
    _exchanged: float = 0.0
    _looked: float = attrs.Factory(time.monotonic)
    _seen: dict[int, tuple[int, int]] = attrs.Factory(dict)

    def check(self) -> None:
        """Raises an AttemptError once nothing has moved for the limit."""
        if (now := time.monotonic()) < self._looked + self._limit / _LOOKS:
            return
        self._looked, limit = now, self._limit
        counts = self._counts()
        if counts is None:
            limit += self._under_way / _SLOWEST_LINK
        else:
            if any(_is_one_way(self._seen.get(descriptor, each), each) for descriptor, each in counts.items()):
                self._moved = now
            elif not counts.items() <= self._seen.items():
                self._exchanged = now
            self._seen = counts
        is_repeating = now < min(self._exchanged + limit, self._moved + self._repeating)
        if now > self._moved + limit and not is_repeating:
            raise AttemptError(Failed(Cause.SILENT))

    def _counts(self) -> dict[int, tuple[int, int]] | None:
        """Returns each connection's byte counts, or None where the kernel keeps none, as on macOS or in a sandbox."""
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                found = list(_byte_counts(self._ports))
                if not found or any(sent for _, sent, _ in found):
                    return {each: (sent, received) for each, sent, received in found if sent >= LEAST_WATCHED}
        return None


T = TypeVar("T")

SMALLEST_PART, LARGEST_PART, MOST_PARTS = 16 << 20, 4000 << 20, 10_000
"""Azure sets the limit on the largest part. S3 and GCS would take 5 GiB."""
PARTS_AT_ONCE = 4
_PIECE, _PIECES_WAITING = 2 << 20, 4
_LOOK_UP, _CANCELLING = 0.05, 2.0


def part_size(size: int) -> int:
    """Returns the part size for a file. R2 demands equal parts, so it is chosen up front, with a tenth to spare."""
    least = -(-size // (MOST_PARTS * 9 // 10))
    return min(LARGEST_PART, max(SMALLEST_PART, least + -least % (1 << 20)))


class Sending(Generic[T]):
    """One call of obstore's, in a thread. It is an asynchronous call, since only those can be cancelled."""

    def __init__(self, start: Callable[[], Awaitable[T]]) -> None:
        self.outcome: Future[T] = Future()
        self._is_cancelled = False
        threading.Thread(target=self._run, args=(start,), name="fmesh-upload", daemon=True).start()

    def _run(self, start: Callable[[], Awaitable[T]]) -> None:
        try:
            self.outcome.set_result(asyncio.run(self._unless_cancelled(start)))
        except BaseException as error:  # A panic in Rust is no Exception.
            self.outcome.set_exception(AttemptError(failure_of(error)))

    async def _unless_cancelled(self, start: Callable[[], Awaitable[T]]) -> T:
        call = asyncio.ensure_future(start())
        while not (await asyncio.wait([call], timeout=_LOOK_UP))[0]:
            if self._is_cancelled:
                call.cancel()
        return call.result()

    def cancel(self) -> None:
        """Cancels the call. If it were only abandoned, it could finish much later and overwrite a newer file."""
        self._is_cancelled = True
        concurrent.futures.wait([self.outcome], _CANCELLING)

    def wait(self, silence: Silence) -> T:
        while not concurrent.futures.wait([self.outcome], _LOOK_UP).done:
            silence.check()
        return self.outcome.result()


class _Aborted(Exception):
    """Makes obstore cancel an upload. Were the pieces just to end, it would complete a truncated file."""


@attrs.define(eq=False, repr=False)
class Upload:
    """An Output. A file of one part is only collected; a longer one goes to a thread that runs `send` on its pieces.

    If that fails or falls silent, `write` or `finish` raises an AttemptError.
    """

    _most_collected: float
    _send: Callable[[AsyncIterator[bytes]], Awaitable[object]]
    _watch: Callable[[], Silence]
    _collected: list[bytes] = attrs.Factory(list)
    _waiting: queue.Queue[bytes] = attrs.Factory(lambda: queue.Queue(_PIECES_WAITING))
    _sent: Sending[object] | None = None
    _is_aborted: bool = False
    size: int = 0

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _PIECE):
            piece = bytes(view[start : start + _PIECE])  # obstore does not copy, and the caller reuses its memory.
            self.size += len(piece)
            if self._sent is not None:
                self._hand_over(piece, self._sent)
                continue
            self._collected.append(piece)
            if self.size > self._most_collected:
                self._sent = Sending(lambda: self._send(self._pieces()))

    def finish(self) -> bytes | None:
        """Returns the whole file if it was only collected. Otherwise it waits for the upload and returns None."""
        if self._sent is None:
            return b"".join(self._collected)
        self._hand_over(b"", self._sent)
        self._sent.wait(self._watch())
        return None

    def abort(self, seconds: float) -> None:
        """Cancels the upload, and waits up to `seconds` for the server to be told, so that it frees the parts."""
        if self._sent is not None and not self._sent.outcome.done():
            self._is_aborted = True
            with contextlib.suppress(queue.Full):
                self._waiting.put_nowait(b"")
            concurrent.futures.wait([self._sent.outcome], seconds)
            self._sent.cancel()

    def _hand_over(self, piece: bytes, sent: Sending[object]) -> None:
        silence = self._watch()
        while not sent.outcome.done():
            with contextlib.suppress(queue.Full):
                return self._waiting.put(piece, timeout=_LOOK_UP)
            silence.check()
        sent.outcome.result()

    async def _pieces(self) -> AsyncIterator[bytes]:
        """Yields the pieces as they are written. It may block, since its event loop serves this upload alone."""
        while self._collected:
            yield self._collected.pop(0)
        while (piece := self._waiting.get()) and not self._is_aborted:
            yield piece
        if self._is_aborted:
            raise _Aborted
