"""`device_put`, which makes DTensors from whole tensors that every rank already has."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar, overload

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from xxhash import xxh3_64_hexdigest

from fmesh._binding.backend import Backend, check_backend_argument
from fmesh._binding.bound import device_mesh_for
from fmesh._binding.calls import begin_call, bind_meshes
from fmesh._binding.claims import Action, Binds, Claim
from fmesh._core.errors import BindError, LayoutError
from fmesh._core.text import brief, name_path
from fmesh._job.messages import digest
from fmesh._mesh.queries import rank_in_copy
from fmesh._sharding.boxes import Region, Shape, boxes_in, region_shape, slices
from fmesh._sharding.holders import held_region
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import TORCH_DTYPES
from fmesh._tensors.hints import Placed
from fmesh._tensors.history import history_refused, would_lose_gradients
from fmesh._tensors.memory import has_no_memory
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import LocalShard
from fmesh._tensors.views import flagged_like, view_key
from fmesh._torch.dispatch import is_simulating_ranks
from fmesh._torch.dtensor import DTensorMaker, check_can_place
from fmesh._tree.containers import kind_of
from fmesh._tree.hints import ClassTree, Key, StateTree
from fmesh._tree.traversal import Path, broadcast, flatten, leaves_with_path, unflatten
from fmesh._union.copies import Copies, CopyGroup, Finding

Whole: TypeAlias = torch.Tensor | np.ndarray[Any, Any]
W = TypeVar("W", bound=Whole)
# With plain types for these two, mypy would find the overloads ambiguous for a NamedSharding[Any], and give Any.
One = TypeVar("One", bound=NamedSharding)
Prefix = TypeVar("Prefix")


class _Variety(NamedTuple):
    sharding: NamedSharding
    shape: Shape
    dtype: torch.dtype


class _LocalPart(NamedTuple):
    """This rank's part of one leaf. Tied leaves share the data."""

    data: torch.Tensor
    kind: _Variety
    whole: Whole
    path: Path


def dtype_to_put(leaf: object) -> torch.dtype | None:
    """Returns torch's dtype for a leaf, or None for one that stays as it is. Leaves that cannot be put are refused."""
    if isinstance(leaf, DTensor | LocalShard):
        hint = " Pass its full_tensor(), or use fmesh.reshard."
    elif isinstance(leaf, PerRank) or callable(getattr(leaf, "state_dict", None)):
        hint = " Pass its value." if isinstance(leaf, PerRank) else " Pass its state_dict()."
    elif isinstance(leaf, Mapping):
        hint = " Pass it as a dict."
    elif isinstance(leaf, torch.Tensor) and (leaf.layout is not torch.strided or leaf.is_nested):
        raise TypeError("device_put takes dense tensors, but got a sparse or a nested one. Pass its to_dense().")
    elif isinstance(leaf, np.ma.MaskedArray):
        hint = " Pass its filled()."
    elif isinstance(leaf, np.ndarray):
        if leaf.dtype.name in TORCH_DTYPES or leaf.dtype.kind not in "fc":
            return TORCH_DTYPES.get(leaf.dtype.name)
        hint = f" torch has no {leaf.dtype.name}."
    else:
        return leaf.dtype if isinstance(leaf, torch.Tensor) else None
    raise TypeError(f"device_put takes a whole tensor, but got a {type(leaf).__name__}.{hint}")


def _tie_of(whole: Whole) -> Hashable:
    if isinstance(whole, np.ndarray):
        return whole.ctypes.data, whole.strides, whole.dtype
    is_plain = type(whole) in (torch.Tensor, torch.nn.Parameter) and whole.layout is torch.strided
    return view_key(whole) if is_plain else id(whole)


def _check_parameters_stay_tied(rows: list[tuple[Path, Any, NamedSharding | None]]) -> None:
    """Refuses two shardings for one Parameter, since two Parameters in its place would drift apart in training."""
    firsts: dict[int, tuple[Path, NamedSharding | None]] = {}
    for path, leaf, sharding in rows:
        if isinstance(leaf, torch.nn.Parameter):
            first, its_sharding = firsts.setdefault(id(leaf), (path, sharding))
            if sharding is not its_sharding and sharding != its_sharding:
                raise LayoutError(
                    f"{name_path(first)} and {name_path(path)} are one Parameter, so they need one sharding, but got "
                    f"{its_sharding} and {sharding}. To untie them, clone one.",
                    path=path,
                )


