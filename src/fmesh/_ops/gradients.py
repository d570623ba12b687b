"""The gradients of `shard_map`: how they enter per-shard code, pass its collectives, and leave it.

The code of all ranks counts as one function. An input is copied to its replicas, so its gradient is their sum. An
output is the mean of its replicas, so each gets an equal share of its gradient. A collective is a linear map over all
ranks, and its backward is the transpose: that of a sum is a sum, and that of a gather is a scattering sum.

Every rank must run each backward collective, in one order, even if it made no use of the result. So all the collectives
of a call change one empty tensor, the *token*, in place. Its history is then a chain from the inputs through every
collective, and the outputs depend on it.

Activation checkpointing repeats collectives, from when a rank first needs a saved tensor until it has the last. So each
link of the chain saves an empty tensor and reads it back, and all ranks repeat the same ones at the same point.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fmesh._binding.handles import LiveMesh
from fmesh._core.errors import BindError
from fmesh._ops.collectives import Along, size_of
from fmesh._ops.kept_tensors import Guard, guard_of
from fmesh._ops.specs import Partitioning
from fmesh._tensors.views import laid_over
from fmesh._torch.collectives import sum_each
from fmesh._torch.compiling import is_tracing, is_transformed, version_of
from fmesh._torch.dtensor import local_of, wrapped

Linear: TypeAlias = Callable[[Tensor], Tensor]

_CALL = "fmesh_call"
_STRAY = (
    "the mapped function uses a tensor that needs a gradient but is no DTensor among its arguments, and would get only "
    "one rank's share of that gradient. Pass it as an argument, with a spec. For a module, pass its parameters and use "
    "torch.func.functional_call. If it needs no gradient, detach it, or call under torch.no_grad()."
)


@attrs.define
class MappedCall:
    """What the end of a call must know of its course. It rides on the token, which is all that a graph passes on."""

    device_mesh: DeviceMesh
    """An input's own, if there is one, since a compiled graph knows only that object."""
    blocks: Sequence[Tensor]
    splits: Sequence[Partitioning]
    versions: Sequence[int]
    entry: Any
    """The autograd node that gave the blocks, or None if no input needs a gradient."""
    last: Any = None
    """The autograd node of the latest collective."""
    may_branch: bool = False
    """Whether the function has asked for a coordinate, so that ranks may have taken different paths."""


def call_of(token: Tensor) -> MappedCall | None:
    """Returns None in a part of the function that was compiled apart from its start, after a graph break."""
    call: MappedCall | None = vars(token).get(_CALL)
    return call


def apply(function: Any, *args: object) -> Any:
    return function.apply(*args)  # torch gives this method no types.


def _check_backward_may_run(ctx: Any) -> None:
    if torch.is_grad_enabled():
        raise BindError("shard_map has no gradients of gradients, so it cannot be used with create_graph=True.")
    if not (ctx.guard.has_returned or is_tracing()):
        raise BindError(
            "a backward inside shard_map has reached a collective or an input, where it would give one rank's share "
            "of a gradient. Differentiate the mapped function from outside."
        )
    if ctx.guard.has_returned:  # A compiled part of a call gives its tensors to the rest of that call.
        ctx.guard.check_is_not_bypassed()


def _as_dtensor(device_mesh: DeviceMesh, split: Partitioning, block: Tensor) -> DTensor:
    cut = [size * count for size, count in zip(block.shape, split.counts, strict=False)]
    return wrapped(block.detach().contiguous(), device_mesh, split.placements, (*cut, *block.shape[len(cut) :]))


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, live: LiveMesh, splits: Sequence[Partitioning], everything: Sequence[DTensor], *inputs: DTensor
    ) -> tuple[Tensor, ...]:
        ctx.axes, ctx.splits, ctx.meshes = live.axes, splits, [each.device_mesh for each in inputs]
        ctx.guard = Guard(is_entry=True)
        # A block does not share its DTensor's version counter, so only this lets autograd notice a change in place.
        ctx.save_for_backward(*[each for each in everything if not each.is_inference()])
        blocks = list(map(local_of, inputs))
        return blocks[0].new_empty(0), *[block.view_as(block) for block in blocks]

    @staticmethod
    def backward(ctx: Any, _: Tensor, *shares: Tensor) -> tuple[Tensor | None, ...]:
        _check_backward_may_run(ctx)
        _ = ctx.saved_tensors
        sums = {place: share.to_dense() if share.is_sparse else share for place, share in enumerate(shares)}
        for axis in reversed(ctx.axes):
            by_dtype: dict[torch.dtype, list[int]] = {}
            for place, split in enumerate(ctx.splits):
                if axis in split.left_out:
                    by_dtype.setdefault(shares[place].dtype, []).append(place)
            for places in by_dtype.values():
                sums.update(zip(places, sum_each([sums[place] for place in places], axis.group), strict=True))
        return None, None, None, *map(_as_dtensor, ctx.meshes, ctx.splits, _unshared(sums.values()))


