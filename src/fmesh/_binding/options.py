"""Per-axis settings for process groups."""

import difflib
import warnings
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, final

import attrs

from fmesh._core.errors import BindError
from fmesh._core.text import brief
from fmesh._core.value import Opaque
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import plain_names


def check_timeout(timeout: object) -> None:
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"a timeout must be a timedelta, such as timedelta(seconds=60), but got {brief(timeout)}.")
    if timeout is not None and timeout < timedelta(milliseconds=1):
        raise BindError(f"a timeout must be at least a millisecond, but got {timeout!r}.")


@final
@attrs.frozen(kw_only=True)
class GroupOptions(Opaque):
    """How the groups of one axis are made. Pass them by axis name to `Backend(options=...)`. Local.

    Attributes:
        backend: a torch backend string, such as "gloo". By default the one that serves the Backend's device.
        timeout: for collectives on these groups. By default the job's.
        pg_options: torch's options for that backend, such as `ProcessGroupNCCL.Options`.
        dedicated: never share a group with an axis of another name, so that their collectives can overlap.
    """

    backend: str | None = None
    timeout: timedelta | None = None
    pg_options: object = None
    dedicated: bool = False

    def __attrs_post_init__(self) -> None:
        check_timeout(self.timeout)
        if not isinstance(self.backend, str | None):
            raise TypeError(f"backend must be a str such as 'gloo', but got {brief(self.backend)}.")
        if not isinstance(self.dedicated, bool):
            raise TypeError(f"dedicated must be True or False, but got {brief(self.dedicated)}.")


class UnusedOptions:
    """Warns of options that have no effect. A later bind may use them, so only likely typos warn before closing."""

    def __init__(self, axes: Iterable[str]) -> None:
        self._given = frozenset(axes)
        self._unused, self._warned = set(self._given), set[str]()

    def note(self, bound: Iterable[Mesh[Any]], adopted: Iterable[Mesh[Any]]) -> None:
        if not self._given:
            return
        names = {name for mesh in bound for name in plain_names(mesh)}
        self._unused -= names
        for name in self._given.intersection(name for mesh in adopted for name in plain_names(mesh)):
            self._warn(name, "do not apply to that axis of an adopted DeviceMesh, whose groups torch has made.")
        for name in sorted(self._unused):
            similar = [other for other in names - self._given if abs(len(other) - len(name)) <= 1]
            if close := difflib.get_close_matches(name.lower(), similar, n=1, cutoff=0.8):
                self._warn(name, f"apply to no axis so far. Did you mean {close[0]!r}?")

    def warn_at_close(self) -> None:
        for name in sorted(self._unused):
            self._warn(name, "had no effect: no mesh that was bound had such an axis.")

    def _warn(self, name: str, text: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            warnings.warn(f"the Backend's options for {name!r} {text}", stacklevel=1)
