"""Keeps `cast` from converting float8 codes whose scale a lazy tree has left behind in its files."""

import functools
from collections.abc import Sequence

from fmesh._formats.lazy.deferred import Stored, all_within
from fmesh._formats.lazy.evaluation import LazyPart
from fmesh._formats.source import Source
from fmesh._plan.plan import CPU, Wanted
from fmesh._plan.scales import CODE_DTYPES, needs_its_scale, saved_scales
from fmesh._sharding.boxes import as_region, whole


def _made_from(source: Source, wanted: Sequence[Wanted]) -> list[Stored]:
    """This asks for the whole arrays, because a rank's shard of one may be empty."""
    shapes = [each.array.form.shape for each in wanted]
    wholes = [
        Wanted(each.array, as_region(whole(shape)), shape, CPU, each.path)
        for each, shape in zip(wanted, shapes, strict=True)
    ]
    roots = [part.expression for parts in source.locate(wholes) for part in parts if isinstance(part, LazyPart)]
    return [each for each in all_within(roots) if isinstance(each, Stored)]


def check_casts_keep_scales(source: Source, wanted: Sequence[Wanted]) -> None:
    """For a lazy source. Whoever means the bare codes says so in the tree, with `codes.float()`."""
    if not (cast := [each for each in wanted if each.cast_to is not None and each.array.form.read_as in CODE_DTYPES]):
        return
    scales_in, read = functools.cache(saved_scales), {each.array for each in _made_from(source, wanted)}
    for codes in _made_from(source, cast):
        for path, scale in scales_in(codes.source.root).get(codes.array, ()):
            if scale not in read:
                raise needs_its_scale(codes.path, path)
