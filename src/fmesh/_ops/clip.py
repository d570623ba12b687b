"""`clip_grad_norm_`: which ranks hold each gradient, and one norm over all of them."""

import contextlib
import functools
import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate

from fmesh._binding.bound import BoundMesh
from fmesh._core.errors import BindError
from fmesh._core.text import brief, name_ranks
from fmesh._mesh.mesh import A, Mesh
from fmesh._mesh.queries import axis_number, holds, mesh_text
from fmesh._ops.clip_checks import (
    CallFacts,
    Checker,
    Replicas,
    Verdict,
    code_of,
    code_of_shapes,
    evidence,
    replicas_among,
    summary_of,
    verdict_of,
)
from fmesh._torch import foreach
from fmesh._torch.dispatch import is_simulating_ranks
from fmesh._torch.dtensor import local_of, spec_of, waited
from fmesh._torch.meshes import MeshReader

_EPSILON = 1e-6  # torch's own `clip_grad_norm_` uses the same value.


class _Gradient(NamedTuple):
    """One of this rank's gradients."""

    given: torch.Tensor
    replicas: Replicas
    """The ranks that hold this rank's shard of it."""
    is_partial: bool = False

    @property
    def local(self) -> torch.Tensor:
        return local_of(self.given) if isinstance(self.given, DTensor) else waited(self.given)

    def elements(self) -> torch.Tensor:
        """Returns this rank's elements with their true values. For a Partial gradient that is collective."""
        local = self.local
        if self.is_partial and isinstance(self.given, DTensor):
            # The shard is reduced as if it were whole, so that no plan of torch's for a packed tensor is needed.
            placements = [each if isinstance(each, Partial) else Replicate() for each in self.given.placements]
            local = waited(DTensor.from_local(local, self.given.device_mesh, placements).full_tensor())
        return local.coalesce().values() if local.is_sparse else local


@contextlib.contextmanager
def _noted_in(errors: list[Exception]) -> Iterator[None]:
    """Collects an error for raising later, since the other ranks are waiting in collectives."""
    try:
        yield
    except Exception as error:
        errors.append(error)


def _peers(mesh: Mesh[Any], distinct: tuple[str, ...], rank: int) -> tuple[int, ...]:
    """Returns the ranks that have the same parameters as `rank`."""
    same = [axis for axis in mesh.axis_names if axis not in distinct]
    return mesh[same].ranks(rank) if same else (rank,)


@functools.lru_cache(maxsize=64)
def _plain_replicas(mesh: Mesh[Any], distinct: tuple[str, ...], rank: int) -> Replicas:
    return replicas_among(frozenset(_peers(mesh, distinct, rank)), rank)


@functools.lru_cache(maxsize=1024)
def _sharded_replicas(
    own: Mesh[Any], split: tuple[str, ...], mesh: Mesh[Any], distinct: tuple[str, ...], rank: int
) -> Replicas:
    """Returns the replicas of this rank's shard of a gradient that the axes `split` of the mesh `own` cut."""
    in_mesh, holders = set(mesh.ranks(rank)), set[int]()
    # A DTensor that is replicated over a `distinct` axis is one parameter on all those ranks, and on their peers.
    for other in _peers(own, split, rank):
        if other in in_mesh and other not in holders:
            holders.update(_peers(mesh, distinct, other))
    if absent := [holder for holder in holders if not holds(own, holder)]:
        raise BindError(
            f"a gradient lies on {mesh_text(own)}, which leaves out {name_ranks(absent)}, so it is not clear whether "
            "they hold replicas of it. If they hold other parameters, as pipeline stages do, name that axis of "
            f"{mesh_text(mesh)} in `distinct`. If they hold replicas, pass a mesh without them."
        )
    if split:
        shards = own[split]
        if absent := sorted(set(shards.ranks(rank)) - in_mesh):
            raise BindError(
                f"`mesh` must span the ranks that train the model, but a gradient on {mesh_text(own)} also has shards "
                f"on {name_ranks(absent)}, outside {mesh_text(mesh)}."
            )
        place = shards.coordinate(rank)
        holders = {holder for holder in holders if shards.coordinate(holder) == place}
    return replicas_among(frozenset(holders), rank)