def in_torch(part: Whole) -> torch.Tensor:
    return part if isinstance(part, torch.Tensor) else torch.from_numpy(np.array(part, part.dtype.newbyteorder("=")))


def _copy_out(whole: Whole, region: Region | None, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    is_meta = isinstance(whole, torch.Tensor) and whole.is_meta
    block = torch.empty(
        0 if region is None else region_shape(region), dtype=dtype, device="meta" if is_meta else device
    )
    for box, place in () if region is None else boxes_in(region):
        part = whole.detach()[slices(box)] if isinstance(whole, torch.Tensor) else whole[slices(box)]
        block[slices(place)].copy_(in_torch(part))
    return block


def _comparable(whole: Whole) -> Whole | None:
    """Returns the elements as a plain tensor or array, or None if `whole` has only a shape."""
    if isinstance(whole, np.ndarray):
        return whole.astype(whole.dtype.newbyteorder("="), copy=False)
    if not whole.is_meta and type(whole) not in (torch.Tensor, torch.nn.Parameter):
        whole = torch.empty(whole.shape, dtype=whole.dtype, device=whole.device).copy_(whole.detach())
    return None if whole.is_meta or has_no_memory(whole) else whole


def _mismatch(found: Finding) -> BindError:
    return BindError(
        f"the ranks in a mesh must pass device_put the same values, tied alike, but {found}. Draw them with one "
        "seed, as by torch.manual_seed(0), or send one rank's with fmesh.reshard. To join blocks that are meant to "
        "differ, bind an fmesh.LocalShard.",
        path=found.paths[0],
        ranks=found.ranks,
    )


class _Putter:
    """Carries out one `device_put`. All that can fail on one rank happens in `collect`, before the ranks agree."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._regions: dict[_Variety, Region | None] = {}
        self._paths: dict[_Variety, list[Path]] = {}
        self._data: dict[tuple[_Variety, Hashable], torch.Tensor] = {}
        self._blocks: dict[int, _LocalPart] = {}
        """This rank's part of each leaf, by the leaf's index in the flattened tree."""

    def collect(self, tree: object, shardings: object) -> Iterator[Claim]:
        if is_simulating_ranks():
            raise BindError("under LocalTensorMode, device_put has only one rank's block. Use distribute_tensor there.")
        if kind_of(tree) is None and dtype_to_put(tree) is None:
            raise TypeError(f"device_put takes a whole tensor, a numpy array or a tree of them, but got {brief(tree)}.")
        given = [each for _, each in leaves_with_path(shardings)]
        if odd := [
            each for each in given if not isinstance(each, NamedSharding) and (each is not None or each is shardings)
        ]:
            raise TypeError(f"device_put takes a NamedSharding(mesh, P(...)), but got {brief(odd[0])}.")
        _check_parameters_stay_tied(rows := broadcast(shardings, tree))
        for place, (path, leaf, sharding) in enumerate(rows):
            try:
                if sharding is not None and (dtype := dtype_to_put(leaf)) is not None:
                    self._add(place, path, leaf, _Variety(sharding, tuple(leaf.shape), dtype))
            except (TypeError, LayoutError) as error:
                if not path:
                    raise
                text = f"at {name_path(path)}: {error}"
                raise (TypeError(text) if isinstance(error, TypeError) else LayoutError(text, path=path)) from None
        yield from (Binds(each.mesh) for each in {id(each): each for each in given if each is not None}.values())
        for (sharding, shape, dtype), paths in self._paths.items():
            what = f"put a {dtype} tensor of shape {shape} as {sharding.spec}"
            if paths != [()]:
                names = sorted(map(name_path, paths))
                what += f" at {names[0]}"
                what += f" and {len(names) - 1} more (#{xxh3_64_hexdigest(ascii(names).encode())})" if names[1:] else ""
            yield Action(sharding.mesh, what)

    def _add(self, place: int, path: Path, whole: Whole, kind: _Variety) -> None:
        if isinstance(whole, torch.Tensor) and would_lose_gradients(whole):
            raise BindError(history_refused("device_put", path), path=path)
        if kind not in self._regions:
            self._regions[kind] = held_region(kind.sharding, kind.shape, self._backend.rank)
            check_can_place(kind.sharding, kind.shape)
        self._paths.setdefault(kind, []).append(path)
        if (key := (kind, _tie_of(whole))) not in self._data:
            self._data[key] = _copy_out(whole, self._regions[kind], kind.dtype, self._backend.device)
        self._blocks[place] = _LocalPart(self._data[key], kind, whole, path)

    def add_inputs(self, copies: Copies) -> None:
        """Adds each input and its ties to `copies`, to be compared within this rank's copy of the mesh."""
        rank = self._backend.rank
        groups: dict[_Variety, CopyGroup] = {}
        tied: dict[int, list[_LocalPart]] = {}
        for block in self._blocks.values():
            tied.setdefault(id(block.data), []).append(block)
        for first, *others in tied.values():
            if (mesh := first.kind.sharding.mesh).size == 1 or self._regions[first.kind] is None:
                continue
            if first.kind not in groups:
                groups[first.kind] = CopyGroup(digest([mesh, rank_in_copy(mesh, rank, 0)]))
            group, paths = groups[first.kind], sorted([each.path for each in (first, *others)], key=repr)
            if (data := _comparable(first.whole)) is None:
                copies.add_value(group, paths[0], "no data")
            else:
                copies.add_array(group, paths[0], data)
            for path in paths[1:]:
                copies.add_value(group, path, f"tied to {paths[0]!r}")

    def finish(self, tree: object) -> Any:
        (leaves, structure), maker = flatten(tree), DTensorMaker()
        made: dict[tuple[int, int], DTensor] = {}
        for place, (data, (sharding, shape, _), whole, _) in self._blocks.items():
            if (key := (id(data), id(whole))) not in made:
                tensor = maker.make(data, device_mesh_for(sharding.mesh, self._backend), sharding, shape)
                made[key] = flagged_like(tensor, whole) if isinstance(whole, torch.Tensor) else tensor
            leaves[place] = made[key]
        return unflatten(structure, leaves)


@overload
def device_put(tensor: Whole, sharding: One, backend: Backend) -> DTensor: ...
@overload
def device_put(tensor: ClassTree, sharding: Prefix, backend: Backend) -> ClassTree: ...
@overload
def device_put(tensor: dict[Key, W], sharding: One, backend: Backend) -> dict[Key, Placed]: ...
@overload
def device_put(tensor: list[W], sharding: One, backend: Backend) -> list[Placed]: ...
@overload
def device_put(tensor: tuple[W, ...], sharding: One, backend: Backend) -> tuple[DTensor, ...]: ...
@overload
def device_put(tensor: StateTree, sharding: Prefix, backend: Backend) -> StateTree: ...
@overload
def device_put(tensor: dict[Key, Any], sharding: Prefix, backend: Backend) -> dict[Key, Any]: ...
@overload
def device_put(tensor: object, sharding: Prefix, backend: Backend) -> Any: ...
def device_put(tensor: object, sharding: object, backend: Backend) -> Any:
    """DTensors made from whole tensors that every rank has. Each rank copies out its blocks; none is sent.

    Collective, because it binds the shardings' meshes and compares the ranks' inputs: one agreement, whatever the tree
    holds. Parallel copies of a mesh, such as pipeline stages, may differ.

    Args:
        tensor: a tensor, a numpy array, or a tree of them such as a state dict. Ties hold, and other leaves stay.
        sharding: one NamedSharding for all, or a tree that is a prefix of `tensor`. None there leaves that part alone.

    Raises:
        BindError: on every rank, if the ranks in one copy of a mesh pass different values or ties, or if a tensor has
            a history of gradients, which would be lost.
    """
    check_backend_argument(backend)
    putter, copies, session = _Putter(backend), Copies(), begin_call(backend, "device_put")

    def collect() -> Iterator[Claim]:
        yield from putter.collect(tensor, sharding)
        if not session.peers.is_one_process:
            putter.add_inputs(copies)

    agree = functools.partial(copies.check, session, backend.device, _mismatch)
    session.carry_out(lambda: bind_meshes(backend, session, collect, agree))
    return putter.finish(tensor)
