"""`Link`: joining, the two calls, and what becomes of a link after a failure."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Self, final

from torch.distributed import Store

from fmesh._binding.backend import Backend
from fmesh._binding.calls import Callers, Team, close_with, team_of
from fmesh._binding.options import check_timeout
from fmesh._core import threads
from fmesh._core.cleanup import with_cleanup
from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, name_ranks, some
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._link import sending
from fmesh._link.door import Card, Door, Pair
from fmesh._link.supplier import LinkSupplier
from fmesh._link.talk import Received, Serving, Side, Talk
from fmesh._link.wire import Wire
from fmesh._plan.plan import as_options
from fmesh._restore.driver import Driver
from fmesh._torch import cuda
from fmesh._transfer.supplier import RanksSupplier
from fmesh._tree.selection import Skips
from fmesh._tree.traversal import Path
from fmesh._union.copies import OnMismatch

_LONGEST = timedelta(days=10)
"""Longer timeouts overflow the milliseconds in which torch's store waits."""
_LANE_SLACK = timedelta(seconds=15)
"""A job's ranks wait for each other for twice the link's timeout and this, as some may wait for the other job."""

_open: set["Link"] = set()
os.register_at_fork(after_in_child=_open.clear)


def _checked(store: object, name: object, timeout: timedelta | None) -> tuple[str, float | None]:
    if not isinstance(store, Store):
        raise TypeError(f"a link needs a torch Store that both jobs reach, such as a TCPStore, but got {brief(store)}.")
    if not isinstance(name, str):
        raise TypeError(f"a link's name must be a str, such as 'engine-3', but got {brief(name)}.")
    check_timeout(timeout)
    return name, None if timeout is None else timeout.total_seconds()


def _check_same(votes: Sequence[Vote[tuple[str, float | None]]]) -> None:
    if len(votes) > 1:
        found = some(
            [f"{name_ranks(ranks)} passed {name!r} and {seconds}" for ranks, (name, seconds) in votes], 4, "; "
        )
        odd = [rank for ranks, _ in votes[1:] for rank in ranks]
        raise CheckpointError(f"all ranks of a job must pass one name and timeout to Link, but {found}.", ranks=odd)