def _unshared(gradients: Iterable[Tensor]) -> Iterator[Tensor]:
    """Copies each gradient whose memory an earlier one has, as after `a + b`. Autograd cannot see that in DTensors."""
    seen: set[torch.UntypedStorage] = set()
    for each in gradients:
        yield each.clone() if each.untyped_storage() in seen else each
        seen.add(each.untyped_storage())


def enter(live: LiveMesh, inputs: Sequence[DTensor], splits: Sequence[Partitioning]) -> tuple[Tensor, ...]:
    """Returns a new token, and then this rank's block of each input."""
    places = [place for place, each in enumerate(inputs) if each.requires_grad and torch.is_grad_enabled()]
    token, tracked = torch.empty(0, device=live.backend.device), []
    if places:
        token, *tracked = apply(_Enter, live, [splits[at] for at in places], inputs, *[inputs[at] for at in places])
    found = dict(zip(places, tracked, strict=True))
    blocks = [found[place] if place in found else _watchable(local_of(each)) for place, each in enumerate(inputs)]
    device_mesh = inputs[0].device_mesh if inputs else live.device_mesh
    vars(token)[_CALL] = MappedCall(device_mesh, blocks, splits, list(map(version_of, blocks)), token.grad_fn)
    return token, *blocks


def _watchable(local: Tensor) -> Tensor:
    """Returns an alias that counts changes in place, which an inference tensor does not."""
    with torch.inference_mode(False):
        return laid_over(local.untyped_storage(), local) if local.is_inference() else local.detach()


class _LinkInChain(torch.autograd.Function):
    """One collective in the token's chain."""

    @staticmethod
    def forward(
        ctx: Any, token: Tensor, x: Tensor, run: Linear, transpose: Linear, summed: Along
    ) -> tuple[Tensor, ...]:
        y = _new_result(run, x)
        ctx.transpose, ctx.summed, ctx.version = transpose, summed, version_of(y)
        ctx.guard = Guard()
        ctx.zeros = functools.partial(torch.zeros, y.shape, dtype=y.dtype, device=y.device)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(torch.empty_like(token))
        return torch.empty_like(token), y

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        _check_backward_may_run(ctx)
        (nothing,) = ctx.saved_tensors
        found = ctx.transpose(ctx.zeros() if gradient is None else gradient)
        # If no rank has used the result, zeros must not flow back, since zero times an infinite slope is NaN.
        is_needed = ctx.needs_input_grad[1] and (gradient is not None or is_tracing() or found.is_meta or found.any())
        return nothing, found if is_needed else None, None, None, None


def _new_result(run: Linear, x: Tensor) -> Tensor:
    y = run(x.detach())
    is_shared = y.untyped_storage() is x.untyped_storage()
    return y.clone(memory_format=torch.contiguous_format) if is_shared else y.contiguous().detach()


def linked(token: Tensor, x: Tensor, run: Linear, transpose: Linear, summed: Along = ()) -> Tensor:
    """Returns `run(x)` as a new tensor whose backward is `transpose`. `summed` has the axes if `run` is a sum."""
    check_is_not_transformed(x)
    if not (torch.is_grad_enabled() and is_differentiable(x)):
        return _new_result(run, x)
    made: tuple[Tensor, Tensor] = apply(_LinkInChain, token, x, run, transpose, summed)
    following, y = made
    token.copy_(following)
    if (call := call_of(token)) is not None:
        call.last = y.grad_fn
    return y


