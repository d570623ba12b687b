"""Ranges of files, and the pure functions that merge them into few requests."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import attrs

from fmesh._storage.interface import ReadLimits, Storage, where

ALIGNMENT = 64
"""A span that arrives in a buffer starts at a multiple of this, so that it can be viewed as any dtype."""


@attrs.frozen(eq=False)
class File:
    """A file and the size that it must have."""

    storage: Storage
    name: str
    size: int

    def __str__(self) -> str:
        return where(self.storage, self.name)


class Span(Protocol):
    """A range of a file that is wanted."""

    @property
    def file(self) -> File: ...
    @property
    def offset(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def into(self) -> memoryview | None:
        """The memory that the span is read into, or None if it should arrive in a buffer."""

    def check(self, data: memoryview) -> None:
        """Raises a CheckpointError for bad bytes. Any thread may call it."""


class Range(NamedTuple):
    """The simplest span: a range of a file without a checksum."""

    file: File
    offset: int
    length: int
    into: memoryview | None = None

    def check(self, data: memoryview) -> None:
        """Does nothing, since there is no checksum."""


@attrs.define(eq=False)
class ReadRequest:
    """One read of a storage."""

    file: File
    start: int
    stop: int
    spans: list[int] = attrs.Factory(list)
    """The indices of the spans that it covers, in file order."""
    buffered: int = 0
    """The room that it needs in a buffer, for gaps and for spans without a place."""


def aligned(count: int) -> int:
    return count + -count % ALIGNMENT


def merge_spans(spans: Sequence[Span], limits: ReadLimits) -> list[ReadRequest]:
    """Returns requests that cover each span once. Only a request for a single span can exceed the limits."""
    by_file: dict[File, list[tuple[int, int]]] = {}
    for index, span in enumerate(spans):
        by_file.setdefault(span.file, []).append((span.offset, index))
    requests: list[ReadRequest] = []
    for file, places in by_file.items():
        waiting = [index for _, index in sorted(places)]
        while waiting:
            waiting = _merge_once(file, waiting, spans, limits, requests)
    return requests


def _merge_once(
    file: File, indices: list[int], spans: Sequence[Span], limits: ReadLimits, requests: list[ReadRequest]
) -> list[int]:
    """Adds requests for these spans. A request puts each byte in one place, so overlapping spans are returned."""
    overlapping: list[int] = []
    request: ReadRequest | None = None
    for index in indices:
        span = spans[index]
        stop, needs = span.offset + span.length, aligned(span.length) if span.into is None else 0
        if request is not None and (gap := span.offset - request.stop) <= limits.gap:
            buffered = request.buffered + needs + (aligned(gap) if gap > 0 else 0)
            if stop - request.start <= limits.request and buffered <= limits.buffer:
                if gap < 0:
                    overlapping.append(index)
                else:
                    request.stop, request.buffered = stop, buffered
                    request.spans.append(index)
                continue
        request = ReadRequest(file, span.offset, stop, [index], needs)
        requests.append(request)
    return overlapping
