"""`host_mesh`, which arranges the job's ranks by the hosts and switches that they run on."""

import os
import socket
from collections.abc import Iterator, Sequence
from typing import Any

from fmesh._binding.backend import Backend, check_backend_argument
from fmesh._binding.calls import begin_call
from fmesh._core.errors import BindError
from fmesh._core.text import brief, counted, some
from fmesh._job.verdicts import Vote
from fmesh._mesh.mesh import Mesh, make_mesh


def _path_to_host(location: object) -> list[str]:
    """Returns the switches above this host, and then the host. A plain host name is not split at its dots."""
    if location is None:
        location = os.environ.get("SLURM_TOPOLOGY_ADDR", "").strip()
        if not location:
            return [socket.gethostname()]
    if not isinstance(location, str):
        raise TypeError(f"location must be a str such as 'spine1.leaf3.node17', but got {brief(location)}.")
    if not location.strip():
        raise BindError("location must be the path down to this host, such as 'spine1.leaf3.node17', but is empty.")
    return location.strip().split(".")


def _in_order(hosts: Sequence[Vote[Sequence[str]]], depth: int = 0) -> Iterator[Vote[Sequence[str]]]:
    """Yields the hosts, keeping those under one switch together. At each level the lowest rank comes first."""
    below: dict[str | None, list[Vote[Sequence[str]]]] = {}
    for host in hosts:
        below.setdefault(host.message[depth] if depth < len(host.message) else None, []).append(host)
    for name, found in below.items():
        yield from found if name is None or len(found) == 1 else _in_order(found, depth + 1)


def arrange(hosts: Sequence[Vote[Sequence[str]]]) -> Mesh[Any]:
    """Builds the (host, local) mesh. `hosts` holds each host's ranks and path, ordered by lowest rank."""
    by_size: dict[int, list[str]] = {}
    for ranks, path in hosts:
        by_size.setdefault(len(ranks), []).append(".".join(path))
    if len(by_size) > 1:
        usual = max(by_size, key=lambda size: len(by_size[size]))
        found = "; ".join(f"{counted(size, 'rank')} on {some(names, 3)}" for size, names in by_size.items())
        raise BindError(
            f"host_mesh needs as many ranks on each host, but found {found}. Launch so, or use make_mesh(ranks=...).",
            ranks=[rank for ranks, _ in hosts if len(ranks) != usual for rank in ranks],
        )
    order = [rank for ranks, _ in _in_order(hosts) for rank in ranks]
    return make_mesh((len(hosts), len(hosts[0].ranks)), ("host", "local"), ranks=order)


def host_mesh(backend: Backend, *, location: str | None = None) -> Mesh[Any]:
    """A mesh of all ranks with the axes ("host", "local"), in which hosts under one switch lie together.

    Collective: every rank calls it and gets the same mesh. It makes no group. After `flatten` and `unflatten`, the
    last axes stay within a host. Ranks keep their order wherever they can.

    Args:
        location: the path down to this host, as in "spine1.leaf3.node17". By default SLURM_TOPOLOGY_ADDR, or else the
            host's name.

    Raises:
        BindError: on every rank, if hosts have unequal numbers of ranks.
    """
    check_backend_argument(backend)
    session = begin_call(backend, "host_mesh")
    return session.carry_out(lambda: session.step(lambda: _path_to_host(location), arrange))
