"""The `fmesh` command: its arguments, errors and exit codes."""

import argparse
import io
import os
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

from fmesh._checkpoint.copy import SINKS, copy
from fmesh._checkpoint.export import as_dtype, as_size, write_export, write_pretrained
from fmesh._cli import checkpoints, findings, meshes
from fmesh._core.errors import FmeshError
from fmesh._core.text import printable
from fmesh._version import __version__

_FAILED, _USAGE, _TROUBLE, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 2, 130, 141
_SOURCES = "a checkpoint of fmesh's or torch's, a safetensors file, or a Hugging Face folder"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_USAGE, printable(f"fmesh: error: {message.rstrip('.')}. See `{self.prog} --help`.") + "\n")


def _parser() -> _Parser:
    parser = _Parser(
        prog="fmesh",
        description="Look into checkpoints and meshes. No job needs to be running.",
        epilog="Exit codes: 0 for success, 1 for damage or another failure, 2 for wrong arguments. `diff` and "
        "`verify --finite` give 1 only for a finding, and 2 for any failure.",
    )
    parser.add_argument("--version", action="version", version=f"fmesh {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # An abbreviated flag would stop working once a later release adds a similar one.
        added = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)
        if name not in ("show", "list", "diff"):
            added.add_argument("path", metavar="PATH", help=_SOURCES)
        return added

    command("inspect", "list a checkpoint's tree with shapes, dtypes, shardings and sizes").add_argument(
        "--json", action="store_true", help="print JSON for other programs"
    )
    series = command("list", "list the steps of a series with their times, sizes and metrics")
    series.add_argument("root", metavar="ROOT", help="the directory that holds the step-<n> folders")
    series.add_argument("--json", action="store_true", help="print JSON for other programs")
    verify = command("verify", "check every checksum, and list all the damage")
    verify.add_argument("--finite", action="store_true", help="also list the tensors that hold a NaN or an infinity")
    verify.add_argument("--json", action="store_true", help="print JSON for other programs")
    diff = command("diff", "list what differs between two checkpoints, in any formats and shardings")
    diff.add_argument("a", metavar="A", help=_SOURCES)
    diff.add_argument("b", metavar="B", help="another of those")
    diff.add_argument("--json", action="store_true", help="print JSON for other programs")
    copying = command("copy", "write a checkpoint to another disk or a bucket, whole or not at all")
    copying.add_argument("destination", metavar="DESTINATION", help="a folder or URL that holds no checkpoint")
    copying.add_argument("--format", choices=list(SINKS), default="fmesh", help="of the copy; fmesh by default")
    export = command("export", "write whole tensors under dotted names to safetensors")
    export.add_argument(
        "out", metavar="OUT.safetensors", help="the file to write or replace; with --pretrained, a folder"
    )
    export.add_argument("--pretrained", action="store_true", help="write a folder's weights for from_pretrained")
    export.add_argument("--dtype", help="with --pretrained: convert floating tensors to this, such as bfloat16")
    export.add_argument("--max-shard-size", metavar="SIZE", help="with --pretrained: 5GB by default")
    export.add_argument("--key", help="export only this subtree, such as model, and leave it out of the names")
    mesh = command("show", "list the groups of each axis of a mesh, and which axes cross hosts")
    mesh.add_argument("axes", metavar="NAME=SIZE", nargs="+", help="the axes, major first: pp=2,dp=4,tp=8")
    mesh.add_argument("--ranks-per-host", type=int, default=8, metavar="N", help="8 by default")
    mesh.add_argument("--rank", type=int, metavar="N", help="show this rank's coordinate and groups")
    return parser


def _run(parser: _Parser, given: argparse.Namespace) -> bool:
    """Runs the command, and returns whether it succeeded."""
    if given.command == "verify":
        return findings.verify(given.path, finite=given.finite, as_json=given.json)
    if given.command == "diff":
        return findings.diff(given.a, given.b, as_json=given.json)
    if given.command == "copy":
        copy(given.path, given.destination, format=given.format)
        print(printable(f"Copied {given.path} to {given.destination}."))
    elif given.command == "export" and given.pretrained:
        try:
            dtype = as_dtype(given.dtype)
            size = as_size("5GB" if given.max_shard_size is None else given.max_shard_size)
        except ValueError as error:
            parser.error(str(error))
        checkpoints.export(partial(write_pretrained, given.path, given.out, given.key, dtype, size), given.out)
    elif given.command == "export":
        if given.dtype is not None or given.max_shard_size is not None:
            parser.error("--dtype and --max-shard-size go with --pretrained")
        checkpoints.export(partial(write_export, given.path, given.out, given.key), given.out)
    elif given.command == "list":
        print(checkpoints.list_steps(given.root, as_json=given.json))
    elif given.command == "inspect":
        print(checkpoints.inspect(given.path, as_json=given.json))
    else:
        try:
            print(meshes.show(" ".join(given.axes), given.ranks_per_host, given.rank))
        except (ValueError, FmeshError) as error:
            parser.error(str(error))
    return True


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # As with diff(1), a script must be able to tell a finding from a failure to look.
    failed = _TROUBLE if given.command == "diff" or (given.command == "verify" and given.finite) else _FAILED
    try:
        is_well = _run(parser, given)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (FmeshError, OSError, MemoryError) as error:
        print(printable(f"fmesh: error: {error or type(error).__name__}"), file=sys.stderr)
        return failed
    except Exception:  # Python itself would exit with 1, which may mean a finding.
        print(*map(printable, traceback.format_exc().splitlines()), sep="\n", file=sys.stderr)
        return failed
    return 0 if is_well else _FAILED
