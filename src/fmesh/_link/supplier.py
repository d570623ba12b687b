"""The supplier whose tree lies on the ranks of another job."""

from collections.abc import Sequence

import torch

from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError
from fmesh._formats.lazy.deferred import OpCall, all_within
from fmesh._job.failures import ranks_by
from fmesh._job.messages import digest
from fmesh._job.session import Session
from fmesh._job.verdicts import Vote
from fmesh._link.talk import Receiving, Requested, Serving, Talk, TreeOffer, UnionText, held_name, known_to_all
from fmesh._plan.plan import Wanted
from fmesh._restore.supplier import Delivery, Supplier
from fmesh._sharding.boxes import as_region, whole
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._transfer.fetch import Ask
from fmesh._transfer.live_outline import LiveUnion, UnitedOutline


class LinkSupplier(Supplier):
    phase = "move"

    def __init__(self, talk: Talk, location: str) -> None:
        self._talk, self.location = talk, location
        self._outlines: list[UnitedOutline] = []
        """The one outline, once it has come. A target on the meta device is planned twice from it."""

    def open(self, session: Session) -> None:
        if self._outlines:
            return
        talk = self._talk

        def take_offer(votes: Sequence[Vote[Sequence[str]]]) -> tuple[TreeOffer, UnionText | None]:
            known = known_to_all([tokens for _, tokens in votes])
            offer = talk.swap(Receiving(known), TreeOffer)
            return offer, None if offer.union in known else talk.swap(None, UnionText)

        offer, text = session.step(talk.unions.tokens, take_offer)
        try:
            self._outlines.append(without_collector(self._read, offer, text))
        except Exception as error:
            session.fail(error)

    def _read(self, offer: TreeOffer, text: UnionText | None) -> UnitedOutline:
        unions, (ranks, world_size) = self._talk.unions, (self._talk.other.ranks, self._talk.other.world_size)
        if text is not None:
            free = set(text.may_differ)
            union = LiveUnion(offer.union, text.document, ranks, world_size, lambda path: ascii(path) not in free)
            _check_operations(union)
            unions.add(offer.union, union)
        outline = UnitedOutline(unions.get(offer.union), offer.values, ranks)
        outline.take_inner(offer.inner, world_size)
        return outline

    def outline(self) -> UnitedOutline:
        return self._outlines[0]

    def prepare(self, wanted: Sequence[Wanted]) -> Delivery:
        return _FromOtherJob(self._talk, self.outline(), wanted)


def _check_operations(union: LiveUnion) -> None:
    """Another job chooses what this one computes, and an operation from outside ATen may do anything."""
    for each in all_within(union.expressions.values()):
        if isinstance(each, OpCall) and each.op.namespace != "aten":
            raise CheckpointError(
                f"a deferred tensor that crosses a link may use only torch's own operations on tensors, but one uses "
                f"{each.op}. Compute that on the sender."
            )


def _ask_for(outline: UnitedOutline, wanted: Wanted) -> Ask:
    node = wanted.array
    if node.name in outline.union.expressions:
        return Ask.of(wanted)
    region = wanted.region if node.form.is_tensor else as_region(whole((node.form.nbytes,)))
    return Ask(held_name(outline.number_of(node)), region, DTYPE_NAMES[wanted.cast_to or node.form.read_as])


class _FromOtherJob(Delivery):
    _token: str

    def __init__(self, talk: Talk, outline: UnitedOutline, wanted: Sequence[Wanted]) -> None:
        self._talk, self._outline = talk, outline
        self._places = [place for place, each in enumerate(wanted) if 0 not in each.shape]
        self._wanted = [wanted[place] for place in self._places]
        self._asks = [_ask_for(outline, each) for each in self._wanted]

    def agree(self, session: Session) -> None:
        talk = self._talk

        def request(votes: Sequence[Vote[tuple[str, Sequence[str]]]]) -> Requested:
            askers = ranks_by((ranks, asks) for ranks, (asks, _) in votes)
            token = digest(
                [talk.is_first, self._outline.identity, *[(asks, sorted(ranks)) for asks, ranks in askers.items()]]
            )
            is_known = all(token in known for _, (_, known) in votes)
            return Requested(token, token in talk.swap(Requested(token, is_known), Serving).known_plans and is_known)

        def pass_on(votes: Sequence[Vote[Sequence[Ask]]]) -> list[tuple[list[int], Sequence[Ask]]]:
            talk.swap(asked := [(list(ranks), asks) for ranks, asks in votes], type(None))
            return asked

        requested = session.step(lambda: (digest(self._asks), talk.plans.tokens()), request)
        self._token = requested.plan
        if not requested.is_known:
            asked = session.step(lambda: self._asks, pass_on)
            talk.make_plan(session, self._token, self._outline, asked, is_sender=False)
        talk.is_moving = True

    def fill(self, outs: Sequence[torch.Tensor]) -> int:
        outs = [outs[place] for place in self._places]
        return self._talk.move(self._token, {}, self._wanted, outs, is_sender=False)
