"""How the leaders of two jobs find each other under a name, in a store where dead jobs may have left anything.

One key, the *door*, has the state, and every change to it is a compare-and-set. A job waits there, a second one
proposes, and the first accepts. A state that stays unanswered for a few seconds is taken for a dead job's. Jobs that
have joined send heartbeats, by which a third job tells a name that is in use from one that was.
"""

import contextlib
import itertools
import json
import secrets
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from torch.distributed import PrefixStore, Store

from fmesh._core.errors import CheckpointError
from fmesh._job import liveness
from fmesh._job.connections import Client, Connections
from fmesh._job.peers import StoreLost
from fmesh._torch import groups, nccl
from fmesh._version import __version__

_DOOR = "door"
_WAITING, _PROPOSED, _JOINED, _CLOSING = "waiting", "proposed", "joined", "closing"
_SILENCE = 2.5 * liveness.BEAT
"""The seconds after which a job that does not answer counts as dead. To be wrong about it costs only a new try."""
_LONGEST_PAUSE = 0.1
_NEVER_SET = "none"
"""No key has this value, so a compare-and-set against it only reads."""


class Card(NamedTuple):
    """What a job says of itself. Jobs of all versions must be able to read this, so its fields never change."""

    token: str
    version: str
    size: int


class Pair(NamedTuple):
    first: Card
    second: Card

    @property
    def prefix(self) -> str:
        """Where the keys of the pair's process groups lie. No other pair has it."""
        return f"{self.first.token}-{self.second.token}"

    def keys(self) -> list[str]:
        addresses = map(groups.gloo_address_key, range(self.first.size + self.second.size))
        own = [*(f"gloo/{key}" for key in addresses), *(f"nccl/{key}" for key in nccl.ID_KEYS)]
        return [*(f"{self.prefix}/{key}" for key in own), *map(_beat_key, self)]


def _beat_key(card: Card) -> str:
    return f"beat/{card.token}"


def _state(word: str, *cards: Card) -> str:
    return json.dumps([word, *cards])


def store_for(store: Store, name: str) -> Store:
    return PrefixStore(f"fmesh-link/{json.dumps(name)}", store)


