"""Opens whichever kind of checkpoint a directory holds."""

import os
from collections.abc import Iterator

from fmesh._checkpoint.formats.native.source import NativeSource, Source
from fmesh._checkpoint.formats.torch_dcp.source import TorchSource
from fmesh._core.errors import CheckpointError
from fmesh._job import background as pending
from fmesh._state.outline import Node, Simple, ends
from fmesh._storage import locations as paths
from fmesh._tree.traversal import Path


def open_checkpoint(path: object) -> Source:
    directory = paths.resolve(path)
    pending.wait_for(directory)
    ours, torchs = (os.path.lexists(directory / name) for name in (paths.MANIFEST, paths.TORCH_METADATA))
    if ours and torchs:
        raise CheckpointError(
            f"{directory} holds both an fmesh checkpoint and torch's, and either may be the newer. "
            f"Move {paths.MANIFEST} or {paths.TORCH_METADATA} away."
        )
    if not (ours or torchs):
        raise paths.what_is_there(directory)
    return NativeSource(directory) if ours else TorchSource(directory)


def resolved_leaves(source: Source, root: Node, prefix: Path = ()) -> Iterator[tuple[Path, Node]]:
    """The leaves and empty containers below `root`, with pickled values opened and attributes left out."""
    for path, node in ends(root):
        if node.form is Simple.PICKLE:
            yield from resolved_leaves(source, source.inside(node), prefix + path)
        else:
            yield prefix + path, node
