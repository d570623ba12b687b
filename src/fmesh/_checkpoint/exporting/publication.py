"""Replaces the weights in a model's folder, so that a loader finds the old ones or the new at every moment.

transformers and fmesh read `model.safetensors` if it is there, and else the files that the index names. vLLM reads the
files that the index names, and without an index every safetensors file. So no shard is ever written over, and while
the folder holds two sets of weights, an index names one of them.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from fmesh._checkpoint.exporting import destination
from fmesh._checkpoint.exporting.drafts import Drafts
from fmesh._core.errors import CheckpointError
from fmesh._formats.safetensors.folder import INDEX, MODEL
from fmesh._storage.interface import Output, Storage, until_written, where
from fmesh._storage.posix import Directory


class Shard(NamedTuple):
    """One file of the new weights."""

    tensors: Collection[str]
    size: int
    write: Callable[[Output], None]


class Publication:
    """`run`, and always `end`."""

    def __init__(self, folder: Storage, shards: Sequence[Shard], earlier: Sequence[str]) -> None:
        """The new files get the permissions of the `earlier` ones."""
        self._folder, self._shards, self._earlier = folder, shards, earlier
        self._hold, self._drafts = folder.hold(), Drafts(folder)
        self._unused: list[str] = []
        """The new shards that may lie under their final names, for as long as no index can name them."""
        self._present: Sequence[str] = ()
        """The files of weights that the folder held when this export last took its turn."""

    def run(self) -> None:
        self._hold.take()
        self._drafts.begin()
        if len(self._shards) == 1:
            until_written(self._publish_one_file)
        else:
            self._publish_shards()
        if self._folder.exists(destination.REPLACED):
            self._folder.delete(destination.REPLACED)

    def end(self) -> None:
        with contextlib.suppress(CheckpointError):
            if self._unused and (isinstance(self._folder, Directory) or self._drafts.is_marked()):
                self._folder.delete_all(self._unused)
        self._unused = []
        self._drafts.end()
        self._hold.release()

    def _publish_one_file(self) -> None:
        (shard,), draft = self._shards, self._drafts.name_of(MODEL)
        with self._folder.publish(MODEL, draft=draft, replace=True, size=shard.size, replacing=self._earlier) as output:
            shard.write(output)
            if old := [name for name in self._take_turn() if name != MODEL]:
                self._keep_loaders_on_old_weights()
        if old:
            self._put(INDEX, self._index_for([MODEL]))
            self._remove([*(name for name in old if name != INDEX), INDEX])

    def _publish_shards(self) -> None:
        folder = self._folder
        names, old = self._move_shards_in(folder) if isinstance(folder, Directory) else self._upload_shards()
        self._put(INDEX, self._index_for(names), is_switch=True)
        self._remove([name for name in old if name != INDEX])

    def _move_shards_in(self, folder: Directory) -> tuple[Sequence[str], Sequence[str]]:
        """Gives the new shards' names and the old files'. On a disk, shards stay hidden until all are written."""
        drafts = [self._drafts.name_of(str(number)) for number in range(len(self._shards))]
        for draft, shard in zip(drafts, self._shards, strict=True):
            with folder.create(draft, shard.size, self._earlier) as output:
                shard.write(output)
        old = self._take_turn()
        self._check_there(drafts)
        names = self._free_names(old, may_be_usual=True)
        self._keep_loaders_on_old_weights()
        for draft, name in zip(drafts, names, strict=True):
            self._unused.append(name)
            folder.move(draft, name)
        return names, old

    def _upload_shards(self) -> tuple[Sequence[str], Sequence[str]]:
        """The same for a bucket, which cannot rename. The turn is not held meanwhile, or a kill would leave it."""
        is_alone = self._drafts.mark()
        names = self._free_names(self._take_turn(), may_be_usual=is_alone)
        self._keep_loaders_on_old_weights()
        self._drafts.end_turn()
        for name, shard in zip(names, self._shards, strict=True):
            self._unused.append(name)
            until_written(functools.partial(self._upload, name, shard))
        old = self._take_turn()
        self._check_there([name for name in names if name not in old])
        return names, [name for name in old if name not in names]

    def _upload(self, name: str, shard: Shard) -> None:
        with self._folder.create(name, shard.size) as output:
            shard.write(output)
            if not self._drafts.is_marked():
                raise self._overtaken("this export's mark")

    def _take_turn(self) -> Sequence[str]:
        """Gives the files of weights in the folder."""
        self._present = destination.earlier_weights(self._folder, self._drafts.take_turn())
        if unusual := [name for name in self._present if not destination.is_known_by_name(name)]:
            self._put(destination.REPLACED, unusual)
        return self._present

    def _free_names(self, present: Collection[str], *, may_be_usual: bool) -> list[str]:
        usual = destination.shard_names(len(self._shards))
        if may_be_usual and not any(name in present or self._folder.exists(name) for name in usual):
            return usual
        return destination.shard_names(len(self._shards), tag=self._drafts.id[-8:])

    def _check_there(self, names: Sequence[str]) -> None:
        for name in names:
            if not self._folder.exists(name):
                raise self._overtaken(name)

    def _overtaken(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"{what} was removed from {self._folder.location}, perhaps by another export that finished first. This "
            "one replaced nothing. Export from one rank only."
        )

    def _keep_loaders_on_old_weights(self) -> None:
        """Gives them an index if they have none, before other files come to lie beside them."""
        if INDEX in self._present or self._folder.exists(INDEX):
            return
        if (index := destination.index_of_present(self._folder, self._present)) is not None:
            self._put(INDEX, index)

    def _index_for(self, names: Sequence[str]) -> Mapping[str, object]:
        places = {tensor: name for name, shard in zip(names, self._shards, strict=True) for tensor in shard.tensors}
        return destination.as_index(places, sum(shard.size for shard in self._shards))

    def _put(self, name: str, body: object, *, is_switch: bool = False) -> None:
        draft = self._drafts.name_of(name)
        with self._folder.publish(name, draft=draft, replace=True, replacing=self._earlier) as output:
            output.write(json.dumps(body, indent=2, sort_keys=True).encode() + b"\n")
            if is_switch:  # After any error from here on, the index may name the new shards.
                self._unused = []

    def _remove(self, old: Sequence[str]) -> None:
        """The single file goes first, since loaders prefer it to the new index."""
        for name in sorted(old, key=lambda name: name != MODEL):
            try:
                self._folder.delete(name, durably=True)
            except CheckpointError as error:
                raise CheckpointError(
                    f"the new weights are written, but some loaders would go on reading {where(self._folder, name)}: "
                    f"{error} Export again once it can be deleted."
                ) from error
