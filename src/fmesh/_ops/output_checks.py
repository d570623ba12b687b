"""Checks that the outputs of a `shard_map` are what their specs say: of one shape, and equal along the other axes.

Each rank has a weight for each axis, and along that axis the weights add up to zero. So when the ranks add up their
weighted digests, modulo 2**64, equal ones cancel. The sum has a fixed size, and shows the axis and the output.
"""

import collections
import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from fmesh._binding.calls import kept_by
from fmesh._binding.handles import LiveMesh, live_mesh
from fmesh._binding.late_checks import LateChecks, costs_a_wait
from fmesh._core.errors import BindError
from fmesh._core.text import some
from fmesh._mesh.queries import mesh_text
from fmesh._ops.collectives import add_up
from fmesh._tensors.fingerprints import fingerprint_on_device
from fmesh._torch.collectives import take_digest
from fmesh._torch.compiling import at_run_time
from fmesh._torch.cuda import start_copy_to_host

_SLOTS = 32
"""The digests of a call go into this many sums for each axis. The blocks share those from `_BLOCKS` on."""
_CALLS, _FORMS, _COLLECTIVES, _BLOCKS = range(4)


class CheckedBlock(NamedTuple):
    name: str | None
    """What messages call the output, or None for inputs."""
    equal_along: Sequence[str]


class _CheckHistory:
    """What the checks of a Backend's calls remember."""

    def __init__(self) -> None:
        self.begun: collections.Counter[str] = collections.Counter()
        """How many calls on each handle have begun since the last check."""
        self.passed: set[tuple[str, str]] = set()
        """The handles and outputs of the calls whose last check has passed."""


@at_run_time(fake=lambda _: None)
def count_call(handle: str) -> None:
    """A rank that leaves a call through an exception would pair its next one with the others' present one."""
    kept_by(live_mesh(handle).backend, _CheckHistory).begun[handle] += 1


def check_outputs(handle: str, checked: Sequence[tuple[Tensor, CheckedBlock]], facts: str, refusal: str | None) -> None:
    """Raises on every rank of the mesh, on a GPU perhaps in the next call. `facts` must be equal on all ranks too.

    A rank with a `refusal` of its own raises that, but only once the others have learnt of it.
    """
    live, blocks = live_mesh(handle), [block.detach() for block, _ in checked]
    if live.mesh.size > 1 and not live.is_fake and not any(block.is_meta for block in blocks):
        described = json.dumps([each for _, each in checked])  # A compiled graph can hold only plain constants.
        evidence = _evidence(handle, blocks, described, f"{facts} {refusal}")
        _judge(handle, add_up(live.axes, evidence), described, refusal)
    elif refusal is not None:
        raise BindError(refusal)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


@functools.lru_cache(maxsize=64)
def _weights(sizes_and_places: tuple[tuple[int, int], ...]) -> list[int]:
    """Returns a rank's weight for each axis: a hash of its coordinates, less that of the next rank along the axis."""
    places, weights = [place for _, place in sizes_and_places], []
    for at, (size, place) in enumerate(sizes_and_places):
        own, following = repr(places), repr([*places[:at], (place + 1) % size, *places[at + 1 :]])
        weights.append(xxh3_64_intdigest(own.encode(), at) - xxh3_64_intdigest(following.encode(), at))
    return weights


def _slot(number: int) -> int:
    return _BLOCKS + number % (_SLOTS - _BLOCKS)


def _empty_evidence(handle: str, *_: object) -> Tensor:
    live = live_mesh(handle)
    return torch.zeros(_SLOTS, len(live.axes), dtype=torch.int64, device=live.backend.device)


