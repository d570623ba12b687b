"""Polls of agreement over the job's store, which needs no process group and so can run beside training.

In a poll a rank makes three store calls: it appends its ballot, counts itself in, and gets the verdict. A fourth, once
for each collective call, says that it has left.
"""

import contextlib
import hashlib
import math
import time
from collections.abc import Mapping
from datetime import timedelta

from fmesh._job import liveness
from fmesh._job.connections import Client, Connections
from fmesh._job.headcount import Headcount, headcount
from fmesh._job.peers import Ballots, Peers, Poll, StoreLost
from fmesh._mesh.rank_order import RankOrder

_PIECE = 4 << 20  # A TCPStore drops a request of more than 8 MiB.
_SHORT = 1024  # A shorter ballot is cheaper to send again than to look up.
_LONG = "long"  # This marker stands in for a verdict that is stored in pieces.
_SHORT_WAIT = 10.0  # This many seconds suffice for a key that is there already or that every rank is about to set.


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


class PollKeys:
    """One poll's keys in the store. These methods run on a connection's thread."""

    def __init__(self, call: str, step: int, rank: int, ranks: RankOrder) -> None:
        self._name, self._rank, self._ranks = f"{call}.{step}", rank, ranks
        self._arrived = headcount(self._key("arrived"), len(ranks))
        self.used = [self._key("log"), self._key("verdict"), *self._arrived.keys]

    def _key(self, name: str) -> str:
        return f"{self._name}/{name}"

    def send(self, client: Client, ballot: str) -> None:
        store, digest = client.store, _digest(ballot)
        text = ballot if len(ballot) <= _SHORT or store.add(self._key(digest), 1) == 1 else ""
        for start in range(0, len(text) or 1, _PIECE):
            store.append(self._key("log"), f"{self._rank} {digest} {start} {text[start : start + _PIECE]}\n")
        self._arrived.count_in(client, self._rank)

    def wait_until_full(self, client: Client, seconds: float) -> bool:
        return self._arrived.wait(client, seconds)

    def read_log(self, client: Client) -> tuple[list[int], Ballots]:
        """Returns the absent ranks, and the ballots that have arrived whole."""
        pieces: dict[str, dict[int, str]] = {}
        senders: dict[str, set[int]] = {}
        for line in client.store.get(self._key("log")).decode().split("\n")[:-1]:
            rank, digest, start, piece = line.split(" ", 3)
            senders.setdefault(digest, set()).add(int(rank))
            if piece:
                pieces.setdefault(digest, {})[int(start)] = piece
        texts = {digest: "".join(parts.values()) for digest, parts in pieces.items()}
        self.used += [self._key(digest) for digest, text in texts.items() if len(text) > _SHORT]
        ballots = sorted((sorted(senders[digest]), text) for digest, text in texts.items() if _digest(text) == digest)
        return sorted(set(self._ranks.expand()).difference(*senders.values())), list(ballots)

    def hand_out(self, client: Client, texts: Mapping[str, str]) -> None:
        for key, text in texts.items():
            self.used.append(self._key(f"for/{key}"))
            for start in range(0, len(text), _PIECE):
                client.store.append(self.used[-1], text[start : start + _PIECE])
        client.store.check(self.used[-1:])  # An append has no reply, so this waits until the store has them all.

    def pick_up(self, client: Client, key: str) -> str:
        return str(client.store.get(self._key(f"for/{key}")).decode())

    def has_verdict(self, client: Client) -> bool:
        return bool(client.store.check([self._key("verdict")]))

    def verdict(self, client: Client, seconds: float) -> str | None:
        found = client.get(self._key("verdict"), seconds)
        return client.get(self._key(_LONG), _SHORT_WAIT) if found == _LONG else found

    def publish(self, client: Client, verdict: str) -> str:
        """Stores the verdict unless another was stored first, and returns the one that stands."""
        stored = verdict
        if len(verdict) > _PIECE:  # Only the leader's verdict can be this long.
            stored = _LONG
            self.used.append(key := self._key(_LONG))
            for start in range(0, len(verdict), _PIECE):
                client.store.append(key, verdict[start : start + _PIECE])
        if client.store.compare_set(self._key("verdict"), "", stored).decode() == stored:
            return verdict
        return self.verdict(client, _SHORT_WAIT) or verdict

    def interrupt(self, client: Client, verdict: str) -> bool:
        """Publishes a verdict before the leader has decided, and wakes the leader. Returns whether it stands."""
        stands = self.publish(client, verdict) == verdict
        if stands:
            self._arrived.cut_short(client)
        return stands

    def is_first_to(self, client: Client, what: str) -> bool:
        return bool(client.store.add(self._key(what), 1) == 1)


class _DeathWatch:
    """Ends a poll once an absent rank's heartbeat stops. Only the first rank to suspect a death watches."""

    def __init__(self, connections: Connections, keys: PollKeys, poll: Poll, leader: int, prefix: str) -> None:
        self._connections, self._keys, self._poll_keys = connections, keys, poll
        self._leader, self._prefix = leader, prefix
        self._beats: dict[int, int] | None = None
        self._next_look = 0.0

    def check(self) -> None:
        """Looks at the heartbeats if a death is suspected. It is called periodically during the poll's wait."""
        self._poll_keys.check()
        if time.monotonic() >= self._next_look and self._poll_keys.suspects_a_death():
            watches = self._connections.run(self._look, time.monotonic() + liveness.SILENCE)
            self._next_look = time.monotonic() + liveness.SILENCE if watches else math.inf

    def _look(self, client: Client) -> bool:
        if self._beats is None and not self._keys.is_first_to(client, "watches"):
            return False
        awaited, before = self._keys.read_log(client)[0] or [self._leader], self._beats or {}
        self._beats = {rank: client.store.add(_beats_key(self._prefix, rank), 0) for rank in awaited}
        if dead := [rank for rank, count in self._beats.items() if before.get(rank) == count]:
            self._keys.interrupt(client, self._poll_keys.give_up_on_dead(dead))
        return True


