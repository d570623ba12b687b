"""Listings that are known to come from the store.

On S3 and GCS, obstore takes any well-formed page with status 200, such as a gateway's, for a listing without keys. So a
listing with keys is real. An empty one is believed only if it is the same before and after a listing that is real, and
that does not contradict it. Each function here is one try, and raises a Failure for an answer that cannot be true.
"""

from collections.abc import Callable, Iterator
from typing import Any

from fmesh._storage.object_failures import Cause, Failed, Failure, failure_of

_PAGE = 1000


def keys_in(store: Any, folder: str) -> list[str]:
    """The files and folders directly in a folder, on the word of one listing."""
    found = store.list_with_delimiter(folder)
    return [*found["common_prefixes"], *(meta["path"] for meta in found["objects"])]


def proved_keys_in(store: Any, folder: str, probe: Callable[[], None]) -> list[str]:
    """`probe` proves that listings are real where the whole bucket seems empty."""
    if keys := keys_in(store, folder):
        if not len(keys) % _PAGE:
            _check_end(store, folder, keys, probe)
        return keys
    witnesses = _witnesses(store, folder, probe)
    keys = keys_in(store, folder)
    if not keys and any(key.startswith(f"{folder}/") for key in witnesses):
        raise Failure(Failed(Cause.GARBLED))
    return keys


def _check_end(store: Any, folder: str, keys: list[str], probe: Callable[[], None]) -> None:
    """A listing that ends with a full page may have had a gateway's page for its next."""
    depth, known = keys[0].count("/") + 1, set(keys)

    def later_keys() -> list[str]:
        return [key for page in _pages(store, folder, max(keys)) for key in page]

    if not (later := later_keys()):
        _witnesses(store, folder, probe)
        later = later_keys()
    if any("/".join(key.split("/")[:depth]) not in known for key in later):
        raise Failure(Failed(Cause.GARBLED))


def _witnesses(store: Any, folder: str, probe: Callable[[], None]) -> list[str]:
    """Some keys of a real listing from around the folder, or none if listings proved real in another way."""
    above = folder
    while True:
        above = above.rpartition("/")[0]
        try:
            keys = next(_pages(store, above), [])
            if len(keys) == _PAGE and keys[-1] < f"{folder}/":
                keys += next(_pages(store, above, folder), [])
        except Exception as error:
            # Only the store refuses a listing for the keys' rights, or lists a key that the client cannot take.
            if failure_of(error).cause in (Cause.DENIED, Cause.BAD_KEY):
                return []
            raise
        if keys:
            return keys
        if not above:
            probe()
            return []


def _pages(store: Any, folder: str, after: str | None = None) -> Iterator[list[str]]:
    """The keys at any depth below a folder. Each page is requested only when it is asked for."""
    for page in store.list(folder, offset=after, chunk_size=_PAGE):
        yield [meta["path"] for meta in page]
