"""`Axes`, through which per-shard code calls collectives by the names of a mesh's axes."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Generic, final

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fmesh._binding.bound import BoundMesh, index_along
from fmesh._binding.handles import live_mesh
from fmesh._core.errors import AxisError, LayoutError
from fmesh._core.inputs import as_int, as_ints, as_name, plain_str
from fmesh._core.text import brief
from fmesh._mesh.mesh import A
from fmesh._mesh.queries import axis_number
from fmesh._ops import collectives
from fmesh._ops.collectives import Along, size_of
from fmesh._ops.gradients import call_of, linked
from fmesh._torch.compiling import opaque


@final
class Axes(Generic[A]):
    """The axes of the mesh, as the function that `shard_map` runs sees them. It is that function's first argument.

    `axis` is a name, or a tuple of names that count as one axis, major first. `index` and `size` are local.
    Each other method is collective: the ranks along `axis` call it in one order, with blocks of one shape and dtype.
    """

    def __init__(self, bound: BoundMesh[Any], handle: str, token: Tensor) -> None:
        self._bound, self._handle, self._token = bound, handle, token

    def psum(self, x: Tensor, axis: A | tuple[A, ...]) -> Tensor:
        """The sum of `x` over the ranks along `axis`. Bools are counted."""
        return _psum(self._handle, self._token, _summable(x), _names(axis))

    def pmean(self, x: Tensor, axis: A | tuple[A, ...]) -> Tensor:
        """The mean of `x` over the ranks along `axis`."""
        if _block(x).dtype is torch.float16:  # Its sum could overflow, and its shares could underflow.
            return self.pmean(x.float(), axis).half()
        return self.psum(x / self.size(axis), axis)

    def pmax(self, x: Tensor, axis: A | tuple[A, ...]) -> Tensor:
        """The largest `x` along `axis`, element by element. Ranks that tie share its gradient, as in `torch.amax`."""
        return _pmax(self._handle, self._token, _block(x), _names(axis))

    def all_gather(self, x: Tensor, axis: A | tuple[A, ...], dim: int = 0) -> Tensor:
        """The blocks of all ranks along `axis`, joined along `dim`."""
        return _all_gather(self._handle, self._token, _block(x), _names(axis), dim)

    def psum_scatter(self, x: Tensor, axis: A | tuple[A, ...], dim: int = 0) -> Tensor:
        """This rank's chunk, along `dim`, of what `psum` would give."""
        return _psum_scatter(self._handle, self._token, _summable(x), _names(axis), dim)

    def all_to_all(self, x: Tensor, axis: A | tuple[A, ...], split_dim: int, concat_dim: int) -> Tensor:
        """Sends one chunk along `split_dim` to each rank along `axis`, and joins what arrives along `concat_dim`."""
        return _all_to_all(self._handle, self._token, _block(x), _names(axis), split_dim, concat_dim)

    def ppermute(self, x: Tensor, axis: A, perm: Iterable[tuple[int, int]]) -> Tensor:
        """Sends `x` as the (source, destination) coordinates in `perm` say. A rank that is sent nothing gets zeros."""
        return _ppermute(self._handle, self._token, _block(x), _names(axis), list(perm))

    def index(self, axis: A | tuple[A, ...]) -> int:
        """This rank's coordinate along `axis`."""
        _note_branching(self._token)
        return index_along(self._bound, _names(axis))

    def size(self, axis: A | tuple[A, ...]) -> int:
        """The number of ranks along `axis`."""
        mesh = self._bound.mesh
        return math.prod([mesh.axis_sizes[axis_number(mesh, name)] for name in _names(axis)])


def _block(x: object) -> Tensor:
    if not isinstance(x, Tensor) or isinstance(x, DTensor):
        hint = "Pass it to the mapped function as an argument" if isinstance(x, Tensor) else "For a tree, use tree.map"
        hint = "For the number of ranks, use axes.size" if isinstance(x, int | float) else hint
        raise TypeError(f"a collective takes this rank's block as a plain tensor, not {type(x).__name__}. {hint}.")
    return x


