"""The step in which the ranks meet before a save, and settle which earlier background failures it is to raise.

One rank's program may have looked at a future while the others have not, so no rank can decide that alone.
"""

from collections.abc import Sequence
from typing import Any

from fmesh._checkpoint.saving.messages import Arrived, Settled
from fmesh._core.errors import CheckpointError
from fmesh._core.text import some
from fmesh._job.background import BackgroundQueue, FailedWork
from fmesh._job.failures import Failure
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote


def meet(session: Session, queue: BackgroundQueue, failures: Sequence[FailedWork]) -> Sequence[Failure]:
    """Collective. Gives the failures that nobody has seen, which the caller must now raise."""
    settled = session.step(lambda: Arrived(failures), _settle)
    queue.settle(settled.calls)
    return settled.unseen


def _settle(votes: Sequence[Vote[Arrived]]) -> Settled:
    check_one_kind(votes)
    known = [each for _, arrived in votes for each in arrived.failures]
    seen = {each.call for each in known if each.is_seen}
    failures = {each.call: each.failure for each in reversed(known)}
    return Settled(sorted(failures), [failures[call] for call in sorted(failures.keys() - seen)])


def check_one_kind(votes: Sequence[Vote[Any]]) -> None:
    if odd := [rank for ranks, sent in votes if type(sent) is not type(votes[0].message) for rank in ranks]:
        raise CheckpointError("all ranks must make the same call, but some called save and some save_async.", ranks=odd)


def earlier_error(unseen: Sequence[Failure], outcome: str) -> CheckpointError:
    """`outcome` says what became of the save that raises it."""
    which = "an earlier save_async" if len(unseen) == 1 else f"{len(unseen)} earlier calls of save_async"
    text = f"{which} failed, and nobody had looked. {outcome} The failure: {some([f.text for f in unseen], 3, ' ')}"
    found = unseen[0].as_error(CheckpointError)
    return CheckpointError(text, path=found.path, ranks=found.ranks)
