"""`fmesh verify` and `fmesh export`, which read every byte and so show their progress."""

import contextlib
import sys
from collections.abc import Iterator

import tqdm

from fmesh._checkpoint.export import Progress, write_export
from fmesh._checkpoint.formats.opening import open_checkpoint
from fmesh._checkpoint.verify import find_damage
from fmesh._core.text import counted, printable, some


@contextlib.contextmanager
def _progress(verb: str) -> Iterator[Progress]:
    with tqdm.tqdm(desc=verb, unit="B", unit_scale=True, leave=False, disable=not sys.stderr.isatty()) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done)

        yield advance


def verify(path: str) -> bool:
    with contextlib.closing(open_checkpoint(path)) as source, _progress("verifying") as progress:
        damage = find_damage(source, progress)
    verdict = f"has {counted(len(damage), 'problem')}." if damage else "is intact."
    if not damage and source.world_size is None:
        verdict += " torch's format has no checksum for its metadata."
    for line in (*damage, f"{source.directory} {verdict}"):
        print(printable(line))
    return not damage


def export(path: str, out: str, key: str | None) -> None:
    with _progress("exporting") as progress:
        count, others = write_export(path, out, key, progress)
    left = f" Left out, since they are not tensors: {some(others)}." if others else ""
    print(printable(f"Wrote {counted(count, 'tensor')} to {out}.{left}"))