@final
class Link:
    """Joins this job to one other that was launched apart, so that either can send the other a tree. A context manager.

    Collective over the ranks of `backend`, as are `send` and `receive_into`. It waits until the other job has made a
    Link with the same store and name. A link fails alone: the Backend and its other links go on, and the name is free.
    To train while it waits, make it on another thread, on every rank.

    Args:
        store: a torch Store that the ranks of both jobs reach. Whoever reaches it can join.
        backend: or a BoundMesh, whose ranks then take part alone.
        timeout: the longest wait for the other job, to join and in each call. By default the Backend's, and at
            most ten days.
    """

    def __init__(self, store: Store, name: str, backend: Callers, *, timeout: timedelta | None = None) -> None:
        team = team_of(backend, may_be_none=False)
        self._backend = backend if isinstance(backend, Backend) else backend.backend
        self._name, self._talk = name, list[Talk]()
        self._half_sent: set[Path] = set()
        """The sender's keys in the calls that failed halfway. They are the same on all ranks."""
        self._half_filled: set[Path] = set()
        """This rank's tensors in those calls. A later call may be sent them, and yet leave them out."""
        self._ends = contextlib.ExitStack()
        if threading.current_thread() is threading.main_thread():
            session = team.begin("Link")
            session.carry_out(lambda: session.step(lambda: _checked(store, name, timeout), _check_same))
        else:  # This thread has no fixed place among the Backend's calls, so its ranks meet by the name alone.
            _checked(store, name, timeout)
        timeout = min(timeout or team.timeout or _LONGEST, _LONGEST)
        lane = team.new_lane(name, 2 * timeout + _LANE_SLACK)
        try:
            self._ends.callback(lane.close_lane)
            joining = lane.begin("Link")
            self._talk.append(joining.carry_out(lambda: self._join(lane, joining, store, timeout)))
        except BaseException:
            self.close()
            raise
        _open.add(self)
        close_with(self._backend, self)

    def _join(self, lane: Team, session: Session, store: Store, timeout: timedelta) -> Talk:
        gpus, wires = list[str](), list[Wire]()

        def own_gpu() -> str | None:
            if session.peers.is_one_process and len(session.ranks) > 1:
                raise CheckpointError("a link needs every rank's shards, but the fake backend runs only one rank.")
            return cuda.gpu_identity(lane.device) if lane.device.type == "cuda" else None

        def find_other_job(votes: Sequence[Vote[str | None]]) -> tuple[Pair, bool]:
            gpus.extend(gpu for ranks, gpu in votes for _ in ranks if gpu is not None)
            door = Door(store, self._name, lane.size, timeout)
            self._ends.callback(door.leave)
            pair = door.join()
            return pair, pair.first == door.own

        cards, is_first = session.step(own_gpu, find_other_job)
        pair = Pair(*(Card(*card) for card in cards))

        def make_wire() -> None:
            place = session.ranks.position(session.rank) or 0
            wires.append(Wire(store, self._name, pair, is_first, place, timeout))
            self._ends.callback(wires[0].close)

        def greet(votes: object) -> tuple[Side, bool]:
            wires[0].connect([0])
            other: Side = wires[0].swap(Side(session.ranks, session.world_size, gpus))
            # NCCL needs a GPU for each rank, which jobs that share their GPUs lack.
            return other, len({*gpus, *other.gpus}) == pair.first.size + pair.second.size

        other, uses_nccl = session.step(make_wire, greet)
        if uses_nccl:
            session.run(lambda: wires[0].use_nccl(lane.device))
        return Talk(lane, wires[0], other, is_first)

    @property
    def is_open(self) -> bool:
        """False once it is closed, or has lost the other job. Local, and the same on all ranks."""
        return bool(self._talk)

    @property
    def is_half_updated(self) -> bool:
        """Whether a `receive_into` has failed after it began to write, and those keys have not come since. Local."""
        return bool(self._half_sent or self._half_filled)

    def send(self, tree: object, *, on_mismatch: OnMismatch = "error") -> None:
        """Gives `tree` to the other job's `receive_into`, and returns once that has loaded it.

        Each of its ranks gets only what it wants. A repeated call reuses its plan.

        Args:
            tree: what this rank has, as for `reshard_into`, or `{}` for nothing. It may be deferred.
            on_mismatch: as for `save`.

        Raises:
            CheckpointError: on every rank of both jobs, if anything fails on any. `is_open` says if the link goes on.
        """

        def run(talk: Talk) -> None:
            ranks = talk.team.before("send", lambda: RanksSupplier(self._backend, "send", tree, on_mismatch))
            session = talk.team.begin("send")
            session.carry_out(lambda: sending.send(talk, session, ranks, self._location))

        self._transfer(run)

    def receive_into(self, target: object, *, skip: Skips = (), partial: bool = False, cast: bool = False) -> None:
        """Fills `target` in place with what the other job sends, as `reshard_into` would with the same arguments.

        Raises:
            CheckpointError: on every rank. Keys, shapes and dtypes are checked before anything changes, and a misfit is
                the sender's error too. After any other, look at `is_half_updated`.
        """

        def run(talk: Talk) -> None:
            options = talk.team.before("receive_into", lambda: as_options(skip, partial, cast, donate=True))
            driver = Driver(talk.team, "receive_into", supplier := LinkSupplier(talk, self._location), options)
            try:
                driver.fill_target(target)
            except BaseException as error:
                if driver.has_begun_to_fill:
                    self._half_sent.update(supplier.outline().union.nodes)
                    self._half_filled.update(each.path for each in driver.wanted)
                    error.add_note("The target is half updated, so do not use it before another receive_into.")
                raise
            if self.is_half_updated:
                self._half_sent.difference_update(supplier.outline().union.nodes)
                self._half_filled.difference_update(each.path for each in driver.wanted)
            driver.log("receive", self._location)
            if talk.team.peers.rank == talk.team.peers.ranks[0]:
                # All has arrived, so the loss of the sender is an error only of the next call.
                with contextlib.suppress(CheckpointError):
                    talk.swap(Received(), Serving)
                    talk.conclude()

        self._transfer(run)

    @property
    def _location(self) -> str:
        return f"the link {self._name!r}"

    def _transfer(self, run: Callable[[Talk], None]) -> None:
        if not self._talk:
            raise CheckpointError(f"{self._location} is closed, or has lost the other job. Make a new Link.")
        (talk := self._talk[0]).begin()
        try:
            run(talk)
        except BaseException as error:
            lives = False
            try:
                lives = isinstance(error, Exception) and talk.refuse(error)
            finally:
                if not lives:
                    self.close()
            raise

    def close(self) -> None:
        """Frees the name and the connections. The other job's next call fails. Local, and harmless to repeat."""
        self._talk.clear()
        _open.discard(self)
        with_cleanup(self._ends.close, self._ends.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


@threads.before_exit
def _close_all() -> None:
    for link in list(_open):
        link.close()
