"""Sends a file to a bucket, with bounded memory and no temporary file, for as long as its bytes keep moving."""

import concurrent.futures
import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from fmesh._storage.object_failures import Failure, failure_of
from fmesh._storage.object_silence import Silence

T = TypeVar("T")

SMALLEST_PART, LARGEST_PART, MOST_PARTS = 16 << 20, 4000 << 20, 10_000
"""The largest is Azure's. S3 and GCS take 5 GiB."""
PARTS_AT_ONCE = 4
_PIECE, _PIECES_WAITING = 2 << 20, 4
_LOOK_UP = 0.05


def part_size(size: int) -> int:
    """All parts of a file are equal, as R2 demands, so they grow with its size. A tenth of the count is to spare."""
    least = -(-size // (MOST_PARTS * 9 // 10))
    return min(LARGEST_PART, max(SMALLEST_PART, least + -least % (1 << 20)))


def in_a_thread(send: Callable[[], T]) -> Future[T]:
    """obstore cannot cancel a call, so a silent one is left behind, and must not keep the process alive."""
    done: Future[T] = Future()

    def run() -> None:
        try:
            done.set_result(send())
        except BaseException as error:  # A panic in Rust is no Exception.
            done.set_exception(Failure(failure_of(error)))

    threading.Thread(target=run, name="fmesh-upload", daemon=True).start()
    return done


def wait_for(sent: Future[T], silence: Silence) -> T:
    while not concurrent.futures.wait([sent], _LOOK_UP).done:
        silence.check()
    return sent.result()


class _Aborted(Exception):
    """Makes obstore cancel an upload. Were the pieces just to end, it would complete a truncated file."""


class Upload:
    """An Output. A file of one part is only collected; a longer one goes to a thread that runs `send` on its pieces.

    If that fails or falls silent, `write` or `finish` raises a Failure.
    """

    def __init__(
        self, most_collected: float, send: Callable[[Iterator[bytes]], object], watch: Callable[[], Silence]
    ) -> None:
        self._most_collected, self._send, self._watch = most_collected, send, watch
        self._collected: list[bytes] = []
        self._waiting: queue.Queue[bytes] = queue.Queue(_PIECES_WAITING)
        self._sent: Future[object] | None = None
        self._is_aborted = False
        self.size = 0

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
                self._sent = in_a_thread(lambda: self._send(self._pieces()))

    def finish(self) -> bytes | None:
        """The whole file if it is still to be sent. Otherwise it waits for the upload."""
        if self._sent is None:
            return b"".join(self._collected)
        self._hand_over(b"", self._sent)
        wait_for(self._sent, self._watch())
        return None

    def abort(self, seconds: float) -> None:
        """It waits so long for the server to be told, which then frees the parts."""
        if self._sent is not None and not self._sent.done():
            self._is_aborted = True
            with contextlib.suppress(queue.Full):
                self._waiting.put_nowait(b"")
            concurrent.futures.wait([self._sent], seconds)

    def _hand_over(self, piece: bytes, sent: Future[object]) -> None:
        silence = self._watch()
        while not sent.done():
            with contextlib.suppress(queue.Full):
                return self._waiting.put(piece, timeout=_LOOK_UP)
            silence.check()
        sent.result()

    def _pieces(self) -> Iterator[bytes]:
        while self._collected:
            yield self._collected.pop(0)
        while (piece := self._waiting.get()) and not self._is_aborted:
            yield piece
        if self._is_aborted:
            raise _Aborted
