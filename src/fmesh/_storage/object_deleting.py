"""Deletes objects. obstore stops at the first key that fails, and on GCS and Azure a key that is missing is one."""

import warnings
from collections.abc import Sequence

from fmesh._core.errors import CheckpointError
from fmesh._storage.interface import CannotDelete
from fmesh._storage.object_client import BucketClient
from fmesh._storage.object_failures import Cause, Failed
from fmesh._storage.object_listing import delimited_keys

_AT_ONCE = 10
"""On GCS and Azure. obstore makes no more requests at once to GCS."""


def right_to_delete(client: BucketClient) -> str:
    return {"s3": "s3:DeleteObject", "gs": "storage.objects.delete"}.get(client.scheme, "blobs/delete")


def delete_keys(client: BucketClient, keys: Sequence[str]) -> None:
    if client.scheme == "s3" and keys and _delete_together(client, keys):
        return
    for start in range(0, len(keys), _AT_ONCE):
        some = keys[start : start + _AT_ONCE]
        if len(some) == 1 or not _delete_together(client, some, repeats=False):
            for key in some:
                _delete_together(client, [key])


def check_gone(client: BucketClient, keys: Sequence[str]) -> None:
    """GCS's answer to a delete has no body, so a gateway's page passes for it."""
    for folder in {key.rpartition("/")[0] for key in keys} if client.scheme == "gs" else ():
        if left := _listed(client, folder).intersection(keys):
            raise still_there(client, min(left))


def still_there(client: BucketClient, key: str) -> CheckpointError:
    return CheckpointError(f"{client.url_of(key)} was deleted, but is still there. Try again.")


def _listed(client: BucketClient, folder: str) -> set[str]:
    if isinstance(found := client.attempt(lambda store: delimited_keys(store, folder)), Failed):
        raise client.error("list", client.url_of(folder), found)
    return set(found)


def _delete_together(client: BucketClient, keys: Sequence[str], *, repeats: bool = True) -> bool:
    """False if it stopped at a key that is missing, or that may be deleted at another try."""
    failed, place = client.attempt(lambda store: store.delete(keys), repeats=repeats), client.url_of(keys[0])
    if not isinstance(failed, Failed):
        return True
    if failed.cause is Cause.MISSING or (failed.may_pass and not repeats):
        return False
    if failed.cause is not Cause.DENIED:
        raise client.error("delete", place, failed)
    text = f"cannot delete {place}: access is denied. The credentials lack the right {right_to_delete(client)}"
    text += ", or the file is locked."
    if not client.connection.has_warned_of_deletes:
        client.connection.has_warned_of_deletes = True
        warnings.warn(f"{text} Saves work, but replaced data and pruned steps stay, and take up space.", stacklevel=1)
    raise CannotDelete(text)
