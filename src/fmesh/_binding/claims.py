"""What the ranks must agree on before any group is made. Nothing here acts.

A claim is a mesh and a sentence. Every rank in the claimant's copy of that mesh must make the same claim.
"""

import json
from collections.abc import Container, Iterable, Sequence
from typing import Any

from fmesh._core.errors import BindError
from fmesh._core.text import name_ranks, sentence, some
from fmesh._job.session import Votes
from fmesh._mesh.encoding import mesh_from_json, mesh_to_json
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text, ranks_of

ASKED = ""
"""The claim of a rank that binds the mesh."""


def encode_mesh(mesh: Mesh[Any]) -> str:
    return json.dumps(mesh_to_json(mesh), separators=(",", ":"))


def decode_mesh(text: str) -> Mesh[Any]:
    return mesh_from_json(json.loads(text))


def check_fits(mesh: Mesh[Any], world_size: int) -> None:
    highest = ranks_of(mesh).highest
    if highest >= world_size:
        raise BindError(
            f"a mesh must fit in the job, but {mesh_text(mesh)} reaches rank {highest} and the world size is "
            f"{world_size}. To move state to another world, use fmesh.save and fmesh.restore."
        )


def absent_from_copies(mesh: Mesh[Any], present: Container[int]) -> list[int]:
    """The ranks that are not `present`, though another rank in their copy is."""
    copies = [copy for copy in mesh.copies() if any(rank in present for rank in copy)]
    return [rank for copy in copies for rank in copy if rank not in present]


def _who(groups: Iterable[tuple[str, Sequence[int]]], verb: str) -> str:
    by_text: dict[str, list[int]] = {}
    for text, ranks in groups:
        by_text.setdefault(text, []).extend(ranks)
    parts = [f"{name_ranks(ranks)} {verb} {text}" for text, ranks in by_text.items()]
    return sentence(some(parts, 6, "; "))


def _asked_for(claims: list[list[str]]) -> str:
    return some([mesh_text(decode_mesh(mesh)) for mesh, claim in claims if claim == ASKED], 4, " and ") or "no mesh"


def _check_claims(votes: Votes) -> None:
    claimants: dict[tuple[str, str], list[Sequence[int]]] = {}
    for ranks, message in votes:
        for mesh, claim in message["claims"]:
            claimants.setdefault((claim, mesh), []).append(ranks)
    for (claim, encoded), lists in sorted(claimants.items()):
        if len(lists) == len(votes):
            continue
        mesh = decode_mesh(encoded)
        present = {rank for ranks in lists for rank in ranks}
        absent = absent_from_copies(mesh, present)
        if absent and claim == ASKED:
            asked = _who([(_asked_for(message["claims"]), ranks) for ranks, message in votes], "asked for")
            raise BindError(f"every rank in a mesh must bind it. {asked}.")
        if absent:
            raise BindError(
                f"the ranks in mesh {mesh_text(mesh)} must do the same, but {name_ranks(present)} {claim}, "
                f"and {name_ranks(absent)} did not."
            )


def decide(votes: Votes) -> list[str] | None:
    """The axes for which any rank lacks a group, or None if each rank's own list is complete."""
    if len(votes) == 1:
        return None
    if len({message["settings"] for _, message in votes}) > 1:
        settings = _who([(message["settings"], ranks) for ranks, message in votes], "made")
        raise BindError(f"every rank must make its Backend with the same arguments. {settings}.")
    _check_claims(votes)
    return sorted({axis for _, message in votes for axis in message["lacks"]})
