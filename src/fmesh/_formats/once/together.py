"""The collective steps in which the ranks plan their shared reads, and make them."""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import attrs

from fmesh._binding.calls import Team
from fmesh._core.cleanup import with_cleanup
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_ranks
from fmesh._formats.once import plan
from fmesh._formats.once.plan import Cell, FileWants, Hosts, Reach, Sharing, Stretches
from fmesh._formats.once.relay import peers_of, relayed
from fmesh._job.channel import Channel, ChannelBroken
from fmesh._job.messages import digest
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._storage.batch import Assembly, ReadBatch
from fmesh._storage.spans import File, ReadRequest, merge_spans

T = TypeVar("T")

_log = logging.getLogger("fmesh")
_MOST_RANGES = 1 << 21
"""How many ranges the leader takes from all ranks together. A rank with more shares only with its exact replicas."""


@attrs.define(eq=False)
class SharedReading:
    """One rank's part in reading one batch. Call `share` on all ranks, and then `finish`."""

    _team: Team
    _hosts: Hosts
    """Only the leader needs them."""
    _reach: Reach
    _make_batch: Callable[[], ReadBatch]
    _find_held: Callable[[str], File] = dict[str, File]().__getitem__
    """Finds a file that this rank is to read for others, without wanting it itself."""
    _explaining: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """A context that may put another error in the place of one that a read raises."""
    _batch: ReadBatch = attrs.field(init=False)
    _requests: dict[str, list[ReadRequest]] = attrs.field(init=False)
    """The requests that are still to be made, by file."""
    _wants: Sequence[FileWants] = attrs.field(init=False)
    _cells: Sequence[Cell] = ()
    _channel: Channel | None = None

    def share(self, session: Session) -> None:
        """Fills what this rank wants together with others. If the ranks cannot connect, it leaves that to `finish`."""
        sharing = session.step(self._explained(self._propose), functools.partial(self._plan, session))
        if sharing is None:
            return

        def move() -> str | None:
            trouble = session.step(_noting_breaks(lambda: self._prepare(session, sharing)), _first_break)
            return trouble or session.step(_noting_breaks(self._explained(self._move)), _first_break)

        if (trouble := with_cleanup(move, self._close)) is None:
            return
        if self._reach.is_limited:
            raise CheckpointError(f"the hosts cannot send each other their files. {trouble} Check GLOO_SOCKET_IFNAME.")
        if session.rank == session.leader:
            _log.warning("every rank reads for itself, since they cannot send to each other. %s", trouble)

    def finish(self) -> None:
        """Makes the reads that are this rank's alone."""
        self._batch.read([request for requests in self._requests.values() for request in requests])

    def _explained(self, action: Callable[[], T]) -> Callable[[], T]:
        def run() -> T:
            try:
                return without_collector(action)
            except CheckpointError:
                with self._explaining():
                    raise

        return run

    def _propose(self) -> Sequence[FileWants]:
        self._batch, by_file = self._make_batch(), collections.defaultdict(list)
        for request in merge_spans(self._batch.spans, self._batch.limits):
            by_file[str(request.file)].append(request)
        self._requests = dict(by_file)
        self._wants = [_wants_in(file, found) for file, found in sorted(by_file.items())]
        if self._reach.is_limited or sum(len(each.ranges) for each in self._wants) * self._team.size <= _MOST_RANGES:
            return self._wants
        size = sum(stop - start for each in self._wants for start, stop in each.ranges)
        return [FileWants(digest(self._wants), any(each.is_remote for each in self._wants), [(0, size)])]

    def _plan(self, session: Session, votes: Sequence[Vote[Sequence[FileWants]]]) -> Sharing | None:
        if (found := without_collector(plan.plan_sharing, votes, self._hosts, self._reach)) is None:
            return None
        session.hand_out(found[1])
        return found[0]

    def _prepare(self, session: Session, sharing: Sharing) -> None:
        self._channel = self._team.new_channel(session)
        stretches: list[Stretches] = [each for key in sharing.keys_of(session.rank) for each in session.pick_up(key)]
        if stretches and stretches[0].file == digest(self._wants):  # This rank has sent a digest for all its ranges.
            is_remote, audience = stretches[0].is_remote, stretches[0].found[0][2]
            stretches = [
                Stretches(each.file, is_remote, turn, [(start, stop, audience) for start, stop in each.ranges])
                for turn, each in enumerate(self._wants)
            ]
        self._cells = plan.cells_for(session.rank, sharing, stretches, self._reach)

    def _move(self) -> None:
        if (channel := self._channel) is None:
            raise TypeError("the channel has not been made.")
        try:
            channel.run(lambda: channel.connect(peers_of(self._cells)))
            cells, shared, alone = _with_own_cells(self._cells, self._requests)
            files = {file: requests[0].file for file, requests in self._requests.items()}
            files |= {file: self._find_held(file) for file in {cell.file for cell in cells} - files.keys()}
            assembly = Assembly(self._batch, shared)
            with contextlib.closing(relayed(channel, cells, files.__getitem__)) as arrivals:
                for cell, data in arrivals:
                    assembly.add(cell.file, cell.start, data)
            assembly.check_complete()
        except BaseException:
            channel.close()
            raise
        self._requests = alone

    def _close(self) -> None:
        if self._channel is not None:
            self._channel.close()


def _wants_in(file: str, requests: Sequence[ReadRequest]) -> FileWants:
    ranges = plan.joined((each.start, each.stop) for each in requests)
    return FileWants(file, requests[0].file.storage.is_object_store, ranges)


def _with_own_cells(
    cells: Sequence[Cell], requests: Mapping[str, list[ReadRequest]]
) -> tuple[list[Cell], dict[str, list[ReadRequest]], dict[str, list[ReadRequest]]]:
    """Splits the requests into those that touch a cell and the rest. Adds a cell for each other byte of the former."""
    by_file = collections.defaultdict(list)
    for cell in cells:
        by_file[cell.file].append(cell)
    own, shared, alone = list[Cell](), dict[str, list[ReadRequest]](), dict(requests)
    for file in by_file.keys() & requests.keys():
        covered = plan.joined((cell.start, cell.stop) for cell in by_file[file])
        shared[file], alone[file] = [], []
        for request in requests[file]:
            (shared if any(plan.within(covered, request.start, request.stop)) else alone)[file].append(request)
        for start, stop in plan.joined((request.start, request.stop) for request in shared[file]):
            edges = [start, *(edge for pair in plan.within(covered, start, stop) for edge in pair), stop]
            gaps = [gap for gap in zip(edges[::2], edges[1::2], strict=True) if gap[0] < gap[1]]
            own += [Cell(by_file[file][0].turn, *part, file) for gap in gaps for part in plan.cut(*gap)]
    return sorted([*cells, *own], key=lambda cell: (cell.turn, cell.start)), shared, alone


def _noting_breaks(action: Callable[[], None]) -> Callable[[], str | None]:
    """A rank that finds damage closes the channel. The breaks that follow on other ranks must not hide that cause."""

    def run() -> str | None:
        try:
            action()
        except ChannelBroken as error:
            return str(error)
        return None

    return run


def _first_break(votes: Sequence[Vote[str | None]]) -> str | None:
    return next((f"On {name_ranks(ranks)}, {text}" for ranks, text in votes if text is not None), None)