def _beats_key(prefix: str, rank: int) -> str:
    return f"{prefix}beats/{rank}"


class StorePeers(Peers):
    is_one_process = False

    def __init__(
        self, connections: Connections, rank: int, world_size: int, ranks: RankOrder, timeout: timedelta
    ) -> None:
        self._connections = connections
        self.rank, self.world_size, self.ranks, self.timeout = rank, world_size, ranks, timeout
        self._leads = rank == ranks[0]
        self._prefix = "" if len(ranks) == world_size else f"{_digest(repr(ranks.state()))}/"
        self._seconds = timeout.total_seconds()
        self._grace = min(self._seconds / 4 + 0.5, 30)
        """How long a rank waits beyond the timeout for a verdict that another is working on."""
        self._keys: dict[int, list[PollKeys]] = {}

    def _name(self, call: int) -> str:
        """Returns the prefix of a call's keys. It names the set of ranks, since each set numbers its own calls."""
        return f"{self._prefix}{call}"

    def _poll_keys(self, call: int, step: int) -> PollKeys:
        return PollKeys(self._name(call), step, self.rank, self.ranks)

    def exchange(self, poll: Poll) -> str:
        keys, deadline = self._poll_keys(poll.call, poll.step), time.monotonic() + self._seconds
        self._keys.setdefault(poll.call, []).append(keys)

        def take_part(client: Client) -> str | Ballots | None:
            keys.send(client, poll.ballot)
            if not self._leads:
                return keys.verdict(client, deadline - time.monotonic())
            if not keys.wait_until_full(client, deadline - time.monotonic()):
                return None
            return keys.verdict(client, _SHORT_WAIT) if keys.has_verdict(client) else keys.read_log(client)[1]

        watch = _DeathWatch(self._connections, keys, poll, self.ranks[0], self._prefix)
        found = self._connections.run(take_part, deadline, watch.check)
        if found is None:
            late = time.monotonic() + self._grace
            return self._connections.run(lambda client: self._give_up(client, keys, poll), late, poll.check)
        if isinstance(found, str):
            return found
        verdict = poll.judge(found)
        return self._connections.run(lambda client: keys.publish(client, verdict), time.monotonic() + self._seconds)

    def _give_up(self, client: Client, keys: PollKeys, poll: Poll) -> str:
        """Returns the verdict after a timeout, for which one rank reads the log and names the absent ranks.

        If no rank is absent, the leader may be deciding right now, so it gets a little more time.
        """
        if keys.is_first_to(client, "gave up"):
            absent, ballots = keys.read_log(client)
            if absent or self._leads:
                keys.interrupt(client, poll.give_up(absent, ballots))
        return keys.verdict(client, self._grace) or keys.publish(client, poll.give_up([], []))

    def hand_out(self, call: int, step: int, texts: Mapping[str, str]) -> None:
        self._keys[call].append(keys := self._poll_keys(call, step))
        keys.used.clear()
        self._connections.run(lambda client: keys.hand_out(client, texts), time.monotonic() + self._seconds)

    def pick_up(self, call: int, step: int, key: str) -> str:
        keys = self._poll_keys(call, step)
        return self._connections.run(lambda client: keys.pick_up(client, key), time.monotonic() + self._seconds)

    def withdraw(self, call: int, step: int, verdict: str) -> None:
        def tell(client: Client) -> None:
            # The others may just have finished this step.
            for at in (step, step + 1):
                if self._poll_keys(call, at).interrupt(client, verdict):
                    break
            self._left(call).count_in(client, self.rank)

        self._keys.pop(call, None)
        self._connections.post(tell)

    def halt(self, call: int, verdict: str) -> None:
        def tell(client: Client) -> None:
            at = call
            while not self._poll_keys(at, 0).interrupt(client, verdict):
                at += 1

        self._connections.post(tell)

    def _left(self, call: int) -> Headcount:
        return headcount(f"{self._name(call)}/left", len(self.ranks))

    def leave(self, call: int, *, all_came: bool) -> None:
        """Leaves a call. The leader may host the store, so it waits for the others and then deletes the keys."""
        used, seconds = [key for keys in self._keys.pop(call, ()) for key in keys.used], min(self._seconds, _SHORT_WAIT)

        def tidy(client: Client) -> None:
            left = self._left(call)
            left.count_in(client, self.rank)
            if self._leads and all_came and left.wait(client, seconds):
                for key in (*used, *left.keys):
                    client.store.delete_key(key)

        with contextlib.suppress(StoreLost):
            self._connections.run(tidy, time.monotonic() + (seconds if self._leads and all_came else 0))

    def first_claim(self, key: str, text: str) -> str:
        def claim(client: Client) -> str:
            return str(client.store.compare_set(f"{self._prefix}claims/{key}", "", text).decode())

        with contextlib.suppress(StoreLost):  # The first rank may have finished, and taken the store with it.
            return self._connections.run(claim, time.monotonic() + self._seconds)
        return text

    def beat(self) -> None:
        key = _beats_key(self._prefix, self.rank)
        with contextlib.suppress(StoreLost):
            self._connections.run(lambda client: client.store.add(key, 1), time.monotonic())

    def close(self) -> None:
        self._connections.close()
