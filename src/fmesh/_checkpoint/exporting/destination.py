"""What a model's folder holds before an export: weights to replace, weights in the way, and a config."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.text import some
from fmesh._formats.safetensors.file import read_contents
from fmesh._formats.safetensors.folder import INDEX, MODEL, SUFFIX, find_weights, read_index
from fmesh._formats.safetensors_header import MAX_HEADER
from fmesh._storage import json_text
from fmesh._storage.batch import find_file, read_whole
from fmesh._storage.interface import Storage

CONFIG = "config.json"
_LOADED_BY_NAME = re.compile(
    r"(adapter_model|diffusion_pytorch_model)\b.*\.(safetensors|bin)|(consolidated\b.*|model(-\d+-of-\d+)?\..+)\.safetensors"
)
"""What PEFT, diffusers and vLLM look for, and the variants of `model.safetensors`, such as fp16."""
REPLACED = ".fmesh-replaced.json"
"""An index may call its files anything. This lists such files from before the index is switched until they are gone."""
_SHARD = re.compile(r"model(-fmesh-[0-9a-f]{8})?-[0-9]{1,6}-of-[0-9]{1,6}\.safetensors")


def shard_names(count: int, tag: str | None = None) -> list[str]:
    """With a tag they still start and end as usual, so that `save_pretrained` too removes them as earlier weights."""
    stem = "model" if tag is None else f"model-fmesh-{tag}"
    return [f"{stem}-{number + 1:05}-of-{count:05}{SUFFIX}" for number in range(count)]


def is_known_by_name(name: str) -> bool:
    return name in (INDEX, MODEL) or _SHARD.fullmatch(name) is not None


def earlier_weights(folder: Storage, listed: Sequence[str]) -> list[str]:
    """The files that an export replaces, with those that a killed export left."""
    named: set[str] = set()
    if INDEX in listed:
        with contextlib.suppress(CheckpointDamaged):
            named.update(read_index(folder, INDEX).files)
    if REPLACED in listed:
        with contextlib.suppress(CheckpointDamaged):
            text = read_whole(folder, REPLACED, MAX_HEADER)
            with contextlib.suppress(*json_text.DAMAGE):
                named.update(json_text.loads(text))
    return [name for name in listed if is_known_by_name(name) or (name in named and name.endswith(SUFFIX))]


def as_index(places: Mapping[str, str], size: int) -> Mapping[str, object]:
    return {"metadata": {"total_size": size}, "weight_map": places}


def index_of_present(folder: Storage, present: Sequence[str]) -> Mapping[str, object] | None:
    """An index for weights that have none. None if these files are not one model's whole weights."""
    try:
        weights = find_weights(folder, present)
    except CheckpointError:
        return None
    try:
        contents = [read_contents(find_file(folder, file)) for file in (weights.files if weights else ())]
    except CheckpointDamaged:
        return None
    entries = {name: entry for each in contents for name, entry in each.entries.items()}
    places = {name: entry.array.file.name for name, entry in entries.items()}
    return as_index(places, sum(entry.array.size for entry in entries.values())) if places else None


def check_no_other_weights(folder: Storage, staying: Sequence[str], names: Collection[str]) -> None:
    """vLLM reads every safetensors file of a folder, so one under any name is in the way if it has these tensors."""
    if found := [
        file
        for file in staying
        if _LOADED_BY_NAME.fullmatch(file) or any(name in names for name in _names_in_file(folder, file))
    ]:
        raise CheckpointError(
            f"{folder.location} holds other weights, which loaders such as PEFT, diffusers and vLLM would go on "
            f"reading: {some(found)}. Move them away, or export to another folder. To replace one such file, use "
            "fmesh.export."
        )


def check_same_model(folder: Storage, earlier: Sequence[str], names: Collection[str]) -> None:
    """Names that differ by a prefix from those which a config was saved with are a wrapper's, or a child's."""
    old = {name for file in (earlier if folder.exists(CONFIG) else ()) for name in _names_in_file(folder, file)}
    if old and old.isdisjoint(names) and (prefix := _prefix(old, names) or _prefix(names, old)):
        raise CheckpointError(
            f"{folder.location} holds a config with weights such as {min(old)!r}, and the new names differ from those "
            f"by the prefix {prefix!r}, so a loader would keep random weights. Pass the key of the model itself. To "
            "put another model there, remove the old weights first."
        )


def _prefix(short: Collection[str], long: Collection[str]) -> str | None:
    """One under which `long` has all the names of `short`."""
    first = min(short)
    found = [name.removesuffix(first) for name in long if name.endswith(f".{first}")]
    return next((prefix for prefix in found if all(prefix + name in long for name in short)), None)


def _names_in_file(folder: Storage, file: str) -> Collection[str]:
    if file.endswith(SUFFIX) and not file.startswith("."):
        # No loader can take weights from a file that does not open. In a bucket, another failure may pass.
        with contextlib.suppress(CheckpointDamaged if folder.is_object_store else CheckpointError):
            return read_contents(find_file(folder, file)).entries.keys()
    return ()


def config_ties_head(folder: Storage) -> bool:
    """Whether the folder's config makes transformers tie `lm_head.weight` to the embedding."""
    try:
        config = json_text.loads(read_whole(folder, CONFIG, MAX_HEADER))
        # A multimodal model may follow its text model's setting, and one with code of its own may follow neither.
        settings = [each.get("tie_word_embeddings") for each in (config, config.get("text_config") or config)]
        return all(each is True for each in settings) and "auto_map" not in config
    except json_text.DAMAGE:
        return False
