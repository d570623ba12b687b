"""One bucket in memory on loopback, which speaks S3's API, the XML API of GCS, or Azure's.

Unlike moto it starts at once, and has the services' rough edges: errors for each key of a delete, 403 for a missing key
without the right to list, GCS's generations and its one write a second to a name, and Azure's folders.
"""

import contextlib
import email.utils
import functools
import hashlib
import html
import http
import itertools
import multiprocessing
import os
import re
import threading
import time
import urllib.parse
from datetime import timedelta
from typing import NamedTuple
from unittest import mock

from fmesh._storage import object_client

import clouds
import faults
from harness import alone

BUCKET = "checkpoints"
_OWN = {"s3": "x-amz-", "gs": "x-goog-", "az": "x-ms-"}


class Blob(NamedTuple):
    data: bytes
    headers: dict
    generation: int
    time: float

    @property
    def tag(self):
        return self.headers["ETag"]


class Refused(Exception):
    """Its arguments are the status and the service's code."""


def _element(name, *contents):
    return f"<{name}>{''.join(map(str, contents))}</{name}>"


def _text(name, text):
    return _element(name, html.escape(str(text), quote=False))


class MockStore:
    """A test may change any attribute while it runs.

    Attributes:
        choose: gives each request's fault, as faults.py describes.
        rights: what the keys may do.
        delete_error: gives the status and the code with which deleting a key fails, or None.
        has_folders: whether it is an Azure account with a hierarchical namespace, in which empty folders stay.
        write_interval: the least time between two writes to one name. GCS documents a second.
        log: the method and the path of each request that the server acted on or refused by itself.
    """

    def __init__(self, scheme="s3", *, has_folders=False, write_interval=0.0):
        self.scheme, self.has_folders, self.write_interval = scheme, has_folders, write_interval
        self.url, self.page_size = f"{scheme}://{BUCKET}", 1000
        self.choose, self.delete_error = lambda number, request: None, lambda key: None
        self.rights = {"get", "list", "put", "delete"}
        self.blobs, self.folders, self.uploads, self.log = {}, set(), {}, []
        self.next_number, self._next_id = itertools.count().__next__, itertools.count(1000).__next__
        self._lock = threading.Lock()

    def start(self, tls=None):
        """In threads, for the rest of this process, whose environment then leads here. So call it in a forked job."""
        listener = faults.listen(self)
        if tls is not None:
            listener.socket = tls.wrap_socket(listener.socket, server_side=True)
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        self.port = listener.server_port
        for name in clouds.own_settings():
            del os.environ[name]
        os.environ.update(clouds.environment(self.scheme, self.port, "http" if tls is None else "https"))
        return self

    @contextlib.contextmanager
    def in_a_process(self):
        """Gives the port."""
        with faults.listen(self) as listener:
            process = multiprocessing.get_context("fork").Process(target=listener.serve_forever)
            process.start()
        try:
            yield listener.server_port
        finally:
            process.kill()
            process.join()

    @contextlib.contextmanager
    def for_ranks(self):
        """In a process of its own, with an environment that leads the ranks which are forked meanwhile to it alone."""
        with self.in_a_process() as port, mock.patch.dict(os.environ):
            for name in clouds.own_settings():
                del os.environ[name]
            os.environ.update(clouds.environment(self.scheme, port))
            yield self

    def answer(self, request, is_unconditional):
        url = urllib.parse.urlsplit(request.path)
        query = dict(urllib.parse.parse_qsl(url.query, keep_blank_values=True))
        headers = {name.lower(): value for name, value in request.headers.items()}
        if is_unconditional:
            headers = {name: value for name, value in headers.items() if not re.match("(x-goog-)?if-", name)}
        with self._lock:
            self.log.append((request.command, request.path))
            try:
                status, given, data = self._act(request.command, self._key(url.path), query, headers, request.body)
            except Refused as refusal:
                (status, data), given = faults.error(*refusal.args), {}
        return status, given, data.encode() if isinstance(data, str) else data

    def _key(self, path):
        path = urllib.parse.unquote(path).lstrip("/").removeprefix(f"{clouds.AZURE_ACCOUNT}/")
        bucket, _, key = path.partition("/")
        if bucket != BUCKET:
            raise Refused(404, "ContainerNotFound" if self.scheme == "az" else "NoSuchBucket")
        return key

    def _need(self, right):
        if right not in self.rights:
            raise Refused(403, "AuthorizationPermissionMismatch" if self.scheme == "az" else "AccessDenied")

    def _act(self, method, key, query, headers, body):
        if method in ("GET", "HEAD"):
            return self._get(key, headers) if key else self._list(query)
        if not key:
            return self._delete_batch(body.decode()) if self.scheme == "az" else self._delete_objects(body.decode())
        if "uploads" in query or "uploadId" in query:
            return self._multipart(method, key, query, headers, body)
        if "comp" in query:
            return self._blocks(key, query, headers, body)
        if method == "DELETE":
            self._delete(key)
            return 204, {}, b""
        return 201 if self.scheme == "az" else 200, self._put(key, headers, body), b""

    def _get(self, key, headers):
        self._need("get")
        if key in self.folders:
            dated = {"ETag": '"folder"', "Last-Modified": email.utils.formatdate(usegmt=True)}
            return 200, dated | {"x-ms-resource-type": "directory", "x-ms-meta-hdi_isfolder": "true"}, b""
        if (blob := self.blobs.get(key)) is None:
            if self.scheme != "az":
                self._need("list")
            raise Refused(404, "BlobNotFound" if self.scheme == "az" else "NoSuchKey")
        if "range" not in headers:
            return 200, blob.headers, blob.data
        first, last = map(int, re.findall(r"\d+", headers["range"]))
        if not (data := blob.data[first : last + 1]):
            raise Refused(416, "InvalidRange")
        return 206, blob.headers | {"Content-Range": f"bytes {first}-{first + len(data) - 1}/{len(blob.data)}"}, data

    def _put(self, key, headers, data):
        self._need("put")
        old = self.blobs.get(key)
        if self.scheme == "gs":
            if old:
                self._need("delete")
            if (wanted := headers.get("x-goog-if-generation-match")) and int(wanted) != (old.generation if old else 0):
                raise Refused(412, "PreconditionFailed")
        elif "if-none-match" in headers and old:
            raise Refused(*((409, "BlobAlreadyExists") if self.scheme == "az" else (412, "PreconditionFailed")))
        elif "if-match" in headers and headers["if-match"] != (old and old.tag):
            raise Refused(*((412, "PreconditionFailed") if old or self.scheme == "az" else (404, "NoSuchKey")))
        if old and time.time() < old.time + self.write_interval:
            raise Refused(429, "SlowDown")
        generation = self._next_id()
        kept = {name: value for name, value in headers.items() if name.startswith(f"{_OWN[self.scheme]}meta-")}
        kept["ETag"] = f'"0x{generation:X}"' if self.scheme == "az" else f'"{hashlib.md5(data).hexdigest()}"'
        kept["Last-Modified"] = email.utils.formatdate(usegmt=True)
        kept |= {"x-goog-generation": str(generation)} if self.scheme == "gs" else {}
        self.blobs[key] = Blob(data, kept, generation, time.time())
        self.folders.update(key[: slash.start()] for slash in re.finditer("/", key) if self.has_folders)
        return kept

    def _multipart(self, method, key, query, headers, body):
        self._need("put")
        if "uploads" in query:
            self.uploads[number := str(self._next_id())] = headers, {}
            return 200, {}, _element("InitiateMultipartUploadResult", _text("UploadId", number))
        if query["uploadId"] not in self.uploads:
            raise Refused(404, "NoSuchUpload")
        first_headers, parts = self.uploads[query["uploadId"]]
        if method == "PUT":
            parts[tag := f"{query['partNumber']}-{self._next_id()}"] = body
            return 200, {"ETag": f'"{tag}"'}, b""
        if method == "DELETE":
            del self.uploads[query["uploadId"]]
            return 204, {}, b""
        pieces = [parts.get(tag) for tag in re.findall(r"<ETag>\D*([\d-]+)", body.decode())]
        if None in pieces or any(len(piece) < 5 << 20 for piece in pieces[:-1]):
            raise Refused(400, "InvalidPart" if None in pieces else "EntityTooSmall")
        given = self._put(key, first_headers, b"".join(pieces))
        del self.uploads[query["uploadId"]]
        return 200, given, _element("CompleteMultipartUploadResult", _text("ETag", given["ETag"]))

    def _blocks(self, key, query, headers, body):
        self._need("put")
        blocks = self.uploads.setdefault(key, {})
        if query["comp"] == "block":
            blocks[query["blockid"]] = body
            return 201, {}, b""
        pieces = [blocks.get(name) for name in re.findall(r"<Uncommitted>(.*?)<", body.decode())]
        if None in pieces:
            raise Refused(400, "InvalidBlockList")
        given = self._put(key, headers, b"".join(pieces))
        del self.uploads[key]
        return 201, given, b""

    def _delete(self, key):
        self._need("delete")
        if refusal := self.delete_error(key):
            raise Refused(*refusal)
        if key in self.folders:
            if any(name.startswith(f"{key}/") for name in (*self.blobs, *self.folders)):
                raise Refused(409, "DirectoryIsNotEmpty")
            self.folders.remove(key)
        elif self.blobs.pop(key, None) is None and self.scheme != "s3":
            raise Refused(404, "BlobNotFound" if self.scheme == "az" else "NoSuchKey")

    def _delete_objects(self, body):
        """S3 answers 200, whatever became of each key."""
        results = []
        for key in map(html.unescape, re.findall(r"<Key>(.*?)</Key>", body)):
            try:
                self._delete(key)
                results.append(_element("Deleted", _text("Key", key)))
            except Refused as refusal:
                details = _text("Code", refusal.args[1]), _text("Message", "Refused")
                results.append(_element("Error", _text("Key", key), *details))
        return 200, {}, _element("DeleteResult", *results)

    def _delete_batch(self, body):
        parts = []
        for number, path in enumerate(re.findall(r"^DELETE (\S+)", body, re.MULTILINE)):
            try:
                self._delete(self._key(path))
                status = 202
            except Refused as refusal:
                status = refusal.args[0]
            line = f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}"
            parts.append(f"--end\r\nContent-Type: application/http\r\nContent-ID: {number}\r\n\r\n{line}\r\n\r\n\r\n")
        return 202, {"Content-Type": "multipart/mixed; boundary=end"}, "".join(parts) + "--end--\r\n"

    def _list(self, query):
        self._need("list")
        prefix, entries = query.get("prefix", ""), set()
        for key in (*self.blobs, *(f"{folder}/" for folder in self.folders)):
            if key.startswith(prefix) and key != prefix:
                name, slash, _ = key.removeprefix(prefix).partition("/")
                entries.add(prefix + name + slash if "delimiter" in query else key)
        after = max(query.get(name, "") for name in ("continuation-token", "marker", "start-after"))
        left = sorted(entry for entry in entries if entry > after and entry >= query.get("startFrom", ""))
        page, token = left[: self.page_size], left[self.page_size - 1] if left[self.page_size :] else None
        if self.scheme == "az":
            items = _element("Blobs", *(self._azure_entry(entry, "delimiter" in query) for entry in page))
            head = _text("Prefix", prefix)
            return 200, {}, _element("EnumerationResults", head, items, _text("NextMarker", token or ""))
        more = _text("NextContinuationToken", token) if token else ""
        return 200, {}, _element("ListBucketResult", *map(self._entry, sorted(page, key=self.blobs.__contains__)), more)

    def _entry(self, key):
        if (blob := self.blobs.get(key)) is None:
            return _element("CommonPrefixes", _text("Prefix", key))
        modified = _text("LastModified", time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(blob.time)))
        return _element("Contents", _text("Key", key), _text("Size", len(blob.data)), modified, _text("ETag", blob.tag))

    def _azure_entry(self, key, is_delimited):
        blob = self.blobs.get(key)
        if blob is None and is_delimited:
            return _element("BlobPrefix", _text("Name", key))
        properties = {
            "Last-Modified": email.utils.formatdate(blob and blob.time, usegmt=True),
            "Content-Length": len(blob.data) if blob else 0,
            "Content-Type": "application/octet-stream",
            "ResourceType": "file" if blob else "directory",
        }
        details = _element("Properties", *itertools.starmap(_text, properties.items()))
        return _element("Blob", _text("Name", key.rstrip("/")), details)


def in_a_process(test):
    """Runs a test in a fork, where it may start a MockStore and use obstore."""

    @functools.wraps(test)
    def forked(*args, **options):
        alone(lambda: test(*args, **options))

    return forked


def give_up_after(seconds):
    """Shortens this process's retries. A busy machine still has its time for each small request."""
    object_client._MOST_PATIENCE = seconds


def set_timeout(seconds):
    """Makes this process's calls as impatient as those of a Backend with that timeout."""
    object_client._WITHOUT_BACKEND = timedelta(seconds=seconds)


def is_listing(request):
    return "list-type=" in request.path or "comp=list" in request.path


def first(is_chosen, fault, times=1):
    """A `choose` that spoils only the first such requests."""
    chosen = itertools.count()
    return lambda number, request: fault if is_chosen(request) and next(chosen) < times else None
