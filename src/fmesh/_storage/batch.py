"""Reads many spans at once: merged, in parallel, and within a memory budget.

Helper threads read and check the bytes, while those are still in the processor's cache. Whatever else follows happens
in the caller's thread, so it sees the caller's CUDA stream and autograd mode.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn, TypeAlias, TypeVar

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.threads import Helper
from fmesh._storage.interface import ReadLimits, Storage, not_all_there, where
from fmesh._storage.spans import File, ReadRequest, Span, aligned, merge_spans

T = TypeVar("T")
Allocate: TypeAlias = Callable[[int], memoryview]
"""A function that returns a buffer of the given number of bytes."""
_Failures: TypeAlias = dict[int, CheckpointError]
"""The error of each span that failed, by the span's index."""


def plain_buffer(size: int) -> memoryview:
    return memoryview(bytearray(size))


def _raise(index: int, error: CheckpointError) -> NoReturn:
    raise error


def _missing(storage: Storage, name: str) -> CheckpointError:
    return not_all_there(storage, f"{where(storage, name)} is missing.")


class _BufferedRequest(NamedTuple):
    """A request, with the memory that its bytes go to."""

    request: ReadRequest
    buffer: memoryview
    pieces: list[memoryview]
    """Consecutive places for the request's bytes."""
    arrivals: list[tuple[int, Span, memoryview]]
    """The pieces that are not gaps, each with its span and that span's index."""


def _lay_out(request: ReadRequest, spans: Sequence[Span], buffer: memoryview) -> _BufferedRequest:
    pieces, arrivals, position, used = [], [], request.start, 0
    for index in request.spans:
        span = spans[index]
        if gap := span.offset - position:
            pieces.append(buffer[used : used + gap])
            used += aligned(gap)
        if (place := span.into) is None:
            place = buffer[used : used + span.length]
            used += aligned(span.length)
        pieces.append(place)
        arrivals.append((index, span, place))
        position = span.offset + span.length
    return _BufferedRequest(request, buffer, pieces, arrivals)


def read_into(file: File, offset: int, pieces: Sequence[memoryview]) -> None:
    try:
        size = file.storage.read(file.name, offset, pieces)
    except FileNotFoundError:
        raise _missing(file.storage, file.name) from None
    if size != file.size:
        text = f"{file} has {size:,} bytes, but {file.size:,} were written: it is"
        if size < file.size:
            raise not_all_there(file.storage, f"{text} cut short or replaced.")
        raise CheckpointDamaged(f"{text} extended or replaced.")
    if offset + sum(map(len, pieces)) > size:
        raise CheckpointDamaged(f"{file} is cut short.")


def _read_and_check(read: _BufferedRequest) -> _Failures:
    try:
        read_into(read.request.file, read.request.start, read.pieces)
    except CheckpointError as error:
        return dict.fromkeys(read.request.spans, error)
    return _checked(read)


def _checked(read: _BufferedRequest) -> _Failures:
    failures = {}
    for index, span, data in read.arrivals:
        try:
            span.check(data)
        except CheckpointError as error:
            failures[index] = error
    return failures


class _Buffers:
    """Lends buffers and takes them back, so that a long read touches the same few pages again and again."""

    def __init__(self, limits: ReadLimits, requests: Sequence[ReadRequest], allocate: Allocate) -> None:
        self._budget, self._allocate = limits.budget, allocate
        self._usual = min(limits.buffer, max([request.buffered for request in requests], default=0))
        self._free: list[memoryview] = []
        self._lent = 0

    def _size_for(self, request: ReadRequest) -> int:
        return max(request.buffered, self._usual) if request.buffered else 0

    def can_lend(self, request: ReadRequest) -> bool:
        return not self._lent or self._lent + self._size_for(request) <= self._budget

    def lend(self, request: ReadRequest) -> memoryview:
        size = self._size_for(request)
        if not size:
            return memoryview(b"")
        self._lent += size
        if size > self._usual:
            self._free.clear()
        return self._free.pop() if self._free else self._allocate(size)

    def take_back(self, buffer: memoryview) -> None:
        self._lent -= len(buffer)
        if 0 < len(buffer) == self._usual:
            self._free.append(buffer)


def read_spans(
    spans: Sequence[Span],
    limits: ReadLimits,
    arrived: Callable[[int, memoryview], None],
    failed: Callable[[int, CheckpointError], None] = _raise,
    allocate: Allocate = plain_buffer,
) -> None:
    """Calls `arrived` or `failed` with the index of each span. Bytes in a buffer are valid only during that call."""
    ReadBatch(spans, limits, arrived, failed, allocate).read(merge_spans(spans, limits))


class ReadBatch(NamedTuple):
    """The arguments of `read_spans`, for a caller that chooses how each request is made."""

    spans: Sequence[Span]
    limits: ReadLimits
    arrived: Callable[[int, memoryview], None]
    failed: Callable[[int, CheckpointError], None] = _raise
    allocate: Allocate = plain_buffer

    def read(self, requests: Sequence[ReadRequest]) -> None:
        if requests:
            _read_requests(self, collections.deque(requests))


