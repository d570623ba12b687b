"""Starts a save, on the caller's thread or in the background.

A background save writes a *snapshot*, which is a copy of the tree in host memory, so that training can go on. If it
fails and nobody looks at its future, a later save raises the failure on every rank.
"""

import concurrent.futures
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import attrs
import torch

from fmesh._binding.calls import Team
from fmesh._core.cleanup import forget_locals
from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._core.text import sentence, some
from fmesh._job import background
from fmesh._job.background import BackgroundQueue, FailedWork
from fmesh._job.failures import Failure
from fmesh._job.messages import message
from fmesh._job.session import Session
from fmesh._job.timing import Stopwatch
from fmesh._job.verdicts import Vote
from fmesh._objects.capture import states_or_error
from fmesh._outline.nodes import ArrayNode
from fmesh._outline.scan import ArrayLeaf, Leaf, PerRankLeaf, Scan, States, scan_tree
from fmesh._save.driver import RankSave, SaveRequest, check_one_kind, run_save
from fmesh._tensors.memory import Data, host_copy
from fmesh._tensors.staging import KEPT_SETS
from fmesh._tensors.subclasses import Parts, plain_tensors
from fmesh._union import writers
from fmesh._union.copies import MismatchPolicy, fingerprints_of, has_copies

_USERS_FRAME = 3
"""The `stacklevel` of the code that called `save_async`."""
_LEFT_OUT = b""
"""What a snapshot has in the place of an array that another rank writes."""


@message
@attrs.frozen
class Arrived:
    """What each rank sends before a save begins: the background saves that it knows to have failed."""

    failures: Sequence[FailedWork]


@message
@attrs.frozen
class Settled:
    """The leader's answer: the failed background saves that every rank may now forget."""

    calls: Sequence[int]
    unseen: Sequence[Failure]
    """The failures among them that no rank's program has looked at."""


def _meet(session: Session, queue: BackgroundQueue, failures: Sequence[FailedWork]) -> Sequence[Failure]:
    """Takes one collective step, and returns the earlier failures that nobody has seen. The caller must raise them."""
    settled = session.step(lambda: Arrived(failures), _settle)
    queue.settle(settled.calls)
    return settled.unseen


def _settle(votes: Sequence[Vote[Arrived]]) -> Settled:
    check_one_kind(votes)
    known = [each for _, arrived in votes for each in arrived.failures]
    seen = {each.call for each in known if each.is_seen}
    failures = {each.call: each.failure for each in reversed(known)}
    return Settled(sorted(failures), [failures[call] for call in sorted(failures.keys() - seen)])


def _earlier_error(unseen: Sequence[Failure], outcome: str) -> CheckpointError:
    """Returns the error for failures that nobody has seen. `outcome` says what became of the save that raises it."""
    which = "an earlier save_async" if len(unseen) == 1 else f"{len(unseen)} earlier calls of save_async"
    text = f"{which} failed, and nobody had looked. {outcome} The failure: {some([f.text for f in unseen], 3, ' ')}"
    found = unseen[0].as_error(CheckpointError)
    return CheckpointError(text, path=found.path, ranks=found.ranks)


def _scanned(
    team: Team,
    session: Session,
    check: Callable[[], SaveRequest],
    tree: object,
    states: Callable[[Session], States],
    stopwatch: Stopwatch,
) -> RankSave:
    request = check()
    session.set_location(request.storage.location)
    if session.peers.is_one_process and session.world_size > 1:
        raise CheckpointError("save needs every rank's shards, but the fake backend runs only one rank.")
    scan = without_collector(scan_tree, tree, session.rank, session.world_size, session.ranks, states(session))
    stopwatch.lap("scan")
    return RankSave(request, scan, team.job_id, stopwatch, team.device)


