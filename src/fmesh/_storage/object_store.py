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
from fmesh._storage.interface import Hold, Output, ReadLimits, Storage, check_inside, where
from fmesh._storage.object_client import Client, Contended, Failed, failure_of
from fmesh._storage.object_upload import PARTS_AT_ONCE, Upload, UploadFailed, part_size

T = TypeVar("T")

_PROBE = ".fmesh-probe"
_TOKEN = "fmeshupload"
"""The attribute by which a writer knows its own upload."""
_STREAMED = 256 << 10


class _NoHold:
    """There are no locks. The condition on the commit takes their place."""

    def take(self) -> None:
        """There is no folder to make either."""

    def release(self) -> None:
        """Nothing was taken."""


def _stamp_of(meta: dict[str, Any]) -> str:
    return json.dumps({name: meta[name] for name in ("e_tag", "version") if meta[name] is not None})


class ObjectStore:
    is_object_store = True
    limits = ReadLimits(gap=1 << 20, request=16 << 20, parallel=8, buffer=16 << 20, budget=128 << 20)

    def __init__(self, client: Client, folders: Sequence[str]) -> None:
        self._client, self._folders = client, tuple(folders)
        self.location = "/".join([f"{client.scheme}://{client.bucket}", *folders])

    def _key(self, name: str) -> str:
        check_inside(self, name)
        return "/".join([*self._folders, *filter(None, [name])])

    def _request(self, verb: str, name: str, action: Callable[[Any, str], T]) -> T:
        """A file that is not there raises FileNotFoundError."""
        key = self._key(name)
        found = self._client.attempt(lambda store: action(store, key))
        if not isinstance(found, Failed):
            return found
        if found.status == 404 and verb not in ("list", "write") and found.code != "NoSuchBucket":
            raise FileNotFoundError(name)
        raise self._client.error(verb, where(self, name).rstrip("/"), found)

    def split(self) -> tuple[Storage, str]:
        return ObjectStore(self._client, self._folders[:-1]), self._folders[-1] if self._folders else ""

    def below(self, folder: str) -> Storage:
        return ObjectStore(self._client, (*self._folders, folder))

    def list(self, folder: str = "") -> Sequence[str]:
        found, own = self._request("list", folder, lambda store, key: store.list_with_delimiter(key)), self._key(folder)
        keys = [*found["common_prefixes"], *(meta["path"] for meta in found["objects"])]
        # Some tools leave an empty object that stands for the folder.
        names = sorted({key.rpartition("/")[2] for key in keys if key != own})
        if keys or not own:
            return names
        raise (NotADirectoryError if self.exists(folder) else FileNotFoundError)(folder)

    def _head(self, name: str) -> dict[str, Any]:
        if not self._key(name):
            raise FileNotFoundError(name)
        meta: dict[str, Any] = self._request("look for", name, lambda store, key: store.head(key))
        return meta

    def exists(self, name: str) -> bool:
        return self._stamp_or_none(name) is not None

    def _stamp_or_none(self, name: str) -> str | None:
        try:
            return self.stamp(name)
        except FileNotFoundError:
            return None

    def appears(self, name: str, seconds: float) -> bool:
        return self.exists(name)

    def size(self, name: str) -> int:
        return int(self._head(name)["size"])

    def modified(self, name: str) -> float:
        return float(self._head(name)["last_modified"].timestamp())

    def stamp(self, name: str) -> str:
        return _stamp_of(self._head(name))

    def read(self, name: str, offset: int, buffers: Sequence[memoryview]) -> int:
        if not any(buffers):
            return self.size(name)

        def fetch(store: Any, key: str) -> int:
            answer = store.get(key, options={"range": (offset, offset + sum(map(len, buffers)))})
            size = int(answer.meta["size"])
            _scatter(answer.stream(_STREAMED), buffers)
            return size

        try:
            return self._request("read", name, fetch)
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
            return self.create(name, size)
        # Not every service takes a condition on an upload in parts.
        return self._writing(name, size, math.inf, functools.partial(self._put_if, name, over))

    @contextlib.contextmanager
    def _writing(self, name: str, size: int, most_collected: float, put: Callable[[bytes], None]) -> Iterator[Output]:
        uploader, key, token = self._client.connection.uploader, self._key(name), secrets.token_hex(8)
        options = {"chunk_size": part_size(size), "max_concurrency": PARTS_AT_ONCE, "attributes": {_TOKEN: token}}
        upload = Upload(most_collected, functools.partial(uploader.put, key, **options))
        try:
            yield upload
            unsent = upload.finish()
        except UploadFailed as error:
            self._client.ended_in(error.failed)
            # If the reply to its last request was lost, the repeat fails although the file is there.
            if not self._has_token(name, token):
                raise self._client.error("write", where(self, name), error.failed) from None
            unsent = None
        finally:
            upload.abort()
        if unsent is not None:
            put(unsent)

    def _has_token(self, name: str, token: str) -> bool:
        found = self._client.attempt(lambda store: store.get(self._key(name), options={"head": True}).attributes)
        return not isinstance(found, Failed) and found.get(_TOKEN) == token

    def _put(self, name: str, data: bytes) -> None:
        self._request("write", name, lambda store, key: store.put(key, data, use_multipart=False))

    def _put_if(self, name: str, over: str | None, data: bytes) -> None:
        """Only if the file still has the stamp `over`, or for None is not there."""
        key, mode = self._key(name), "create" if over is None else json.loads(over)
        has_conditions = self.excludes_writers()

        def put(store: Any) -> Failed | None:
            if not has_conditions and self._stamp_or_none(name) != over:  # A look before each try is the best there is.
                return Failed(412)
            try:
                store.put(key, data, mode=mode if has_conditions else "overwrite", use_multipart=False)
            except Exception as error:
                # Servers also refuse a put while another is under way, which may yet fail.
                if failure_of(error).status in (409, 412) and self._stamp_or_none(name) == over:
                    raise Contended from None
                raise
            return None

        if (failed := self._client.attempt(put)) is None:
            return
        error = self._client.error("write", where(self, name), failed)
        if failed.may_pass:
            raise CheckpointError(f"{error} It may have arrived all the same.")
        if self._stamp_or_none(name) == over:
            raise error
        # After a lost reply, the repeat fails on this writer's own file.
        with contextlib.suppress(FileNotFoundError):
            if self.read(name, 0, [memoryview(found := bytearray(len(data)))]) == len(data) and found == data:
                return
        raise FileExistsError(name)

    def excludes_writers(self) -> bool:
        connection = self._client.connection
        if connection.honours_conditions is None:
            connection.honours_conditions = self._probe()
            if not connection.honours_conditions:
                warnings.warn(
                    f"the server of {self.location} ignores the conditions on a write. Each checkpoint there stays "
                    "whole, but two jobs whose commits to one path overlap may both succeed, and the last "
                    "one wins.",
                    stacklevel=1,
                )
        return connection.honours_conditions

    def _probe(self) -> bool:
        """Tries writes that must be refused. It repeats one that is not, since another job may delete its own probe."""
        key = self._key(_PROBE)

        def is_refused(mode: object) -> bool:
            found = self._client.attempt(lambda store: store.put(key, b"probe", mode=mode, use_multipart=False))
            if isinstance(found, Failed) and found.status not in (400, 404, 409, 412, 501):
                raise self._client.error("write", where(self, _PROBE), found)
            return isinstance(found, Failed) and found.status not in (400, 501)

        self._put(_PROBE, b"probe")
        modes = ["create", {"e_tag": f'"{"0" * 32}"', "version": "1"}]
        honours = all(any(is_refused(mode) for _ in range(3)) for mode in modes)
        with contextlib.suppress(CheckpointError):  # The credentials may lack the right to delete.
            self.delete(_PROBE)
        return honours

    def delete(self, name: str, *, durably: bool = False) -> None:
        self.delete_all([name])

    def delete_all(self, names: Sequence[str]) -> None:
        keys = [self._key(name) for name in names]
        with contextlib.suppress(FileNotFoundError):
            if keys:
                self._request("delete", names[0], lambda store, _: store.delete(keys if keys[1:] else keys[0]))

    def hold(self) -> Hold:
        return _NoHold()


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