def check_is_not_transformed(tensor: Tensor) -> None:
    if is_transformed(tensor):
        raise BindError(
            "shard_map and its collectives do not work under torch.func's vmap and grad, or with forward-mode AD. Use "
            "torch.autograd.grad, and give the tensors a batch dim."
        )


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def seal(token: Tensor, call: MappedCall, outputs: Sequence[Tensor]) -> str | None:
    """Allows the backward of a call that has returned. Returns the reason, if any, why its gradients would be wrong."""
    if any(each.requires_grad and each.is_leaf for each in outputs):
        return _STRAY
    nodes: list[Any] = [each.grad_fn for each in (token, *outputs)]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) in seen:
            continue
        seen.add(node)
        if (guard := guard_of(node)) is not None:
            guard.has_returned = True
        if node is call.entry:
            continue
        if node.name() == "CheckpointFunctionBackward":
            return "a reentrant checkpoint hides its tensors and collectives from shard_map. Pass use_reentrant=False."
        if not (earlier := [each for each, _ in node.next_functions if each is not None]):
            return _STRAY
        nodes += earlier
    return None


def skip_last_sum(call: MappedCall, outputs: Sequence[Tensor], splits: Sequence[Partitioning]) -> Along:
    """Returns the axes of the last collective if that is a `psum` whose result is the only differentiable output.

    Nothing else can have used that result, and its gradient is equal along those axes. So the sum of the ranks' shares
    is known without a collective, and the backward makes none.
    """
    found = [(each, split) for each, split in zip(outputs, splits, strict=True) if is_differentiable(each)]
    last = call.last
    if call.may_branch or len(found) != 1 or not getattr(last, "summed", ()):
        return ()
    (output, split), summed = found[0], [axis for axis in last.summed if axis.size > 1]
    is_untouched = version_of(output) == last.version and output.grad_fn is last
    if not (is_untouched and set(summed) <= set(split.left_out)):
        return ()
    last.transpose = lambda gradient: gradient
    return summed


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mesh: DeviceMesh, splits: Sequence[Partitioning], token: Tensor, *blocks: Tensor) -> Any:
        ctx.splits, call = splits, call_of(token)
        ctx.fmesh_entry = None if call is None else call.entry  # The walk in `kept_tensors` jumps there.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(torch.empty_like(token))
        if token.requires_grad:  # The backward may need a block, and the caller may change the output in place.
            blocks = tuple([block.clone(memory_format=torch.contiguous_format) for block in blocks])
        return tuple(map(functools.partial(_as_dtensor, mesh), splits, blocks))

    @staticmethod
    def backward(ctx: Any, *gradients: DTensor | None) -> tuple[Tensor | None, ...]:
        if ctx.fmesh_entry is not None:
            ctx.fmesh_entry.guard.check_is_not_bypassed()
        return None, None, *ctx.saved_tensors, *map(_share_of, gradients, ctx.splits)


def _share_of(gradient: DTensor | None, split: Partitioning) -> Tensor | None:
    if gradient is None:
        return None
    if gradient.placements != split.placements:
        gradient = gradient.redistribute(placements=split.placements)
    return local_of(gradient) / size_of(split.left_out)  # It is a new tensor, so an input's gradient can keep it.


def leave(
    live: LiveMesh, token: Tensor, blocks: Sequence[Tensor], splits: Sequence[Partitioning]
) -> tuple[DTensor, ...]:
    """Returns the DTensors that have these blocks."""
    mesh = (call_of(token) or live).device_mesh
    outputs: tuple[DTensor, ...] = apply(_Leave, mesh, splits, token, *blocks) if blocks else ()
    return outputs


def release(token: Tensor) -> None:
    """Cuts the token off from its history, which activation checkpointing would otherwise keep alive in a cycle."""
    vars(token).pop(_CALL, None)
    if token.requires_grad and not is_tracing():
        # A recomputation must find a token that needs a gradient, as the first run did.
        token.detach_().add_(torch.empty_like(token, requires_grad=True))
