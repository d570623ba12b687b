"""Rank 0's side of learning what the ranks have. Nothing here acts.

Where all have one tree, that takes one step, and for pipeline stages two. Where ranks also have keys of their own,
every outline differs. Rank 0 then reads one of each family, and the others split off the keys that it has not seen.
"""

from collections.abc import Sequence

from fmesh._checkpoint.formats.native import document
from fmesh._checkpoint.saving.messages import OfferedOutline, Proposal, SendOutlines, SplitOff
from fmesh._checkpoint.saving.proposing import key_hashes
from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_ranks, some
from fmesh._job.verdicts import Vote
from fmesh._state.outline import Node, leaf_nodes
from fmesh._state.union import Offer

FEW_OUTLINES = 16
"""Up to so many are read whole."""


class OutlineInbox:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._outlines: dict[str, tuple[Node, frozenset[Node]]] = {}
        self._has_split = False

    def take(self, votes: Sequence[Vote[Proposal]]) -> SendOutlines | SplitOff | dict[str, Offer]:
        """What to ask for next, or once nothing is lacking the offers by digest, ordered by lowest rank."""
        _check_options(votes)
        ranks: dict[str, list[Sequence[int]]] = {}
        for senders, proposal in votes:
            for digest, outline in proposal.outlines.items():
                if digest not in self._outlines:
                    self._outlines[digest] = self._decode(outline)
            for digest in proposal.digests:
                ranks.setdefault(digest, []).append(senders)
        lacking = sorted({lists[0][0] for digest, lists in ranks.items() if digest not in self._outlines})
        if not lacking:
            return {digest: self._offer(digest, lists) for digest, lists in ranks.items()}
        return SendOutlines(lacking) if self._has_split or len(lacking) <= FEW_OUTLINES else self._toward_split(votes)

    def _decode(self, outline: OfferedOutline) -> tuple[Node, frozenset[Node]]:
        root = document.decode(outline.document, self._world_size)
        leaves = leaf_nodes(root) if outline.outside else []
        return root, frozenset(leaves[index] for index in outline.outside)

    def _offer(self, digest: str, lists: list[Sequence[int]]) -> Offer:
        return Offer(sorted([rank for ranks in lists for rank in ranks]), *self._outlines[digest])

    def _toward_split(self, votes: Sequence[Vote[Proposal]]) -> SendOutlines | SplitOff:
        firsts: dict[str, Vote[Proposal]] = {}
        for vote in votes:
            firsts.setdefault(vote.message.family, vote)
        if unread := [ranks[0] for ranks, proposal in firsts.values() if proposal.digests[0] not in self._outlines]:
            return SendOutlines(unread)
        self._has_split = True
        return SplitOff(sorted({key for root, _ in self._outlines.values() for key in key_hashes(root)}))


def _check_options(votes: Sequence[Vote[Proposal]]) -> None:
    if odd := [rank for ranks, sent in votes if sent.options != votes[0].message.options for rank in ranks]:
        by_text: dict[str, list[int]] = {}
        for ranks, sent in votes:
            by_text.setdefault(str(sent.options), []).extend(ranks)
        found = some([f"{name_ranks(ranks)} passed {text}" for text, ranks in by_text.items()], 4, "; ")
        what = "overwrite" if votes[0].message.options.step is None else "step, rewind"
        raise CheckpointError(f"all ranks must pass the same {what} and on_mismatch, but {found}.", ranks=odd)