def _summable(x: object) -> Tensor:
    block = _block(x)
    return block.long() if block.dtype is torch.bool else block


def _names(axis: object) -> tuple[str, ...]:
    names = tuple([plain_str(as_name(name)) for name in (axis if isinstance(axis, tuple | list) else (axis,))])
    if not names or len(set(names)) < len(names):
        raise AxisError(f"a collective runs along one or more different axes, but got {names}.")
    return names


@opaque
def _note_branching(token: Tensor) -> None:
    if (call := call_of(token)) is not None:
        call.may_branch = True


def _dim_of(x: Tensor, given: object, split_over: Along = ()) -> int:
    dim = as_int(given, "a dim")
    if not -x.ndim <= dim < x.ndim:
        hint = "" if x.ndim else " Give it one, as in x[None]."
        raise LayoutError(f"a block of shape {tuple(x.shape)} has no dim {dim}.{hint}")
    if x.shape[dim] % size_of(split_over):
        raise LayoutError(
            f"a collective splits a dim evenly, but dim {dim} of a block of shape {tuple(x.shape)} does not divide by "
            f"the {size_of(split_over)} ranks along {collectives.name_axes(split_over)}. Pad it."
        )
    return dim % x.ndim


@opaque
def _psum(handle: str, token: Tensor, x: Tensor, names: Sequence[str]) -> Tensor:
    along = live_mesh(handle).along(names)
    add_up = partial(collectives.add_up, along)
    return linked(token, x, add_up, add_up, summed=along)


@opaque
def _pmax(handle: str, token: Tensor, x: Tensor, names: Sequence[str]) -> Tensor:
    along = live_mesh(handle).along(names)
    top = collectives.largest(along, x.detach())
    return linked(token, x, lambda _: top, partial(collectives.to_the_largest, along, x == top))


@opaque
def _all_gather(handle: str, token: Tensor, x: Tensor, names: Sequence[str], given: int) -> Tensor:
    along, dim = live_mesh(handle).along(names), _dim_of(x, given)
    return linked(token, x, partial(collectives.gather, along, dim), partial(collectives.scatter, along, dim))


@opaque
def _psum_scatter(handle: str, token: Tensor, x: Tensor, names: Sequence[str], given: int) -> Tensor:
    along = live_mesh(handle).along(names)
    dim = _dim_of(x, given, split_over=along)
    return linked(token, x, partial(collectives.scatter, along, dim), partial(collectives.gather, along, dim))


@opaque
def _all_to_all(handle: str, token: Tensor, x: Tensor, names: Sequence[str], split_dim: int, concat_dim: int) -> Tensor:
    along = live_mesh(handle).along(names)
    split, concat = _dim_of(x, split_dim, split_over=along), _dim_of(x, concat_dim)
    exchange = partial(collectives.exchange, along)
    return linked(token, x, partial(exchange, split, concat), partial(exchange, concat, split))


@opaque
def _ppermute(handle: str, token: Tensor, x: Tensor, names: Sequence[str], perm: Sequence[object]) -> Tensor:
    axis, *others = live_mesh(handle).along(names)
    if others:
        raise LayoutError(f"ppermute runs along one axis, but got {tuple(names)}. Bind a mesh that flattens them.")
    pairs = [as_ints(pair, "each (source, destination) pair of perm") for pair in perm]
    is_sound = all(len(pair) == 2 and 0 <= min(pair) <= max(pair) < axis.size for pair in pairs)
    if not is_sound or any(len(set(ends)) < len(pairs) for ends in zip(*pairs, strict=True)):
        raise LayoutError(
            f"perm lists (source, destination) pairs of coordinates along {axis.name!r}, from 0 to {axis.size - 1}, "
            f"with no source and no destination twice, but got {brief(pairs)}."
        )
    permute = partial(collectives.permute, axis)
    return linked(token, x, partial(permute, pairs), partial(permute, [pair[::-1] for pair in pairs]))
