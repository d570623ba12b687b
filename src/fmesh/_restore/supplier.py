"""`Supplier`, which is all that the driver knows of where a tree comes from: files, other ranks or a lazy tree."""

import abc
import contextlib
from collections.abc import Sequence

import torch

from fmesh._core.errors import CheckpointError
from fmesh._job.session import Session
from fmesh._outline.nodes import Outline
from fmesh._plan.plan import Wanted


class NotFetched(CheckpointError):
    """A supplier needs bytes that only another rank can read before it can go on."""


class Delivery(abc.ABC):
    """Some wanted boxes that a supplier is ready to fill."""

    def agree(self, session: Session) -> None:  # noqa: B027
        """Takes the collective steps, if any, that `fill` needs first. Every rank must take the same ones."""

    def begin_filling(self, session: Session, outs: Sequence[torch.Tensor]) -> None:  # noqa: B027
        """Takes the collective steps, if any, that already write to the tensors. Every rank must take the same ones."""

    @abc.abstractmethod
    def fill(self, outs: Sequence[torch.Tensor]) -> int:
        """Writes each box into its tensor, converted to that tensor's dtype, and returns how many bytes it fetched.

        All ranks call it at once. A tensor is from `allocate` or is donated, and so may have any strides.
        """


class Supplier(abc.ABC):
    """The driver calls `open`, `outline`, and `prepare` once or more. What raises on one rank fails the call on all."""

    location: str
    """What messages call it."""
    phase = "read"
    """What the log calls the filling."""
    patience = 0.0
    """For how many seconds ranks that see different things look again, as they must where hosts have caches."""

    def open(self, session: Session) -> None:  # noqa: B027
        """Takes the collective steps, if any, that `outline` needs first. Every rank must take the same ones."""

    @abc.abstractmethod
    def outline(self) -> Outline:
        """Returns what there is, or raises CheckpointNotFound. It is local, and is called anew for each look."""

    @abc.abstractmethod
    def prepare(self, wanted: Sequence[Wanted]) -> Delivery:
        """Checks that these boxes of the last outline can be had. It is local, and changes nothing."""

    def fetch_missing(self, session: Session) -> None:  # noqa: B027
        """Takes the collective steps that bring what any rank has raised NotFetched for. The ranks then look again."""

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds each use of the last outline, and raises if what that describes has changed meanwhile."""
        return contextlib.nullcontext()
