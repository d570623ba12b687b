"""This rank's gradients, each with the ranks that hold replicas of it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from fmesh._binding.bound import BoundMesh
from fmesh._core.errors import BindError
from fmesh._core.text import brief, name_ranks
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import holds, mesh_text
from fmesh._ops.replicas import Replicas, replicas_among
from fmesh._torch.dtensor import local_of, spec_of, waited
from fmesh._torch.meshes import MeshReader


class Gradient(NamedTuple):
    given: torch.Tensor
    replicas: Replicas
    """The ranks that hold this rank's shard of it."""
    is_partial: bool = False

    @property
    def local(self) -> torch.Tensor:
        return local_of(self.given) if isinstance(self.given, DTensor) else waited(self.given)

    def elements(self) -> torch.Tensor:
        """This rank's, with their true values. For a Partial gradient that is collective."""
        local = self.local
        if self.is_partial and isinstance(self.given, DTensor):
            # The shard is reduced as if it were whole, so that no plan of torch's for a packed tensor is needed.
            placements = [each if isinstance(each, Partial) else Replicate() for each in self.given.placements]
            local = waited(DTensor.from_local(local, self.given.device_mesh, placements).full_tensor())
        return local.coalesce().values() if local.is_sparse else local


@contextlib.contextmanager
def noted_in(errors: list[Exception]) -> Iterator[None]:
    """The other ranks are waiting in collectives, so an error is raised only after those."""
    try:
        yield
    except Exception as error:
        errors.append(error)


def _peers(mesh: Mesh[Any], distinct: tuple[str, ...], rank: int) -> tuple[int, ...]:
    """The ranks that have the same parameters as `rank`."""
    same = [axis for axis in mesh.axis_names if axis not in distinct]
    return mesh[same].ranks(rank) if same else (rank,)


@functools.lru_cache(maxsize=64)
def plain_replicas(mesh: Mesh[Any], distinct: tuple[str, ...], rank: int) -> Replicas:
    return replicas_among(frozenset(_peers(mesh, distinct, rank)), rank)


@functools.lru_cache(maxsize=1024)
def _sharded_replicas(
    own: Mesh[Any], split: tuple[str, ...], mesh: Mesh[Any], distinct: tuple[str, ...], rank: int
) -> Replicas:
    """For a gradient that the axes `split` of the mesh `own` cut into shards."""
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


def find_gradients(
    parameters: Sequence[object], bound: BoundMesh[Any], distinct: tuple[str, ...], errors: list[Exception]
) -> list[Gradient]:
    """Each once, however often its parameter is listed. One that is refused is still there to be reduced."""
    reader, rank, found = MeshReader(), bound.backend.rank, []
    kinds: dict[tuple[int, Any], tuple[Replicas, bool] | None] = {}
    plain = plain_replicas(bound.mesh, distinct, rank)

    def kind_of(grad: DTensor) -> tuple[Replicas, bool] | None:
        own, placements, replicas = reader.read(grad.device_mesh)[0], grad.placements, plain
        if not holds(own, rank):
            return None
        partials = [each for each in placements if isinstance(each, Partial)]
        pairs = zip(own.axis_names, placements, strict=True)
        split = tuple([axis for axis, each in pairs if not isinstance(each, Replicate | Partial)])
        with noted_in(errors):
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
            found.append(Gradient(grad, plain))
            continue
        if (key := (id(spec_of(grad).mesh), spec_of(grad).placements)) not in kinds:
            kinds[key] = kind_of(grad)
        if (kind := kinds[key]) is not None:
            found.append(Gradient(grad, *kind))
    return found