class Door:
    """One job's use of one name. Only its leader has one."""

    def __init__(self, store: Store, name: str, size: int, timeout: timedelta) -> None:
        self._connections, self._name = Connections(store_for(store, name)), name
        self._seconds = timeout.total_seconds()
        self.own = Card(secrets.token_hex(8), __version__, size)
        self._set: list[str] = []
        """The states that this job may have left in the door, the last one first."""
        self._pair: Pair | None = None
        self._beating = contextlib.ExitStack()

    def _swap(self, key: str, old: str, new: str) -> str:
        """Returns the key's value afterwards. A missing one is set only if `old` is empty, and else gives `old`."""
        return self._connections.run(
            lambda client: str(client.store.compare_set(key, old, new).decode(errors="replace")),
            time.monotonic() + self._seconds,
        )

    def _get(self, key: str) -> str:
        return self._swap(key, _NEVER_SET, _NEVER_SET)

    def _move(self, old: str, new: str) -> str:
        self._set = [new, *(state for state in self._set if state != new)][:4]
        return self._swap(_DOOR, old, new)

    def _beats(self, cards: Sequence[Card]) -> list[str]:
        return [self._get(_beat_key(card)) for card in cards]

    def _read(self, state: str) -> tuple[str, list[Card]]:
        try:
            word, *cards = json.loads(state)
            return word, [Card(str(token), str(version), int(size)) for token, version, size in cards]
        except (ValueError, TypeError):
            raise CheckpointError(
                f"the store has something under the name {self._name!r} that fmesh {__version__} cannot understand. "
                "Use one version of fmesh in both jobs."
            ) from None

    def join(self) -> Pair:
        try:
            self._pair = self._find_pair()
            self._check_versions(self._pair)
        except StoreLost as error:
            raise CheckpointError(f"the link {self._name!r} lost its store: {error}.") from error
        count, key = itertools.count(), _beat_key(self.own)

        def beat() -> None:
            with contextlib.suppress(StoreLost):  # A link that has joined goes on without its store.
                self._connections.run(lambda client: client.store.set(key, str(next(count))), time.monotonic())

        self._beating.enter_context(liveness.beating(beat))
        return self._pair

    def _check_versions(self, pair: Pair) -> None:
        if pair.first.version == pair.second.version:
            return
        # The first job has accepted. It stays until the second has seen that and left, so that both get this error.
        joined, deadline = _state(_JOINED, *pair), time.monotonic() + _SILENCE
        while self.own == pair.first and time.monotonic() < deadline and self._get(_DOOR) == joined:
            time.sleep(_LONGEST_PAUSE)
        versions = " and ".join(sorted(card.version for card in pair))
        raise CheckpointError(f"both jobs on a link must have one version of fmesh, but they have {versions}.")

    def _find_pair(self) -> Pair:
        own, start, waiting = self.own, time.monotonic(), _state(_WAITING, self.own)
        last, since, first_beats = "", start, list[str]()
        while True:
            word, cards = self._read(state := self._move("", waiting))
            if state != last:
                last, since, first_beats = state, time.monotonic(), self._beats(cards) if word == _JOINED else []
            silence, is_late = time.monotonic() - since, time.monotonic() - start > self._seconds
            if word == _JOINED and own in cards:
                return Pair(*cards)
            if word == _PROPOSED and cards[0] == own:
                if self._move(state, joined := _state(_JOINED, *cards)) == joined:
                    return Pair(*cards)
            elif word == _WAITING and own not in cards:
                self._move(state, _state(_PROPOSED, *cards, own))
            elif word == _JOINED:
                self._look_at_others(state, Pair(*cards), first_beats, silence)
            elif word != _WAITING and silence > (_SILENCE if own in cards else 2 * _SILENCE):
                self._move(state, waiting)
            # A proposal that was made just in time still gets its answer.
            if is_late and not (word == _PROPOSED and own in cards and silence < 1):
                raise self._nobody_came(is_taken=word == _JOINED)
            time.sleep(min(0.001 + silence / 10, _LONGEST_PAUSE))

    def _look_at_others(self, state: str, pair: Pair, first_beats: Sequence[str], silence: float) -> None:
        alive = [now != before for now, before in zip(self._beats(pair), first_beats, strict=True)]
        if all(alive):
            raise self._nobody_came(is_taken=True)
        if silence > _SILENCE and self._move(state, waiting := _state(_WAITING, self.own)) == waiting:
            self._delete([] if any(alive) else pair.keys())  # A survivor does this itself, once it has noticed.

    def _nobody_came(self, *, is_taken: bool) -> CheckpointError:
        if is_taken:
            return CheckpointError(
                f"a link joins exactly two jobs, but two others are using the name {self._name!r}. Give each engine a "
                "name of its own, and close a Link before you make the next under its name."
            )
        return CheckpointError(
            f"no other job has joined the link {self._name!r} within {self._seconds:g} s. Both must pass the same "
            "store and name. To wait longer, raise Link(timeout=...)."
        )

    def _delete(self, keys: Iterable[str]) -> None:
        def delete(client: Client) -> None:
            store: Any = client.store
            for key in keys:
                store.delete_key(key)

        self._connections.run(delete, time.monotonic() + _SILENCE)

    def leave(self) -> None:
        """Frees the name, and removes the keys of both jobs, since the other may be dead."""
        self._beating.close()
        pair, self._pair, states, self._set = self._pair, None, self._set, []
        self._seconds, closing = min(self._seconds, _SILENCE), _state(_CLOSING, self.own)
        with contextlib.suppress(StoreLost):
            states = states if pair is None else [_state(_JOINED, *pair)]
            is_ours = any(self._swap(_DOOR, state, closing) == closing for state in states)
            self._delete([*([] if pair is None else pair.keys()), *[_DOOR] * is_ours])
        self._connections.close()
