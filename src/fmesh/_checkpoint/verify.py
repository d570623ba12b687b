"""Checks every byte of a checkpoint, and goes on after damage."""

import contextlib
from collections.abc import Iterator

from fmesh._checkpoint.export import Progress
from fmesh._checkpoint.formats.native.source import NativeSource, Source
from fmesh._core.errors import CheckpointError
from fmesh._sharding.boxes import whole
from fmesh._state.build import CPU, Read
from fmesh._state.outline import Array, Marked, Node, Simple, walk


@contextlib.contextmanager
def _noting(damage: list[str]) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        # A bad file is one finding, however many tensors lie in it.
        if not any(str(error).endswith(known) for known in damage[:100]):
            damage.append(str(error))


def _check_tree(source: Source, root: Node, damage: list[str], progress: Progress | None) -> None:
    """That the files hold what the tree describes. With `progress`, the data is read as well."""
    nodes = [node for _, node in walk(root)]
    total = sum(node.form.nbytes for node in nodes if isinstance(node.form, Array))
    for node in nodes:
        form = node.form
        if isinstance(form, Array):
            with _noting(damage):
                fill = source.locate(node, form, whole(form.shape))
                if progress is not None:
                    Read(node.name, form, fill, form.shape, CPU).run()
            if progress is not None:
                progress(form.nbytes, total)
        for index in range(len(node.value) if isinstance(form, Marked) else form is Simple.PICKLE):
            with _noting(damage):
                _check_tree(source, source.inside(node, index), damage, None)


def find_damage(source: Source, progress: Progress) -> list[str]:
    damage: list[str] = []
    if not isinstance(source, NativeSource):
        _check_tree(source, source.root, damage, progress)
        return damage
    total = sum(record.size for record in source.manifest.files.values())
    for rank, record in source.manifest.files.items():
        left = record.size
        with _noting(damage):
            file = source.file(rank)
            for entry in file.entries.values():
                with _noting(damage):
                    file.verify(entry)
                progress(entry.size, total)
                left -= entry.size
        progress(left, total)
    _check_tree(source, source.root, damage, None)
    return damage
