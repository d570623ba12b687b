"""Reads what a rank asks for, which is a `like` or a target, into a `Template`. No other code looks into either."""

import enum
import functools
import io
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fmesh._core.collector import without_collector
from fmesh._core.errors import CheckpointError, FmeshError
from fmesh._core.text import brief, name_path
from fmesh._mesh.mesh import HasMesh, Mesh
from fmesh._objects.capture import FoundObject
from fmesh._objects.members import Member, is_generator
from fmesh._objects.optimizers import OptimizerMember
from fmesh._outline import values
from fmesh._outline.nodes import ArrayNode, Node
from fmesh._plan.plan import NoRank, OneRank, Reader
from fmesh._sharding.boxes import Shape, as_shape
from fmesh._sharding.spec import NamedSharding, written
from fmesh._tensors.info import TensorInfo
from fmesh._tensors.partials import as_replicated, is_partial
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import LocalShard
from fmesh._tensors.subclasses import Parts, contents, tie_key
from fmesh._tensors.views import ShardReader
from fmesh._torch.dtensor import local_of, spec_of, waited
from fmesh._tree.containers import Kind, Shell, entries, saved_kind_of, shell_of
from fmesh._tree.selection import Selection
from fmesh._tree.traversal import MAX_DEPTH, Path, too_deep


class LikeTensor(NamedTuple):
    """A tensor, a DTensor or a LocalShard."""

    given: Any
    local: torch.Tensor
    """This rank's shard, which may be a subclass."""
    stored: torch.Tensor | Parts
    """What a checkpoint would hold of `local`."""
    shape: Shape
    sharding: NamedSharding | None = None
    device_mesh: DeviceMesh | None = None
    is_strict: bool = True
    """Whether what was saved must fit it. In an object's state, only the weights of a module are strict."""
    offers_memory: bool = True
    """Whether it may be read into. A tensor in an object's state may instead be a view of unrelated data."""


class LikeInfo(NamedTuple):
    given: TensorInfo
    shape: Shape
    sharding: NamedSharding | None


class LikeSharding(NamedTuple):
    given: NamedSharding


class LikePerRank(NamedTuple):
    given: PerRank[Any]
    inner: "Like"


class LikeContainer(NamedTuple):
    given: Any
    shell: Shell
    children: Sequence["Like"]
    has_tensors: bool
    """Whether anything below it asks for a tensor, a PerRank or an object."""
    is_closed: bool
    """Whether it gets exactly its own keys. An open container gets whichever keys were saved."""


class LikeObject(NamedTuple):
    """An object in a target."""

    given: Any
    members: Sequence[Member]
    """The object itself, or each object that is merged in it."""
    states: Sequence["Like"]
    """The state that each member has now."""
    parameters: Mapping[int, LikeTensor]
    """The parameters of the members that are optimizers, by id."""


class LikeAnything(NamedTuple):
    """Any other leaf. It stands for whatever was saved there."""

    given: Any


Like: TypeAlias = LikeTensor | LikeInfo | LikeSharding | LikePerRank | LikeContainer | LikeObject | LikeAnything
ANYTHING = LikeAnything(None)


class AsSaved(NamedTuple):
    """Asks for what the reader's rank saved, in the saved shards. A reader without a rank gets what any rank saved."""

    subtree: Node | None = None


class AsStandIns(NamedTuple):
    """Asks for all that any rank saved, with what `make` gives in the place of each tensor."""

    make: Callable[[ArrayNode, Path], object]


class AsNothing(NamedTuple):
    """Leaves everything to the other ranks. The result is a copy of `given`, which is an empty dict."""

    given: Any


@attrs.frozen
class Template:
    """What one rank asks for."""

    root: Like | AsSaved | AsStandIns | AsNothing
    reader: Reader
    """Whom it is for. Shards in `like` give their own rank to a reader that had none."""
    meshes: Mapping[Mesh[Any], DeviceMesh | None] = attrs.Factory(dict)
    """Each mesh that occurs, with the DeviceMesh of a DTensor on it if there is one."""
    shard_meshes: Collection[Mesh[Any]] = ()
    """The meshes that its tensors and PerRanks lie on."""
    is_target: bool = False
    unknown: Sequence[tuple[Path, object]] = ()
    """The leaves outside objects' states that are of no type that a tree of state holds."""

    def check_can_be_filled(self, skips: Selection) -> None:
        """An unknown leaf would be replaced as a plain value is, and any tensors behind it would stay as they are."""
        for path, given in self.unknown:
            if not skips.covers(path):
                cause = (
                    f"fmesh cannot fill an instance of {type(given).__name__}. Pass the model itself, a dict or a list "
                    "of tensors, or an object with state_dict and load_state_dict. To take whatever there is, put None"
                )
                raise unusable(self.subject, path, ValueError(cause))

    @property
    def subject(self) -> str:
        """What messages call it."""
        return _subject(is_target=self.is_target)

    def likes(self) -> Iterator[tuple[Path, Like]]:
        return likes_in(self.root) if isinstance(self.root, Like) else iter(())

    @functools.cached_property
    def strict_ties(self) -> Mapping[Hashable, bool]:
        """The memory of the strict tensors, by `tie_of`, with whether any of the tensors there offers it."""
        found: dict[Hashable, bool] = {}
        for _, like in self.likes():
            if isinstance(like, LikeTensor) and like.is_strict:
                tie = tie_of(like)
                found[tie] = found.get(tie, False) or like.offers_memory
        return found


