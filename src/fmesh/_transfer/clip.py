"""`clip_grad_norm_`."""

import contextlib
import functools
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
from fmesh._torch import foreach
from fmesh._torch.dtensor import local_of, spec_of, waited
from fmesh._torch.meshes import MeshReader

_EPSILON = 1e-6  # As in torch's.


class _Gradient(NamedTuple):
    given: torch.Tensor
    replicas: int
    """How many ranks count this rank's shard of it."""
    is_partial: bool = False


@functools.lru_cache(maxsize=64)
def _peers(mesh: Mesh[Any], distinct: tuple[str, ...], rank: int) -> Sequence[int]:
    """The ranks that have the same parameters as this one."""
    same = [axis for axis in mesh.axis_names if axis not in distinct]
    return mesh[same].ranks(rank) if same else [rank]


@functools.lru_cache(maxsize=1024)
def _replicas(own: Mesh[Any], split: tuple[str, ...], mesh: Mesh[Any], distinct: tuple[str, ...], rank: int) -> int:
    """For a gradient that the axes `split` of the mesh `own` cut into shards."""
    peers = _peers(mesh, distinct, rank)
    if absent := [peer for peer in peers if not holds(own, peer)]:
        raise BindError(
            f"a gradient lies on {mesh_text(own)}, which leaves out {name_ranks(absent)}, so it is not clear whether "
            "they hold replicas of it. If they hold other parameters, as pipeline stages do, name that axis of "
            f"{mesh_text(mesh)} in `distinct`. If they hold replicas, pass a mesh without them."
        )
    if not split:
        return len(peers)
    shards = own[split]
    if absent := sorted(set(shards.ranks(rank)).difference(mesh.ranks(rank))):
        raise BindError(
            f"`mesh` must span the ranks that train the model, but a gradient on {mesh_text(own)} also has shards on "
            f"{name_ranks(absent)}, outside {mesh_text(mesh)}."
        )
    place = shards.coordinate(rank)
    return sum(shards.coordinate(peer) == place for peer in peers)


def _gradients(
    parameters: Iterable[torch.Tensor], bound: BoundMesh[Any], distinct: tuple[str, ...], errors: list[Exception]
) -> list[_Gradient]:
    """Each once, however often its parameter is listed. One that is refused is still there to be reduced."""
    reader, rank, found = MeshReader(), bound.backend.rank, []
    kinds: dict[tuple[int, Any], tuple[int, bool] | None] = {}
    plain, given = len(_peers(bound.mesh, distinct, rank)), list(parameters)

    def kind_of(grad: DTensor) -> tuple[int, bool] | None:
        own, placements, replicas = reader.read(grad.device_mesh)[0], grad.placements, 1
        if not holds(own, rank):
            return None
        partials = [each for each in placements if isinstance(each, Partial)]
        pairs = zip(own.axis_names, placements, strict=True)
        split = tuple([axis for axis, each in pairs if not isinstance(each, Replicate | Partial)])
        with _noted_in(errors):
            if any(each.reduce_op == "product" for each in partials):
                raise BindError(f"a gradient that is placed as {placements} cannot be scaled. Redistribute it first.")
            replicas = _replicas(own, split, bound.mesh, distinct, rank)
        return replicas, bool(partials)

    if odd := [each for each in given if not isinstance(each, torch.Tensor)]:
        errors.append(
            TypeError(f"expected parameters, as from model.parameters(), but got {brief(odd[0])} among them.")
        )
    grads = [each.grad for each in given if isinstance(each, torch.Tensor)]
    for grad in {id(grad): grad for grad in grads if grad is not None}.values():
        if not isinstance(grad, DTensor):
            found.append(_Gradient(grad, plain))
            continue
        if (key := (id(spec_of(grad).mesh), spec_of(grad).placements)) not in kinds:
            kinds[key] = kind_of(grad)
        if (kind := kinds[key]) is not None:
            found.append(_Gradient(grad, *kind))
    if isinstance(parameters, set | frozenset) and sum(each.is_partial for each in found) > 1:
        raise TypeError("Partial gradients must come in the same order on every rank, but a set has none. Pass a list.")
    return found


@contextlib.contextmanager
def _noted_in(errors: list[Exception]) -> Iterator[None]:
    """The other ranks are waiting in collectives, so an error is raised only after those."""
    try:
        yield
    except Exception as error:
        errors.append(error)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return local_of(tensor) if isinstance(tensor, DTensor) else waited(tensor)


