"""Tells whether a job has laid out its ranks otherwise than the one that saved, though it may have as many."""

from collections.abc import Collection, Iterable, Sequence

from fmesh._core.text import name_path, some
from fmesh._mesh.queries import axis_texts
from fmesh._outline.nodes import Outline, form_for
from fmesh._plan.plan import JobRank, Wanted
from fmesh._sharding.boxes import box_shape, boxes_in
from fmesh._sharding.spec import NamedSharding


def _axes_of(shardings: Iterable[NamedSharding | None]) -> set[str]:
    meshes = {sharding.mesh for sharding in shardings if sharding is not None}
    return {axis for mesh in meshes for axis in axis_texts(mesh)}


def _text(axes: Collection[str]) -> str:
    return f"the axes {some(sorted(axes), 8)}" if axes else "no mesh"


def _names(axes: Iterable[str]) -> set[str]:
    return {axis.rpartition("=")[0] for axis in axes}


def _is_same_job(then: set[str], now: frozenset[str], first: frozenset[str] | None) -> bool:
    """A job that has just begun may have only some of its axes yet. One that rolls back may have gained more."""
    if not (then and now) and len(then | now) > 1:
        return False  # With several axes, a job needs its mesh to know which share of the data is whose.
    rolls_back = first is not None and first <= then <= now and _names(then).isdisjoint(_names(now - then))
    return now <= then or rolls_back


def mesh_change(outline: Outline, reader: JobRank, wanted: Sequence[Wanted]) -> str | None:
    """Returns a phrase that says what has changed, or None if neither the jobs' axes nor the arrays show a change."""
    then, now = outline.bound_axes, reader.bound_axes or frozenset(_axes_of(each.sharding for each in wanted))
    if then is not None and not _is_same_job(set(then), now, reader.first_axes):
        return f"that job had {_text(then)}, and this one has {_text(now)}"
    pairs: list[tuple[NamedSharding | None, NamedSharding | None]] = []
    for each in wanted:
        if (found := outline.origin_of(each.array)) is None:
            continue
        origin, node = found
        if origin.keeps.ranks:
            pairs.append((form_for(reader.rank, node.form, node.other_forms).sharding, each.sharding))
        elif origin.count_savers() is not None:
            boxes = [box for box, _ in boxes_in(each.region) if 0 not in box_shape(box)]
            if not all(origin.is_chunk(node, box) for box in boxes):
                return f"that job had {name_path(each.path)} in other shards than this one"
    before, after = _axes_of(old for old, _ in pairs), _axes_of(new for _, new in pairs)
    is_sharded_later = not after and then is not None and before <= now
    if before == after or is_sharded_later:
        return None
    return f"its tensors lay on {_text(before)}, and now lie on {_text(after)}"
