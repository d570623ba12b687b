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


def mesh_change(outline: Outline, reader: JobRank, wanted: Sequence[Wanted]) -> str | None:
    """Returns a phrase that says what has changed, or None if nothing shows a change.

    The job that saved may have bound more meshes since its start than this one has yet. Where its meshes were not
    recorded, or are torch's own, the arrays that are read show them.
    """
    then, now = outline.bound_axes, reader.bound_axes
    if then is not None and (not now.issubset(then) or (then and not now and not _axes_of(w.sharding for w in wanted))):
        return f"that job had bound {_text(then)}, and this one has bound {_text(now)}"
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
    return None if before == after else f"its tensors lay on {_text(before)}, and now lie on {_text(after)}"
