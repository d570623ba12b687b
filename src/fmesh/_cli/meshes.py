"""`fmesh show`, which lists the groups of each axis of a mesh."""

import re
from typing import Any

from fmesh._core.text import counted, printable
from fmesh._display import table
from fmesh._mesh import factors as algebra
from fmesh._mesh.mesh import Mesh, make_mesh
from fmesh._mesh.queries import copy_factors, flat_factors

_MOST_GROUPS, _SAMPLE, _MOST_RANKS = 64, 6, 16


def _parse(text: str) -> Mesh[Any]:
    pairs = re.split(r"[\s,]+", re.sub(r"\s*=\s*", "=", text).strip(" \t\r\n,"))
    names, sizes = [], []
    for pair in pairs:
        if not (found := re.fullmatch(r"([^=]+)=([0-9]{1,20})", pair)):
            raise ValueError(f"each axis is a name and a positive size, as in pp=2,dp=4,tp=8, but got {pair!r}")
        names.append(found[1])
        sizes.append(int(found[2]))
    return make_mesh(sizes, names)


def _group(first: int, size: int, stride: int) -> str:
    ranks = [table.GAP if at is None else str(first + at * stride) for at in table.shown(size, _MOST_RANKS)]
    return f"[{', '.join(ranks)}]"


def _axis_lines(axis: Mesh[Any], per_host: int, rank: int | None) -> list[str]:
    ((size, stride),) = flat_factors(axis.layout) or ((1, 1),)
    world_size = size * axis.num_copies
    # The groups interleave within blocks of size * stride ranks, so one crosses if a host ends inside a block.
    crosses = world_size > per_host and per_host % (size * stride) != 0
    hosts = "crosses hosts" if crosses else "stays within a host"
    lines = [f"{axis.axis_names[0]}: {counted(axis.num_copies, 'group')} of {size}, {hosts}"]
    if rank is not None:
        return [*lines, f"  {_group(algebra.origin(flat_factors(axis.layout), rank), size, stride)}"]
    starts = copy_factors(axis)
    for number in table.shown(axis.num_copies, _MOST_GROUPS if axis.num_copies <= _MOST_GROUPS else _SAMPLE):
        group = table.GAP if number is None else _group(algebra.offset_at(starts, number), size, stride)
        if len(lines) > 1 and len(lines[-1]) + len(group) < 100:
            lines[-1] += f" {group}"
        else:
            lines.append(f"  {group}")
    return lines


def show(axes: str, per_host: int, rank: int | None) -> str:
    mesh = _parse(axes)
    if per_host < 1:
        raise ValueError(f"--ranks-per-host must be positive, but got {per_host}")
    hosts = counted(-(-mesh.size // per_host), "host")
    lines = [f"{mesh}: {counted(mesh.size, 'rank')} on {hosts} of {per_host}"]
    if rank is not None:
        coordinate = mesh.coordinate(rank)
        if coordinate is None:
            raise ValueError(f"--rank must be from 0 to {mesh.size - 1}, but got {rank}")
        place = ", ".join(f"{name}={index}" for name, index in coordinate.items())
        lines.append(f"rank {rank} is at {place}, on host {rank // per_host}")
    for name in mesh.axis_names:
        lines += _axis_lines(mesh[name], per_host, rank)
    return "\n".join(map(printable, lines))