def _find_gradients(
    parameters: Sequence[object], bound: BoundMesh[Any], distinct: tuple[str, ...], errors: list[Exception]
) -> list[_Gradient]:
    """Returns each gradient once, however often its parameter is listed. A refused one stays, to be reduced."""
    reader, rank, found = MeshReader(), bound.backend.rank, []
    kinds: dict[tuple[int, Any], tuple[Replicas, bool] | None] = {}
    plain = _plain_replicas(bound.mesh, distinct, rank)

    def kind_of(grad: DTensor) -> tuple[Replicas, bool] | None:
        own, placements, replicas = reader.read(grad.device_mesh)[0], grad.placements, plain
        if not holds(own, rank):
            return None
        partials = [each for each in placements if isinstance(each, Partial)]
        pairs = zip(own.axis_names, placements, strict=True)
        split = tuple([axis for axis, each in pairs if not isinstance(each, Replicate | Partial)])
        with _noted_in(errors):
            if any(each.reduce_op == "product" for each in partials):
                raise BindError(f"a gradient that is placed as {placements} cannot be scaled. Redistribute it first.")
            replicas = _sharded_replicas(own, split, bound.mesh, distinct, rank)
        return replicas, bool(partials)

    if odd := [each for each in parameters if not isinstance(each, torch.Tensor)]:
        errors.append(
            TypeError(f"expected parameters, as from model.parameters(), but got {brief(odd[0])} among them.")
        )
    grads = [each.grad for each in parameters if isinstance(each, torch.Tensor)]
    for grad in {id(grad): grad for grad in grads if grad is not None}.values():
        if not isinstance(grad, DTensor):
            found.append(_Gradient(grad, plain))
            continue
        if (key := (id(spec_of(grad).mesh), spec_of(grad).placements)) not in kinds:
            kinds[key] = kind_of(grad)
        if (kind := kinds[key]) is not None:
            found.append(_Gradient(grad, *kind))
    return found