def _subject(*, is_target: bool) -> str:
    return "the target" if is_target else "`like`"


def is_empty(tree: object) -> bool:
    return isinstance(tree, dict) and not tree


def read_like(like: object, reader: Reader) -> Template:
    if like is None:
        return Template(AsSaved(), reader)
    return _LikeWalker(like, reader, {}, is_target=False).template()


def read_target(target: object, reader: Reader, objects: Mapping[int, FoundObject]) -> Template:
    if is_empty(target):
        return Template(AsNothing(target), reader, is_target=True)
    return _LikeWalker(target, reader, objects, is_target=True).template()


class _LikeWalker:
    def __init__(self, tree: object, reader: Reader, objects: Mapping[int, FoundObject], *, is_target: bool) -> None:
        self._tree, self._reader, self._objects, self._is_target = tree, reader, objects, is_target
        self._has_rank = not isinstance(reader, NoRank)
        self._shards = ShardReader()
        self._seen: set[int] = set()
        self._unknown: list[tuple[Path, object]] = []
        self._shard_meshes: set[Mesh[Any]] = set()
        self._meshes: dict[Mesh[Any], DeviceMesh | None] = {}
        members = [member for found in objects.values() for member in found.members]
        self._weights = {id(tensor) for member in members for tensor in member.weights}
        self._in_place = {member: set(map(id, member.in_place())) for member in members}

    def template(self) -> Template:
        root = without_collector(self._visit, self._tree, (), 0, None)
        return Template(root, self._reader, self._meshes, self._shard_meshes, self._is_target, self._unknown)

    def _visit(self, given: Any, path: Path, depth: int, owner: Member | None) -> Like:
        """`owner` is the object in whose state `given` lies."""
        if self._objects and id(given) in self._objects:
            return self._object(self._objects[id(given)], path, depth)
        kind = None if isinstance(given, torch.Tensor) else saved_kind_of(given)
        if kind is None and not isinstance(given, PerRank):
            try:
                like = self._leaf(given)
            except (ValueError, FmeshError) as error:
                raise unusable(_subject(is_target=self._is_target), path, error) from None
            if owner is None and isinstance(like, LikeAnything) and not _is_plain(given):
                self._unknown.append((path, given))
            if owner is None or not isinstance(like, LikeTensor):
                return like
            return like._replace(is_strict=id(given) in self._weights, offers_memory=id(given) in self._in_place[owner])
        if depth >= MAX_DEPTH:
            raise too_deep(self._tree, path)
        if kind is None:
            if given.over is not None:
                self._meshes.setdefault(given.over)
                self._shard_meshes.add(given.over)
            return LikePerRank(given, self._visit(given.value, path, depth + 1, owner))
        keys, items = entries(given, kind)
        children = [self._visit(item, path + (key,), depth + 1, owner) for key, item in zip(keys, items, strict=True)]
        shell, has_tensors = shell_of(given, kind, keys), any(map(asks_for_tensors, children))
        if owner is not None:
            # In an object's state, the keys of weights are fixed, and so are the top keys of a module or an optimizer.
            has_weights = is_mapping(shell) and any(type(each) is LikeTensor and each.is_strict for each in children)
            is_closed = has_weights or (owner.is_closed and given is owner.state)
        elif self._is_target:
            # A target's own keys are fixed, but a container of plain values below them, such as a history, may grow.
            is_closed = has_tensors or (is_mapping(shell) and not depth)
        else:
            # In `like`, a dict that has keys gives exactly those, even if it holds only plain values.
            is_closed = has_tensors or (kind is Kind.MAPPING and bool(children))
        return LikeContainer(given, shell, children, has_tensors, is_closed)

    def _object(self, found: FoundObject, path: Path, depth: int) -> LikeObject:
        states = [self._visit(member.state, path, depth, member) for member in found.members]
        optimizers = [member for member in found.members if isinstance(member, OptimizerMember)]
        likes = [self._visit(each, path, depth, None) for member in optimizers for each in member.parameters()]
        parameters = {id(like.given): like for like in likes if isinstance(like, LikeTensor)}
        return LikeObject(found.given, found.members, states, parameters)

    def _leaf(self, given: Any) -> Like:
        if isinstance(given, DTensor):
            local, placed = self._shards.split(as_replicated(given, local_of(given)) if is_partial(given) else given)
            like = LikeTensor(given, local, contents(local), placed.shape, placed.sharding, spec_of(given).mesh)
            return self._shard(like, placed.rank)
        if isinstance(given, torch.Tensor):
            local = waited(given)
            return LikeTensor(given, local, contents(local), tuple(given.shape))
        if isinstance(given, LocalShard):
            like = LikeTensor(given, given.data, contents(given.data), given.shape, given.sharding)
            return self._shard(like, given.rank)
        if isinstance(given, NamedSharding):
            self._note(given, None)
            return LikeSharding(given)
        if isinstance(given, TensorInfo):
            return self._info(given)
        if isinstance(given, Mesh | HasMesh):
            self._meshes.setdefault(given if isinstance(given, Mesh) else given.mesh)
        elif isinstance(given, DeviceMesh):
            self._meshes[self._shards.read(given)[0]] = given
        elif is_generator(given):
            raise ValueError("a generator is not a tree. Put None there, or fill it in place with fmesh.restore_into")
        elif callable(getattr(given, "state_dict", None)):
            cure = "or fill it in place: use fmesh.restore_into or fmesh.reshard_into"
            cure = "since it has no load_state_dict" if self._is_target else cure
            raise ValueError(f"a {type(given).__name__} is not a tree. Pass its state_dict(), {cure}")
        return LikeAnything(given)

    def _shard(self, like: LikeTensor, rank: int) -> LikeTensor:
        if isinstance(self._reader, NoRank):
            self._reader = OneRank(rank)
        elif rank != self._reader.rank:
            raise ValueError(f"this shard is rank {rank}'s, but rank {self._reader.rank}'s data is being read")
        self._note(like.sharding, like.device_mesh)
        return like

    def _info(self, info: TensorInfo) -> LikeInfo:
        if not isinstance(info.dtype, torch.dtype | np.dtype) or not isinstance(info.sharding, NamedSharding | None):
            raise ValueError(f"a TensorInfo has a shape, a dtype, and a NamedSharding or None, but got {brief(info)}")
        sharding = info.sharding if self._has_rank else None
        self._note(sharding, None)
        return LikeInfo(info, as_shape(info.shape), sharding)

    def _note(self, sharding: NamedSharding | None, device_mesh: DeviceMesh | None) -> None:
        if sharding is not None and id(sharding) not in self._seen:  # Hashing a mesh for each tensor would be slow.
            self._seen.add(id(sharding))
            self._shard_meshes.add(sharding.mesh)
            if self._meshes.get(sharding.mesh) is None:
                self._meshes[sharding.mesh] = device_mesh


