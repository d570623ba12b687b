"""Checks every byte of a checkpoint, and goes on after damage."""

from collections.abc import Iterator

from fmesh._checkpoint.formats.filling import whole_array
from fmesh._checkpoint.formats.source import Progress, Source
from fmesh._core.errors import CheckpointError
from fmesh._state.outline import ArrayNode, Node, PerRankNode, PickleNode, walk
from fmesh._tree.traversal import Path


def _check_outline(source: Source, root: Node, prefix: Path) -> Iterator[CheckpointError]:
    """That the files hold what the outline describes."""
    for path, node in walk(root, prefix):
        for index in range(len(node.writers) if isinstance(node, PerRankNode) else 1):
            try:
                if isinstance(node, ArrayNode):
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
