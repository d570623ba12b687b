"""The sender's side of a transfer: it offers the union of its ranks' trees, and then serves what is asked for."""

import functools
import time
from collections.abc import Sequence

from fmesh._job.session import Session
from fmesh._job.timing import Stopwatch, milliseconds_since
from fmesh._job.verdicts import Vote
from fmesh._link.talk import Asked, Received, Receiving, Requested, Serving, Talk, TreeOffer, UnionText, known_to_all
from fmesh._outline.nodes import ArrayNode
from fmesh._transfer.live_outline import LiveOutline
from fmesh._transfer.supplier import RanksSupplier


def send(talk: Talk, session: Session, ranks: RanksSupplier, location: str) -> None:
    stopwatch, size, times = Stopwatch(), 0, list[tuple[Sequence[int], int]]()
    ranks.open(session)
    outline, shards = ranks.outline(), ranks.outline().shards()
    has_offered = False

    def take_request(votes: Sequence[Vote[Sequence[str]]]) -> tuple[str, Asked | None] | None:
        """Runs on the leader. Returns the plan's name, with the asks if it is new, or None at the end."""
        nonlocal has_offered
        if not has_offered:
            has_offered = True
            _offer(talk, outline)
        known = known_to_all([tokens for _, tokens in votes])
        if not isinstance(request := talk.swap(Serving(known), Requested, Received), Requested):
            talk.conclude()
            return None
        return request.plan, None if request.is_known and request.plan in known else talk.swap(None, list)

    def move(token: str) -> tuple[int, int]:
        start = time.monotonic()
        talk.move(token, shards, (), (), is_sender=True)
        return sum(each.schedule.bytes_sent for _, each in talk.plans.get(token).waves), milliseconds_since(start)

    while (request := session.step(talk.plans.tokens, take_request)) is not None:
        token, asked = request
        if asked is not None:
            talk.make_plan(session, token, outline, asked, is_sender=True)
        talk.is_moving, reports = True, list[Vote[tuple[int, int]]]()
        stopwatch.lap("plan")
        session.step(functools.partial(move, token), reports.extend)
        stopwatch.lap("move")
        size += sum(len(senders) * sent for senders, (sent, _) in reports)
        times += [(senders, milliseconds) for senders, (_, milliseconds) in reports]
    if times:
        stopwatch.log("send", location, size, times)


def _offer(talk: Talk, outline: LiveOutline) -> None:
    union = outline.union
    answer = talk.swap(TreeOffer(union.token, outline.plain_values, outline.gathered), Receiving)
    if union.token not in answer.known_unions:
        arrays = (path for path, node in union.nodes.items() if type(node) is ArrayNode)
        may_differ = [ascii(path) for path in arrays if not outline.policy.must_agree(path)]
        talk.swap(UnionText(union.document, may_differ), type(None))
