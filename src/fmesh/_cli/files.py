"""`fmesh verify` and `fmesh export`, which read every byte and so show their progress."""

import contextlib
import sys
from collections.abc import Iterator

import tqdm

from fmesh._checkpoint.exporting.one_file import write_export
from fmesh._checkpoint.exporting.pretrained import write_pretrained
from fmesh._checkpoint.exporting.tensors import Exported
from fmesh._checkpoint.verify import find_damage
from fmesh._core.text import counted, printable, some
from fmesh._formats.opening import open_source
from fmesh._formats.source import Progress


@contextlib.contextmanager
def _progress(verb: str) -> Iterator[Progress]:
    with tqdm.tqdm(desc=verb, unit="B", unit_scale=True, leave=False, disable=not sys.stderr.isatty()) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done)

        yield advance


def verify(path: str) -> bool:
    source = open_source(path)
    source.watch()
    with _progress("verifying") as progress:
        damage = find_damage(source, progress)
    source.check_unchanged()  # Files that were pruned or replaced meanwhile are not damaged.
    verdict = f"has {counted(len(damage), 'problem')}." if damage else f"is intact. {source.format.caveat}".strip()
    for line in (*map(str, damage), f"{source.location} {verdict}"):
        print(printable(line))
    return not damage


def export(path: str, out: str, key: str | None) -> None:
    with _progress("exporting") as progress:
        done = write_export(path, out, key, progress)
    _report(done, out)


def export_pretrained(path: str, out: str, key: str | None, dtype: object, max_shard_size: object) -> None:
    with _progress("exporting") as progress:
        done = write_pretrained(path, out, key, dtype, max_shard_size, progress)
    _report(done, out)


def _report(done: Exported, out: str) -> None:
    left = f" Left out, since they are not tensors: {some(done.left_out)}." if done.left_out else ""
    print(printable(f"Wrote {counted(len(done.names), 'tensor')} to {out}.{left}"))