def _hand_over(batch: ReadBatch, read: _BufferedRequest, failures: _Failures) -> None:
    for index, _, data in read.arrivals:
        if index in failures:
            batch.failed(index, failures[index])
        else:
            batch.arrived(index, data)


def _read_requests(batch: ReadBatch, requests: collections.deque[ReadRequest]) -> None:
    spans, buffers = batch.spans, _Buffers(batch.limits, requests, batch.allocate)
    helpers: list[Helper] = []
    idle: list[Helper] = []
    under_way: collections.deque[tuple[_BufferedRequest, Helper | None, Callable[[], _Failures]]] = collections.deque()

    def start(request: ReadRequest, *, is_worth_a_thread: bool) -> None:
        """Hands the request to an idle helper. Without one, this thread reads it when its turn comes."""
        read = _lay_out(request, spans, buffers.lend(request))
        if is_worth_a_thread and not idle:
            helpers.append(Helper("fmesh-read"))
            idle.append(helpers[-1])
        helper, call = idle.pop() if idle else None, functools.partial(_read_and_check, read)
        under_way.append((read, helper, call if helper is None else helper.start(call).result))

    def finish_oldest() -> None:
        read, helper, wait = under_way.popleft()
        failures = wait()
        if helper is not None:
            idle.append(helper)
        _hand_over(batch, read, failures)
        buffers.take_back(read.buffer)

    try:
        while requests or under_way:
            parallel = requests[0].file.storage.limits.parallel if requests else 0
            if len(under_way) < parallel and buffers.can_lend(requests[0]):
                start(requests.popleft(), is_worth_a_thread=parallel > 1 and bool(helpers or requests))
            else:
                finish_oldest()
    finally:
        for helper in helpers:
            helper.stop()
        for helper in helpers:  # No helper may write to the caller's memory after this returns.
            helper.join()


class Assembly:
    """Completes some of a batch's requests from bytes that came by another way, one file after another, in order."""

    def __init__(self, batch: ReadBatch, requests: Mapping[str, Sequence[ReadRequest]]) -> None:
        self._batch, self._file = batch, ""
        self._waiting = {file: sorted(found, key=lambda each: -each.start) for file, found in requests.items()}
        self._buffers = _Buffers(batch.limits, list(itertools.chain(*requests.values())), batch.allocate)
        self._begun: list[tuple[_BufferedRequest, int]] = []
        """Each request that has some of its bytes, with how many it lacks."""

    def add(self, file: str, offset: int, data: memoryview) -> None:
        if self._begun and file != self._file:
            self.check_complete()
        waiting, unfinished, self._file = self._waiting.get(file, []), [], file
        while waiting and waiting[-1].start < offset + len(data):
            request = waiting.pop()
            read = _lay_out(request, self._batch.spans, self._buffers.lend(request))
            self._begun.append((read, request.stop - request.start))
        for read, lacking in self._begun:
            if lacking := lacking - _spread(data, offset - read.request.start, read.pieces):
                unfinished.append((read, lacking))
            else:
                _hand_over(self._batch, read, _checked(read))
                self._buffers.take_back(read.buffer)
        self._begun = unfinished

    def check_complete(self) -> None:
        if left := [read.request for read, _ in self._begun] or list(itertools.chain(*self._waiting.values())):
            raise CheckpointError(f"no rank has sent the bytes of {left[0].file} from {left[0].start:,} on.")


def _spread(data: memoryview, offset: int, pieces: Sequence[memoryview]) -> int:
    """Copies bytes that belong at `offset` into consecutive places, and returns how many fell in one."""
    copied = 0
    for piece in pieces:
        if (low := max(offset, 0)) < (high := min(offset + len(data), len(piece))):
            piece[low:high] = data[low - offset : high - offset]
            copied += high - low
        offset -= len(piece)
    return copied


def map_spans(f: Callable[[memoryview], T], spans: Sequence[Span], limits: ReadLimits) -> list[T]:
    """Returns `f` of each span's bytes, which are valid only during that call."""
    results: dict[int, T] = {}
    read_spans(spans, limits, lambda index, data: results.update({index: f(data)}))
    return [results[index] for index in range(len(spans))]


def find_file(storage: Storage, name: str) -> File:
    """Returns a file that a checkpoint refers to, with the size that it has now."""
    try:
        return File(storage, name, storage.size(name))
    except FileNotFoundError:
        raise _missing(storage, name) from None


def read_whole(storage: Storage, name: str, limit: int) -> bytes:
    """Reads a file that may be replaced at any time, such as a manifest, in one request so that no versions mix."""
    size = find_file(storage, name).size
    while size <= limit:
        buffer = bytearray(size)
        try:
            size = storage.read(name, 0, [memoryview(buffer)])
        except FileNotFoundError:
            raise _missing(storage, name) from None
        if size <= len(buffer):
            return bytes(memoryview(buffer)[:size])
    raise CheckpointDamaged(f"{where(storage, name)} has {size:,} bytes, above the limit of {limit:,}.")


def read_range(file: File, offset: int, length: int) -> bytes:
    buffer = bytearray(length)
    read_into(file, offset, [memoryview(buffer)])
    return bytes(buffer)
