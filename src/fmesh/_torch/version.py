"""Which torch releases the rest of this package was checked against."""

import torch

from fmesh._core.errors import BindError

OLDEST, NEWEST = (2, 11), (2, 16)
TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])


def check_version() -> None:
    if not OLDEST <= TORCH <= NEWEST:
        oldest, newest, found = (".".join(map(str, version)) for version in (OLDEST, NEWEST, TORCH))
        raise BindError(
            f"fmesh makes process groups on torch {oldest} to {newest}, but this is torch {found}, whose "
            "internals it has not been checked against. Install a torch in that range, or upgrade fmesh."
        )
