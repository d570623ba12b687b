"""Whether all of a checkpoint's files are there, without reading its data."""

import re

from fmesh._formats.file_names import MANIFEST, data_file
from fmesh._formats.native import generations, manifest
from fmesh._storage.batch import read_whole
from fmesh._storage.interface import Storage, where

_MANIFESTS_END = re.compile(rb'"checksum":\s*"[^"]*"\s*}\s*$')


def is_cut_short(storage: Storage) -> bool:
    """Whether a manifest that cannot be decoded may be the start of a good one."""
    raw = read_whole(storage, MANIFEST, manifest.MAX_BYTES)
    return raw[:1] in (b"", b"{") and not _MANIFESTS_END.search(raw[-256:])


def lack_in(storage: Storage) -> str | None:
    """A sentence on the first data file that is missing or short. In a bucket a file appears whole or not at all."""
    generation, sizes = manifest.read_sizes(storage)
    listed = {f"{generation}/{name}" for name in generations.names_in(storage, generation)}
    for rank, size in sizes.items():
        name = data_file(generation, rank)
        if name in listed and storage.is_object_store:
            continue
        try:
            if (found := storage.size(name)) < size:
                return f"{where(storage, name)} has {found:,} bytes, but {size:,} were written."
        except FileNotFoundError:
            return f"{where(storage, name)} is missing."
    return None