@at_run_time(fake=_empty_evidence)
def _evidence(handle: str, blocks: list[Tensor], described: str, facts: str) -> Tensor:
    """Returns this rank's weighted digests, by slot and axis."""
    live, outputs = live_mesh(handle), [CheckedBlock(*each) for each in json.loads(described)]
    weights, device = _weights(tuple([(axis.size, axis.place) for axis in live.axes])), live.backend.device
    forms = [(each.name, block.shape, block.dtype) for each, block in zip(outputs, blocks, strict=True)]
    begun = kept_by(live.backend, _CheckHistory).begun[handle]
    digests = begun, xxh3_64_intdigest(ascii((facts, forms)).encode())
    rows = [[_signed(weight * digest) for weight in weights] for digest in digests]
    made = [take_digest(axis.group) if axis.size > 1 else 0 for axis in live.axes]
    rows.append([_signed(weight * digest) for weight, digest in zip(weights, made, strict=True)])
    for each in outputs:
        pairs = zip(live.axes, weights, strict=True)
        rows.append([_signed(weight) if axis.name in each.equal_along else 0 for axis, weight in pairs])
    table, evidence = torch.tensor(rows, device="cpu").to(device, non_blocking=True), _empty_evidence(handle)
    evidence[:_BLOCKS] = table[:_BLOCKS]
    for number, (each, block) in enumerate(zip(outputs, blocks, strict=True)):
        if each.equal_along:
            # The factor keeps two outputs in one slot from making up for each other.
            evidence[_slot(number)] += table[_BLOCKS + number] * fingerprint_on_device(block, device) * (2 * number + 1)
    return evidence


@at_run_time(fake=lambda *_: None)
def _judge(handle: str, sums: Tensor, described: str, refusal: str | None) -> None:
    live, read = live_mesh(handle), start_copy_to_host(sums)
    history = kept_by(live.backend, _CheckHistory)
    del history.begun[handle]
    if refusal is not None:
        raise BindError(refusal)
    late, passed = kept_by(live.backend, LateChecks), history.passed
    is_late = (handle, described) in passed and costs_a_wait(live.backend.device)

    def conclude() -> Exception | None:
        error = _error_of(live, read().tolist(), described)
        (passed.add if error is None else passed.discard)((handle, described))
        if error is not None and is_late:
            error.add_note("This error is from the shard_map before, whose results are wrong.")
        return error

    late.read(handle)
    if is_late:
        late.put(handle, conclude)
    elif (error := conclude()) is not None:
        raise error


def _error_of(live: LiveMesh, sums: Sequence[Sequence[int]], described: str) -> BindError | None:
    slot = next((slot for slot, row in enumerate(sums) if any(row)), None)
    if slot is None:
        return None
    names = tuple([axis.name for axis, left in zip(live.axes, sums[slot], strict=True) if left])
    axes, mesh = repr(names if names[1:] else names[0]), mesh_text(live.mesh)
    if slot == _CALLS:
        return BindError(
            f"the ranks along {axes} of mesh {mesh} are not in the same call of shard_map, since some have left an "
            "earlier one through an exception. The results are wrong, and collectives no longer pair. End the job."
        )
    if slot == _FORMS:
        return BindError(
            f"all ranks must return blocks of the same shapes and dtypes from shard_map, with the same specs and plain "
            f"values, but along {axes} of mesh {mesh} they differ, or one rank's call was refused. Pad what depends on "
            "the data, and return a number that differs between ranks as a tensor."
        )
    if slot == _COLLECTIVES:
        return BindError(
            f"the ranks along an axis must make the same collectives in one order, with blocks of one shape and dtype, "
            f"but along {axes} of mesh {mesh} they have not. The results are wrong."
        )
    found = [name for number, (name, _) in enumerate(json.loads(described)) if _slot(number) == slot]
    if None in found:
        return BindError(
            f"an input of shard_map is replicated along {axes} of mesh {mesh}, but now differs there. BatchNorm does "
            "that to its running statistics. Give it clones of them, and return their pmean."
        )
    return BindError(
        f"an output of shard_map must be equal along the axes that its spec leaves out, but "
        f"{some(found, separator=' or ')} differs along {axes} of mesh {mesh}. If a sum is missing, return "
        f"axes.psum(x, {axes}). If the ranks hold different parts of it, name {axes} in out_specs."
    )