def _own_share(
    gradients: Sequence[_Gradient], facts: CallFacts[int], order: float, device: torch.device, errors: list[Exception]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns this rank's amount and its evidence for the checks, both in float64 on the device.

    The amount is what the rank adds to the norm's power, or for the infinity norm its largest element.
    """
    zero, is_max = torch.zeros((), dtype=torch.float64, device=device), order == math.inf
    amounts: dict[Replicas, torch.Tensor] = {}
    summaries: dict[Replicas, torch.Tensor] = {}

    def add(tensors: Sequence[torch.Tensor], replicas: Replicas) -> None:
        with _noted_in(errors):
            norms, earlier = foreach.norms(tensors, order).double().to(device), amounts.get(replicas, zero)
            amounts[replicas] = earlier.maximum(norms.max()) if is_max else earlier + norms.pow(order).sum()
            if replicas.count > 1 and not is_max:  # The largest element is right, whoever holds what.
                summaries[replicas] = summaries.get(replicas, zero) + summary_of(tensors, order).to(device)

    groups: dict[tuple[Replicas, torch.device, torch.dtype], list[torch.Tensor]] = {}
    for gradient in gradients:
        if not (local := gradient.elements()).numel():
            continue
        if gradient.is_partial:  # Its reduced copy is not kept.
            add([local], gradient.replicas)
        else:
            groups.setdefault((gradient.replicas, local.device, local.dtype), []).append(local)
    for (replicas, _, _), tensors in groups.items():
        add(tensors, replicas)

    amount = zero
    for replicas, each in amounts.items():
        amount = amount.maximum(each) if is_max else amount + each / replicas.count
    with_norms = {replicas: (each, amounts[replicas].pow(1 / order)) for replicas, each in summaries.items()}
    return amount, evidence(facts, with_norms, device, has_failed=bool(errors))


def _all_reduce(
    amount: torch.Tensor, sums: torch.Tensor, order: float, bound: BoundMesh[Any]
) -> tuple[torch.Tensor, Verdict[torch.Tensor]]:
    """Adds up the ranks' shares, and returns the norm and the verdict, both on the device."""
    # Simulated ranks all write to the real process's slot. Their job is fake, so no check needs the sum.
    op = dist.ReduceOp.MAX if order == math.inf and is_simulating_ranks() else dist.ReduceOp.SUM
    for axis, size in bound.mesh.shape.items():
        if size > 1:
            # Each rank's amount has a slot to itself, so that a sum also serves the infinity norm.
            vector = torch.cat([sums, sums.new_zeros(size)])
            sums, amounts = vector.split([len(sums), size])
            amounts[bound.group(axis).rank()] = amount
            dist.all_reduce(vector, op, bound.group(axis))
            amount = amounts.max() if order == math.inf else amounts.sum()
    return (amount if order == math.inf else amount.pow(1 / order)), verdict_of(sums)


def _scale(gradients: Sequence[_Gradient], factor: torch.Tensor) -> None:
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for gradient in gradients:
        local = gradient.local
        groups.setdefault((local.device, local.dtype), []).append(local)
    for tensors in groups.values():
        foreach.scale_all(tensors, factor)


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    mesh: BoundMesh[A],
    *,
    distinct: A | tuple[A, ...] = (),
    norm_type: float = 2.0,
) -> torch.Tensor:
    """Scales the gradients in place to a norm of at most `max_norm`, and returns the norm that they had.

    Collective over `mesh`, on its groups. It uses no store. Each element counts once, whatever mix of meshes and plain
    tensors the gradients are on. The norm is a plain float32 tensor on the Backend's device, or float64 where a
    gradient is.

    Every call checks that replicas agree, and one that is refused changes no gradient. On a GPU, calls after the
    first do not wait for the device unless there are Partial gradients. Such a call returns NaN if it is refused, and
    the next one, or else `Backend.close`, raises its error.

    Args:
        parameters: this rank's. Those without a gradient are left out.
        mesh: spans the ranks that train the model. They hold replicas of a gradient, except as its sharding says.
        distinct: the axes along which ranks hold different parameters, such as pipeline stages.
        norm_type: a positive number, or `math.inf`.

    Raises:
        BindError: on every rank, if replicas or arguments differ. Or on this rank, if it has a gradient that `mesh`
            does not account for. The others then get a norm of NaN.
        ValueError: on every rank, if `parameters` is an iterator that has been used up.
    """
    if not isinstance(mesh, BoundMesh):
        raise TypeError(f"`mesh` must be a BoundMesh, as from fmesh.bind(mesh, backend), but got {brief(mesh)}.")
    order, limit, device = float(norm_type), float(max_norm), mesh.backend.device
    if not (order > 0 and limit >= 0):
        raise ValueError(f"norm_type must be positive and max_norm not negative, but got {norm_type} and {max_norm}.")
    given = (distinct,) if isinstance(distinct, str) else distinct
    numbers = sorted({axis_number(mesh.mesh, axis) for axis in given})
    axes = tuple([mesh.mesh.axis_names[number] for number in numbers])
    checker, errors = Checker(mesh, axes), list[Exception]()

    is_used = inspect.isgenerator(parameters) and inspect.getgeneratorstate(parameters) != inspect.GEN_CREATED
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    gradients = _find_gradients(listed, mesh, axes, errors)
    partials = [each for each in gradients if each.is_partial]
    if isinstance(parameters, set | frozenset) and len(partials) > 1:
        raise TypeError("Partial gradients must come in the same order on every rank, but a set has none. Pass a list.")
    everyone = _plain_replicas(mesh.mesh, (), mesh.backend.rank)
    facts = CallFacts[int](
        has_partial=bool(partials),
        has_parameters=bool(listed),
        got_iterator=isinstance(parameters, Iterator),
        got_used_generator=is_used,
        arguments_code=everyone.weigh_integer(code_of(order, limit, *numbers)),
        # The largest element is right whoever holds what, so there only the reductions have to match.
        shapes_code=code_of_shapes(partials if order == math.inf else gradients),
    )

    def norm_of(counted: Sequence[_Gradient]) -> tuple[torch.Tensor, Verdict[torch.Tensor]]:
        return _all_reduce(*_own_share(counted, facts, order, device, errors), order, mesh)

    with torch.no_grad():
        # To reduce a Partial gradient that one of its ranks lacks would hang, so the ranks compare notes first.
        norm, verdict = norm_of([each for each in gradients if not (each.is_partial and checker.waits)])
        if checker.waits and checker.may_reduce_partials(verdict):
            norm, verdict = norm_of(gradients)
        refused = checker.judge(verdict)
        if errors:
            raise errors[0]
        _scale(gradients, (limit / (norm + _EPSILON)).clamp(max=1.0).masked_fill(refused, 1.0))
    norm = norm.masked_fill(refused, math.nan)
    return norm if any(each.given.dtype == torch.float64 for each in gradients) else norm.float()
