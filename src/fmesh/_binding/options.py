"""Per-axis settings for process groups."""

from datetime import timedelta
from typing import final

import attrs

from fmesh._core.errors import BindError
from fmesh._core.public import Public
from fmesh._core.text import brief
from fmesh._core.value import Leaf


def check_timeout(timeout: object) -> None:
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"a timeout must be a timedelta, such as timedelta(seconds=60), but got {brief(timeout)}.")
    if timeout is not None and timeout < timedelta(milliseconds=1):
        raise BindError(f"a timeout must be at least a millisecond, but got {timeout!r}.")


@final
@attrs.frozen(kw_only=True)
class GroupOptions(Leaf, metaclass=Public):
    """How the groups of one axis are made. Pass them by axis name to `Backend(options=...)`.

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
