"""Refuses to fill a sharded tensor in place unless all the ranks in its copy of the mesh pass it.

Each rank reports one digest for each mesh. If those differ within a copy, one rank of each kind lists its paths.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from fmesh._core.errors import CheckpointError
from fmesh._core.text import dotted, name_path, name_ranks
from fmesh._job.failures import path_from_json, path_to_json
from fmesh._job.messages import digest
from fmesh._job.verdicts import Vote
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import holds, mesh_text
from fmesh._plan.like import LikeObject, LikeTensor, Template, likes_in
from fmesh._sharding.spec import NamedSharding
from fmesh._tree.selection import Selection
from fmesh._tree.traversal import Path

Digests: TypeAlias = Sequence[tuple[Mesh[Any], str]]
Listing: TypeAlias = Sequence[tuple[Mesh[Any], Sequence[tuple[Any, bool]]]]
"""For each mesh, the paths that lie on it, each with whether it is skipped."""


def _shardings_in(template: Template) -> Iterator[tuple[Path, NamedSharding]]:
    """An object's state may differ between ranks until it is loaded, so all but its weights go by the object's path."""
    for path, like in template.likes():
        if isinstance(like, LikeTensor) and like.is_strict and like.sharding is not None:
            yield path, like.sharding
        elif isinstance(like, LikeObject):
            loose = [each for _, each in likes_in(like) if isinstance(each, LikeTensor) and not each.is_strict]
            shardings = [each.sharding for each in (*loose, *like.parameters.values())]
            yield from ((path, each) for each in shardings if each is not None and any(each.spec.partitions))


class PassedShards:
    """The sharded tensors that one rank passes to be filled in place."""

    def __init__(self, template: Template, skips: Selection, rank: int) -> None:
        found: dict[Mesh[Any], dict[Path, bool]] = collections.defaultdict(dict)
        for path, sharding in _shardings_in(template):
            found[sharding.mesh][path] = bool(skips) and skips.covers(path)
        self._paths = [(mesh, paths.items()) for mesh, paths in found.items() if holds(mesh, rank)]

    def digests(self) -> Digests:
        return [(mesh, digest(sorted([(dotted(p), skipped) for p, skipped in paths]))) for mesh, paths in self._paths]

    def listing(self) -> Listing:
        return [(mesh, [(path_to_json(p), skipped) for p, skipped in paths]) for mesh, paths in self._paths]


def _with_partners(mesh: Mesh[Any], ranks: Sequence[int]) -> set[int]:
    """Returns all the ranks in those copies of the mesh that `ranks` lie in."""
    found: set[int] = set()
    for rank in ranks:
        if rank not in found:
            found.update(mesh.ranks(rank))
    return found


def differ_within_a_copy(votes: Sequence[Vote[Digests]]) -> bool:
    alike = collections.defaultdict[tuple[Mesh[Any], str], list[int]](list)
    for ranks, digests in votes if len(votes) > 1 else ():
        for mesh, found in digests:
            alike[mesh, found] += ranks
    return any(len(_with_partners(mesh, ranks)) > len(ranks) for (mesh, _), ranks in alike.items())


def check_listings(kinds: Sequence[Sequence[int]], votes: Sequence[Vote[Listing]], subject: str) -> None:
    """`kinds` are the sets of ranks whose digests are equal, and the first rank of each has sent its listing."""
    listings: Mapping[int, Listing] = {rank: sent for ranks, sent in votes for rank in ranks}
    passed_by: dict[str, tuple[int, ...]] = collections.defaultdict(tuple)
    filled = []
    for kind, ranks in enumerate(kinds):
        for mesh, paths in listings[ranks[0]]:
            for encoded, is_skipped in paths:
                passed_by[dotted(path := path_from_json(encoded))] += (kind,)
                filled += [] if is_skipped else [(kind, mesh, path)]
    # Paths that the same ranks pass on the same mesh stand or fall together, so the first of them is checked for all.
    cases = {(kind, mesh, passed_by[dotted(path)]): path for kind, mesh, path in reversed(filled)}
    for (kind, mesh, passers), path in cases.items():
        if absent := sorted(_with_partners(mesh, kinds[kind]).difference(*(kinds[each] for each in passers))):
            raise CheckpointError(
                "all the ranks of a mesh must fill what lies on it, or some shards would keep their old values. But "
                f"{subject} has {name_path(path)} on {mesh_text(mesh)} to fill on {name_ranks(kinds[kind])}, and not "
                f"on {name_ranks(absent)}. Pass it there too.",
                path=path,
                ranks=absent,
            )
