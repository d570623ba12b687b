"""`clip_grad_norm_`."""

import inspect
import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from fmesh._binding.bound import BoundMesh
from fmesh._core.text import brief
from fmesh._mesh.mesh import A
from fmesh._mesh.queries import axis_number
from fmesh._ops.checker import Checker
from fmesh._ops.gradients import Gradient, find_gradients, plain_replicas
from fmesh._ops.replicas import code_of
from fmesh._ops.shares import own_share, shapes_code
from fmesh._ops.verdict import Claims, Verdict, all_reduce
from fmesh._torch import foreach

_EPSILON = 1e-6  # As in torch's.


def _scale(gradients: Sequence[Gradient], factor: torch.Tensor) -> None:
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
    gradients = find_gradients(listed, mesh, axes, errors)
    partials = [each for each in gradients if each.is_partial]
    if isinstance(parameters, set | frozenset) and len(partials) > 1:
        raise TypeError("Partial gradients must come in the same order on every rank, but a set has none. Pass a list.")
    everyone = plain_replicas(mesh.mesh, (), mesh.backend.rank)
    claims = Claims[int](
        has_partial=bool(partials),
        has_parameters=bool(listed),
        got_iterator=isinstance(parameters, Iterator),
        got_used_generator=is_used,
        arguments_code=everyone.weigh_integer(code_of(order, limit, *numbers)),
        # The largest element is right whoever holds what, so there only the reductions have to match.
        shapes_code=shapes_code(partials if order == math.inf else gradients),
    )

    def norm_of(counted: Sequence[Gradient]) -> tuple[torch.Tensor, Verdict[torch.Tensor]]:
        share = own_share(counted, order, device, errors)
        return all_reduce(share, claims, order, mesh, has_failed=bool(errors))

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
