"""`Trigger`, which tells all ranks at the same step that a save is due.

Each call of `is_due` starts a *round*, in which the ranks' readings of their clocks and signals go up a tree and their
summary comes down again. A helper thread does that during the next training step, whose call reads the result.
gloo's own all-reduce would not do: it is a ring, whose time grows with the ranks.
"""

import datetime
import functools
import signal
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import NamedTuple, Self, SupportsIndex, final

import attrs
import numpy as np
import torch

from fmesh._binding.calls import Callers, team_of
from fmesh._core.cleanup import with_cleanup
from fmesh._core.errors import BindError
from fmesh._core.inputs import as_int
from fmesh._core.text import brief, name_ranks, some
from fmesh._core.threads import Helper, Task
from fmesh._job.channel import Channel, ChannelBroken, Neighbours, neighbours_of
from fmesh._job.messages import message
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._training.signals import SignalCounter, as_signals

_LEAVING = -1
"""What a rank sends in the place of a step when it closes its Trigger."""
_MAX_STEP = 1 << 63


@message
@attrs.frozen
class TriggerRules:
    steps: int | None
    seconds: float | None
    signals: Sequence[int]

    def __str__(self) -> str:
        time = None if self.seconds is None else datetime.timedelta(seconds=self.seconds)
        return f"steps={self.steps}, time={time}, signals={list(self.signals)}"


def _as_rules(steps: object, time: object, signals: object) -> TriggerRules:
    every = None if steps is None else as_int(steps, "steps")
    if not isinstance(time, datetime.timedelta | None):
        raise TypeError(f"time must be a timedelta, such as timedelta(minutes=30), but got {brief(time)}.")
    rules = TriggerRules(every, None if time is None else time.total_seconds(), as_signals(signals))
    if any(each is not None and each <= 0 for each in (rules.steps, rules.seconds)):
        raise ValueError(f"a Trigger's steps and time must be positive, but got {rules}.")
    if rules == TriggerRules(None, None, []):
        raise ValueError("a Trigger needs steps, time or signals, or it would never be due.")
    return rules


def _check_same_rules(votes: Sequence[Vote[TriggerRules]]) -> None:
    if len(votes) > 1:
        found = some([f"{name_ranks(ranks)} passed {rules}" for ranks, rules in votes], 4, "; ")
        odd = [rank for ranks, _ in votes[1:] for rank in ranks]
        raise BindError(f"all ranks must make the same Trigger, but {found}.", ranks=odd)


class Reading(NamedTuple):
    """What one rank sends in a round. The summary has the maximum of each field over the ranks."""

    is_time: int
    is_signalled: int
    step: int
    negated_step: int


class _Rounds:
    """One rank's part in the rounds. They run one after another, on one helper thread."""

    def __init__(self, channel: Channel, neighbours: Neighbours) -> None:
        self.channel, (self._parents, self._children) = channel, neighbours
        self._rows = np.zeros((2 + len(self._children), len(Reading._fields)), np.int64)
        self._summary, self._own, *self._from_children = torch.from_numpy(self._rows).unbind()
        self._helper = Helper("fmesh-trigger")

    def start(self, reading: Reading) -> Task[Reading]:
        return self._helper.start(functools.partial(self._summarise, reading))

    def _summarise(self, reading: Reading) -> Reading:
        channel, rows = self.channel, self._rows
        rows[1] = reading
        for posted in list(map(channel.receive, self._from_children, self._children)):
            channel.wait(posted)
        rows[:2] = rows[1:].max(axis=0)
        for parent in self._parents:
            for posted in (channel.send(self._own, parent), channel.receive(self._summary, parent)):
                channel.wait(posted)
        for posted in [channel.send(self._summary, child) for child in self._children]:
            channel.wait(posted)
        return Reading(*rows[0].tolist())

    def close(self) -> None:
        self.channel.close()
        self._helper.stop()
        self._helper.join()


