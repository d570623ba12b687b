"""`shard_map`, which runs a function on each rank's blocks of some DTensors.

`torch.compile` traces the walks over the trees and the user's function. The rest is `opaque` to it.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fmesh._binding.bound import BoundMesh
from fmesh._binding.handles import LiveAxis, handle_of, live_mesh
from fmesh._core.errors import BindError, LayoutError, TreeError
from fmesh._core.text import brief
from fmesh._mesh.mesh import A
from fmesh._mesh.queries import mesh_text
from fmesh._ops import gradients
from fmesh._ops.axes import Axes
from fmesh._ops.constraint import as_dtensor, mesh_of, redistributed
from fmesh._ops.gradients import MappedCall
from fmesh._ops.output_checks import CheckedBlock, check_outputs, count_call
from fmesh._ops.specs import LeafSpec, Partitioning, Rows, SpecifiedTensors, split_of, with_specs
from fmesh._sharding.spec import NamedSharding, P, packing
from fmesh._torch.compiling import compiled_apart, is_fake, opaque, version_of

Params = ParamSpec("Params")
R = TypeVar("R")


def shard_map(
    f: Callable[Concatenate[Axes[A], Params], R], bound: BoundMesh[A], *, in_specs: object, out_specs: object
) -> Callable[Params, R]:
    """A function of DTensors that calls `f(axes, *blocks)` on each rank's blocks, and joins the blocks that it returns.

    The result is collective over the mesh. Its gradients are those of the same function on whole tensors, and come back
    sharded like the inputs. It works under `torch.compile(fullgraph=True)`.

    Args:
        f: takes an `Axes`, and then the arguments with a plain tensor for each DTensor, in any trees.
        in_specs: a tuple with an entry for each argument, or one P for all. An entry is a P, a NamedSharding, or a tree
            of them that is a prefix of the argument. An input that is sharded otherwise is redistributed. Under None,
            a plain tensor is passed as it is, as leaves that are no tensors always are.
        out_specs: likewise, a prefix of the result. An output must be equal along the axes that its spec leaves out.

    Raises:
        BindError: on every rank, if an output is not, as after a forgotten `psum`. On a GPU, once such a call has
            passed, the error comes from the next call on this mesh, or else from `Backend.close`.
        LayoutError: if a dim does not divide evenly.
    """
    if not isinstance(bound, BoundMesh):
        raise TypeError(f"shard_map takes a BoundMesh, as from fmesh.bind(mesh, backend), but got {brief(bound)}.")

    def mapped(*args: Any, **kwargs: Any) -> R:
        handle = handle_of(bound)
        inputs, named = _by_position(f, args, kwargs)
        _check_specs(handle, _all_specs(in_specs, "in_specs") + _all_specs(out_specs, "out_specs"))
        if not isinstance(in_specs, P | NamedSharding) and not _has_one_for_each(in_specs, inputs):
            raise TreeError(f"in_specs must be a tuple with a spec for each of the {len(inputs)} arguments, or one P.")
        rows = with_specs(inputs, in_specs, "argument", "in_specs") + with_specs(named, None, "argument", "in_specs")
        sharded, token = _inputs_among(rows), None
        # Dynamo does not resume within a `try`. So after a graph break in `f`, both ends of the call run eagerly.
        try:
            token, *blocks = _enter(handle, sharded.tensors, sharded.specs)
            inputs, named = sharded.replaced_in((inputs, named), blocks)
            result = f(Axes(bound, handle, token), *inputs, **named)
            outputs, plain = _outputs_among(with_specs(result, out_specs, "output", "out_specs"))
            joined: R = outputs.replaced_in(result, _leave(handle, token, outputs.tensors, outputs.specs, plain))
            return joined
        finally:
            if token is not None:
                _release(token)

    return mapped if torch.compiler.is_compiling() else compiled_apart(mapped, f)


def _by_position(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turns keyword arguments into positional ones where `f` allows it, since specs go by position."""
    if not kwargs:
        return args, kwargs
    call = inspect.signature(f).bind(None, *args, **kwargs)
    return call.args[1:], call.kwargs


def _has_one_for_each(specs: object, inputs: Sequence[object]) -> bool:
    return type(specs) in (tuple, list) and isinstance(specs, Sequence) and len(specs) == len(inputs)


def _all_specs(specs: object, argument: str) -> list[tuple[Any, ...]]:
    return [tuple(spec) for _, _, spec in with_specs(specs, specs, argument, argument) if spec is not None]


def _inputs_among(rows: Rows) -> SpecifiedTensors:
    for leaf, name, spec in rows:
        if spec is None and isinstance(leaf, DTensor):
            raise TreeError(f"{name} is a DTensor, so it needs a P in in_specs, which go by position.")
    return SpecifiedTensors(rows)


