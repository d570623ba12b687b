"""Streams a file into a bucket, with bounded memory and no temporary file."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator

from fmesh._storage.object_client import Failed, failure_of

SMALLEST_PART, MOST_PARTS = 16 << 20, 10_000
PARTS_AT_ONCE = 4
_PIECE, _PIECES_WAITING = 2 << 20, 4
_LOOK_UP = 0.1


def part_size(size: int) -> int:
    """All parts of a file are equal, as R2 demands, so they grow with its size. A tenth of the count is to spare."""
    least = -(-size // (MOST_PARTS * 9 // 10))
    return max(SMALLEST_PART, least + -least % (1 << 20))


class _Aborted(Exception):
    """Makes obstore cancel an upload. Were the pieces just to end, it would complete a truncated file."""


class Upload:
    """An Output. A file of one part is only collected; a longer one goes to a thread that runs `send` on its pieces."""

    def __init__(self, most_collected: float, send: Callable[[Iterator[bytes]], object]) -> None:
        self._most_collected, self._send = most_collected, send
        self._collected: list[bytes] = []
        self._waiting: queue.Queue[bytes] = queue.Queue(_PIECES_WAITING)
        self._thread: threading.Thread | None = None
        self._is_aborted = False
        self._failed: Failed | None = None
        self.size = 0

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _PIECE):
            piece = bytes(view[start : start + _PIECE])  # obstore does not copy, and the caller reuses its memory.
            self.size += len(piece)
            if self._thread is not None:
                self._hand_over(piece)
                continue
            self._collected.append(piece)
            if self.size > self._most_collected:
                self._thread = threading.Thread(target=self._run, name="fmesh-upload", daemon=True)
                self._thread.start()
        if self._failed is not None:
            raise UploadFailed(self._failed)

    def finish(self) -> bytes | None:
        """The whole file if it is still to be sent. Otherwise it waits for the upload."""
        if self._thread is None:
            return b"".join(self._collected)
        self._hand_over(b"")
        while self._thread.is_alive():
            self._thread.join(_LOOK_UP)
        if self._failed is not None:
            raise UploadFailed(self._failed)
        return None

    def abort(self) -> None:
        if self._thread is not None and self._thread.is_alive():
            self._is_aborted = True
            with contextlib.suppress(queue.Full):
                self._waiting.put_nowait(b"")
            self._thread.join(2)

    def _hand_over(self, piece: bytes) -> None:
        while self._thread is not None and self._thread.is_alive():
            with contextlib.suppress(queue.Full):
                return self._waiting.put(piece, timeout=_LOOK_UP)

    def _pieces(self) -> Iterator[bytes]:
        while self._collected:
            yield self._collected.pop(0)
        while (piece := self._waiting.get()) and not self._is_aborted:
            yield piece
        if self._is_aborted:
            raise _Aborted

    def _run(self) -> None:
        try:
            self._send(self._pieces())
        except BaseException as error:  # A panic in Rust is no Exception.
            self._failed = failure_of(error)


class UploadFailed(Exception):
    def __init__(self, failed: Failed) -> None:
        self.failed = failed
