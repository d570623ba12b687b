"""Replaces the weights in a model's folder, so that a loader finds the old ones or the new at every moment.

transformers and fmesh read `model.safetensors` if it is there, and else the files that the index names. vLLM reads the
files that the index names, and without an index every safetensors file. So no shard is ever written over, and while
the folder holds two sets of weights, an index names one of them.
"""

import collections
import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import attrs

from fmesh._checkpoint.exported_tensors import OutputFile
from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.text import some
from fmesh._formats.native.generations import ABANDONED_AFTER, is_abandoned
from fmesh._formats.safetensors import INDEX, MAX_HEADER, MODEL, SUFFIX, find_weights, read_contents, read_index
from fmesh._job.messages import message
from fmesh._storage import json_text, writers
from fmesh._storage.batch import find_file, read_whole
from fmesh._storage.interface import CannotDelete, Storage, names_in, until_written, where
from fmesh._storage.posix import Directory

CONFIG = "config.json"
_LOADED_BY_NAME = re.compile(
    r"(adapter_model|diffusion_pytorch_model)\b.*\.(safetensors|bin)|(consolidated\b.*|model(-\d+-of-\d+)?\..+)\.safetensors"
)
"""The names that PEFT, diffusers and vLLM look for, and the variants of `model.safetensors`, such as fp16."""
_REPLACED = ".fmesh-replaced.json"
"""The file that lists old shards of unusual names, from before their index is replaced until they are gone."""
_SHARD = re.compile(r"model(-fmesh-[0-9a-f]{8})?-[0-9]{1,6}-of-[0-9]{1,6}\.safetensors")
_HIDDEN = re.compile(r"\.fmesh-export-(?P<export>[0-9a-f]+)-.+")
_MARK, _TURN = "writer", "turn"
_TURN_LASTS = 60 * 60
"""The seconds after which the turn of an export on another host has lapsed."""


@message
@attrs.frozen
class ShardPlaces:
    """The names under which the shards of one publication are to be written."""

    names: Sequence[str]
    replacing: Sequence[str]
    """The files whose permissions they get."""
    mark: str | None
    """In a bucket the names are final, and are this export's only for as long as this file is there."""

    def write(self, folder: Storage, number: int, shard: OutputFile) -> None:
        def attempt() -> None:
            with folder.create(self.names[number], shard.size, self.replacing) as output:
                shard.write(output)
                if self.mark is not None and not folder.exists(self.mark):
                    raise _overtaken(folder, "this export's mark")

        until_written(attempt)


def _overtaken(folder: Storage, what: str) -> CheckpointError:
    return CheckpointError(
        f"{what} was removed from {folder.location}, perhaps by another export that finished first. This one replaced "
        "nothing. Export from one rank only, or pass the Backend on all ranks, which must then share the folder."
    )


