"""The suppliers that read from a `Source`: one that is open already, the files at a location, and a lazy tree."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch

from fmesh._binding.calls import Team
from fmesh._core.errors import CheckpointDamaged
from fmesh._formats.lazy.deferred import Stored, all_within
from fmesh._formats.lazy.evaluation import LazyPart
from fmesh._formats.lazy.source import LazySource
from fmesh._formats.once.plan import Everyone, Hosts
from fmesh._formats.once.together import SharedReading
from fmesh._formats.opening import Fetched, as_storage, fetch, is_tree, note_familiar, open_storage, unless_replaced
from fmesh._formats.source import LoadedPart, Part, Source, batch_for, fill, whole_array
from fmesh._job import background
from fmesh._job.failures import ranks_by
from fmesh._job.messages import message
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._plan.plan import Wanted
from fmesh._plan.scales import CODE_DTYPES, needs_its_scale, saved_scales
from fmesh._restore.supplier import Delivery, Supplier
from fmesh._sharding.boxes import box_shape, slices, whole
from fmesh._storage import writers
from fmesh._storage.batch import ReadBatch
from fmesh._storage.interface import Storage, cache_patience
from fmesh._tensors.subclasses import storages_of


@attrs.define
class _Located(Delivery):
    _source: Source
    _wanted: Sequence[Wanted]
    _parts: Sequence[Sequence[Part]]
    _reading_for: Callable[[Callable[[], ReadBatch]], SharedReading | None]
    _shared: SharedReading | None = None

    def begin_filling(self, session: Session, outs: Sequence[torch.Tensor]) -> None:
        self._shared = self._reading_for(functools.partial(batch_for, self._source, self._wanted, self._parts, outs))
        if self._shared is not None:
            self._shared.share(session)

    def fill(self, outs: Sequence[torch.Tensor]) -> int:
        if self._shared is None:
            fill(self._source, self._wanted, self._parts, outs)
        else:
            self._shared.finish()
        return sum([math.prod(each.shape) * each.array.form.element.size for each in self._wanted])


@message
@attrs.frozen
class Whereabouts:
    """What each rank sends first."""

    host: str
    may_be_remote: bool
    """Whether its source may lie in a bucket."""


@message
@attrs.frozen
class Opened:
    fetched: Fetched
    may_share: bool
    """Whether ranks could spare each other reads. On one host, the page cache does that for a file system."""


class SourceSupplier(Supplier):
    """Supplies from a source that is open already. Its subclasses open theirs anew for each look."""

    _may_be_remote = True

    def __init__(self, team: Team, location: str, source: Source | None = None) -> None:
        self._team, self.location, self._source = team, location, source
        self._opened = Opened(Fetched(location), may_share=False)
        self._hosts: Hosts = ()

    def open(self, session: Session) -> None:
        """The ranks may have been given different kinds of source, so they take the same step whatever theirs is."""
        session.set_location(self.location)
        self._team.wait_for_background(session)
        if self._team.size > 1:
            self._opened = session.step(lambda: Whereabouts(writers.host_digest(), self._may_be_remote), self._open_all)

    def _open_all(self, votes: Sequence[Vote[Whereabouts]]) -> Opened:
        self._hosts = list(ranks_by((ranks, sent.host) for ranks, sent in votes).values())
        may_gain = len(self._hosts) > 1 or any(sent.may_be_remote for _, sent in votes)
        return Opened(self._fetch_for_all(), may_gain and not self._team.peers.is_one_process)

    def _fetch_for_all(self) -> Fetched:
        return Fetched(self.location)

    def _reading_for(self, make_batch: Callable[[], ReadBatch]) -> SharedReading | None:
        if not self._opened.may_share:
            return None
        return SharedReading(self._team, self._hosts, Everyone(), make_batch, explaining=self.watching)

    @property
    def source(self) -> Source:
        if self._source is None:
            raise TypeError(f"{self.location} has not been opened.")
        return self._source

    def outline(self) -> Source:
        return self.source

    def prepare(self, wanted: Sequence[Wanted]) -> Delivery:
        return _Located(self.source, wanted, self.source.locate(wanted), self._reading_for)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return unless_replaced(self.source)

    @contextlib.contextmanager
    def allowing_replacement(self) -> Iterator[None]:
        """Surrounds a whole call. Once that has restored a checkpoint or found it damaged, a save may replace it."""
        try:
            yield
        except CheckpointDamaged:
            if self._source is not None:  # Another rank may have found the damage.
                note_familiar(self._source)
            raise
        note_familiar(self.source)


class FileSupplier(SourceSupplier):
    def __init__(self, team: Team, storage: Storage) -> None:
        super().__init__(team, storage.location)
        self._storage, self._may_be_remote = storage, storage.is_object_store
        if team.timeout is not None and not storage.is_object_store:
            self.patience = cache_patience(team.timeout)

    def _fetch_for_all(self) -> Fetched:
        """Thousands of ranks must not all ask an object store for one manifest, so the leader fetches it."""
        if not self._storage.is_object_store:
            return Fetched(self.location)
        background.wait_for(self.location)
        return fetch(self._storage)

    def outline(self) -> Source:
        self._source = open_storage(self._storage, self._opened.fetched)
        return self._source


class LazySupplier(SourceSupplier):
    def __init__(self, team: Team, tree: object) -> None:
        super().__init__(team, LazySource.location)
        self._tree = tree

    def outline(self) -> Source:
        self._source = LazySource(self._tree)
        return self._source

    def prepare(self, wanted: Sequence[Wanted]) -> Delivery:
        """The tree may hold the target's own tensors, as when layers change places, so those are copied first."""
        _check_casts_keep_scales(self.source, wanted)
        overwritten = storages_of(each.into for each in wanted if each.into is not None)

        def safe(part: Part) -> Part:
            if not (isinstance(part, LoadedPart) and isinstance(part.data, torch.Tensor)):
                return part
            if part.data.untyped_storage() not in overwritten:
                return part
            return LoadedPart(part.data.detach()[slices(part.box)].clone(), whole(box_shape(part.box)), part.target)

        located = [list(map(safe, parts)) for parts in self.source.locate(wanted)]
        for work in {part.work for parts in located for part in parts if isinstance(part, LazyPart)}:
            work.keep_apart_from(overwritten)
        return _Located(self.source, wanted, located, self._reading_for)


def supplier_for(given: object, team: Team) -> SourceSupplier:
    return LazySupplier(team, given) if is_tree(given) else FileSupplier(team, as_storage(given, team.timeout))


def _made_from(source: Source, wanted: Sequence[Wanted]) -> list[Stored]:
    """Returns the stored arrays behind some boxes. It asks for whole arrays, since a rank's shard may be empty."""
    located = source.locate([whole_array(each.array, each.path) for each in wanted])
    roots = [part.expression for parts in located for part in parts if isinstance(part, LazyPart)]
    return [each for each in all_within(roots) if isinstance(each, Stored)]


def _check_casts_keep_scales(source: Source, wanted: Sequence[Wanted]) -> None:
    """Refuses to cast float8 codes whose scale the tree has left in its files. `codes.float()` means the bare codes."""
    if not (cast := [each for each in wanted if each.cast_to is not None and each.array.form.read_as in CODE_DTYPES]):
        return
    scales_in, read = functools.cache(saved_scales), {each.array for each in _made_from(source, wanted)}
    for codes in _made_from(source, cast):
        for path, scale in scales_in(codes.source.root).get(codes.array, ()):
            if scale not in read:
                raise needs_its_scale(codes.path, path)
