"""Which of a saved PerRank's values a rank gets."""

from collections.abc import Collection
from typing import Any

from fmesh._core.errors import CheckpointError
from fmesh._core.text import dotted, name_path
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import axes_of, flat_index, holds, mesh_text
from fmesh._mesh.rank_order import RankOrder
from fmesh._state.outline import PerRankNode
from fmesh._state.plan import JobRank, OneRank
from fmesh._tree.traversal import Path


def _refusal(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(
        f"{name_path(path)} {problem}. To deal the values out yourself, pass skip=[{dotted(path)!r}] and read them "
        "all with fmesh.load.",
        path=path,
    )


def check_mesh_stands(
    over: Mesh[Any] | None,
    like_meshes: Collection[Mesh[Any]],
    reader: JobRank,
    savers: RankOrder,
    subject: str,
    path: Path,
) -> None:
    """Where `like` names no mesh for a PerRank, the saved one stands if nothing suggests that the job has changed."""
    if over is not None and like_meshes:
        axes = {axis for mesh in like_meshes for axis in axes_of(mesh)}
        if axes.issuperset(axes_of(over)):
            return
    elif reader.team == savers or (over is None and len(reader.team) == len(savers)):
        return
    along = f"a world of {len(savers)}" if over is None else f"mesh {mesh_text(over)}"
    raise _refusal(
        path,
        f"is a PerRank over {along}, which {subject} does not use. Name its mesh there with PerRank(None, over=mesh)",
    )


def value_index(
    node: PerRankNode, over: Mesh[Any] | None, reader: OneRank | JobRank, savers: RankOrder, path: Path
) -> int:
    """`over` is the mesh that the values are dealt along now."""
    rank, saved = reader.rank, len(node.writers)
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
        raise _refusal(path, f"holds one value for each of {saved} ranks, but is wanted for {count}{along}")
    if index is None:
        raise _refusal(path, f"holds no value for rank {rank}")
    return index
