"""What the ranks tell each other during a save, in the order in which it is sent.

No message grows as tensors times ranks. Outlines go by digest, and each distinct one is sent once.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import attrs
from xxhash import xxh3_128_hexdigest

from fmesh._checkpoint.formats.native.document import Document
from fmesh._checkpoint.formats.native.manifest import FileRecord
from fmesh._job import messages
from fmesh._job.messages import message
from fmesh._mesh.rank_order import RankOrder

OnMismatch: TypeAlias = Literal["error", "first"]


def digest(value: object) -> str:
    """Of anything that a message can hold."""
    return xxh3_128_hexdigest(messages.encode(value).encode())[:24]


@message
@attrs.frozen
class SaveOptions:
    overwrite: bool
    on_mismatch: OnMismatch

    @property
    def must_agree(self) -> bool:
        return self.on_mismatch == "error"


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
class Assignment:
    """For the ranks of one offer. Leaves go by their place in its outline."""

    holders: Sequence[tuple[int | None, int]]
    """Runs of leaves: a place in `rank_sets`, or None where there is nothing to do, and the length of the run."""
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
    """By digest. An offer of one rank that shares nothing with another has none."""


@message
@attrs.frozen
class Go:
    location: str
    generation: str
    instructions: Instructions


@message
@attrs.frozen
class Group:
    """Leaves that several ranks hold alike. A rank reports one digest for each of its groups."""

    id: str
    rule: Literal["equal", "complete", "trusted"]
    """Equal: a difference is an error. Complete: so is a rank that lacks the group. Trusted: it is only a warning."""
    size: int = 0
    """The number of ranks in a complete group."""


@message
@attrs.frozen
class Report:
    """From each rank, after writing."""

    file: FileRecord | None
    array_bytes: int
    """What it wrote of the manifest's arrays."""
    values: Mapping[str, Sequence[Any]]
    """For each of its offers, the plain values that it is the lowest holder of."""
    digests: Sequence[tuple[Group, str]]


@message
@attrs.frozen
class Difference:
    """From rank 0: two ranks differ in a group, or if they are the same rank, others lack that group."""

    group: Group
    first: int
    second: int


@message
@attrs.frozen
class Fingerprint:
    """From the ranks of a Difference, for each leaf of the group, so that the paths can be named."""

    path: Sequence[Any]
    contents: Any
