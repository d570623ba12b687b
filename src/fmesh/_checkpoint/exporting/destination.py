"""What a model's folder holds before an export: weights to replace, weights in the way, and a config."""

import contextlib
import re
from collections.abc import Collection, Sequence

from fmesh._checkpoint.formats import json_text
from fmesh._checkpoint.formats.safetensors.file import read_contents
from fmesh._checkpoint.formats.safetensors.folder import INDEX, MODEL, NUMBERED, SUFFIX, read_index
from fmesh._checkpoint.formats.safetensors_header import MAX_HEADER
from fmesh._core.errors import CheckpointError
from fmesh._core.text import some
from fmesh._storage.batch import find_file, read_whole
from fmesh._storage.interface import Storage

CONFIG = "config.json"
_LOADED_BY_NAME = re.compile(
    r"(adapter_model|diffusion_pytorch_model)\b.*\.(safetensors|bin)|(consolidated\b.*|model(-\d+-of-\d+)?\..+)\.safetensors"
)
"""What PEFT, diffusers and vLLM look for, and the variants of `model.safetensors`, such as fp16."""


def earlier_weights(folder: Storage, listed: Sequence[str]) -> list[str]:
    """The files that an export replaces: the index, its shards, and last the single file."""
    shards = {name for name in listed if (found := NUMBERED.fullmatch(name)) and found[1] == "model"}
    if INDEX in listed:
        with contextlib.suppress(CheckpointError):  # An index may call its files anything.
            shards.update(name for name in read_index(folder, INDEX).files if name.endswith(SUFFIX) and name != MODEL)
    return [name for name in (INDEX, *sorted(shards), MODEL) if name in listed]


def check_no_other_weights(folder: Storage, staying: Sequence[str], names: Collection[str]) -> None:
    """vLLM reads every safetensors file of a folder, so one under any name is in the way if it has these tensors."""
    if found := [file for file in staying if _LOADED_BY_NAME.fullmatch(file) or _has_any(folder, file, names)]:
        raise CheckpointError(
            f"{folder.location} holds other weights, which loaders such as PEFT, diffusers and vLLM would go on "
            f"reading: {some(found)}. Move them away, or export to another folder. To replace one such file, use "
            "fmesh.export."
        )


def _has_any(folder: Storage, file: str, names: Collection[str]) -> bool:
    if file.endswith(SUFFIX) and not file.startswith("."):
        with contextlib.suppress(CheckpointError):  # No loader can take weights from a file that does not open.
            return any(name in names for name in read_contents(find_file(folder, file)).entries)
    return False


def config_ties_head(folder: Storage) -> bool:
    """Whether the folder's config makes transformers tie `lm_head.weight` to the embedding."""
    try:
        config = json_text.loads(read_whole(folder, CONFIG, MAX_HEADER))
        # A multimodal model may follow its text model's setting, and one with code of its own may follow neither.
        settings = [each.get("tie_word_embeddings") for each in (config, config.get("text_config") or config)]
        return all(each is True for each in settings) and "auto_map" not in config
    except json_text.DAMAGE:
        return False
