"""What the ranks must agree on before any group is made. These functions have no side effects.

A *claim* is something that a rank does with a mesh. Every rank in its copy of that mesh must make the same claim.
"""

import functools
from collections.abc import Container, Iterable, Sequence
from typing import Any, TypeAlias

import attrs

from fmesh._core.errors import BindError
from fmesh._core.text import name_ranks, sentence, some
from fmesh._job.failures import ranks_by
from fmesh._job.messages import message
from fmesh._job.verdicts import Vote
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import holds, mesh_text, rank_in_copy, ranks_of, sort_key
from fmesh._mesh.rank_order import RankOrder


@message
@attrs.frozen
class Binds:
    mesh: Mesh[Any]


@message
@attrs.frozen
class Action:
    mesh: Mesh[Any]
    what: str
    """The words that complete "rank 3 ..." in an error. They include everything that the ranks must agree on."""


Claim: TypeAlias = Binds | Action


@message
@attrs.frozen
class BindRequest:
    """What a rank sends to bind."""

    settings: str
    """The version of fmesh and the Backend's arguments, in words."""
    claims: Sequence[Claim]
    lacks: Sequence[Mesh[Any]]
    """The axes that the rank has no group for, as one slice of each mesh."""
    on_nccl: Sequence[Mesh[Any]]
    """The axes that will use NCCL, and whose GPUs have not been checked."""
    new: Sequence[Mesh[Any]] = ()
    """The meshes that no rank has bound before."""


@message
@attrs.frozen
class Needs:
    """The union of all ranks' requests, which rank 0 sends back."""

    groups: Sequence[Mesh[Any]]
    """Slices of meshes, in which every axis lacks a group on some rank."""
    on_nccl: Sequence[Mesh[Any]]
    """The one-axis meshes whose GPUs some rank wants checked."""
    new: Sequence[Mesh[Any]]
    """The newly bound meshes. Every rank learns of them, so that torch finds the same axes on each."""


def in_order(claims: Iterable[Claim]) -> list[Claim]:
    """Sorts claims into an order that is the same on every rank, with Binds first."""
    return sorted(claims, key=lambda claim: (claim.what if isinstance(claim, Action) else "", sort_key(claim.mesh)))


def slices_with(axes: Container[Mesh[Any]], meshes: Iterable[Mesh[Any]]) -> list[Mesh[Any]]:
    """Slices each mesh down to those of its axes that are in `axes`. A slice is less to send than each of its axes."""
    found = [(mesh, tuple([name for name in mesh.axis_names if mesh[name] in axes])) for mesh in meshes]
    return [mesh[names] for mesh, names in found if names]


def check_fits(mesh: Mesh[Any], world_size: int) -> None:
    highest = ranks_of(mesh).highest
    if highest >= world_size:
        raise BindError(
            f"a mesh must fit in the job, but {mesh_text(mesh)} reaches rank {highest} and the world size is "
            f"{world_size}. To move state to another world, use fmesh.save and fmesh.restore."
        )


def absent_from_copies(mesh: Mesh[Any], ranks: Iterable[int]) -> list[int]:
    """Returns the ranks that are not among `ranks`, though another rank in their copy of the mesh is."""
    present = set(ranks)
    copies = [copy for copy in mesh.copies() if any(rank in present for rank in copy)]
    return [rank for copy in copies for rank in copy if rank not in present]


def _who(groups: Iterable[tuple[Sequence[int], str]], verb: str) -> str:
    parts = [f"{name_ranks(ranks)} {verb} {text}" for text, ranks in ranks_by(groups).items()]
    return sentence(some(parts, 6, "; "))


def _asked_for(request: BindRequest) -> str:
    return (
        some([mesh_text(claim.mesh) for claim in request.claims if isinstance(claim, Binds)], 4, " and ") or "no mesh"
    )


def _check_claims(votes: Sequence[Vote[BindRequest]]) -> None:
    claimants: dict[Claim, list[Sequence[int]]] = {}
    for ranks, request in votes:
        for claim in request.claims:
            claimants.setdefault(claim, []).append(ranks)
    for claim in in_order(claim for claim, lists in claimants.items() if len(lists) < len(votes)):
        present = {rank for ranks in claimants[claim] for rank in ranks}
        absent = absent_from_copies(claim.mesh, present)
        if absent and isinstance(claim, Action):
            raise BindError(
                f"the ranks in mesh {mesh_text(claim.mesh)} must do the same, but {name_ranks(present)} {claim.what}, "
                f"and {name_ranks(absent)} did not.",
                ranks=absent,
            )
        if absent:
            asked = _who([(ranks, _asked_for(request)) for ranks, request in votes], "asked for")
            raise BindError(f"every rank in a mesh must bind it. {asked}.", ranks=absent)


def decide(votes: Sequence[Vote[BindRequest]]) -> Needs:
    if odd := [rank for ranks, request in votes if request.settings != votes[0].message.settings for rank in ranks]:
        settings = _who([(ranks, request.settings) for ranks, request in votes], "made")
        raise BindError(
            f"every rank must run the same fmesh, and make its Backend with the same arguments. {settings}.", ranks=odd
        )
    _check_claims(votes)
    return Needs(
        sorted({mesh for _, request in votes for mesh in request.lacks}, key=sort_key),
        sorted({axis for _, request in votes for axis in request.on_nccl}, key=sort_key),
        sorted({mesh for _, request in votes for mesh in request.new}, key=sort_key),
    )


def check_gpus_differ(axes: Sequence[Mesh[Any]], gpus: Sequence[Vote[str]]) -> None:
    """Raises if two ranks of a group share a GPU. NCCL would fail only at the first collective, or hang there."""
    for ranks, gpu in gpus:
        for axis in axes if len(ranks) > 1 else ():
            groups: dict[int, list[int]] = {}
            for rank in filter(functools.partial(holds, axis), ranks):
                groups.setdefault(rank_in_copy(axis, rank, 0), []).append(rank)
            if sharing := next((group for group in groups.values() if len(group) > 1), None):
                raise BindError(
                    f"each rank of an NCCL group needs a GPU of its own, but {name_ranks(sharing)}, which are "
                    f"together along {mesh_text(axis)}, chose {gpu}. Launch with torchrun, or call "
                    "torch.cuda.set_device with each process's own index.",
                    ranks=sharing,
                )


def check_within(mesh: Mesh[Any], rank: int, team: RankOrder) -> None:
    """Raises unless the copy of the mesh that holds `rank` lies within `team`, the ranks that make the call."""
    if holds(mesh, rank) and (others := [each for each in mesh.ranks(rank) if each not in team]):
        raise BindError(
            f"in a call by {name_ranks(team.expand())} alone, every mesh must lie within them, but {mesh_text(mesh)} "
            f"also has {name_ranks(others)}. Make the call on all its ranks."
        )
