"""Which of an array's holders write it. Rank 0 and each holder work it out alike.

In each copy of a mesh, one replica *answers* for an array, and in one of the copies it writes. A rank can tell by
itself whether it answers, so `save_async` copies no more than it needs.
"""

import functools
import zlib
from typing import Any

from fmesh._core.text import dotted
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import rank_in_copy
from fmesh._mesh.rank_order import RankOrder
from fmesh._outline.nodes import ArrayForm
from fmesh._sharding.holders import same_replica
from fmesh._tree.traversal import Path

LARGE = 1 << 20
"""Arrays of so many bytes are spread over their holders. Smaller ones stay together, so readers open few files."""


def _draw(path: Path) -> int:
    return zlib.crc32(ascii(dotted(path)).encode())


def is_spread(form: ArrayForm, *, must_agree: bool) -> bool:
    """Where holders may differ, the lowest rank's array is the one to keep."""
    return must_agree and form.nbytes >= LARGE


def choose_holder(holders: RankOrder, form: ArrayForm, path: Path, *, must_agree: bool) -> int:
    """The holder in whose copy the array is written."""
    if not is_spread(form, must_agree=must_agree):
        return holders.lowest
    return holders[_draw(path) % len(holders)]


def answering_rank(mesh: Mesh[Any], peer: int, form: ArrayForm, path: Path, *, must_agree: bool) -> int:
    """A rank of the replica that answers in the copy of `peer`."""
    if not is_spread(form, must_agree=must_agree):
        return _lowest_in_copy(mesh, peer)
    return rank_in_copy(mesh, peer, (_draw(path) >> 8) % mesh.size)


@functools.lru_cache(maxsize=256)
def _lowest_in_copy(mesh: Mesh[Any], peer: int) -> int:
    return min(mesh.ranks(peer))


def answers_for_array(rank: int, form: ArrayForm, path: Path, *, must_agree: bool) -> bool:
    """Whether a rank that holds the array is in the replica that answers for it."""
    if form.sharding is None:
        return True
    return same_replica(
        form.sharding, answering_rank(form.sharding.mesh, rank, form, path, must_agree=must_agree), rank
    )


def writing_rank(holder: int, form: ArrayForm, path: Path, *, must_agree: bool) -> int:
    """The writer to record, given the holder that `choose_holder` picked and its form."""
    if form.sharding is None or not is_spread(form, must_agree=must_agree):
        return holder
    return answering_rank(form.sharding.mesh, holder, form, path, must_agree=must_agree)
