"""Single tries at reading one object. Each raises an AttemptError for an answer that is a gateway's page."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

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
    """obstore's facts about an object, with its `attributes`."""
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
    """Gives the object's size."""
    answer = _get(store, key, range=(offset, offset + sum(map(len, buffers))))
    size = int(answer.meta["size"])
    _scatter(answer.stream(_STREAMED), buffers)
    return size


def holds(store: Any, key: str, data: bytes, tag: str | None = None) -> bool:
    """Whether the object has these bytes. The ETag of their put spares reading them, where the server keeps to it."""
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
