"""The leader's plans of the last few saves, since a run saves the same tree again and again.

Every rank still scans its tree in each call, and sends a digest of the outline. A plan is used again only if those
digests, the ranks that sent them, the world size and `on_mismatch` are the ones that it was made from. It holds no
tensor and no plain value.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from fmesh._mesh.rank_order import RankOrder
from fmesh._save.duties import SavePlan
from fmesh._union.copies import MismatchPolicy
from fmesh._union.union import Offer

_KEPT = 2


class _Remembered(NamedTuple):
    world_size: int
    offers: Mapping[str, Offer]
    plan: SavePlan


_recent: dict[Hashable, _Remembered] = {}
"""The newest is last. Several threads may use it, each by single operations."""


def known_offers(world_size: int) -> dict[str, Offer]:
    """Returns the outlines that need not be sent again, by digest. Their `ranks` are those of an earlier save."""
    found = [each.offers for each in list(_recent.values()) if each.world_size == world_size]
    return {key: offer for offers in found for key, offer in offers.items()}


def plan_for(offers: Mapping[str, Offer], world_size: int, savers: RankOrder, policy: MismatchPolicy) -> SavePlan:
    key = world_size, savers, str(policy), *[(digest, *offer.ranks) for digest, offer in offers.items()]
    found = _recent.pop(key, None) or _Remembered(world_size, offers, SavePlan(offers, savers, policy))
    _recent[key] = found
    for stale in list(_recent)[:-_KEPT]:
        _recent.pop(stale, None)
    return found.plan
