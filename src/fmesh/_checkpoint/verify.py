"""`verify`, which checks every byte of a checkpoint and goes on after damage."""

from collections.abc import Iterator

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.progress import Progress
from fmesh._core.text import counted
from fmesh._formats.opening import SourceLike, open_source, unless_replaced
from fmesh._formats.source import Source, whole_array
from fmesh._outline.nodes import ArrayNode, Node, PerRankNode, PickleNode, walk
from fmesh._outline.parts import saved_shards
from fmesh._plan.plan import CPU, Wanted
from fmesh._sharding.boxes import region_shape
from fmesh._storage.interface import Incomplete
from fmesh._tree.traversal import Path


def _stored_arrays(source: Source, node: ArrayNode, path: Path) -> Iterator[Wanted]:
    """Yields the parts of each shard, or the shard itself if it is plain."""
    for rank, region in saved_shards(node, whole_array(node, path).region).items():
        if (parts := source.saved_parts(node, rank, path)) is None:
            yield Wanted(node, region, region_shape(region), CPU, path)
        else:
            yield from (whole_array(each, path) for each in parts.arrays.values())


def _check_outline(source: Source, root: Node, prefix: Path) -> Iterator[CheckpointError]:
    """Yields an error wherever the files do not hold what the outline describes."""
    for path, node in walk(root, prefix):
        for index in range(len(node.writers) if isinstance(node, PerRankNode) else 1):
            try:
                if isinstance(node, ArrayNode) and node.in_parts:
                    source.locate(list(_stored_arrays(source, node, path)))
                elif isinstance(node, ArrayNode):
                    source.locate([whole_array(node, path)])
                elif isinstance(node, PerRankNode):
                    yield from _check_outline(source, source.per_rank_values(node, [index], path)[0], path)
                elif isinstance(node, PickleNode):
                    yield from _check_outline(source, source.unpickled(node), path)
            except CheckpointError as error:
                yield error


def find_damage(source: Source, progress: Progress) -> list[CheckpointError]:
    found = {str(error): error for error in source.check_data(progress)}
    # A bad file is one finding, however many tensors lie in it.
    causes: set[BaseException] = set(found.values())
    for error in _check_outline(source, source.root, ()):
        if error.__cause__ not in causes:
            found.setdefault(str(error), error)
    return list(found.values())


def verify(path: SourceLike) -> None:
    """Reads every byte of a checkpoint and checks it. Local.

    Raises:
        CheckpointDamaged: listing all the damage.
        CheckpointError: if there is none, but a part could not be checked, as when a series' step lacks a file.
    """
    source = open_source(path)
    with unless_replaced(source):
        if found := find_damage(source, lambda done, total: None):
            kinds = [kind for kind in (CheckpointDamaged, Incomplete) if any(isinstance(each, kind) for each in found)]
            lines = [f"{source.location} has {counted(len(found), 'problem')}:", *map(str, found)]
            raise [*kinds, CheckpointError][0]("\n".join(lines), path=found[0].path)