@final
class Trigger:
    """Says at which steps to save, alike on all ranks, whichever rank's clock or signal is the cause.

    Collective: all ranks make it with the same arguments, call `is_due` once in each step, and close it. Use it in a
    `with` statement, inside that of the Backend. It never waits for the device, and uses the store only at its ends.

    Args:
        backend: or a BoundMesh, whose ranks then agree alone.
        steps: it is due at each multiple of this.
        time: it is due once this long has passed since it was made, or was last due.
        signals: it is due, and `stopping`, once any rank has got one of these. Until the Trigger is closed they do
            nothing else, and they do not end the workers that a DataLoader forks meanwhile.
    """

    def __init__(
        self,
        backend: Callers,
        *,
        steps: SupportsIndex | None = None,
        time: datetime.timedelta | None = None,
        signals: Iterable[signal.Signals | int] = (),
    ) -> None:
        self._team, self._counter = team_of(backend, may_be_none=False), SignalCounter()
        self._rounds: _Rounds | None = None
        self._pending: Task[Reading] | Reading | None = None
        self._signals_sent = 0
        self._stopping = self._is_closed = False
        session = self._team.begin("Trigger", BindError)
        try:
            session.carry_out(lambda: self._open(session, functools.partial(_as_rules, steps, time, signals)))
        except BaseException:
            self._let_go()
            raise
        self._last_due = monotonic()

    def _open(self, session: Session, check: Callable[[], TriggerRules]) -> None:
        neighbours = neighbours_of(session.rank, session.ranks)

        def prepare() -> TriggerRules:
            self._rules = check()
            self._counter.install(self._rules.signals)
            if self._team.size > 1 and not session.peers.is_one_process:
                self._rounds = _Rounds(self._team.new_channel(session), neighbours)
            return self._rules

        def connect(channel: Channel) -> None:
            try:
                channel.run(lambda: channel.connect([*neighbours.parents, *neighbours.children]))
            except ChannelBroken as error:
                raise BindError(f"{error} A Trigger talks over gloo, so check GLOO_SOCKET_IFNAME.") from error

        session.step(prepare, _check_same_rules)
        if self._rounds is not None:
            session.run(functools.partial(connect, self._rounds.channel))

    @property
    def stopping(self) -> bool:
        """Whether a signal has made it due. Local, and the same on all ranks."""
        return self._stopping

    def is_due(self, step: SupportsIndex) -> bool:
        """Whether to save at this step. A clock or a signal makes it due at the second call after, at the latest.

        Collective, but it waits only until the other ranks have made their previous call.

        Raises:
            BindError: one call late, if the ranks passed different steps, or if one has died or left its loop.
        """
        if self._is_closed:
            raise BindError("this Trigger is closed. Call is_due inside its `with` statement.")
        if not 0 <= (number := as_int(step, "the step")) < _MAX_STEP:
            raise ValueError(f"a step must be from 0 to 2**63 - 1, but got {brief(number)}.")
        rules, summary, now = self._rules, self._finish_round(), monotonic()
        is_due = bool(summary.is_time or summary.is_signalled or (rules.steps and not number % rules.steps))
        if is_due:
            self._last_due = now
        self._start_round(number, is_time=rules.seconds is not None and now - self._last_due >= rules.seconds)
        return is_due

    def _start_round(self, step: int, *, is_time: bool) -> None:
        sent, self._signals_sent = self._signals_sent, self._counter.count
        reading = Reading(is_time, self._signals_sent > sent, step, -step)
        self._pending = reading if self._rounds is None else self._rounds.start(reading)

    def _finish_round(self) -> Reading:
        pending, self._pending = self._pending or Reading(0, 0, 0, 0), None
        try:
            summary = pending if isinstance(pending, Reading) else pending.result()
        except BaseException as error:
            self._let_go()
            if not isinstance(error, ChannelBroken):
                raise
            raise BindError(
                f"every rank must call is_due in each step, but {error} Look there first for a crash or a skipped "
                "call, or raise Backend(timeout=...).",
                ranks=error.ranks,
            ) from error
        if (lowest := -summary.negated_step) != summary.step:
            self._let_go()
            other = "closed its Trigger" if lowest == _LEAVING else f"passed {lowest}"
            raise BindError(
                f"all ranks must call is_due with the same steps, but one passed {summary.step} where another {other}."
            )
        self._stopping |= bool(summary.is_signalled)
        return summary

    def close(self) -> None:
        """Waits for the background saves, which a signal must not cut short, and puts the handlers back. Collective.

        A signal that came too late for `is_due` still sets `stopping`. Closing twice is harmless.
        """

        def finish() -> None:
            self._finish_round()
            if self._rules.signals:
                self._team.queue.drain()
                self._team.local_lane().queue.drain()
            self._start_round(_LEAVING, is_time=False)
            self._finish_round()
            self._meet()

        if not self._is_closed:
            with_cleanup(finish, self._let_go)

    def _meet(self) -> None:
        """Waits until all ranks have the last summary, since gloo drops what is on its way when a group closes."""
        session = self._team.begin("Trigger.close", BindError)
        session.carry_out(lambda: session.run(lambda: None))

    def _let_go(self) -> None:
        self._is_closed = True
        self._counter.put_back()
        if self._rounds is not None:
            self._rounds.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self._let_go()
