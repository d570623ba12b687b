"""The names by which formats and their files are recognised."""

import re
import secrets

from fmesh._storage.interface import Storage

MANIFEST = "fmesh-manifest.json"
TORCH_METADATA = ".metadata"
TORCH_MARKERS = (TORCH_METADATA, "__0.metadata")
GENERATION = re.compile(r"fmesh-data-[0-9a-f]{16}")
"""A *generation* is the folder of one save's data files. Its name is random."""
DATA_FILE = re.compile(r"rank-\d{5,}\.safetensors")
_MARK = ".writer"
_OWN_DIGITS = 6


def torch_metadata_in(storage: Storage, prefix: str = "") -> str | None:
    """Returns the name of the file that shows torch's distributed checkpoint, if there is one."""
    return next((name for name in TORCH_MARKERS if storage.exists(prefix + name)), None)


def new_generation() -> str:
    return f"fmesh-data-{secrets.token_hex(8)}"


def contents_of(generation: str) -> str:
    """Returns the part of a generation's name that its copies have too."""
    return generation[:-_OWN_DIGITS]


def generation_for_copy(original: str) -> str:
    """Returns a new name, since no two writers may have one generation, that still shows whose copy it is."""
    while (name := contents_of(original) + secrets.token_hex(_OWN_DIGITS // 2)) == original:
        pass
    return name


def data_file(generation: str, rank: int) -> str:
    return f"{generation}/rank-{rank:05}.safetensors"


def mark_file(generation: str) -> str:
    """Returns the name of the file that lies beside a generation while its writer may still commit it."""
    return generation + _MARK


def generation_of(name: str) -> str | None:
    """Returns the generation that an entry of a checkpoint's directory belongs to, if fmesh made the entry."""
    generation = name.removesuffix(_MARK)
    return generation if GENERATION.fullmatch(generation) else None
