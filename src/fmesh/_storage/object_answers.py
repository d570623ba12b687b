"""Reads and listings that check that the answer came from the store, and not from a gateway in front of it.

obstore takes a gateway's page with status 200 for an object, and on S3 and GCS for a listing without keys. An answer
that cannot be the store's raises an AttemptError.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from fmesh._storage.object_failures import AttemptError, Cause, Failed, failure_of

_STREAMED = 256 << 10


def _get(store: Any, key: str, **options: object) -> Any:
    answer = store.get(key, options=options)
    is_page = answer.attributes.get("Content-Type", "").lower().startswith("text/html")
    is_bare = answer.meta["e_tag"] is None and not answer.meta["last_modified"].timestamp()
    if is_bare or (is_page and not key.lower().endswith((".html", ".htm"))):
        raise AttemptError(Failed(Cause.GARBLED))
    return answer


def head(store: Any, key: str) -> dict[str, Any]:
    """Returns obstore's metadata of an object, together with its `attributes`."""
    try:
        answer = _get(store, key, head=True)
    except Exception as error:
        if failure_of(error).status not in (400, 401, 403):
            raise
        # The answer to a HEAD has no body, and only the body tells an expired token from a wrong region or key.
        answer = _get(store, key)
    return {**answer.meta, "attributes": answer.attributes}


def stamp_of(meta: dict[str, Any]) -> str:
    return json.dumps({name: meta[name] for name in ("e_tag", "version") if meta[name] is not None})


def fetch(store: Any, key: str, offset: int, buffers: Sequence[memoryview]) -> int:
    """Fills the buffers from `offset` on, and returns the size of the whole object."""
    answer = _get(store, key, range=(offset, offset + sum(map(len, buffers))))
    size = int(answer.meta["size"])
    _scatter(answer.stream(_STREAMED), buffers)
    return size


def holds(store: Any, key: str, data: bytes, tag: str | None = None) -> bool:
    """Returns whether the object has these bytes. If its ETag is `tag`, that of their put, they need not be read."""
    try:
        found = head(store, key)
        if found["size"] != len(data):
            return False
        return bool(tag and found["e_tag"] == tag) or bool(_get(store, key).bytes() == data)
    except FileNotFoundError:
        return False


def _scatter(pieces: Iterator[bytes], buffers: Sequence[memoryview]) -> None:
    places = iter(buffers)
    place = memoryview(b"")
    for data in pieces:
        piece = memoryview(data)
        while piece:
            while not place:
                place = next(places)
            count = min(len(piece), len(place))
            place[:count] = piece[:count]
            piece, place = piece[count:], place[count:]


_PAGE = 1000


@attrs.frozen
class Lister:
    """Lists folders, and raises an AttemptError if the store's answers contradict each other."""

    _ask: Callable[[Callable[[Any], list[str]]], list[str]]
    """This makes one request, with its retries. It raises an AttemptError for an answer that will not change."""
    _probed: Callable[[], contextlib.AbstractContextManager[str]]
    """This puts a file into some folder for the length of the block, and yields that folder."""

    def keys_in(self, folder: str) -> list[str]:
        """Returns the files and folders directly in a folder, trusting a single listing."""
        return self._ask(lambda store: delimited_keys(store, folder))

    def proved_keys_in(self, folder: str) -> list[str]:
        if keys := self.keys_in(folder):
            if not len(keys) % _PAGE:
                self._check_end(folder, keys)
            return keys
        witnesses = self._witnesses(folder)
        keys = self.keys_in(folder)
        if not keys and any(key.startswith(folder and f"{folder}/") for key in witnesses):
            raise AttemptError(Failed(Cause.GARBLED))
        return keys

    def _check_end(self, folder: str, keys: list[str]) -> None:
        """Checks that a listing which ends with a full page is complete: its next page may have been a gateway's."""
        depth, known = keys[0].count("/") + 1, set(keys)

        def later_keys(store: Any) -> list[str]:
            return [key for page in _pages(store, folder, max(keys)) for key in page]

        if not (later := self._ask(later_keys)):
            self._witnesses(folder)
            later = self._ask(later_keys)
        if any("/".join(key.split("/")[:depth]) not in known for key in later):
            raise AttemptError(Failed(Cause.GARBLED))

    def _witnesses(self, folder: str) -> list[str]:
        """Proves that listings work. Returns keys from around the folder, or none if it found another proof."""
        parts = folder.split("/")
        for above in ("/".join(parts[:depth]) for depth in reversed(range(len(parts)))):
            try:
                keys = self._first_page(above)
                if len(keys) == _PAGE and keys[-1] < f"{folder}/":
                    keys += self._first_page(above, after=folder)
            except AttemptError as failure:
                # Only the store refuses a listing for the keys' rights, or lists a key that the client cannot take.
                if failure.failed.cause in (Cause.DENIED, Cause.BAD_KEY):
                    return []
                raise
            if keys:
                return keys
        with self._probed() as probed:
            if not self.keys_in(probed):
                raise AttemptError(Failed(Cause.GARBLED))
        return []

    def _first_page(self, folder: str, after: str | None = None) -> list[str]:
        return self._ask(lambda store: next(_pages(store, folder, after), []))


def delimited_keys(store: Any, folder: str) -> list[str]:
    found = store.list_with_delimiter(folder)
    return [*found["common_prefixes"], *(meta["path"] for meta in found["objects"])]


def _pages(store: Any, folder: str, after: str | None) -> Iterator[list[str]]:
    """Yields pages of the keys at any depth below a folder. Each page is requested only when it is needed."""
    for page in store.list(folder, offset=after, chunk_size=_PAGE):
        yield [meta["path"] for meta in page]