def save_now(team: Team, tree: object, check: Callable[[], SaveRequest]) -> None:
    """Saves on this thread. `check` checks the user's arguments, and is called where all ranks hear of a failure."""
    stopwatch, unseen = Stopwatch(), list[Failure]()
    states = team.before("save", lambda: states_or_error(tree))
    session = team.begin("save")

    def steps() -> None:
        team.wait_for_background(session)
        try:
            save = _scanned(team, session, check, tree, states, stopwatch)
        except Exception as error:
            session.fail(error)
        background.wait_for(save.request.storage.location)
        if failures := team.queue.failures():  # Every background save has ended, so all ranks know the same.
            unseen.extend(_meet(session, team.queue, failures))
        run_save(session, save)

    try:
        session.carry_out(steps)
    except BaseException as error:
        if unseen:
            error.add_note(sentence(str(_earlier_error(unseen, "This save has failed too."))))
        raise
    if unseen:
        raise _earlier_error(unseen, "This save has succeeded all the same.")


def save_later(
    team: Team, tree: object, check: Callable[[], SaveRequest], *, series: str | None = None
) -> concurrent.futures.Future[None]:
    """Starts a save in the background. `series` is the location of the Series that it belongs to, if any."""
    stopwatch = Stopwatch()
    try:
        states = team.before("save", lambda: states_or_error(tree))
        session, waiting = team.begin("save"), team.queue.unfinished
        future, unseen = session.within(
            lambda: _start(team, session, lambda: _scanned(team, session, check, tree, states, stopwatch), series)
        )
    except BaseException as error:
        team.queue.note_failure(series, error)
        raise
    if unseen:
        raise _earlier_error(unseen, "This save was started all the same.")
    if waiting >= KEPT_SETS:
        warnings.warn(
            f"{waiting} earlier calls of save_async have not finished, and each holds a copy of its tree in host "
            "memory. Save less often, or wait for the last future first.",
            stacklevel=_USERS_FRAME,
        )
    return future


def _start(
    team: Team, session: Session, scan: Callable[[], RankSave], series: str | None
) -> tuple[concurrent.futures.Future[None], Sequence[Failure]]:
    """Takes the snapshot and queues the save. Returns its future, and the earlier failures that must be raised."""
    save: Snapshot | _Refused
    try:
        save = without_collector(Snapshot, team, session, scan())
    except Exception as error:
        save = _Refused(session, error)
    locations, run = save.locations + ([] if series is None else [series]), save.run
    failures, unseen = team.queue.failures(series), list[Failure]()
    try:
        # A series' path has the step in it. Other saves wait for all ranks, so that none runs training steps ahead.
        if failures or series is None:
            unseen += _meet(session, team.queue, failures)
    except BaseException as error:
        save.release()
        if not isinstance(error, Exception):
            raise
        session.withdraw(error)
        run, unseen = functools.partial(_raise, error), list(map(Failure.of, team.queue.take_unseen()))
    session.move_to_background()
    return team.queue.start(locations, run, session.number), unseen


def _raise(error: Exception) -> NoReturn:
    raise error


class _Refused:
    """A save that this rank cannot make. The others hear why in their next step."""

    def __init__(self, session: Session, error: Exception) -> None:
        self._session, self._error, self.locations = session, error, list[str]()

    def run(self) -> None:
        self._session.carry_out(functools.partial(self._session.fail, self._error))

    def release(self) -> None:
        """Does nothing, since no buffers were taken."""


