"""`with_sharding_constraint`, which shards DTensors anew on their own mesh, and lets gradients through."""

import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from fmesh._core.errors import BindError, LayoutError
from fmesh._mesh.mesh import Mesh
from fmesh._ops.gradients import apply, check_is_not_transformed
from fmesh._ops.specs import LeafSpec, SpecifiedTensors, with_specs
from fmesh._sharding.holders import check_ndim
from fmesh._sharding.spec import NamedSharding
from fmesh._torch.adopted_root import is_protected
from fmesh._torch.compiling import opaque, with_real_tensors
from fmesh._torch.dtensor import check_can_place
from fmesh._torch.meshes import MeshReader

T = TypeVar("T")

_meshes: weakref.WeakKeyDictionary[DeviceMesh, Mesh[Any]] = weakref.WeakKeyDictionary()


def with_sharding_constraint(tree: T, shardings: object) -> T:
    """The same tree, with its DTensors sharded as given. Partial ones are added up. It is differentiable.

    Collective over each tensor's mesh, on its groups. Gradients come back sharded like the inputs, and never Partial.

    Args:
        shardings: a P or a NamedSharding on the tensors' own mesh, or a tree of them that is a prefix of `tree`. None
            there leaves that part alone. Leaves that are no tensors always stay.
    """
    chosen = SpecifiedTensors(with_specs(tree, shardings, "input", "shardings"))
    result: T = chosen.replaced_in(tree, _constrained(chosen.tensors, chosen.specs) if chosen.tensors else ())
    return result


@opaque
def _constrained(tensors: Sequence[torch.Tensor], specs: Sequence[tuple[Any, ...]]) -> tuple[DTensor, ...]:
    checked = [_checked(tensor, LeafSpec(*spec)) for tensor, spec in zip(tensors, specs, strict=True)]
    return tuple([redistributed(tensor, sharding.placements) for tensor, sharding in checked])


class _Redistribute(torch.autograd.Function):
    """On torch 2.11, DTensor's own backward can give a Partial gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, placements: Sequence[Placement]) -> Any:
        ctx.placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
        return tensor.detach().redistribute(placements=placements)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[DTensor, None]:
        return redistributed(gradient, ctx.placements), None


def redistributed(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    made: DTensor = apply(_Redistribute, tensor, placements)
    return made


def _checked(tensor: torch.Tensor, spec: LeafSpec) -> tuple[DTensor, NamedSharding]:
    sharded = as_dtensor(tensor, spec.name)
    if not is_protected(sharded.device_mesh):
        raise BindError(
            f"{spec.name} lies on a DeviceMesh of torch's own, where torch scrambles some uneven and packed tensors. "
            "Pass that mesh to `backend.adopt` first."
        )
    sharding = spec.on(mesh_of(sharded))
    try:
        check_ndim(sharding, sharded.shape)
        check_can_place(sharding, tuple(sharded.shape))
    except LayoutError as error:
        raise LayoutError(f"for {spec.name}, {error}") from None
    return sharded, sharding


def as_dtensor(tensor: torch.Tensor, name: str) -> DTensor:
    check_is_not_transformed(tensor)
    if not isinstance(tensor, DTensor):
        raise TypeError(
            f"{name} has a spec, so it must be a DTensor, but it is a plain tensor. Shard it with fmesh.device_put or "
            "fmesh.make_array_from_callback. To pass it as it is, give it the spec None."
        )
    return tensor


def mesh_of(tensor: DTensor) -> Mesh[Any]:
    device_mesh = tensor.device_mesh
    if device_mesh not in _meshes:
        _meshes[device_mesh] = with_real_tensors(lambda: MeshReader().read(device_mesh)[0])
    return _meshes[device_mesh]
