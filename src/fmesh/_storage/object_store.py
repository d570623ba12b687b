"""A prefix in a bucket as a Storage."""

import contextlib
import functools
import json
import math
import secrets
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from fmesh._core.errors import CheckpointError
from fmesh._storage.interface import (
    CannotDelete,
    Denied,
    Hold,
    Interrupted,
    Output,
    ReadLimits,
    Storage,
    check_inside,
    names_in,
    stamp_or_none,
    where,
)
from fmesh._storage.object_answers import Lister, delimited_keys, fetch, head, holds, stamp_of
from fmesh._storage.object_client import BucketClient
from fmesh._storage.object_failures import AttemptError, Cause, Failed, failure_of
from fmesh._storage.object_upload import PARTS_AT_ONCE, Upload, part_size

T = TypeVar("T")

_PROBE = ".fmesh-probe"
_TOKEN = "fmeshupload"
"""The attribute by which a writer knows its own upload."""
_ABORT_SECONDS = 2.0
_OUTAGES = (Cause.SILENT, Cause.UNREACHABLE, Cause.THROTTLED, Cause.SERVER_ERROR)


class _NoHold:
    """The hold on an object store, which has no locks. The condition on the commit takes their place."""

    def __init__(self, tidy: Callable[[], None]) -> None:
        self._tidy = tidy

    def take(self) -> None:
        """Does nothing, since there is no lock to take and no folder to make."""

    def release(self) -> None:
        """Only tidies up, since nothing was taken."""
        self._tidy()


