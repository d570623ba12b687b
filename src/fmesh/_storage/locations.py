"""Turns a path or URL, as the user wrote it, into the Storage at that place."""

import os
import re
import urllib.parse
from datetime import timedelta
from pathlib import Path
from typing import TypeAlias

from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief
from fmesh._storage.interface import Storage
from fmesh._storage.object_client import BucketClient
from fmesh._storage.object_store import ObjectStore
from fmesh._storage.posix import Directory

PathLike: TypeAlias = str | os.PathLike[str]

# pathlib turns "s3://bucket" into "s3:/bucket".
_URL = re.compile(r"(\w\w+)://(.*)|(s3a?|gs|gcs|az|abfss?|https?|hdfs|hf):/(.*)", re.DOTALL | re.IGNORECASE)
_FILE_URL = re.compile(r"file:(?://localhost|//)?(/(?!/).*)", re.DOTALL | re.IGNORECASE)
_MANGLED_URL = re.compile(r"(?:^|[/'\":])(s3a?|gs|gcs|az|abfss?):/|^(s3a?|gs)(?::|//)", re.IGNORECASE)
_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "abfs", "abfss": "abfss"}
_SIGNED = re.compile(r"[?&](x-amz-|x-goog-|sig=|awsaccesskeyid=)", re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_BUCKET, _AZURE_CONTAINER = re.compile(r"[\w.-]+"), re.compile(r"[\w.-]+(@[\w.-]+)?")


def as_text(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"the path must be a str or a Path, but got {brief(path)}.")
    return os.fsdecode(path)


def as_local_path(path: object) -> str:
    """Returns the text of a path on this host. It touches no file."""
    if local := _FILE_URL.fullmatch((text := as_text(path)).strip()):
        return urllib.parse.unquote(local[1])
    if not text or "\0" in text or _URL.fullmatch(text.strip()) or _MANGLED_URL.search(text):
        raise CheckpointError("`local` must be a folder on each host's own memory or disk, such as '/dev/shm/my-run'.")
    return text


def storage_at(path: object, timeout: timedelta | None = None) -> Storage:
    """Returns the storage at a path or URL. `timeout` is how long the other ranks of the call wait for this one.

    Links are followed now, so that a later chdir or a moved `latest` link changes nothing.
    """
    text = as_text(path)
    if local := _FILE_URL.fullmatch(text.strip()):
        text = urllib.parse.unquote(local[1])
    if url := _URL.fullmatch(text.strip()):
        scheme, rest = (part for part in url.groups() if part is not None)
        return _in_bucket(scheme.lower(), rest, timeout)
    if mangled := _MANGLED_URL.search(text):
        raise CheckpointError(
            f"a URL must start with {mangled[1] or mangled[2]}://, but this path only has that inside it, and "
            "would name a folder on this host. Look for a typo, for quotes, or for a call of abspath or resolve."
        )
    if not text or "\0" in text:
        raise CheckpointError(f"the path must name a place on a mounted file system, but got {text!r}.")
    check_links(text := os.path.expanduser(text))
    return Directory(Path(os.path.realpath(text)))


def check_links(path: str) -> None:
    """Refuses a path through a broken link. Its disk may only be unmounted, so the data may well exist."""
    given = Path(path)
    if link := next(
        (each for each in (given, *given.parents) if os.path.islink(each) and not os.path.exists(each)), None
    ):
        raise CheckpointError(
            f"{link} is a link to {os.readlink(link)}, which is not there. Mount or make it, or remove the link."
        )


def _in_bucket(scheme: str, rest: str, timeout: timedelta | None) -> Storage:
    """Checks a URL and returns its storage. The errors leave the URL out, since a wrong one may hold a secret."""
    if scheme not in _SCHEMES:
        raise CheckpointError(
            f"the path must be on a mounted file system, or start with s3://, gs:// or az://, but it starts with {scheme}://."
        )
    bucket, *folders = [part for part in rest.split("/") if part not in ("", ".")] or [""]
    if not (_AZURE_CONTAINER if scheme.startswith("abfs") else _BUCKET).fullmatch(bucket):
        raise CheckpointError(
            f"after {scheme}:// must come the name of a bucket, with no keys, host or port. Those come from the "
            "environment, as from AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
        )
    if _SIGNED.search(rest):
        raise CheckpointError(
            f"a path in the bucket {bucket!r} cannot be a presigned URL. Leave out all from the '?' on."
        )
    if ".." in folders or _CONTROL.search(rest):
        raise CheckpointError(f"a path in the bucket {bucket!r} may have no '..' and no control characters.")
    return ObjectStore(BucketClient(_SCHEMES[scheme], bucket, timeout), folders)
