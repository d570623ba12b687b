"""Which weights the loaders of a model's folder would read, worked out without fmesh."""

import json

import safetensors.torch

MODEL, INDEX = "model.safetensors", "model.safetensors.index.json"


def _in_index(files):
    return sorted(set(json.loads(files[INDEX])["weight_map"].values()))


def _read(files, names):
    """No tensor may come twice, since the order of the files would then decide."""
    found = [item for name in names for item in safetensors.torch.load(files[name]).items()]
    assert len(dict(found)) == len(found), names
    return dict(found)


def as_transformers_reads(files):
    """`files` has the bytes of each file, by its name."""
    return _read(files, [MODEL] if MODEL in files else _in_index(files))


def as_vllm_reads(files):
    visible = [name for name in files if name.endswith(".safetensors") and not name.startswith(".")]
    return _read(files, _in_index(files) if INDEX in files else visible)


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}
