"""Who makes an export: one process, or all the ranks of a job, which share its files between them.

The leader alone looks at the folder and changes what a loader reads there, just as one process would. The other ranks
only write shards under names that it gives them, so nothing that befalls them can spoil the folder.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from fmesh._binding.backend import Backend
from fmesh._checkpoint.exported_tensors import OutputFile, OutputTensor, SingleReader
from fmesh._checkpoint.publication import ShardPlaces
from fmesh._core.cleanup import with_cleanup
from fmesh._core.errors import CheckpointError
from fmesh._formats.lazy.deferred import LiveLeaf, all_within, deferred_in
from fmesh._formats.lazy.live import defer, leaves_in
from fmesh._formats.opening import is_tree, open_source, unless_replaced
from fmesh._formats.source import Source
from fmesh._job.session import Session
from fmesh._objects.members import is_object
from fmesh._outline.nodes import Outline
from fmesh._plan.plan import Wanted
from fmesh._storage.interface import Storage
from fmesh._transfer.recipes import check_not_in_parts
from fmesh._transfer.supplier import RanksSupplier, whole_job
from fmesh._transfer.whole import WholeTensors, check_same_arguments

D = TypeVar("D")


class Exporter:
    """One process that reads a source and writes every file."""

    is_leader = True
    outline: Outline

    def __init__(self, source: Source) -> None:
        self.outline = self._source = source
        self._reader = SingleReader(source)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return unless_replaced(self._source)

    def check_can_read(self, tensors: Iterable[OutputTensor]) -> None:
        """Raises for a tensor that `read` would refuse only once the folder has changed."""

    def read(self, wanted: Sequence[Wanted]) -> Iterator[torch.Tensor]:
        return self._reader.read(wanted)

    def _expect(self, shards: Sequence[OutputFile]) -> None:
        self._reader.expect(shards)

    def on_leader(self, decide: Callable[[], D]) -> D:
        return decide()

    def write_shards(self, folder: Storage, shards: Sequence[OutputFile], places: ShardPlaces) -> None:
        self._expect(shards)
        for number, shard in enumerate(shards):
            places.write(folder, number, shard)

    def help_with(self, folder: Storage, shards: Sequence[OutputFile]) -> None:
        """Does the part in `write_shards` of a rank that is not the leader."""


class _FileExporter(Exporter):
    """One of several ranks, which each read their own tensors from files."""

    def __init__(self, session: Session, source: Source) -> None:
        super().__init__(source)
        self._join(session)

    def _join(self, session: Session) -> None:
        self._session, self.is_leader = session, session.rank == session.leader
        self._drafts: list[tuple[Storage, str]] = []

    def on_leader(self, decide: Callable[[], D]) -> D:
        return self._session.step(lambda: None, lambda votes: decide())

    def write_shards(self, folder: Storage, shards: Sequence[OutputFile], places: ShardPlaces) -> None:
        self._write_own(folder, shards, self.on_leader(lambda: places))

    def help_with(self, folder: Storage, shards: Sequence[OutputFile]) -> None:
        if (places := self.on_leader(lambda: None)) is not None:
            self._write_own(folder, shards, places)

    def _write_own(self, folder: Storage, shards: Sequence[OutputFile], places: ShardPlaces) -> None:
        """Fewer shards than ranks go to ranks that lie far apart, and so on different hosts."""
        rank, size = self._session.rank, self._session.world_size
        own = [number for number in range(len(shards)) if (number * size // min(len(shards), size)) % size == rank]
        self._expect([shards[number] for number in own])
        for number in own:
            if places.mark is None:
                self._drafts.append((folder, places.names[number]))
            places.write(folder, number, shards[number])
        self.wait_for_all()

    def wait_for_all(self) -> None:
        self._session.run(lambda: None)

    def remove_drafts(self) -> None:
        """After a failure this rank may have gone on writing when the leader had cleaned up already."""
        for folder, name in self._drafts:
            with contextlib.suppress(CheckpointError):
                folder.delete(name)


class _LiveExporter(_FileExporter):
    """One of several ranks, which get their tensors from the ranks that hold them."""

    def __init__(self, session: Session, tensors: WholeTensors) -> None:
        self.outline, self._tensors = tensors.outline, tensors
        self._join(session)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def check_can_read(self, tensors: Iterable[OutputTensor]) -> None:
        for each in tensors:
            check_not_in_parts(each.wanted.array, each.wanted.path)

    def read(self, wanted: Sequence[Wanted]) -> Iterator[torch.Tensor]:
        return self._tensors.read(wanted)

    def _expect(self, shards: Sequence[OutputFile]) -> None:
        """Does nothing: the ranks are asked for each batch when it is needed."""

    def wait_for_all(self) -> None:
        self._tensors.serve()


def _has_objects(given: object) -> bool:
    return any(map(is_object, leaves_in(given).values()))


def _is_live(given: object) -> bool:
    """A tree of plain tensors counts as live, so that the ranks may have different parts of it."""
    if not is_tree(given):
        return is_object(given)
    expressions = all_within([each.expression for each in deferred_in(given)])
    return not expressions or any(isinstance(each, LiveLeaf) for each in expressions)


def _watched(given: object) -> Source:
    source = open_source(defer(given) if _has_objects(given) else given)
    source.watch()
    return source


def export_alone(given: object, write: Callable[[Exporter], D]) -> D:
    return write(Exporter(_watched(given)))


def export_together(
    verb: str,
    given: object,
    backend: Backend,
    on_mismatch: object,
    prepare: Callable[[], tuple[str, Callable[[Exporter], object]]],
) -> None:
    """`prepare` checks the arguments, and returns them in words with the function that writes. Collective."""
    team = whole_job(verb, backend)
    arguments, write = team.before(verb, prepare)
    with torch.no_grad():
        ranks = team.before(verb, lambda: RanksSupplier(backend, verb, given, on_mismatch) if _is_live(given) else None)
    session = team.begin(verb)

    def join() -> _FileExporter:
        if session.peers.is_one_process and session.world_size > 1:
            raise CheckpointError(f"{verb} shares its files between the ranks, but the fake backend runs only one.")
        if ranks is not None:
            check_same_arguments(session, verb, lambda: f"a live tree and {arguments}")
            with torch.no_grad():
                return _LiveExporter(session, WholeTensors(backend, session, ranks))
        team.wait_for_background(session)
        opened: list[Source] = []

        def open_and_describe() -> str:
            opened.append(_watched(given))
            return f"the source {opened[0].identity} and {arguments}"

        check_same_arguments(session, verb, open_and_describe)
        return _FileExporter(session, opened[0])

    def steps() -> None:
        exporter = join()

        def write_and_agree() -> None:
            write(exporter)
            exporter.wait_for_all()  # The leader comes only once the folder has the new weights.

        with_cleanup(write_and_agree, exporter.remove_drafts)

    session.carry_out(steps)