class Publication:
    """One replacement of a folder's weights. Call `run`, and always `end`."""

    def __init__(
        self,
        folder: Storage,
        shards: Sequence[OutputFile],
        earlier: Sequence[str],
        metadata: Mapping[str, object],
        write_shards: Callable[["ShardPlaces"], None],
    ) -> None:
        """The new files get the permissions of the `earlier` ones, and the index gets the `metadata`.

        If there are several shards, `write_shards` must have them all written, by this process or by others.
        """
        self._metadata, self._write_shards = metadata, write_shards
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
        if self._folder.exists(_REPLACED):
            self._folder.delete(_REPLACED)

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
        """Writes hidden shards to a disk, and then renames them. Returns their names and those of the old files."""
        drafts = [self._drafts.name_of(str(number)) for number in range(len(self._shards))]
        self._write_shards(ShardPlaces(drafts, folder.most_private(self._earlier), None))
        old = self._take_turn()
        self._check_there(drafts)
        names = self._free_names(old, may_be_usual=True)
        self._keep_loaders_on_old_weights()
        for draft, name in zip(drafts, names, strict=True):
            self._unused.append(name)
            folder.move(draft, name)
        return names, old

    def _upload_shards(self) -> tuple[Sequence[str], Sequence[str]]:
        """Writes shards to a bucket, which cannot rename, and returns their names and those of the old files.

        The turn is not held during the uploads, or a kill would leave it taken.
        """
        is_alone = self._drafts.mark()
        names = self._free_names(self._take_turn(), may_be_usual=is_alone)
        self._keep_loaders_on_old_weights()
        self._drafts.end_turn()
        self._unused += names
        self._write_shards(ShardPlaces(names, (), self._drafts.mark_name))
        old = self._take_turn()
        listed, new = set(old), set(names)
        self._check_there([name for name in names if name not in listed])
        return names, [name for name in old if name not in new]

    def _take_turn(self) -> Sequence[str]:
        """Takes this export's turn, and returns the files of weights in the folder."""
        self._present = earlier_weights(self._folder, self._drafts.take_turn())
        if unusual := [name for name in self._present if not _is_known_by_name(name)]:
            self._put(_REPLACED, unusual)
        return self._present

    def _free_names(self, present: Collection[str], *, may_be_usual: bool) -> list[str]:
        usual, taken = _shard_names(len(self._shards)), set(present)
        if may_be_usual and not any(name in taken or self._folder.exists(name) for name in usual):
            return usual
        return _shard_names(len(self._shards), tag=self._drafts.id[-8:])

    def _check_there(self, names: Sequence[str]) -> None:
        for name in names:
            if not self._folder.exists(name):
                raise _overtaken(self._folder, name)

    def _keep_loaders_on_old_weights(self) -> None:
        """Gives the old weights an index if they have none, before other files come to lie beside them."""
        if INDEX in self._present or self._folder.exists(INDEX):
            return
        if (index := _index_of_present(self._folder, self._present)) is not None:
            self._put(INDEX, index)

    def _index_for(self, names: Sequence[str]) -> Mapping[str, object]:
        places = {tensor: name for name, shard in zip(names, self._shards, strict=True) for tensor in shard.tensors}
        return _as_index(places, sum(shard.size for shard in self._shards), self._metadata)

    def _put(self, name: str, body: object, *, is_switch: bool = False) -> None:
        draft = self._drafts.name_of(name)
        with self._folder.publish(name, draft=draft, replace=True, replacing=self._earlier) as output:
            output.write(json.dumps(body, indent=2, sort_keys=True).encode() + b"\n")
            if is_switch:  # After any error from here on, the index may name the new shards.
                self._unused = []

    def _remove(self, old: Sequence[str]) -> None:
        """Deletes the old files. `model.safetensors` goes first, since loaders prefer it to the new index."""
        for name in sorted(old, key=lambda name: name != MODEL):
            try:
                self._folder.delete(name, durably=True)
            except CheckpointError as error:
                raise CheckpointError(
                    f"the new weights are written, but some loaders would go on reading {where(self._folder, name)}: "
                    f"{error} Export again once it can be deleted."
                ) from error


class Drafts:
    """The hidden files of one export, by which exports keep out of each other's way. Call `begin`, and always `end`.

    Their names say who writes them, so that the next export can remove those of one that was killed.

    Buckets have no locks, and those of a file system may be local to a host. So an export first announces itself with
    a file, and only then looks for another's: of two that overlap, at least one sees the other.
    """

    def __init__(self, folder: Storage) -> None:
        self._folder, self.id = folder, writers.new_name()
        self._prefix = f".fmesh-export-{self.id}-"
        self.mark_name = self._prefix + _MARK
        self._made: set[str] = set()

    def name_of(self, purpose: str) -> str:
        name = f"{self._prefix}{purpose}.tmp"
        if not self._folder.is_object_store:  # An upload needs no draft.
            self._made.add(name)
        return name

    def begin(self) -> None:
        writers.begin(self.id)
        with contextlib.suppress(CheckpointError):  # One may have the right to write to a folder, but not to list it.
            for export, names in self._of_others(names_in(self._folder)).items():
                if self._is_over(export, names, ABANDONED_AFTER):
                    self._folder.delete_all(names)

    def mark(self) -> bool:
        """Records that this export writes under final names, until `end`. Returns whether no other does."""
        return not self._others_with(_MARK, self._announce(_MARK), ABANDONED_AFTER)

    def is_marked(self) -> bool:
        """Returns whether the mark is still there. After a day another export may remove it, and use the same names."""
        return self._folder.exists(self.mark_name)

    def take_turn(self) -> Sequence[str]:
        """Takes the sole right to change what a loader reads, or raises. Returns the names in the folder."""
        listed = self._announce(_TURN)
        if others := self._others_with(_TURN, listed, _TURN_LASTS):
            raise CheckpointError(
                f"another export is replacing the weights in {self._folder.location}. Export from one rank only. If "
                f"that export was killed, remove {where(self._folder, others[0])}, or wait for an hour."
            )
        return listed

    def end_turn(self) -> None:
        with contextlib.suppress(CannotDelete):  # The turn then lasts until this export is known to have ended.
            self._folder.delete(self._prefix + _TURN)

    def end(self) -> None:
        for name in sorted(self._made):
            with contextlib.suppress(CheckpointError):
                self._folder.delete(name)
            self._made.remove(name)
        writers.end(self.id)

    def _announce(self, role: str) -> Sequence[str]:
        """Writes a file, and then lists the folder. A listing without that file may lack others' files too."""
        self._made.add(name := self._prefix + role)
        with self._folder.create(name) as output:
            output.write(role.encode())
        for _ in range(2):
            if name in (listed := names_in(self._folder)):
                return listed
        raise CheckpointError(
            f"the listing of {self._folder.location} lacks a file that was just written there, so it cannot tell "
            "which weights are there. Nothing was replaced. Try again."
        )

    def _of_others(self, listed: Iterable[str]) -> dict[str, list[str]]:
        by_export = collections.defaultdict(list)
        for name in listed:
            if (found := _HIDDEN.fullmatch(name)) and found["export"] != self.id:
                by_export[found["export"]].append(name)
        return by_export

    def _others_with(self, role: str, listed: Iterable[str], lasts: float) -> list[str]:
        """Returns the files by which other exports, which may be running, have announced that role."""
        others = self._of_others(name for name in listed if name.endswith(f"-{role}"))
        return [names[0] for export, names in others.items() if not self._is_over(export, names, lasts)]

    def _is_over(self, export: str, names: Sequence[str], lasts: float) -> bool:
        return writers.name_has_ended(export) or is_abandoned(self._folder, names, lasts)