def _outputs_among(rows: Rows) -> tuple[SpecifiedTensors, list[object]]:
    """Returns the tensors of a result, and its plain values."""
    plain: list[object] = []
    for leaf, name, spec in rows:
        if leaf is None or isinstance(leaf, bool | int | float | str):
            plain.append(leaf)
        elif not isinstance(leaf, Tensor) or isinstance(leaf, DTensor):
            raise TypeError(f"{name} must be a plain tensor, a number, a string or None, not {type(leaf).__name__}.")
        elif spec is None:
            raise TreeError(f"{name} is a tensor, so it needs a P in out_specs.")
    return SpecifiedTensors(rows), plain


@opaque
def _check_specs(handle: str, specs: Sequence[tuple[Any, ...]]) -> None:
    for _, partitions, mesh in specs:
        split_of(handle, partitions, mesh)


def _fitting_split(handle: str, spec: LeafSpec, shape: Sequence[int], *, is_block: bool) -> Partitioning:
    split = split_of(handle, spec.partitions, spec.mesh)
    if len(split.counts) > len(shape):
        hint = " Give it one, as in x[None]." if is_block and not shape else ""
        dim = len(split.counts) - 1
        raise LayoutError(f"{split.spec} splits dim {dim}, but {spec.name} has shape {tuple(shape)}.{hint}")
    for dim, (count, factor) in enumerate(itertools.zip_longest(split.counts, packing(split.spec), fillvalue=1)):
        if shape[dim] % (pieces := factor if is_block else factor * count):
            raise LayoutError(
                f"shard_map splits dims evenly, but dim {dim} of {spec.name}, of shape {tuple(shape)}, does not divide "
                f"by {pieces}, as {split.spec} needs on mesh {mesh_text(live_mesh(handle).mesh)}. Pad it."
            )
    return split


@opaque
def _enter(handle: str, tensors: Sequence[Tensor], given: Sequence[tuple[Any, ...]]) -> tuple[Tensor, ...]:
    live, inputs, splits = live_mesh(handle), [], []
    count_call(handle)
    for tensor, spec in zip(tensors, itertools.starmap(LeafSpec, given), strict=True):
        inputs.append(sharded := as_dtensor(tensor, spec.name))
        if sharded.device_mesh != live.device_mesh:
            is_alike = mesh_of(sharded) == live.mesh
            elsewhere = f"{mesh_text(mesh_of(sharded))}. Map over that mesh, or move it with fmesh.reshard."
            raise BindError(
                f"{spec.name} must lie on mesh {mesh_text(live.mesh)}, but it lies on "
                + ("other groups. Pass it to fmesh.bind." if is_alike else elsewhere)
            )
        splits.append(_fitting_split(handle, spec, sharded.shape, is_block=False))
    for at, split in enumerate(splits):
        if inputs[at].placements != split.placements:
            inputs[at] = redistributed(inputs[at], split.placements)
    return gradients.enter(live, inputs, splits)


@opaque
def _leave(
    handle: str, token: Tensor, blocks: Sequence[Tensor], given: Sequence[tuple[Any, ...]], plain: Sequence[object]
) -> tuple[DTensor, ...]:
    live, specs = live_mesh(handle), list(itertools.starmap(LeafSpec, given))
    splits = [
        _fitting_split(handle, spec, block.shape, is_block=True) for spec, block in zip(specs, blocks, strict=True)
    ]
    call = None if is_fake(token) else gradients.call_of(token)
    refusal = None if call is None else _refusal(token, call, blocks)
    # Along the axes of a skipped sum, the output is proved equal, and its gradient is not shared out.
    summed = () if call is None else gradients.skip_last_sum(call, blocks, splits)
    for at, block in enumerate(blocks):
        if summed and gradients.is_differentiable(block):
            unproven = [axis for axis in splits[at].left_out if axis not in summed]
            splits[at] = splits[at]._replace(left_out=tuple(unproven))
    outputs = gradients.leave(live, token, blocks, splits)
    checked = [
        (block, CheckedBlock(f"{spec.name} under {split.spec}", [axis.name for axis in split.left_out]))
        for block, spec, split in zip(blocks, specs, splits, strict=True)
    ]
    checked += [] if call is None else _statistics_among(call)
    check_outputs(handle, checked, repr((list(plain), token.requires_grad)), refusal)
    return outputs


def _refusal(token: Tensor, call: MappedCall, outputs: Sequence[Tensor]) -> str | None:
    if list(map(version_of, call.blocks)) != call.versions:
        return (
            "a mapped function must not change its inputs in place, since a block may be a copy or one of several "
            "replicas. This one has, so make those inputs anew. Return the new value, as in `x = x + y` for `x += y`."
        )
    return gradients.seal(token, call, outputs)


def _statistics_among(call: MappedCall) -> list[tuple[Tensor, CheckedBlock]]:
    """Returns the replicated inputs that may be BatchNorm's statistics, which torch changes without counting it."""
    found: dict[tuple[LiveAxis, ...], list[Tensor]] = {}
    for block, split in zip(call.blocks, call.splits, strict=True):
        if split.left_out and block.ndim == 1 and block.is_floating_point() and not block.requires_grad:
            found.setdefault(split.left_out, []).append(block.double())
    return [(torch.cat(same), CheckedBlock(None, [axis.name for axis in axes])) for axes, same in found.items()]


_release = opaque(gradients.release)