def _elements(gradient: _Gradient) -> torch.Tensor:
    """This rank's, with their true values."""
    grad = gradient.given
    if gradient.is_partial and isinstance(grad, DTensor):
        grad = grad.redistribute(placements=[Replicate() if isinstance(p, Partial) else p for p in grad.placements])
    local = _local(grad)
    return local.coalesce().values() if local.is_sparse else local


def _own_share(
    gradients: Sequence[_Gradient], order: float, device: torch.device, errors: list[Exception]
) -> torch.Tensor:
    """What this rank adds to the norm's power, or for the infinity norm its largest element. In float64."""
    groups: dict[tuple[int, torch.device, torch.dtype], list[torch.Tensor]] = {}
    shares = [torch.zeros((), dtype=torch.float64, device=device)]

    def add(tensors: Sequence[torch.Tensor], replicas: int) -> None:
        with _noted_in(errors):
            norms = foreach.norms(tensors, order).double()
            shares.append((norms.max() if order == math.inf else norms.pow(order).sum() / replicas).to(device))

    for gradient in gradients:
        if not (local := _elements(gradient)).numel():
            continue
        if gradient.is_partial:  # Its reduced copy is not kept.
            add([local], gradient.replicas)
        else:
            groups.setdefault((gradient.replicas, local.device, local.dtype), []).append(local)
    for (replicas, _, _), tensors in groups.items():
        add(tensors, replicas)
    return torch.stack(shares).max() if order == math.inf else torch.stack(shares).sum()


def _norm(
    share: torch.Tensor, order: float, bound: BoundMesh[Any], *, has_failed: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Also gives whether any rank has failed."""
    is_max = order == math.inf
    # A backend's maximum may drop a NaN, so that travels as a flag.
    total = torch.stack(
        [share.nan_to_num(0.0, math.inf), share.isnan().to(share.dtype), torch.full_like(share, has_failed)]
    )
    for axis, size in bound.mesh.shape.items():
        if size > 1:
            dist.all_reduce(total, dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM, bound.group(axis))
    return (total[0] if is_max else total[0].pow(1 / order)).masked_fill(total[1:].sum() > 0, math.nan), total[2] > 0


def _scale(gradients: Sequence[_Gradient], factor: torch.Tensor) -> None:
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for gradient in gradients:
        local = _local(gradient.given)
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

    Collective over `mesh`, on its groups. It uses no store, and does not wait for the device. Each element counts once,
    whatever mix of meshes and plain tensors the gradients are on. The norm is a plain float32 tensor on the Backend's
    device, or float64 where a gradient is.

    Args:
        parameters: this rank's. Those without a gradient are left out.
        mesh: spans the ranks that train the model. They hold replicas of a gradient, except as its sharding says.
        distinct: the axes along which ranks hold different parameters, such as pipeline stages.
        norm_type: a positive number, or `math.inf`.

    Raises:
        BindError: if this rank has a gradient that `mesh` does not account for. The others get a norm of NaN.
            No gradient is changed then.
    """
    if not isinstance(mesh, BoundMesh):
        raise TypeError(f"`mesh` must be a BoundMesh, as from fmesh.bind(mesh, backend), but got {brief(mesh)}.")
    order, limit, device = float(norm_type), float(max_norm), mesh.backend.device
    if not (order > 0 and limit >= 0):
        raise ValueError(f"norm_type must be positive and max_norm not negative, but got {norm_type} and {max_norm}.")
    given = (distinct,) if isinstance(distinct, str) else distinct
    axes = tuple([mesh.mesh.axis_names[axis_number(mesh.mesh, axis)] for axis in given])
    mesh.axis_index(mesh.mesh.axis_names[0])  # It refuses a rank outside the mesh.
    errors: list[Exception] = []
    with torch.no_grad():
        gradients = _gradients([parameters] if isinstance(parameters, torch.Tensor) else parameters, mesh, axes, errors)
        share = _own_share(gradients, order, device, errors)
        norm, any_failed = _norm(share, order, mesh, has_failed=bool(errors))
        if errors:
            raise errors[0]
        _scale(gradients, (limit / (norm + _EPSILON)).clamp(max=1.0).masked_fill(any_failed, 1.0))
    return norm if any(each.given.dtype == torch.float64 for each in gradients) else norm.float()
