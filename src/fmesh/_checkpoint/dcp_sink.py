"""torch's distributed checkpoint as a Sink: a `torch.save` blob for each chunk or value, and then `.metadata`."""

import contextlib
import functools
import io
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from fmesh._checkpoint.dcp_layout import as_tensor_node, torch_items, with_torch_optimizers
from fmesh._checkpoint.dcp_limits import check_nothing_is_lost
from fmesh._checkpoint.restore import read_value
from fmesh._core.errors import CheckpointError
from fmesh._core.text import dotted
from fmesh._formats.file_names import TORCH_METADATA
from fmesh._formats.sink import ReadBoxes, Sink, check_no_checkpoint, occupied
from fmesh._formats.source import Source, opened_outline, whole_array
from fmesh._formats.streaming import bytes_in, slab_size, slabs_of
from fmesh._outline.nodes import ArrayNode, Node
from fmesh._plan.plan import Wanted
from fmesh._storage import writers
from fmesh._storage.interface import CannotPublish, Output, Storage, names_in, until_written, where
from fmesh._torch.dcp_metadata import BlobPlace, StoredChunk, StoredTensor, encode_metadata
from fmesh._tree.traversal import Path

_COPIED_FILE = re.compile(r"\.?fmesh-copy-(?P<writer>[0-9a-f]+)-([0-9]+\.distcp|metadata\.tmp|writer)")
"""The files of a copy. Their names say who writes them, so that the next copy can remove those of a killed one."""
_FILE_SIZE = 1 << 30
"""The size at which a new file begins, since an upload that breaks off must start its file again."""


def _mark_of(writer: str) -> str:
    """Returns the name of the file that tells an unfinished copy's data from data whose metadata is mislaid."""
    return f".fmesh-copy-{writer}-writer"


def unfinished_copies(names: Sequence[str]) -> dict[str, str]:
    """Maps the files of copies that are running or were killed to their writers."""
    found = filter(None, map(_COPIED_FILE.fullmatch, names))
    return {each[0]: each["writer"] for each in found if _mark_of(each["writer"]) in names}


class _TorchItem(NamedTuple):
    path: Path
    node: Node
    slabs: Sequence[Wanted]
    """The chunks of a tensor. Tied tensors have the very same ones. Any other item has none."""


