"""Says who is writing, in a way that lets a later process on the same host tell whether that writer has ended."""

import contextlib
import json
import os
import socket

_running: set[str] = set()


def _host() -> list[str]:
    """Equal for processes that can see each other's ids."""
    found = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        found += [boot.read().strip(), os.readlink("/proc/self/ns/pid")]
    return found


def begin(work: str) -> bytes:
    """A mark for a piece of work, which counts as running until `end` or the end of this process."""
    _running.add(work)
    return json.dumps({"host": _host(), "pid": os.getpid()}).encode()


def end(work: str) -> None:
    _running.discard(work)


def has_ended(mark: bytes, work: str) -> bool:
    """True only if that is certain."""
    try:
        writer = json.loads(mark)
        if writer["host"] != _host() or writer["pid"] <= 0:
            return False
        if writer["pid"] == os.getpid():
            return work not in _running
        os.kill(writer["pid"], 0)
    except ProcessLookupError:
        return True
    except (OSError, ValueError, TypeError, LookupError, OverflowError, RecursionError):
        pass
    return False