class Snapshot:
    """A save whose tree has been copied into the team's host buffers, which it keeps until `release`.

    The arrays that other ranks write are not copied. Those that must be compared are fingerprinted instead.
    """

    def __init__(self, team: Team, session: Session, save: RankSave) -> None:
        scan, policy = save.scan, save.request.policy
        arrays = list(_needed_arrays(scan, session.rank, policy))
        # The CPU can fingerprint a copy in the background. A GPU would have to fetch it back, beside training.
        later = {node for _, nodes in arrays for node in nodes} if team.device.type == "cpu" else set()
        now = [leaf for leaf in _maybe_compared(scan, team.size, policy) if leaf.node not in later]
        found = fingerprints_of([leaf.data for leaf in now], team.device)
        fingerprints = dict(zip([leaf.node for leaf in now], found, strict=True))
        tensors = [each for data, _ in arrays if isinstance(data, torch.Tensor | Parts) for each in plain_tensors(data)]
        self._session, self.locations = session, [save.request.storage.location]
        self._pool = team.buffers
        self._buffers = self._pool.lend(tensors)
        try:
            copied = iter(self._buffers.copy(tensors))
            copies: dict[ArrayNode, Data | Parts] = {}
            for data, nodes in arrays:
                copies |= dict.fromkeys(nodes, _copy_of(data, copied))
            self._save = attrs.evolve(
                save, scan=_with_copies(scan, copies), is_snapshot=True, fingerprints=fingerprints
            )
        except BaseException:
            self._pool.take_back(self._buffers)
            raise
        save.stopwatch.lap("copy")

    def run(self) -> None:
        try:
            self._session.carry_out(lambda: run_save(self._session, self._save))
        except BaseException as error:
            forget_locals(error)
            raise
        finally:
            self.release()

    def release(self) -> None:
        """Gives the buffers back and drops the copy, since a failed save's traceback would keep its memory."""
        self._pool.take_back(self._buffers)
        del self._save, self._buffers


def _may_write(leaf: ArrayLeaf, rank: int, policy: MismatchPolicy) -> bool:
    must_agree = policy.must_agree(leaf.path)
    return not leaf.is_outside and writers.answers_for_array(rank, leaf.node.form, leaf.path, must_agree=must_agree)


def _needed_arrays(scan: Scan, rank: int, policy: MismatchPolicy) -> Iterator[tuple[Data | Parts, list[ArrayNode]]]:
    """Yields each array that must be copied, with the nodes that are tied to it.

    All arrays inside a PerRank are copied, because who writes them is known only later.
    """
    for part in (scan, *(leaf.inner for leaf in scan.leaves if isinstance(leaf, PerRankLeaf))):
        tied: dict[str, list[ArrayLeaf]] = {}
        for leaf in part.leaves:
            if isinstance(leaf, ArrayLeaf):
                tied.setdefault(leaf.node.name, []).append(leaf)
        for leaves in tied.values():
            if part is not scan or any(_may_write(leaf, rank, policy) for leaf in leaves):
                yield leaves[0].data, [leaf.node for leaf in leaves]


def _maybe_compared(scan: Scan, savers: int, policy: MismatchPolicy) -> Iterator[ArrayLeaf]:
    """Yields the arrays that other ranks may hold too. Only the leader's answer will tell whether they do."""
    is_shared = functools.cache(lambda form: has_copies(form.sharding, savers))
    for leaf in scan.leaves:
        if isinstance(leaf, ArrayLeaf):
            if not leaf.is_outside and is_shared(leaf.node.form) and policy.must_agree(leaf.path):
                yield leaf
        elif isinstance(leaf, PerRankLeaf) and (over := leaf.node.form.over) is not None and over.size < savers:
            yield from (
                each for each in leaf.inner.leaves if isinstance(each, ArrayLeaf) and policy.must_agree(each.path)
            )


def _with_copies(scan: Scan, copies: dict[ArrayNode, Data | Parts]) -> Scan:
    leaves: list[Leaf] = []
    for leaf in scan.leaves:
        if isinstance(leaf, PerRankLeaf):
            leaf = PerRankLeaf(leaf.path, leaf.node, _with_copies(leaf.inner, copies))
        elif isinstance(leaf, ArrayLeaf):
            leaf = ArrayLeaf(leaf.path, leaf.node, copies.get(leaf.node, _LEFT_OUT), leaf.is_outside)
        leaves.append(leaf)
    return Scan(scan.root, leaves)


def _copy_of(data: Data | Parts, copied: Iterator[torch.Tensor]) -> Data | Parts:
    if isinstance(data, Parts):
        return Parts(data.recipe, {name: next(copied) for name in data.tensors}, data.nbytes)
    return next(copied) if isinstance(data, torch.Tensor) else host_copy(data)
