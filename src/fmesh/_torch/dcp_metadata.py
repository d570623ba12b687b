"""Writes the `.metadata` of torch's distributed checkpoint: a pickle of torch's own classes, which any torch loads."""

import copyreg
import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

_OLDEST_PROPERTIES = 5
"""The number of fields that torch 2.11 takes for a tensor's properties. 2.16 pickles strides too, but needs none."""


class BlobPlace(NamedTuple):
    file: str
    offset: int
    length: int


class StoredChunk(NamedTuple):
    corner: Sequence[int]
    shape: Sequence[int]
    place: BlobPlace


class StoredTensor(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[int]
    chunks: Sequence[StoredChunk]


def encode_metadata(items: Mapping[str, tuple[tuple[Any, ...], StoredTensor | BlobPlace]], save_id: str) -> bytes:
    """`items` has the path and the data of each name. An item that is no tensor is one blob."""
    # The package is slow to import, so `import fmesh` leaves it out.
    from torch.distributed.checkpoint import filesystem, metadata

    described: dict[str, metadata.TensorStorageMetadata | metadata.BytesStorageMetadata] = {}
    places = {}
    for name, (_, stored) in items.items():
        if isinstance(stored, BlobPlace):
            described[name] = metadata.BytesStorageMetadata()
            places[metadata.MetadataIndex(name)] = filesystem._StorageInfo(*stored)
            continue
        chunks = []
        for number, (corner, shape, place) in enumerate(stored.chunks):
            chunks.append(metadata.ChunkStorageMetadata(torch.Size(corner), torch.Size(shape)))
            places[metadata.MetadataIndex(name, corner, number)] = filesystem._StorageInfo(*place)
        properties = metadata.TensorProperties(stored.dtype)
        described[name] = metadata.TensorStorageMetadata(properties, torch.Size(stored.shape), chunks)
    paths = {name: path for name, (path, _) in items.items()}
    whole = metadata.Metadata(described, paths, places, metadata.StorageMeta(save_id=save_id), version="1.0.0")
    pickler = pickle.Pickler(buffer := io.BytesIO(), protocol=4)
    pickler.dispatch_table = {**copyreg.dispatch_table, metadata.TensorProperties: _with_oldest_fields}
    pickler.dump(whole)
    return buffer.getvalue()


def _with_oldest_fields(properties: Any) -> tuple[Any, ...]:
    make, arguments, state, *_ = properties.__reduce_ex__(4)
    return make, arguments, state[:_OLDEST_PROPERTIES]
