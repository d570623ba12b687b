"""One round of agreement over the job's store: every rank sends a message and gets the same verdict.

Rank 0 decides. When the ranks agree, each makes a fixed number of store calls and rank 0 reads one message.
The store needs no process group, so a round can run before any group exists and beside training.
"""

import contextlib
import hashlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import attrs
from torch.distributed import PrefixStore, Store

from fmesh._job.peers import Ballots, GiveUp, Judge, StoreLost

_PIECE = 4 << 20  # A TCPStore drops a request of more than 8 MiB.
_SHORT = 1024  # A shorter message is cheaper to send again than to look up.
_LONG_VERDICT = "long"
_LEAVING = timedelta(seconds=10)
_KEYS = ("first", "texts", "log", "arrived", "full", "judge", "verdict", _LONG_VERDICT, "left", "empty")


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


@attrs.frozen
class StorePeers:
    store: Store
    rank: int
    world_size: int
    timeout: timedelta
    is_one_process = False

    def exchange(self, name: str, ballot: str, judge: Judge, give_up: GiveUp) -> str:
        try:
            return Exchange(self.store, name, self.rank, self.world_size, self.timeout).run(ballot, judge, give_up)
        except RuntimeError as error:
            raise StoreLost(str(error)) from error


class Exchange:
    """Messages and verdicts are ASCII without line breaks."""

    def __init__(self, store: Store, name: str, rank: int, world_size: int, timeout: timedelta) -> None:
        self._store: Any = PrefixStore(name, store)
        self._rank, self._world_size, self._timeout = rank, world_size, timeout
        self._counters: list[str] = []

    def run(self, message: str, decide: Callable[[Ballots], str], give_up: Callable[[list[int], Ballots], str]) -> str:
        """The verdict of `decide`, or after the timeout that of `give_up`, which gets the absent ranks and the rest.

        A verdict is written once, so a rank that arrives late reads the same as the others.
        """
        store = self._store
        self._send(message)
        decides = self._rank == 0
        in_time = self._wait("full" if decides else "verdict", self._timeout)
        if (decides or not in_time) and store.add("judge", 1) == 1:
            verdict = self._publish(
                decide(self._ballots(True)) if in_time else give_up(self._absent(), self._ballots(False))
            )
        elif (in_time and not decides) or self._wait("verdict", self._timeout):
            verdict = store.get("verdict").decode()
        else:
            verdict = self._publish(give_up([], []))
        if verdict == _LONG_VERDICT:
            verdict = store.get(_LONG_VERDICT).decode()
        self._leave(tidy=decides and in_time)
        return str(verdict)

    def _send(self, message: str) -> None:
        store = self._store
        digest = _digest(message)
        mine = f"{self._rank} {digest}"
        first = store.compare_set("first", "", mine).decode()
        if first.endswith(digest):
            sends = first == mine
        else:
            sends = len(message) <= _SHORT or store.add(f"seen/{digest}", 1) == 1
        if sends:
            for start in range(0, len(message), _PIECE):
                store.append("texts", f"{digest} {start} {message[start : start + _PIECE]}\n")
        store.append("log", f"{mine}\n")
        if store.add("arrived", 1) == self._world_size:
            store.set("full", "1")

    def _wait(self, key: str, timeout: timedelta) -> bool:
        try:
            self._store.wait([key], timeout)
        except RuntimeError:
            # Each kind of store has its own error for a timeout. If the store is gone, this raises again.
            return bool(self._store.check([key]))
        return True

    def _log(self) -> list[tuple[int, str]]:
        lines = (line.split() for line in self._store.get("log").decode().splitlines())
        return sorted((int(rank), digest) for rank, digest in lines)

    def _absent(self) -> list[int]:
        return sorted(set(range(self._world_size)).difference(rank for rank, _ in self._log()))

    def _ballots(self, is_full: bool) -> Ballots:
        """With ranks absent, a text may be missing or cut short."""
        if not (is_full or self._store.check(["texts"])):
            return []
        pieces: dict[str, dict[int, str]] = {}
        for line in self._store.get("texts").decode().split("\n")[:-1]:
            digest, start, piece = line.split(" ", 2)
            pieces.setdefault(digest, {})[int(start)] = piece
        texts = {digest: "".join(parts.values()) for digest, parts in pieces.items()}
        texts = {digest: text for digest, text in texts.items() if is_full or _digest(text) == digest}
        if len(texts) == 1 and is_full:
            return [(range(self._world_size), text) for text in texts.values()]
        self._counters = [f"seen/{digest}" for digest, text in texts.items() if len(text) > _SHORT]
        senders: dict[str, list[int]] = {}
        for rank, digest in self._log():
            senders.setdefault(digest, []).append(rank)
        return [(ranks, texts[digest]) for digest, ranks in senders.items() if digest in texts]

    def _publish(self, verdict: str) -> str:
        if len(verdict) > _PIECE:
            for start in range(0, len(verdict), _PIECE):
                self._store.append(_LONG_VERDICT, verdict[start : start + _PIECE])
            verdict = _LONG_VERDICT
        return str(self._store.compare_set("verdict", "", verdict).decode())

    def _leave(self, *, tidy: bool) -> None:
        """Rank 0 may host the store, so it stays until the others have their verdict, then frees the keys."""
        with contextlib.suppress(RuntimeError):
            if self._store.add("left", 1) == self._world_size:
                self._store.set("empty", "1")
            if tidy and self._wait("empty", min(self._timeout, _LEAVING)):
                for key in (*_KEYS, *self._counters):
                    self._store.delete_key(key)
