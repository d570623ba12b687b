"""Says who is writing, in a way that lets a later process on the same host tell whether that writer has ended."""

import contextlib
import hashlib
import json
import os
import re
import secrets
import socket

_running: set[str] = set()


def _host() -> list[str]:
    """Returns an identity of this host, which is equal for processes that can see each other's ids."""
    found = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        found += [boot.read().strip(), os.readlink("/proc/self/ns/pid")]
    return found


def begin(work: str) -> bytes:
    """Returns a mark for a piece of work, which counts as running until `end` or the end of this process."""
    _running.add(work)
    return json.dumps({"host": _host(), "pid": os.getpid()}).encode()


def end(work: str) -> None:
    _running.discard(work)


def new_name() -> str:
    """Returns a name for a piece of work that encodes its host and process. Unlike a mark, it is never half written."""
    return f"{host_digest()}{os.getpid():08x}{secrets.token_hex(4)}"


def host_digest() -> str:
    return hashlib.sha256(json.dumps(_host()).encode()).hexdigest()[:12]


def name_has_ended(work: str) -> bool:
    """Returns True only if the work with this name from `new_name` has certainly ended."""
    found = re.fullmatch(host_digest() + r"([0-9a-f]{8})[0-9a-f]{8}", work)
    return found is not None and _has_ended_here(int(found[1], 16), work)


def has_ended(mark: bytes, work: str) -> bool:
    """Returns True only if the work with this mark from `begin` has certainly ended."""
    try:
        writer = json.loads(mark)
        return writer["host"] == _host() and _has_ended_here(writer["pid"], work)
    except (ValueError, TypeError, LookupError, RecursionError):
        return False


def _has_ended_here(pid: int, work: str) -> bool:
    if pid == os.getpid():
        return work not in _running
    try:
        if pid > 0:
            os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except (OSError, OverflowError):
        pass
    return False
