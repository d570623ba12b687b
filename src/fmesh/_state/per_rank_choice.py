"""Which of a saved PerRank's values a rank gets."""

from collections.abc import Collection
from typing import Any

from fmesh._core.errors import CheckpointError
from fmesh._core.text import dotted, name_path
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import flat_index, holds, mesh_text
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
    over: Mesh[Any] | None, like_meshes: Collection[Mesh[Any]], reader: JobRank, saved_world_size: int, path: Path
) -> None:
    """Where `like` names no mesh for a PerRank, the saved one stands if nothing suggests that the job has changed."""
    if over is not None and like_meshes:
        axes = {mesh[name] for mesh in like_meshes for name in mesh.axis_names}
        if axes.issuperset(over[name] for name in over.axis_names):
            return
    elif reader.world_size == saved_world_size:
        return
    along = f"a world of {saved_world_size}" if over is None else f"mesh {mesh_text(over)}"
    raise _refusal(
        path,
        f"is a PerRank over {along}, which `like` does not use. Name its mesh in `like` with PerRank(None, over=mesh)",
    )


def value_index(
    node: PerRankNode, over: Mesh[Any] | None, reader: OneRank | JobRank, saved_world_size: int, path: Path
) -> int:
    """`over` is the mesh that the values are dealt along now."""
    rank, saved = reader.rank, len(node.writers)
    world_size = reader.world_size if isinstance(reader, JobRank) else saved_world_size
    if over is not None:
        count, index = over.size, flat_index(over, rank) if holds(over, rank) else None
    elif node.form.over is None and world_size == saved_world_size:
        count, index = saved, node.writers.position(rank)
    else:
        count, index = world_size if isinstance(reader, JobRank) else saved, rank if rank < saved else None
    if count != saved:
        along = "" if over is None else f", along {mesh_text(over)}"
        raise _refusal(path, f"holds one value for each of {saved} ranks, but is wanted for {count}{along}")
    if index is None:
        raise _refusal(path, f"holds no value for rank {rank}")
    return index