class TorchSink(Sink):
    def __init__(self, source: Source, storage: Storage) -> None:
        self._source, self._storage = source, storage
        root = with_torch_optimizers(opened_outline(source, source.root))
        check_nothing_is_lost(root)
        self._slabs: dict[tuple[str, int], list[Wanted]] = {}
        self._items = [_TorchItem(path, node, self._slabs_for(node, path)) for path, node in torch_items(root)]
        self.size = sum(bytes_in(slab) for slabs in self._slabs.values() for slab in slabs)
        self._hold, self._writer = storage.hold(), writers.new_name()
        self._files: list[str] = []
        self._left_by_dead: Mapping[str, str] = {}
        self._chunk_places: dict[int, BlobPlace] = {}
        """Where each slab lies, by its id."""
        self._value_places: dict[Path, BlobPlace] = {}
        self._may_be_committed = False

    def _slabs_for(self, node: Node, path: Path) -> Sequence[Wanted]:
        if (array := as_tensor_node(node)) is None:
            return ()
        if (key := (array.name, array.writer)) not in self._slabs:
            most = slab_size(self._source, array)
            slabs = [slab for box in self._source.stored_boxes(array) for slab in slabs_of(array, box, path, most)]
            self._slabs[key] = slabs or [whole_array(array, path)]  # torch gives an empty tensor one chunk too.
        return self._slabs[key]

    def begin(self) -> None:
        self._hold.take()
        writers.begin(self._writer)
        found = unfinished_copies(names_in(self._storage))
        self._left_by_dead = {name: writer for name, writer in found.items() if writers.name_has_ended(writer)}
        # This look comes second, since a writer may have committed just before it ended.
        check_no_checkpoint(self._storage)
        if not self._storage.is_object_store:  # A bucket has room, and a dead writer's put may be on its way.
            self._remove(self._left_by_dead)
        self._files.append(_mark_of(self._writer))
        with self._storage.create(_mark_of(self._writer)) as output:
            output.write(b"writer")

    def _remove(self, files: Mapping[str, str]) -> None:
        """Removes files, given with their writers. The marks go last, and what cannot be removed does no harm."""
        marks = sorted(set(map(_mark_of, files.values())))
        with contextlib.suppress(CheckpointError):
            self._storage.delete_all([name for name in files if name not in marks])
            self._storage.delete_all(marks)

    def write(self, read: ReadBoxes) -> None:
        until_written(functools.partial(self._write_values, self._new_file()))
        for slabs in _in_files([slab for own in self._slabs.values() for slab in own]):
            until_written(functools.partial(self._write_chunks, self._new_file(), slabs, read))

    def _new_file(self) -> str:
        self._files.append(f"fmesh-copy-{self._writer}-{len(self._files)}.distcp")
        return self._files[-1]

    def _write_values(self, name: str) -> None:
        with self._storage.create(name) as output:
            blobs = _Blobs(name, output)
            for path, node, _ in (item for item in self._items if not item.slabs):
                self._value_places[path] = blobs.add(read_value(self._source, node))

    def _write_chunks(self, name: str, slabs: Sequence[Wanted], read: ReadBoxes) -> None:
        with self._storage.create(name, sum(map(bytes_in, slabs))) as output:
            blobs, tensors = _Blobs(name, output), read(slabs)
            for slab in slabs:
                self._chunk_places[id(slab)] = blobs.add(next(tensors))

    def _stored(self, item: _TorchItem) -> StoredTensor | BlobPlace:
        if not (isinstance(item.node, ArrayNode) and item.slabs):
            return self._value_places[item.path]
        chunks = [
            StoredChunk(tuple(runs[0][0] for runs in slab.region), slab.shape, self._chunk_places[id(slab)])
            for slab in item.slabs
        ]
        return StoredTensor(item.node.form.read_as, item.node.form.shape, chunks)

    def commit(self) -> None:
        storage, draft = self._storage, f".fmesh-copy-{self._writer}-metadata.tmp"
        items = {dotted(item.path): (item.path, self._stored(item)) for item in self._items}
        text = encode_metadata(items, save_id=str(uuid.uuid4()))
        if lost := [name for name in self._files if not storage.exists(name)]:
            raise CheckpointError(f"{where(storage, lost[0])} was written, but something has removed it. Copy again.")
        try:
            with storage.publish(TORCH_METADATA, draft=draft, replace=False) as output:
                output.write(text)
                check_no_checkpoint(storage)
                self._may_be_committed = True
        except FileExistsError:
            self._may_be_committed = False
            raise occupied(storage) from None
        except CannotPublish:
            self._may_be_committed = False
            raise
        self._remove({_mark_of(self._writer): self._writer})
        if self._left_by_dead and storage.is_object_store and storage.excludes_writers():
            self._remove(self._left_by_dead)

    def end(self) -> None:
        if self._files and not self._may_be_committed:
            self._remove(dict.fromkeys(self._files, self._writer))
        self._files = []
        writers.end(self._writer)
        self._hold.release()


def _in_files(slabs: Sequence[Wanted]) -> Iterator[Sequence[Wanted]]:
    start = used = 0
    for stop, slab in enumerate(slabs, start=1):
        used += bytes_in(slab)
        if used >= _FILE_SIZE or stop == len(slabs):
            yield slabs[start:stop]
            start, used = stop, 0


class _Blobs:
    """Appends blobs to a file."""

    def __init__(self, name: str, output: Output) -> None:
        self._name, self._output, self._offset = name, output, 0

    def add(self, value: object) -> BlobPlace:
        # torch would turn a storage's error into one of its own, so it writes to memory.
        torch.save(value, buffer := io.BytesIO())
        self._output.write(blob := buffer.getbuffer())
        place = BlobPlace(self._name, self._offset, len(blob))
        self._offset += len(blob)
        return place
