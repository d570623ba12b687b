"""`save_pretrained`. transformers lays out the deferred weights of the live model, and an export writes them."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn
from transformers.dynamic_module_utils import custom_object_save

import fmesh
from fmesh.integrations.transformers import _adapters as adapters
from fmesh.integrations.transformers._folders import ADAPTER_WEIGHTS, as_local
from fmesh.integrations.transformers._internals import built_on_meta, kept_in_float32, to_file_layout
from fmesh.integrations.transformers._ranks import check_backend, is_first, together
from fmesh.integrations.transformers._settings_files import SettingsFiles
from fmesh.integrations.transformers._skeleton import has_adapter, skeletons_of

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def save_pretrained(
    model: nn.Module,
    folder: str | os.PathLike[str],
    backend: fmesh.Backend | None = None,
    *,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "5GB",
) -> None:
    """Writes what `model.save_pretrained(folder)` would, from a model that may be sharded and wrapped.

    Collective with a backend. The ranks share the files between them, and each holds one tensor of a file at a time,
    or up to 64 MiB of small ones. The folder gets the Hub's names and layout, one name for each tie, the index, the
    config and the generation config. Of a PEFT model it gets the adapter. Add the tokenizer yourself.

    Args:
        dtype: convert the floating weights to this, except those that transformers keeps in float32.
        max_shard_size: of the tensors in one file: bytes, or a text such as "500MB" or "2GiB".

    Raises:
        CheckpointError: on every rank, if anything fails on any.
    """
    check_backend(backend)
    parts = together(lambda: _plan(model, as_local(folder), dtype, max_shard_size), backend)
    for part in parts:
        _write(part, backend)


@attrs.frozen
class _Folder:
    """What one folder is to hold. A PEFT model has one for each of its adapters."""

    path: Path
    export: Callable[[fmesh.Backend | None], None]
    """Writes the weights. Collective."""
    settings: Mapping[str, bytes]
    """The contents of the other files, by name."""


def _write(folder: _Folder, backend: fmesh.Backend | None) -> None:
    settings = SettingsFiles(folder.path, folder.settings if is_first(backend) else {})
    try:
        together(settings.set_old_aside, backend)
        folder.export(backend)
    except BaseException:
        settings.put_old_back()
        raise
    together(settings.write, backend)


def _plan(live: nn.Module, folder: Path, dtype: torch.dtype | None, max_shard_size: int | str) -> list[_Folder]:
    if dtype is not None and dtype not in _DTYPES:
        raise TypeError(f"dtype must be None or one of {', '.join(map(str, _DTYPES))}, but got {dtype!r}.")
    skeleton, weights = skeletons_of(live)[0], fmesh.defer(live)
    if has_adapter(skeleton):
        saved = adapters.adapters_to_save(skeleton, weights)
        return [_adapter(folder / name, tensors, config, dtype) for name, (tensors, config) in saved.items()]

    model = skeleton.model
    config, stated = copy.deepcopy(model.config), model.dtype
    if dtype is not None:
        config, dtypes = _in_dtype(model, dtype)
        dtypes = {name: dtype for name, each in weights.items() if _converts(each)} | dtypes
        weights |= {name: weights[name].to(dtypes[name]) for name in dtypes.keys() & weights.keys()}
        stated = dtypes.get(next(name for name, each in model.named_parameters() if each.is_floating_point()), dtype)
    config.dtype, config.architectures = stated, [type(model).__name__]
    tensors, counts = to_file_layout(model, weights), {"total_parameters": model.num_parameters()}

    def export(backend: fmesh.Backend | None) -> None:
        fmesh.export_pretrained(tensors, folder, backend, max_shard_size=max_shard_size, index_metadata=counts)

    return [_Folder(folder, export, _written_by(lambda draft: _write_configs(model, config, draft)))]


def _adapter(folder: Path, weights: Mapping[str, torch.Tensor], config: Any, dtype: torch.dtype | None) -> _Folder:
    tensors = {name: each.to(dtype) if dtype and _converts(each) else each for name, each in weights.items()}
    return _Folder(
        folder,
        lambda backend: fmesh.export(tensors, folder / ADAPTER_WEIGHTS, backend),
        _written_by(lambda draft: config.save_pretrained(draft, auto_mapping_dict=config.auto_mapping)),
    )


def _converts(value: object) -> bool:
    """Returns whether `dtype` applies to an entry of a state dict. Float8 codes mean nothing without their scale."""
    return isinstance(value, torch.Tensor) and value.dtype in _DTYPES


def _in_dtype(model: Any, dtype: torch.dtype) -> tuple[Any, dict[str, torch.dtype]]:
    """Returns the config and the dtypes that `from_pretrained(dtype=dtype)` gives.

    Some float32 exceptions are in a list. Others are in the model's code, and show only when it is built.
    """
    config, dtypes = copy.deepcopy(model.config), {}
    with contextlib.suppress(TypeError):  # A class of the user's may need more than a config.
        built = built_on_meta(model, copy.deepcopy(config), dtype)  # Some classes change the config that they get.
        _copy_dtypes(built.config, config)
        dtypes = {name: each.dtype for name, each in built.state_dict().items() if _converts(each)}
    return config, dtypes | dict.fromkeys(kept_in_float32(model, model.state_dict(), dtype), torch.float32)


def _copy_dtypes(source: Any, config: Any) -> None:
    config.dtype = source.dtype
    for name in config.sub_configs:
        if (part := getattr(config, name)) is not None:
            _copy_dtypes(getattr(source, name), part)


def _write_configs(model: Any, config: Any, folder: str) -> None:
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _written_by(write: Callable[[str], None]) -> dict[str, bytes]:
    """Has the framework write its settings elsewhere first, so that it refuses bad ones before anything changes."""
    with tempfile.TemporaryDirectory() as draft:
        write(draft)
        files = sorted(file for file in Path(draft).rglob("*") if file.is_file())
        return {str(file.relative_to(draft)): file.read_bytes() for file in files}
