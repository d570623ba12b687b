"""`make_array_from_callback`, which makes a DTensor of which no rank ever has more than its own block."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch.distributed.tensor import DTensor

from fmesh._binding.backend import Backend, check_backend_argument
from fmesh._binding.bound import device_mesh_for
from fmesh._binding.calls import begin_call, bind_meshes
from fmesh._binding.claims import Action, Binds, Claim
from fmesh._core.errors import BindError, LayoutError
from fmesh._core.inputs import Ints
from fmesh._core.text import brief
from fmesh._job.messages import digest
from fmesh._mesh.queries import holds, rank_in_copy
from fmesh._ops.device_put import Whole, dtype_to_put, in_torch
from fmesh._sharding.boxes import Shape, as_shape, boxes_in, region_shape, slices
from fmesh._sharding.holders import held_region, shard_index
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.history import history_refused, would_lose_gradients
from fmesh._tensors.views import with_flags
from fmesh._torch.dispatch import is_simulating_ranks
from fmesh._torch.dtensor import DTensorMaker, check_can_place
from fmesh._union.copies import Copies, CopyGroup, Finding, has_copies

_VERB = "make_array_from_callback"

Callback: TypeAlias = Callable[[tuple[slice, ...]], Whole]


def make_array_from_callback(shape: Ints, sharding: NamedSharding, fn: Callback, backend: Backend) -> DTensor:
    """A DTensor of this shape, whose block on each rank is a copy of what `fn` gives there.

    Collective over the job, like `device_put`: it binds the sharding's mesh, and compares the replicas of each block.

    Args:
        fn: takes a slice for each dim, with its start and stop, and returns that box as a tensor or a numpy array.
            Under a packed spec it is called for each of a rank's boxes. Outside the mesh, the box is empty.

    Raises:
        BindError: on every rank, if replicas, shapes or dtypes differ. If `fn` fails, on all the other ranks.
    """
    check_backend_argument(backend)
    failure: Exception | None = None
    try:  # The callback runs before the call takes its number, since it may make collective calls itself.
        whole_shape, block = _own_block(shape, sharding, fn, backend)
    except Exception as error:
        failure = error
    copies, session = Copies(), begin_call(backend, _VERB)

    def collect() -> Iterator[Claim]:
        if failure is not None:
            raise failure
        mesh, grad = sharding.mesh, " that requires a gradient" if block.requires_grad else ""
        if holds(mesh, backend.rank) and not block.is_meta and has_copies(sharding, mesh.size):
            replicas = digest([mesh, rank_in_copy(mesh, backend.rank, 0), shard_index(sharding, backend.rank)])
            copies.add_array(CopyGroup(replicas), (), block.detach())
        yield Binds(mesh)
        yield Action(mesh, f"made a {block.dtype} tensor{grad} of shape {whole_shape} as {sharding.spec}")

    agree = functools.partial(copies.check, session, backend.device, functools.partial(_mismatch, sharding))
    session.carry_out(lambda: bind_meshes(backend, session, collect, agree))
    made = DTensorMaker().make(block.detach(), device_mesh_for(sharding.mesh, backend), sharding, whole_shape)
    return with_flags(made, parameter=False, requires_grad=block.requires_grad)


def _own_block(given: Ints, sharding: NamedSharding, fn: Callback, backend: Backend) -> tuple[Shape, torch.Tensor]:
    if not isinstance(sharding, NamedSharding):
        raise TypeError(f"{_VERB} takes a NamedSharding(mesh, P(...)), but got {brief(sharding)}.")
    if is_simulating_ranks():
        raise BindError(f"under LocalTensorMode, {_VERB} has only one rank's block. Use torch's calls there.")
    shape = as_shape(given)
    region = held_region(sharding, shape, backend.rank)
    check_can_place(sharding, shape)
    wanted = tuple([((0, 0),) for _ in shape]) if region is None else region
    # Each answer is copied at once, since the callback may return the same buffer again.
    answers = ((place, _answer(fn, slices(box))) for box, place in boxes_in(wanted))
    first_place, first = next(answers)
    block = torch.empty(region_shape(wanted), dtype=first.dtype, device="meta" if first.is_meta else backend.device)
    for place, part in itertools.chain([(first_place, first)], answers):
        if part.dtype != first.dtype:
            raise TypeError(f"the callback must return one dtype, but it gave {first.dtype} and then {part.dtype}.")
        block[slices(place)].copy_(part.detach())
    return shape, (block.new_empty(0) if region is None else block).requires_grad_(first.requires_grad)


def _answer(fn: Callback, box: tuple[slice, ...]) -> torch.Tensor:
    answer = fn(box)
    if isinstance(answer, DTensor) or dtype_to_put(answer) is None:
        raise TypeError(f"the callback must return a plain tensor or a numpy array, but gave {brief(answer)}.")
    part, expected = in_torch(answer), tuple([each.stop - each.start for each in box])
    if part.shape != expected:
        raise LayoutError(f"the callback must return the box {box}, of shape {expected}, but gave {tuple(part.shape)}.")
    if would_lose_gradients(part):
        raise BindError(history_refused(_VERB, ()))
    return part


def _mismatch(sharding: NamedSharding, found: Finding) -> BindError:
    return BindError(
        f"under {sharding.spec}, rank {found.ranks[0]} and rank {found.ranks[-1]} hold replicas of one block, but "
        "their callbacks gave different values. Let the values depend on the slices alone: seed a generator with their "
        "starts. If the blocks are meant to differ, name that axis in the spec.",
        ranks=found.ranks,
    )