def _is_plain(given: object) -> bool:
    if isinstance(given, np.ndarray | bytes | io.BytesIO | enum.Enum | Mesh | HasMesh | DeviceMesh):
        return True
    try:
        values.encode(given)
    except ValueError as error:
        return not isinstance(error, values.UnknownType)
    return True


def asks_for_tensors(like: Like) -> bool:
    return like.has_tensors if type(like) is LikeContainer else type(like) is not LikeAnything


def is_mapping(shell: Shell) -> bool:
    return shell.kind in (Kind.MAPPING, Kind.NAMESPACE)


def tie_of(like: LikeTensor) -> Hashable:
    """Returns a key that is equal for tensors which are tied."""
    return (like.shape, like.sharding and written(like.sharding.spec), *tie_key(like.stored))


def only_keys(like: Like) -> Like:
    """Returns a `like` with the same containers, in which each tensor stands for whatever was saved there."""
    if isinstance(like, LikeContainer):
        return like._replace(children=list(map(only_keys, like.children)))
    return like if isinstance(like, LikeAnything) else ANYTHING


def unusable(subject: str, path: Path, cause: Exception) -> CheckpointError:
    return CheckpointError(f"{subject} cannot be used at {name_path(path)}: {str(cause).rstrip('.')}.", path=path)


def by_key(like: Like) -> dict[Any, Like]:
    return dict(zip(like.shell.keys, like.children, strict=True)) if isinstance(like, LikeContainer) else {}


def likes_in(like: Like, path: Path = ()) -> Iterator[tuple[Path, Like]]:
    yield path, like
    if isinstance(like, LikePerRank):
        yield from likes_in(like.inner, path)
    elif isinstance(like, LikeObject):
        for state in like.states:
            yield from likes_in(state, path)
    elif isinstance(like, LikeContainer):
        for key, child in zip(like.shell.keys, like.children, strict=True):
            yield from likes_in(child, path + (key,))
