"""Checks, within one sum over all ranks, that each set of replicas holds the same values.

Each rank multiplies its values by weights that add up to zero over the set. Equal values then cancel in the sum, and
whatever is left over is a difference. So any number of sets can share a vector of fixed length.
"""

import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import attrs
import torch
import torch.distributed as dist
import xxhash

from fmesh._binding.bound import BoundMesh
from fmesh._binding.calls import kept_by
from fmesh._binding.late_checks import LateChecks
from fmesh._core.errors import BindError
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text

WIDTH = 128
"""How many floats are compared."""
MODULUS = 268_435_399
"""A prime so small that float64 adds the residues of the largest world exactly."""


@attrs.frozen(eq=False)
class Replicas:
    """A set of ranks, as one of them sees it."""

    count: int
    integer_weight: int
    float_weights: tuple[float, ...]

    def weigh_integer(self, value: int) -> int:
        """The results add up to a multiple of MODULUS if all the ranks pass the same value."""
        return value * self.integer_weight % MODULUS

    def weigh_floats(self, values: torch.Tensor) -> torch.Tensor:
        """The results add up to zeros if all the ranks pass the same WIDTH values."""
        return values * to_device(self.float_weights, values.device)


def to_device(values: Sequence[float], device: torch.device) -> torch.Tensor:
    """In float64, and without waiting for the device."""
    return torch.tensor(values, dtype=torch.float64, device="cpu").to(device, non_blocking=True)


@functools.lru_cache(maxsize=4096)
def code_of(*numbers: float) -> int:
    """Python's own hash of a tuple is nearly linear, so sums of those would hide swapped numbers."""
    return xxhash.xxh3_64_intdigest(repr(list(map(float, numbers))).encode())


def _draws(rank: int) -> list[int]:
    draw = random.Random(rank)
    return [draw.randrange(MODULUS) for _ in range(1 + WIDTH)]


@functools.lru_cache(maxsize=256)
def replicas_among(ranks: frozenset[int], rank: int) -> Replicas:
    """A rank's weights are its own random numbers less those of the next rank in a ring, so they cancel round it."""
    ring = sorted(ranks)
    # In rank order, two stages of many ranks each would meet at only two links, and their difference would be diluted.
    random.Random(0).shuffle(ring)
    following = ring[(ring.index(rank) + 1) % len(ring)]
    integer, *rest = [own - other for own, other in zip(_draws(rank), _draws(following), strict=True)]
    return Replicas(len(ring), integer, tuple([each / MODULUS for each in rest]))


_SUMS = WIDTH // 2


_PRIME = 2**31 - 1


