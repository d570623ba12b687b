"""Tells a slow upload from a dead one.

obstore reports no progress, and its timeout for silence runs through the whole of an upload. So uploads have no such
timeout. They run in a thread, while the caller asks the kernel whether bytes are still moving.
"""

import contextlib
import ctypes
import os
import socket
import struct
import sys
import time
from collections.abc import Iterator

import attrs

from fmesh._storage.object_failures import AttemptError, Cause, Failed

LEAST_WATCHED = 32 << 10
"""In bytes. A smaller upload is as brief as any request, and a connection that has sent less carries no upload."""
_TCP_INFO = 11
_BYTE_COUNTS = struct.Struct("120xQQ")
"""`tcpi_bytes_acked` and `tcpi_bytes_received` in Linux's `struct tcp_info`."""
_SLOWEST_LINK = 100e3
"""The bytes a second that are assumed where the kernel does not count them."""
_LOOKS = 8


def _byte_counts(ports: frozenset[int]) -> Iterator[tuple[int, int, int]]:
    """Each of this process's connections to these ports, with the bytes that it has delivered and received.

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
    """A slow request or answer moves bytes one way. Whole exchanges between two looks are retries, or a logger's."""
    return (before[0] != now[0]) != (before[1] != now[1])


@attrs.define
class Silence:
    """Watches one wait for an upload. It looks at nothing until the wait has grown long."""

    _limit: float
    """In seconds."""
    _ports: frozenset[int]
    _under_way: int
    """The most bytes that the wait can be for."""
    _repeating: float
    """For how many seconds obstore may repeat failed requests. After that, quick exchanges are other connections'."""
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
        """None where they cannot be had, as on macOS, or in a sandbox whose kernel leaves them at zero."""
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                found = list(_byte_counts(self._ports))
                if not found or any(sent for _, sent, _ in found):
                    return {each: (sent, received) for each, sent, received in found if sent >= LEAST_WATCHED}
        return None
