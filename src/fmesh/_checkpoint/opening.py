"""Opens whichever kind of checkpoint a directory holds."""

import os
from collections.abc import Iterator

from fmesh._checkpoint import paths
from fmesh._checkpoint.nodes import Node, Simple, ends
from fmesh._checkpoint.source import NativeSource, Source
from fmesh._checkpoint.torch_source import TorchSource
from fmesh._tree import Path


def open_checkpoint(path: object) -> Source:
    directory = paths.resolve(path)
    if os.path.lexists(directory / paths.MANIFEST):
        return NativeSource(directory)
    if os.path.lexists(directory / paths.TORCH_METADATA):
        return TorchSource(directory)
    raise paths.what_is_there(directory)


def resolved_leaves(source: Source, root: Node, prefix: Path = ()) -> Iterator[tuple[Path, Node]]:
    """The leaves and empty containers below `root`, with pickled values opened and attributes left out."""
    for path, node in ends(root):
        if node.form is Simple.PICKLE:
            yield from resolved_leaves(source, source.inside(node), prefix + path)
        else:
            yield prefix + path, node