class ObjectStore:
    is_object_store = True
    limits = ReadLimits(gap=1 << 20, request=16 << 20, parallel=8, buffer=16 << 20, budget=128 << 20)

    def __init__(self, client: BucketClient, folders: Sequence[str]) -> None:
        self._client, self._folders = client, tuple(folders)
        self.location = "/".join([f"{client.scheme}://{client.bucket}", *folders])

    def _key(self, name: str) -> str:
        check_inside(self, name)
        return "/".join([*self._folders, *filter(None, [name])])

    def _request(self, verb: str, name: str, action: Callable[[Any, str], T]) -> T:
        """Runs `action` on a file's key, with retries. A file that is not there raises FileNotFoundError."""
        key = self._key(name)
        found = self._client.attempt(lambda store: action(store, key))
        if not isinstance(found, Failed):
            return found
        if found.cause is Cause.MISSING and verb in ("list", "write"):
            found = Failed(Cause.NO_BUCKET)
        if found.cause is Cause.MISSING:
            raise FileNotFoundError(name)
        raise self._client.error(verb, where(self, name).rstrip("/"), found)

    def split(self) -> tuple[Storage, str]:
        return ObjectStore(self._client, self._folders[:-1]), self._folders[-1] if self._folders else ""

    def below(self, folder: str) -> Storage:
        return ObjectStore(self._client, (*self._folders, folder))

    def list(self, folder: str = "") -> Sequence[str]:
        def ask(action: Callable[[Any], T]) -> T:
            if not isinstance(found := self._client.attempt(action), Failed):
                return found
            if found.may_pass:  # This request has had its retries, so the listing as a whole gets no more.
                raise self._client.error("list", where(self, folder).rstrip("/"), found)
            raise AttemptError(found)

        lister = Lister(ask, self._probed)
        # On Azure, obstore itself refuses what is no listing.
        look = lister.keys_in if self._client.is_azure else lister.proved_keys_in
        keys, own = self._request("list", folder, lambda _, key: look(key)), self._key(folder)
        self._client.stray_probes.update(key for key in keys if key.rpartition("/")[2] == _PROBE)
        if keys or not own:
            # Some tools leave an empty object that stands for the folder.
            return sorted({key.rpartition("/")[2] for key in keys if key != own})
        raise (NotADirectoryError if self.exists(folder) else FileNotFoundError)(folder)

    @contextlib.contextmanager
    def _probed(self) -> Iterator[str]:
        """Puts a file there for the length of the block. In a bucket that seems empty, only that can test listings."""
        try:
            self._put(_PROBE, b"probe")
        except Denied:
            raise CheckpointError(
                f"cannot tell whether {self.location} is empty. The whole bucket seems to be, but so would a gateway's "
                "page, and these credentials may not write a file to find out. Put any file into the bucket."
            ) from None
        try:
            yield self._key("")
        finally:
            self._delete_probe()

    def _delete_probe(self) -> None:
        self._client.stray_probes.discard(self._key(_PROBE))
        with contextlib.suppress(CheckpointError):
            self.delete(_PROBE)

    def _head(self, name: str) -> dict[str, Any]:
        if not self._key(name):
            raise FileNotFoundError(name)
        return self._request("look for", name, head)

    def links(self, folder: str = "") -> Sequence[str]:
        return ()

    def exists(self, name: str) -> bool:
        return stamp_or_none(self, name) is not None

    def appears(self, name: str, seconds: float) -> bool:
        return self.exists(name)

    def size(self, name: str) -> int:
        return int(self._head(name)["size"])

    def modified(self, name: str) -> float:
        return float(self._head(name)["last_modified"].timestamp())

    def stamp(self, name: str) -> str:
        return stamp_of(self._head(name))

    def read(self, name: str, offset: int, buffers: Sequence[memoryview]) -> int:
        if not any(buffers):
            return self.size(name)
        try:
            return self._request("read", name, lambda store, key: fetch(store, key, offset, buffers))
        except CheckpointError:
            if (size := self.size(name)) <= offset:  # A range that starts past the end is an error of its own.
                return size
            raise

    def create(
        self, name: str, size: int = 0, replacing: Sequence[str] = ()
    ) -> contextlib.AbstractContextManager[Output]:
        return self._writing(name, size, part_size(size), functools.partial(self._put, name))

    def publish(
        self,
        name: str,
        *,
        draft: str,
        replace: bool,
        over: str | None = None,
        size: int = 0,
        replacing: Sequence[str] = (),
    ) -> contextlib.AbstractContextManager[Output]:
        if replace and over is None:
            return self._writing(name, size, part_size(size), functools.partial(self._replace, name))
        # Not every service takes a condition on an upload in parts.
        return self._writing(name, size, math.inf, functools.partial(self._put_if, name, over))

    @contextlib.contextmanager
    def _writing(self, name: str, size: int, most_collected: float, put: Callable[[bytes], None]) -> Iterator[Output]:
        uploader, key, token = self._client.connection.uploader, self._key(name), secrets.token_hex(8)
        options = {"chunk_size": part_size(size), "max_concurrency": PARTS_AT_ONCE, "attributes": {_TOKEN: token}}
        watch = functools.partial(self._client.watch, (PARTS_AT_ONCE + 1) * part_size(size), in_parts=True)
        upload = Upload(most_collected, functools.partial(uploader.put_async, key, **options), watch)
        try:
            yield upload
            unsent = upload.finish()
        except AttemptError as failure:
            upload.abort(0)
            self._check_arrived(name, token, failure.failed)
            return
        except BaseException:
            upload.abort(_ABORT_SECONDS)
            raise
        if unsent is not None:
            put(unsent)
        elif self._client.is_azure:  # Azure's last answer has no body, so a gateway's page can pass for it.
            self._check_arrived(name, token, Failed(Cause.GARBLED))

    def _check_arrived(self, name: str, token: str, failed: Failed) -> None:
        """Raises unless a failed upload did arrive. If only the last reply was lost, the retry fails all the same."""
        client, key = self._client, self._key(name)
        found = client.attempt(lambda store: head(store, key), repeats=failed.cause not in _OUTAGES)
        if not isinstance(found, Failed) and found["attributes"].get(_TOKEN) == token:
            return
        if client.may_start_again(key, failed):
            raise Interrupted(str(client.error("write", where(self, name), failed))) from None
        if failed.cause is Cause.SILENT and isinstance(found, Failed) and found.may_pass:
            failed = found  # This second failure tells an outage from a stalled upload.
        raise client.error("write", where(self, name), client.ended_in(failed)) from None

    def _put(self, name: str, data: bytes) -> None:
        try:
            self._request("write", name, lambda _, key: self._client.put(key, data))
        except Denied:
            # GCS denies any put over a file to credentials that may not delete, even the repeat of a put.
            if self._client.scheme != "gs" or not self._holds(name, data):
                raise

    def _holds(self, name: str, data: bytes, tag: str | None = None) -> bool:
        return self._request("read", name, lambda store, key: holds(store, key, data, tag))

    def _replace(self, name: str, data: bytes) -> None:
        self._request("write", name, lambda *_: self._put_and_check(name, data, "overwrite"))

    def _put_and_check(self, name: str, data: bytes, mode: object) -> None:
        """Puts a file and checks it. A gateway's page can pass for success, and older files are deleted after this."""
        if not self._holds(name, data, self._client.put(self._key(name), data, mode)["e_tag"]):
            raise AttemptError(Failed(Cause.GARBLED))

    def _put_if(self, name: str, over: str | None, data: bytes) -> None:
        """Puts the file only if it still has the stamp `over`, or, if that is None, only if it is not there."""
        mode = "create" if over is None else json.loads(over)
        has_conditions = self.excludes_writers()

        def put(store: Any) -> Failed | None:
            # Without conditional puts, looking before each try is the best there is.
            if not has_conditions and stamp_or_none(self, name) != over:
                return Failed(Cause.CONDITION)
            try:
                self._put_and_check(name, data, mode if has_conditions else "overwrite")
            except Exception as error:
                # Servers also refuse a put while another is under way, which may yet fail.
                if failure_of(error).cause is Cause.CONDITION and stamp_or_none(self, name) == over:
                    return Failed(Cause.CONTENDED)
                raise
            return None

        if (failed := self._client.attempt(put)) is None:
            return
        error = self._client.error("write", where(self, name), failed)
        if failed.may_pass:
            raise CheckpointError(f"{error} It may have arrived all the same.")
        if stamp_or_none(self, name) == over:
            if failed.cause is Cause.DENIED and over is not None and self._client.scheme == "gs":
                raise Denied(f"{error} On GCS, replacing a file needs the right {right_to_delete(self._client)}.")
            raise error
        # After a lost reply, the repeat fails on this writer's own file.
        if not self._holds(name, data):
            raise FileExistsError(name)

    def excludes_writers(self) -> bool:
        connection = self._client.connection
        if connection.honours_conditions is None:
            connection.honours_conditions = self._probe()
        return connection.honours_conditions

    def _probe(self) -> bool:
        """Tries puts that must be refused. One that succeeds is retried, as another job may have deleted the probe."""
        key = self._key(_PROBE)

        def is_refused(mode: object) -> bool:
            found = self._client.attempt(lambda _: self._client.put(key, b"probe", mode))
            if not isinstance(found, Failed):
                return False
            if found.cause not in (Cause.CONDITION, Cause.MISSING, Cause.DENIED, Cause.REFUSED):
                raise self._client.error("write", where(self, _PROBE), found)
            return found.cause is not Cause.REFUSED

        self._put(_PROBE, b"probe")
        modes = ["create", {"e_tag": f'"{"0" * 32}"', "version": "1"}]
        honours = all(any(is_refused(mode) for _ in range(3)) for mode in modes)
        self._delete_probe()
        return honours

    def delete(self, name: str, *, durably: bool = False) -> None:
        delete_keys(self._client, [self._key(name)])
        folder, _, own = name.rpartition("/")
        if durably and own in names_in(self, folder):  # A gateway's page can pass for the answer to a delete.
            raise still_there(self._client, self._key(name))

    def delete_all(self, names: Sequence[str]) -> None:
        delete_keys(self._client, keys := list(map(self._key, names)))
        check_gone(self._client, keys)

    def delete_folder(self, folder: str) -> None:
        """Removes a folder on Azure, which has them in hierarchical accounts. In others the name may be a file's."""
        with contextlib.suppress(CheckpointError):
            if self._client.is_azure and (key := self._key(folder)) and not self.exists(folder):
                self._client.attempt(lambda store: store.delete(key))

    def hold(self) -> Hold:
        return _NoHold(lambda: self._delete_probe() if self._key(_PROBE) in self._client.stray_probes else None)


_AT_ONCE = 10
"""How many keys are deleted at once on GCS and Azure. obstore sends GCS no more requests at a time than this."""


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
    """Raises if a deleted key is still listed on GCS, where a gateway's page can pass for the answer to a delete."""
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
    """Deletes keys in one call. Returns False if it stopped at a missing key, or at one that a retry may delete."""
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