@functools.lru_cache(maxsize=1024)
def _row_weights(rows: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Numbers that look random, with a mean square of about 1. They are the same on every rank."""
    scrambled = (torch.arange(rows, device=device) + 1_234_567_891) * 950_706_376 % _PRIME
    return ((scrambled * scrambled % _PRIME / _PRIME - 0.5) * math.sqrt(12)).to(dtype)


def _column_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Of its elements, laid out in rows of _SUMS with a weight for each row. They are about as long as its 2-norm."""
    flat = (tensor.real + tensor.imag if tensor.is_complex() else tensor).reshape(-1)
    if len(flat) % _SUMS:
        flat = torch.nn.functional.pad(flat, (0, -len(flat) % _SUMS))
    return _row_weights(len(flat) // _SUMS, flat.dtype, flat.device) @ flat.view(-1, _SUMS)


def _summary(tensors: Sequence[torch.Tensor], order: float) -> torch.Tensor:
    """Every element counts in it. Each tensor's sums are scaled to about its norm, and added, so no order counts."""
    scales = to_device([math.sqrt(_SUMS) * each.numel() ** (1 / order - 0.5) for each in tensors], tensors[0].device)
    with torch.autocast(tensors[0].device.type, enabled=False):
        return (scales[:, None] * torch.stack(list(map(_column_sums, tensors)))).sum(0)


T = TypeVar("T")


_TOLERANCE = 0.01
"""Each replica may lie this far from their mean, relative to its norm. Ranks that each compute a gradient for
themselves, as for a layer outside TP, can differ by rounding in bfloat16."""


class Claims(NamedTuple, Generic[T]):
    """What a rank knows of its call on the host. These are added up over the ranks."""

    has_partial: T
    has_parameters: T
    got_iterator: T
    got_used_generator: T
    arguments_code: T
    shapes_code: T


class Verdict(NamedTuple, Generic[T]):
    """It is the same on every rank."""

    any_failed: T
    arguments_differ: T
    is_used_up: T
    shapes_differ: T
    values_differ: T
    any_partial: T


_WAYS_OUT = (
    "If an axis holds other parameters throughout, as pipeline stages do, name it in `distinct`. Experts beside shared "
    "layers must be DTensors that are sharded over their axis. Otherwise, average the gradients before clipping."
)
_IT_WAS_EARLIER = "This error is from the last clip_grad_norm_, which returned NaN and changed no gradient."


class _History:
    """What the verdicts on a Backend's meshes have shown. All the ranks of a mesh know the same of it."""

    def __init__(self) -> None:
        self.passed_last: set[Mesh[Any]] = set()
        self.had_partials: set[Mesh[Any]] = set()


def _costs_a_wait(device: torch.device) -> bool:
    return device.type != "cpu"


class Checker:
    """For one call. Making it raises the error of the call before, if that is still unread."""

    def __init__(self, bound: BoundMesh[Any], distinct: tuple[str, ...]) -> None:
        self._mesh, self._distinct = bound.mesh, distinct
        # A fake group moves no data, so its sums say nothing.
        self._is_fake = any(dist.get_backend(bound.group(axis)) == "fake" for axis in self._mesh.axis_names)
        self._late, self._history = kept_by(bound.backend, LateChecks), kept_by(bound.backend, _History)
        self._late.read(self._mesh)
        may_be_late = self._mesh in self._history.passed_last and self._mesh not in self._history.had_partials
        self.waits = not (self._is_fake or (may_be_late and _costs_a_wait(bound.backend.device)))
        """Whether this call reads its own verdict."""

    def may_reduce_partials(self, verdict: Verdict[torch.Tensor]) -> bool:
        """Whether any rank has Partial gradients, and all agree on them. It waits for the device."""
        found = _start_reading(verdict)()
        return found.any_partial and not _is_refused(found)

    def judge(self, verdict: Verdict[torch.Tensor]) -> torch.Tensor:
        """Raises the call's error, or leaves it for later. The result says on the device whether it is refused."""
        if self._is_fake:
            return verdict.any_failed
        read = _start_reading(verdict)
        if not self.waits:
            self._late.put(self._mesh, lambda: self._conclude(read()))
        elif (error := self._conclude(read())) is not None:
            raise error
        refused: torch.Tensor = _is_refused(verdict)
        return refused

    def _conclude(self, verdict: Verdict[bool]) -> Exception | None:
        if verdict.any_partial:
            self._history.had_partials.add(self._mesh)
        if _is_refused(verdict):
            self._history.passed_last.discard(self._mesh)
        else:
            self._history.passed_last.add(self._mesh)
        error = _error_of(verdict, self._mesh, self._distinct)
        if error is not None and not self.waits:
            error.add_note(_IT_WAS_EARLIER)
        return error


def _is_refused(verdict: Verdict[Any]) -> Any:
    """On the device or on the host, as the verdict is."""
    differs = verdict.arguments_differ | verdict.shapes_differ | verdict.values_differ
    return verdict.any_failed | verdict.is_used_up | differs


def _start_reading(verdict: Verdict[torch.Tensor]) -> Callable[[], Verdict[bool]]:
    """Starts a copy to the host. The result waits for that copy, but for no work that is queued after it."""
    flags = torch.stack(verdict)
    copy = flags.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(flags.device).record_event() if flags.is_cuda else None

    def read() -> Verdict[bool]:
        if copied is not None:
            copied.synchronize()
        return Verdict(*copy.numpy().tolist())

    return read


def _error_of(verdict: Verdict[bool], mesh: Mesh[Any], distinct: tuple[str, ...]) -> Exception | None:
    """The error of every rank. There is none where a rank has failed, since that rank raises its own."""
    replicas = f"the ranks of {mesh_text(mesh)} count as replicas, except as a gradient's sharding says"
    replicas += f" and along {distinct}" if distinct else ""
    if verdict.any_failed:
        return None
    if verdict.arguments_differ:
        return BindError(
            f"all the ranks of {mesh_text(mesh)} must pass the same max_norm, distinct and norm_type, but they differ."
        )
    if verdict.is_used_up:
        return ValueError(
            f"`parameters` must give all of a rank's parameters, but on {mesh_text(mesh)} it is an iterator that is "
            "empty or has been used. Call model.parameters() anew for each call, or pass a list."
        )
    if verdict.shapes_differ:
        return BindError(
            f"{replicas}, but some lack a gradient that others have, or list their Partial gradients in another order. "
            f"A replica that left a parameter unused needs that gradient too. {_WAYS_OUT}"
        )
    if verdict.values_differ:
        return BindError(f"{replicas}, but their gradients differ by more than rounding explains. {_WAYS_OUT}")
    return None
