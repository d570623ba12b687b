"""Finds a model's files, on a disk or on the Hub, and opens the tensors that transformers would read."""

import concurrent.futures
import functools
import json
import os
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

import fmesh

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_DOWNLOADS_AT_ONCE = 8


def as_local(folder: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(folder):
        raise fmesh.CheckpointError(
            f"transformers keeps a model in a folder on a disk, but got {folder}. For weights in a bucket, use "
            "fmesh.restore_into and fmesh.export_pretrained."
        )
    return Path(folder)


def find_folder(name_or_folder: str | os.PathLike[str], config: Any) -> Path:
    """Returns the folder itself, or the one in the Hub's cache. Only the files that a load reads are downloaded."""
    if (folder := as_local(name_or_folder)).is_dir():
        return folder
    name = os.fspath(name_or_folder)
    try:
        if not isinstance(name_or_folder, str):
            raise FileNotFoundError("only a string is taken for a name")
        return _downloaded(name, type(config).extra_files)
    except ConnectionError as error:
        raise fmesh.CheckpointError(f"{name!r} is no folder, and {error}") from error
    except (OSError, ValueError) as error:
        raise fmesh.CheckpointNotFound(
            f"{name!r} is no folder, and no model of that name came from the Hub: {error}"
        ) from error


def _downloaded(name: str, extra_files: Sequence[str]) -> Path:
    """Asks for each file by its name, as `from_pretrained` does. Not every mirror of the Hub can list them."""
    first = _file_from_hub(name, CONFIG_NAME) or Path(huggingface_hub.hf_hub_download(name, ADAPTER_CONFIG))
    folder = first.parent  # Its name is the commit, which the other files must be from too.
    fetch = functools.partial(_file_from_hub, name, commit=folder.name)
    for file in (GENERATION_CONFIG_NAME, *extra_files):
        fetch(file)
    if fetch(ADAPTER_CONFIG):
        fetch(ADAPTER_WEIGHTS)
    weights = fetch(_weights_file(folder).name) or fetch(SAFE_WEIGHTS_INDEX_NAME)
    if weights is not None and weights.suffix == ".json":
        with concurrent.futures.ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(fetch, sorted(set(read_json(weights).get("weight_map", {}).values()))))
    return folder


def _file_from_hub(name: str, file: str, commit: str | None = None) -> Path | None:
    """Returns None only if the model has no such file. One that could not be reached may hold settings or weights."""
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=commit))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        # A mirror's 404 lacks the header that makes the error a remote one.
        cause = error.__cause__
        is_404 = isinstance(cause, HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND
        was_absent = huggingface_hub.try_to_load_from_cache(name, file, revision=commit) is not None
        if is_404 or was_absent or huggingface_hub.is_offline_mode():
            return None
        raise ConnectionError(
            f"the Hub did not say whether it has {file}: {cause}. Try again, or set HF_HUB_OFFLINE=1 to use only what "
            "is in the cache."
        ) from error


def read_json(file: Path) -> dict[str, Any]:
    """Returns the settings in a file, or none if there is no such file."""
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise fmesh.CheckpointDamaged(f"{file} is not a JSON object: {error}. Get the file again.") from error


def _weights_file(folder: Path) -> Path:
    """Returns the file at which transformers starts to read, which may be absent. A config may name one of its own."""
    if named := read_json(folder / CONFIG_NAME).get("transformers_weights"):
        if Path(named).name != named:
            raise fmesh.CheckpointError(f"the weights must lie in {folder}, but its config names {named!r}.")
        return folder / str(named)
    is_sharded = (folder / SAFE_WEIGHTS_INDEX_NAME).exists() and not (folder / SAFE_WEIGHTS_NAME).exists()
    return folder.joinpath(SAFE_WEIGHTS_INDEX_NAME if is_sharded else SAFE_WEIGHTS_NAME)


def has_weights(folder: Path) -> bool:
    return _weights_file(folder).exists()


def open_weights(folder: Path, config: Any) -> dict[str, torch.Tensor]:
    """Returns a model's tensors, deferred and under the names that they have in the files."""
    if read_json(folder / CONFIG_NAME).get("quantization_config"):
        raise fmesh.CheckpointError(
            f"load_pretrained does not convert quantised weights, but the config in {folder} has a "
            "quantization_config. Use from_pretrained, or dequantise in a lazy tree and pass that to restore_into."
        )
    if not (file := _weights_file(folder)).exists():
        raise fmesh.CheckpointNotFound(
            f"{folder} has neither {file.name} nor an index of safetensors files. fmesh opens no pickles: to convert a "
            "pytorch_model.bin, call from_pretrained and save_pretrained once."
        )
    if file.suffix == ".json" and file.name != SAFE_WEIGHTS_INDEX_NAME:
        places = read_json(file)["weight_map"]
        files = [folder / name for name in sorted(set(places.values()))]
    else:
        files = [folder if file.suffix == ".json" else file]
    files += [folder / name for name in type(config).extra_files if (folder / name).exists()]
    return {name: tensor for each in files for name, tensor in fmesh.load(each, lazy=True).items()}
