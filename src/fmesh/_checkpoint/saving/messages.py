"""What the ranks tell each other during a save, in the order in which it is sent.

No message grows as tensors times ranks. Outlines go by digest, and each distinct one is sent once.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from fmesh._checkpoint.formats.native.document import Document
from fmesh._checkpoint.formats.native.manifest import FileRecord
from fmesh._job.background import FailedWork
from fmesh._job.failures import Failure
from fmesh._job.messages import message
from fmesh._mesh.rank_order import RankOrder
from fmesh._state.copies import Digests

Metrics: TypeAlias = Sequence[tuple[str, float]]
"""Names and numbers."""


@message
@attrs.frozen
class SaveOptions:
    overwrite: bool
    on_mismatch: str
    """The policy, in words."""
    step: int | None = None
    rewind: bool = False

    def __str__(self) -> str:
        own = f"overwrite={self.overwrite}" if self.step is None else f"step {self.step}, rewind={self.rewind}"
        return f"{own}, on_mismatch={self.on_mismatch!r}"


@message
@attrs.frozen
class Arrived:
    """From each rank, where the ranks meet before they propose: the background saves that it knows to have failed."""

    failures: Sequence[FailedWork]


@message
@attrs.frozen
class Settled:
    """From rank 0: these background saves need no further mention."""

    calls: Sequence[int]
    unseen: Sequence[Failure]
    """The failures among them that no rank's program has looked at."""


@message
@attrs.frozen
class OfferedOutline:
    document: Document
    outside: Sequence[int]
    """The places, among the leaves, of the arrays whose mesh leaves the sender out."""


@message
@attrs.frozen
class Proposal:
    """From each rank, until rank 0 has every outline."""

    options: SaveOptions
    digests: Sequence[str]
    """Of its whole outline, or after SplitOff of the common part and its own."""
    family: str
    """Likely to be equal on ranks that have nearly the same arrays."""
    outlines: Mapping[str, OfferedOutline]
    """Those that this rank is to send."""


@message
@attrs.frozen
class SendOutlines:
    """From rank 0: these ranks have outlines that it lacks."""

    ranks: Sequence[int]


@message
@attrs.frozen
class SplitOff:
    """From rank 0, when many outlines differ: offer the keys that it has not seen as a separate part."""

    known_keys: Sequence[int]


@message
@attrs.frozen
class Held:
    """So many leaves in a row, which the same ranks hold."""

    count: int
    rank_set: int
    """A place in the Instructions' `rank_sets`."""


@message
@attrs.frozen
class Idle:
    """So many leaves in a row with nothing to do: they lie outside the mesh, lost to another rank's, or are tied."""

    count: int


@message
@attrs.frozen
class Assignment:
    """For the ranks of one offer. Leaves go by their place in its outline."""

    runs: Sequence[Held | Idle]
    """They cover the leaves in order."""
    renamed: Sequence[tuple[int, str]] = ()
    tied: Sequence[int] = ()
    """Arrays that are compared but not written, because another name has their data."""
    on_several_meshes: Sequence[tuple[int, int]] = ()
    """Arrays that other holders have on another mesh, each with a number that is the same for all its holders."""


@message
@attrs.frozen
class Instructions:
    """From rank 0, once it has the union."""

    rank_sets: Sequence[RankOrder]
    assignments: Mapping[str, Assignment]
    """By digest. One rank's offer that shares nothing with another is left out: it holds all its leaves alone."""


@message
@attrs.frozen
class Go:
    location: str
    generation: str
    instructions: Instructions
    replacing: Sequence[str]
    """Files of the checkpoint that is overwritten. The new data files are no more open than these."""


@message
@attrs.frozen
class Report:
    """From each rank, after writing."""

    file: FileRecord | None
    array_bytes: int
    """What it wrote of the manifest's arrays."""
    values: Mapping[str, Sequence[Any]]
    """For each of its offers, the plain values that it is the lowest holder of."""
    digests: Digests
    metrics: Metrics = ()
    milliseconds: int = 0
