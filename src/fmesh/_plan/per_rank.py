"""Decides which of a PerRank's saved values a rank gets, and refuses where the job has changed too much to tell."""

from typing import Any

from fmesh._core.errors import CheckpointError
from fmesh._core.text import dotted, name_path
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import axes_of, flat_index, holds, mesh_text
from fmesh._outline.nodes import Outline, PerRankNode
from fmesh._plan.like import Template
from fmesh._plan.plan import JobRank, OneRank
from fmesh._tree.traversal import Path


def _refusal(outline: Outline, path: Path, problem: str) -> CheckpointError:
    return CheckpointError(
        f"{name_path(path)} {problem}. To deal the values out yourself, pass skip=[{dotted(path)!r}] and "
        f"{outline.words.how_to_deal_values}.",
        path=path,
    )


def check_mesh_stands(
    over: Mesh[Any] | None, template: Template, reader: JobRank, outline: Outline, path: Path
) -> None:
    """Where `like` names no mesh for a PerRank, the saved one stands if nothing suggests that the job has changed."""
    savers = outline.savers
    if over is not None and template.meshes:
        if {axis for mesh in template.meshes for axis in axes_of(mesh)}.issuperset(axes_of(over)):
            return
    elif reader.team == savers or (over is None and len(reader.team) == len(savers)):
        return
    along = f"a world of {len(savers)}" if over is None else f"mesh {mesh_text(over)}"
    cure = "Name its mesh there with PerRank(None, over=mesh)"
    raise _refusal(outline, path, f"is a PerRank over {along}, which {template.subject} does not use. {cure}")


def value_index(
    node: PerRankNode, over: Mesh[Any] | None, reader: OneRank | JobRank, outline: Outline, path: Path
) -> int:
    """Returns the number of the reader's value. `over` is the mesh that the values are dealt along now."""
    rank, saved, savers = reader.rank, len(node.writers), outline.savers
    team = reader.team if isinstance(reader, JobRank) else savers
    if over is not None:
        count, index = over.size, flat_index(over, rank) if holds(over, rank) else None
    elif node.form.over is None and len(team) == len(savers):
        place = team.position(rank)
        count, index = saved, None if place is None else node.writers.position(savers[place])
    else:
        place = team.position(rank)
        count = len(team) if isinstance(reader, JobRank) else saved
        index = place if place is not None and place < saved else None
    if count != saved:
        along = "" if over is None else f", along {mesh_text(over)}"
        raise _refusal(outline, path, f"holds one value for each of {saved} ranks, but is wanted for {count}{along}")
    if index is None:
        raise _refusal(outline, path, f"holds no value for rank {rank}")
    return index
