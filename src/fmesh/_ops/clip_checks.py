"""The checks that ride on the all-reduce of `clip_grad_norm_`: that replicas agree, and that all ranks call alike.

Each rank multiplies its values by weights that add up to zero over the set. Equal values then cancel in the sum, and
whatever is left over is a difference. So any number of sets can share a vector of fixed length.
"""

import collections
import functools
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import attrs
import torch
import torch.distributed as dist
import xxhash

from fmesh._binding.bound import BoundMesh
from fmesh._binding.calls import kept_by
from fmesh._binding.late_checks import LateChecks, costs_a_wait
from fmesh._core.errors import BindError
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text
from fmesh._torch.cuda import start_copy_to_host

T = TypeVar("T")

WIDTH = 128
"""The number of floats by which replicas are compared."""
MODULUS = 268_435_399
"""A prime so small that float64 adds the residues of the largest world exactly."""
_SUMS = WIDTH // 2
_PRIME = 2**31 - 1
_TOLERANCE = 0.01
"""Each replica may lie this far from their mean, relative to its norm. Ranks that each compute a gradient for
themselves, as for a layer outside TP, can differ by rounding in bfloat16."""
_WAYS_OUT = (
    "If an axis holds other parameters throughout, as pipeline stages do, name it in `distinct`. Experts beside shared "
    "layers must be DTensors that are sharded over their axis. Otherwise, average the gradients before clipping."
)
_IT_WAS_EARLIER = "This error is from the last clip_grad_norm_, which returned NaN and changed no gradient."


@attrs.frozen(eq=False)
class Replicas:
    """The size of a set of ranks that must hold equal values, and the weights of one rank in it."""

    count: int
    integer_weight: int
    float_weights: tuple[float, ...]

    def weigh_integer(self, value: int) -> int:
        """Weighs a value so that the results add up to a multiple of MODULUS if all the ranks pass the same."""
        return value * self.integer_weight % MODULUS

    def weigh_floats(self, values: torch.Tensor) -> torch.Tensor:
        """Weighs WIDTH values so that the results add up to zeros if all the ranks pass the same."""
        return values * _to_device(self.float_weights, values.device)


def _to_device(values: Sequence[float], device: torch.device) -> torch.Tensor:
    """Returns the values as a float64 tensor, without waiting for the device."""
    return torch.tensor(values, dtype=torch.float64, device="cpu").to(device, non_blocking=True)


@functools.lru_cache(maxsize=4096)
def code_of(*numbers: float) -> int:
    """Hashes the numbers. Python's hash of a tuple is nearly linear, so sums of those would hide swapped numbers."""
    return xxhash.xxh3_64_intdigest(repr(list(map(float, numbers))).encode())


def _draws(rank: int) -> list[int]:
    draw = random.Random(rank)
    return [draw.randrange(MODULUS) for _ in range(1 + WIDTH)]


@functools.lru_cache(maxsize=256)
def replicas_among(ranks: frozenset[int], rank: int) -> Replicas:
    """Returns a rank's weights: its random numbers less those of the next rank in a ring, so that all cancel."""
    ring = sorted(ranks)
    # In rank order, two stages of many ranks each would meet at only two links, and their difference would be diluted.
    random.Random(0).shuffle(ring)
    following = ring[(ring.index(rank) + 1) % len(ring)]
    integer, *rest = [own - other for own, other in zip(_draws(rank), _draws(following), strict=True)]
    return Replicas(len(ring), integer, tuple([each / MODULUS for each in rest]))


def code_of_shapes(gradients: Iterable[tuple[torch.Tensor, Replicas, bool]]) -> int:
    """Returns a code that cancels between replicas with gradients of equal shapes, the Partial ones in one order."""
    codes, partials = collections.Counter[Replicas](), collections.Counter[Replicas]()
    for given, replicas, is_partial in gradients:
        partials[replicas] += is_partial
        codes[replicas] += code_of(*given.shape, partials[replicas] if is_partial else 0)
    return sum(replicas.weigh_integer(code) for replicas, code in codes.items()) % MODULUS


