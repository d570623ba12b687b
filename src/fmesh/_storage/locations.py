"""The names in a checkpoint directory, and opening files without leaving it."""

import os
import re
import stat
from pathlib import Path
from typing import TypeAlias

from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, some

PathLike: TypeAlias = str | os.PathLike[str]

MANIFEST = "fmesh-manifest.json"
TORCH_METADATA = ".metadata"
GENERATION = re.compile(r"fmesh-data-[0-9a-f]{16}")
DATA_FILE = re.compile(r"rank-\d{5,}\.safetensors")


class NoCheckpoint(CheckpointError):
    """The path holds nothing that could be opened."""


def data_file(generation: str, rank: int) -> str:
    return f"{generation}/rank-{rank:05}.safetensors"


def resolve(path: object) -> Path:
    """The real path, fixed now so that a later chdir or a moved `latest` link changes nothing."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"the path must be a str or a Path, but got {brief(path)}.")
    text = os.fsdecode(path)
    if not text or "\0" in text or re.match(r"\w\w+://", text):
        raise CheckpointError(f"the path must name a place on a mounted file system, but got {text!r}.")
    return Path(os.path.realpath(os.path.expanduser(text)))


def open_inside(directory: Path, name: str) -> tuple[int, int]:
    """A descriptor for reading a regular file within `directory`, and the file's size."""
    file = directory / name
    try:
        real = Path(os.path.realpath(file))
        if not real.is_relative_to(directory):
            raise CheckpointError(
                f"loading reads nothing outside a checkpoint's directory, but {file} leads to {real}. "
                "Copy the checkpoint with its links resolved (cp -rL)."
            )
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        descriptor = os.open(real, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except FileNotFoundError:
        raise CheckpointError(f"{file} is missing.") from None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{file} cannot be opened: {getattr(error, 'strerror', error)}.") from error
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise CheckpointError(f"{file} is not a regular file.")
    return descriptor, status.st_size


def read_inside(directory: Path, name: str, limit: int) -> bytes:
    descriptor, size = open_inside(directory, name)
    with open(descriptor, "rb") as file:
        if size > limit:
            raise CheckpointError(f"{directory / name} has {size:,} bytes, above the limit of {limit:,}.")
        return file.read(limit)


def holds_checkpoint(directory: Path) -> bool:
    return any(os.path.lexists(directory / name) for name in (MANIFEST, TORCH_METADATA))


def what_is_there(directory: Path) -> NoCheckpoint:
    return NoCheckpoint(f"{directory} is not a checkpoint: {_describe(directory)}")


def _describe(directory: Path) -> str:
    try:
        names = sorted(os.listdir(directory))
    except FileNotFoundError:
        return "it does not exist."
    except NotADirectoryError:
        if holds_checkpoint(directory.parent):
            return f"it is a file in one. Pass the directory, {directory.parent}."
        return "it is a file. Open a torch.save file with torch.load, then fmesh.bind."
    except OSError as error:
        return f"it cannot be listed: {error.strerror}."
    if not names:
        return "it is an empty directory."
    if any(GENERATION.fullmatch(name) for name in names):
        return f"it has data files but no {MANIFEST}, so a save there is unfinished: running, or interrupted."
    if any(name.endswith(".distcp") for name in names):
        return f"it has data files of torch's distributed checkpoint but no {TORCH_METADATA}, which is a hidden file."
    if GENERATION.fullmatch(directory.name):
        return f"it is the data directory of one. Pass its parent, {directory.parent}."
    if inside := [name for name in names[:10_000] if holds_checkpoint(directory / name)]:
        return f"it contains the checkpoints {some(inside)}. Pass one of those."
    return f"it has no {MANIFEST}, only {some(names)}."
