"""Which files of a Hugging Face folder are its weights. It chooses as `from_pretrained` does."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.text import some
from fmesh._formats.safetensors.file import check_not_a_pointer
from fmesh._formats.safetensors_header import MAX_HEADER
from fmesh._storage import json_text
from fmesh._storage.batch import read_whole
from fmesh._storage.interface import Storage, where
from fmesh._storage.json_text import require

SUFFIX = ".safetensors"
MODEL, INDEX = "model.safetensors", "model.safetensors.index.json"
NUMBERED = re.compile(r"(.+)-([0-9]{1,6})-of-([0-9]{1,6})\.safetensors")
_ADAPTER = "adapter_model.safetensors"
_DIFFUSERS = "diffusion_pytorch_model.safetensors"
USUAL_NAMES = (MODEL, INDEX, _ADAPTER, _DIFFUSERS, f"{_DIFFUSERS}.index.json")
"""What to ask for in a folder that cannot be listed."""
_USUAL = re.compile(
    r"(?P<stem>model|diffusion_pytorch_model)(?:-[0-9]+-of-[0-9]+)?(?P<variant>\.[\w-]+)?\.safetensors(?:\.index\.json)?"
)
"""What transformers and diffusers call their files. A variant, such as fp16 or non_ema, is read only on request."""


class Weights(NamedTuple):
    files: Sequence[str]
    index_name: str | None = None
    places: Mapping[str, str] = {}
    """The file of each tensor, as the index says."""


def find_weights(storage: Storage, listed: Sequence[str]) -> Weights | None:
    """`listed` are the names in the folder. None if it has no safetensors."""
    # macOS leaves a `._` file beside each.
    names = _without_variants([name for name in listed if not name.startswith(".")])
    files, indexes = ([name for name in names if name.endswith(end)] for end in (SUFFIX, f"{SUFFIX}.index.json"))
    if MODEL in files:
        return Weights([MODEL])
    if INDEX in indexes or len(indexes) == 1:
        return read_index(storage, INDEX if INDEX in indexes else indexes[0])
    if _ADAPTER in files:
        return Weights([_ADAPTER])
    return Weights(_one_set(storage, files)) if files else None


def _without_variants(names: Sequence[str]) -> list[str]:
    """A variant stays if the folder has no plain weights of its name."""
    usual = [found for name in names if (found := _USUAL.fullmatch(name))]
    plain = {found["stem"] for found in usual if not found["variant"]}
    variants = {found[0] for found in usual if found["variant"] and found["stem"] in plain}
    return [name for name in names if name not in variants]


def read_index(storage: Storage, index: str) -> Weights:
    raw = read_whole(storage, index, MAX_HEADER)
    check_not_a_pointer(where(storage, index), raw)
    with json_text.reading(where(storage, index)):
        body = json_text.loads(raw)
        require(type(body) is dict and type(body.get("weight_map")) is dict, "it has no weight_map")
        places = body["weight_map"]
        require(places and all(type(name) is str and name for name in places.values()), "it names no files")
    return Weights(sorted(set(places.values())), index, places)


def _one_set(storage: Storage, files: Sequence[str]) -> Sequence[str]:
    """Without an index: one file, or all the numbered files of one model."""
    sets = collections.defaultdict(list)
    for name in files:
        found = NUMBERED.fullmatch(name)
        sets[(found[1], int(found[3])) if found else (name, 1)].append(int(found[2]) if found else 1)
    if any(name.startswith("shard-") for name in files):
        raise not_consolidated(storage.location)
    if len(sets) > 1:
        raise CheckpointError(
            f"{storage.location} has no index, and several sets of weights: {some(files)}. Pass one file, or move the "
            "others away."
        )
    (((_, count), numbers),) = sets.items()
    first = 0 if 0 in numbers else 1
    if missing := [str(number) for number in range(first, first + count) if number not in numbers]:
        raise CheckpointDamaged(
            f"a shard is missing from {storage.location}: of {count} files it lacks number {some(missing)}."
        )
    return files


def not_consolidated(place: object) -> CheckpointError:
    return CheckpointError(
        f"{place} has ranks' shards and not whole tensors, as torch's HuggingFaceStorageWriter leaves them with "
        "save_distributed=True. Join them first, as its enable_consolidation=True does."
    )