@functools.lru_cache(maxsize=1024)
def _row_weights(rows: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Returns numbers that look random, with a mean square of about 1. They are the same on every rank."""
    scrambled = (torch.arange(rows, device=device) + 1_234_567_891) * 950_706_376 % _PRIME
    return ((scrambled * scrambled % _PRIME / _PRIME - 0.5) * math.sqrt(12)).to(dtype)


def _column_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Lays the elements out in weighted rows of _SUMS, and adds the rows. The result has about the tensor's 2-norm."""
    flat = (tensor.real + tensor.imag if tensor.is_complex() else tensor).reshape(-1)
    if len(flat) % _SUMS:
        flat = torch.nn.functional.pad(flat, (0, -len(flat) % _SUMS))
    return _row_weights(len(flat) // _SUMS, flat.dtype, flat.device) @ flat.view(-1, _SUMS)


def summary_of(tensors: Sequence[torch.Tensor], order: float) -> torch.Tensor:
    """Adds up each tensor's column sums, scaled to about its norm. The order of the tensors does not matter."""
    scales = _to_device([math.sqrt(_SUMS) * each.numel() ** (1 / order - 0.5) for each in tensors], tensors[0].device)
    with torch.autocast(tensors[0].device.type, enabled=False):
        return (scales[:, None] * torch.stack(list(map(_column_sums, tensors)))).sum(0)


class CallFacts(NamedTuple, Generic[T]):
    """What a rank knows of its call on the host. These are added up over the ranks."""

    has_partial: T
    has_parameters: T
    got_iterator: T
    got_used_generator: T
    arguments_code: T
    shapes_code: T


class Verdict(NamedTuple, Generic[T]):
    """What the sum over all ranks shows of a call. It is the same on every rank."""

    any_failed: T
    arguments_differ: T
    is_used_up: T
    shapes_differ: T
    values_differ: T
    any_partial: T


def evidence(
    facts: CallFacts[int],
    summaries: Mapping[Replicas, tuple[torch.Tensor, torch.Tensor]],
    device: torch.device,
    *,
    has_failed: bool,
) -> torch.Tensor:
    """Returns this rank's part of the sum that `verdict_of` reads.

    Args:
        summaries: for each set of replicas, the summary and the norm of this rank's gradients in it.
    """
    sketch = torch.zeros(WIDTH, dtype=torch.float64, device=device)
    energy = sketch.new_zeros(1)  # What is left of the sketch is measured against this.
    for replicas, (summary, norm) in summaries.items():
        # The summary tells apart gradients of like norms.
        weighted = replicas.weigh_floats(torch.cat([summary, norm.expand(WIDTH - _SUMS)]))
        sketch, energy = sketch + weighted, energy + weighted.square().sum()
    return torch.cat([_to_device([has_failed, *facts], device), energy, sketch])


def verdict_of(sums: torch.Tensor) -> Verdict[torch.Tensor]:
    """Reads the sum of all ranks' `evidence`, on the device."""
    failures, counts, energy, sketch = sums.split([1, len(CallFacts._fields), 1, WIDTH])
    total = CallFacts(*counts)
    return Verdict(
        any_failed=failures[0] > 0,
        arguments_differ=total.arguments_code % MODULUS != 0,
        is_used_up=(total.got_used_generator > 0) | ((total.got_iterator > 0) & (total.has_parameters == 0)),
        shapes_differ=total.shapes_code % MODULUS != 0,
        # With a NaN or an infinity this is false, and the norm shows it.
        values_differ=sketch.square().sum() > _TOLERANCE**2 * energy[0],
        any_partial=total.has_partial > 0,
    )


class _History:
    """What the verdicts on a Backend's meshes have shown. All the ranks of a mesh know the same of it."""

    def __init__(self) -> None:
        self.passed_last: set[Mesh[Any]] = set()
        self.had_partials: set[Mesh[Any]] = set()


class Checker:
    """Brings the verdict of one call to the host, at once or one call late, and raises its error.

    Making a Checker raises the error of the call before, if that is still unread.
    """

    def __init__(self, bound: BoundMesh[Any], distinct: tuple[str, ...]) -> None:
        self._mesh, self._distinct = bound.mesh, distinct
        # A fake group moves no data, so its sums say nothing.
        self._is_fake = any(dist.get_backend(bound.group(axis)) == "fake" for axis in self._mesh.axis_names)
        self._late, self._history = kept_by(bound.backend, LateChecks), kept_by(bound.backend, _History)
        self._late.read(self._mesh)
        may_be_late = self._mesh in self._history.passed_last and self._mesh not in self._history.had_partials
        self.waits = not (self._is_fake or (may_be_late and costs_a_wait(bound.backend.device)))
        """Whether this call reads its own verdict."""

    def may_reduce_partials(self, verdict: Verdict[torch.Tensor]) -> bool:
        """Returns whether any rank has Partial gradients and all agree on them. It waits for the device."""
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
    """Returns whether anything is wrong. The answer is a tensor or a bool, as the verdict's fields are."""
    differs = verdict.arguments_differ | verdict.shapes_differ | verdict.values_differ
    return verdict.any_failed | verdict.is_used_up | differs


def _start_reading(verdict: Verdict[torch.Tensor]) -> Callable[[], Verdict[bool]]:
    read = start_copy_to_host(torch.stack(verdict))
    return lambda: Verdict(*read().numpy().tolist())


def _error_of(verdict: Verdict[bool], mesh: Mesh[Any], distinct: tuple[str, ...]) -> Exception | None:
    """Returns the error that every rank raises. There is none if a rank has failed, since that rank raises its own."""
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