def _shard_names(count: int, tag: str | None = None) -> list[str]:
    """Returns the names of shards. Tagged ones start and end as usual, so that `save_pretrained` too replaces them."""
    stem = "model" if tag is None else f"model-fmesh-{tag}"
    return [f"{stem}-{number + 1:05}-of-{count:05}{SUFFIX}" for number in range(count)]


def _is_known_by_name(name: str) -> bool:
    return name in (INDEX, MODEL) or _SHARD.fullmatch(name) is not None


def earlier_weights(folder: Storage, listed: Sequence[str]) -> list[str]:
    """Returns the files that an export replaces, with those that a killed export left."""
    named: set[str] = set()
    if INDEX in listed:
        with contextlib.suppress(CheckpointDamaged):
            named.update(read_index(folder, INDEX).files)
    if _REPLACED in listed:
        with contextlib.suppress(CheckpointDamaged):
            text = read_whole(folder, _REPLACED, MAX_HEADER)
            with contextlib.suppress(*json_text.DAMAGE):
                named.update(json_text.loads(text))
    return [name for name in listed if _is_known_by_name(name) or (name in named and name.endswith(SUFFIX))]


def _as_index(places: Mapping[str, str], size: int, metadata: Mapping[str, object]) -> Mapping[str, object]:
    return {"metadata": {**metadata, "total_size": size}, "weight_map": places}


def _index_of_present(folder: Storage, present: Sequence[str]) -> Mapping[str, object] | None:
    """Returns an index for weights that have none, or None if these files are not one model's whole weights."""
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
    return _as_index(places, sum(entry.array.size for entry in entries.values()), {}) if places else None


def check_no_other_weights(folder: Storage, staying: Sequence[str], names: Collection[str]) -> None:
    """Raises if a loader would read a file that stays. vLLM reads every safetensors file, whatever its name."""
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
    """Raises if the names differ by a prefix from those beside the config, as a wrapper's or a child's would."""
    old = {name for file in (earlier if folder.exists(CONFIG) else ()) for name in _names_in_file(folder, file)}
    if old and old.isdisjoint(names) and (prefix := _prefix(old, names) or _prefix(names, old)):
        raise CheckpointError(
            f"{folder.location} holds a config with weights such as {min(old)!r}, and the new names differ from those "
            f"by the prefix {prefix!r}, so a loader would keep random weights. Pass the key of the model itself. To "
            "put another model there, remove the old weights first."
        )


def _prefix(short: Collection[str], long: Collection[str]) -> str | None:
    """Returns a prefix under which `long` has all the names of `short`, if there is one."""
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
    """Returns whether the folder's config makes transformers tie `lm_head.weight` to the embedding."""
    try:
        config = json_text.loads(read_whole(folder, CONFIG, MAX_HEADER))
        # A multimodal model may follow its text model's setting, and one with code of its own may follow neither.
        settings = [each.get("tie_word_embeddings") for each in (config, config.get("text_config") or config)]
        return all(each is True for each in settings) and "auto_map" not in config
    except json_text.DAMAGE:
        return False
