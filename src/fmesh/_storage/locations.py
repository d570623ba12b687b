"""From a path as people write it to the storage there."""

import os
import re
from pathlib import Path
from typing import TypeAlias

from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief
from fmesh._storage.interface import Storage
from fmesh._storage.posix import Directory

PathLike: TypeAlias = str | os.PathLike[str]

# pathlib turns "s3://bucket" into "s3:/bucket".
_URL = re.compile(r"(\w\w+)://(.*)|(s3a?|gs|gcs|az|abfss?|https?|hdfs|hf):/(.*)", re.DOTALL | re.IGNORECASE)


def as_text(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"the path must be a str or a Path, but got {brief(path)}.")
    return os.fsdecode(path)


def storage_at(path: object) -> Storage:
    """Links are followed now, so that a later chdir or a moved `latest` link changes nothing."""
    text = as_text(path)
    if url := _URL.fullmatch(text):
        text = "://".join(part for part in url.groups() if part is not None)
    if url or not text or "\0" in text:
        raise CheckpointError(f"the path must name a place on a mounted file system, but got {text!r}.")
    return Directory(Path(os.path.realpath(os.path.expanduser(text))))
