"""Finds the saved shard of a tensor that is stored in parts. Such a shard can only come back as it was."""

from collections.abc import Container, Hashable
from typing import Any, NamedTuple

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh

from fmesh._core.errors import CheckpointDamaged, CheckpointError, LayoutError
from fmesh._core.text import brief, name_path
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text
from fmesh._outline import values
from fmesh._outline.nodes import ArrayNode, Node, Outline, SavedParts, form_for
from fmesh._outline.parts import find_parts
from fmesh._plan.like import TARGET, Like, LikeContainer, LikeInfo, LikeTensor, Template, unusable
from fmesh._plan.plan import (
    CPU,
    NOTHING,
    Constant,
    Donation,
    EqualityCheck,
    FromParts,
    JobRank,
    KeptTensor,
    NewArray,
    NewContainer,
    NoRank,
    Result,
    Wanted,
)
from fmesh._plan.scales import ScaleCheck
from fmesh._restore.donations import is_expanded
from fmesh._sharding.boxes import Region, Shape, as_region, region_shape, whole
from fmesh._sharding.holders import held_region
from fmesh._sharding.spec import NamedSharding, P, written
from fmesh._tensors.dtypes import CASTABLE, DTYPE_NAMES
from fmesh._tensors.shard import LocalShard
from fmesh._tensors.subclasses import Parts, Recipe, check_can_make, plain_tensors, tie_key
from fmesh._tree.traversal import Path


def part_misfit(like: torch.Tensor | Parts, saved: SavedParts | None) -> str | None:
    """Why a saved shard cannot be read into what `like` holds, if it cannot."""
    if not isinstance(like, Parts):
        return None if saved is None else "it has a plain tensor there, but a subclass in parts was saved"
    if saved is None:
        return f"it has a {like.recipe['class']} there, but a plain tensor was saved. Restore that, then convert it"
    ours = [(name, DTYPE_NAMES[each.dtype], tuple(each.shape)) for name, each in like.tensors.items()]
    theirs = [(name, each.form.dtype, each.form.shape) for name, each in saved.arrays.items()]
    if values.encode(like.recipe) != saved.recipe:
        return f"it has {brief(like.recipe, 300)}, but {brief(values.decode(saved.recipe), 300)} was saved"
    return None if ours == theirs else f"it has the parts {ours}, but {theirs} were saved"


def recipe_of(saved: SavedParts, path: Path, *, has_class: bool) -> Recipe:
    """Unless `like` has the class, it must be among torch's safe globals."""
    recipe: Recipe = values.decode(saved.recipe)
    try:
        if not has_class:
            check_can_make(recipe)
    except ValueError as error:
        raise CheckpointError(f"cannot restore {name_path(path)}: {error}.", path=path) from None
    except (TypeError, LookupError, AttributeError) as error:
        raise CheckpointDamaged(f"the list of the parts of {name_path(path)} is damaged.", path=path) from error
    return recipe


@attrs.frozen(kw_only=True)
class Options:
    donate: bool = False
    cast: bool = False


class _Tie(NamedTuple):
    name: str
    wanted: int | FromParts
    is_donated: bool


class Place(NamedTuple):
    """Where an array goes for which `like` has no memory."""

    sharding: NamedSharding | None
    device: torch.device
    device_mesh: DeviceMesh | None = None
    cast_to: torch.dtype | None = None
    stride: Shape | None = None


def tie_of(like: LikeTensor) -> Hashable:
    return (like.shape, like.sharding and written(like.sharding.spec), *tie_key(like.stored))


def is_split(node: ArrayNode) -> bool:
    return node.form.sharding is not None or node.form.chunked


def _stored_as(wanted: Wanted) -> Hashable:
    return wanted.array.form.dtype, wanted.array.form.shape, wanted.region, wanted.cast_to


def saved_untied(subject: str, path: Path, first: Path) -> CheckpointError:
    return CheckpointError(
        f"{subject} ties {name_path(path)} to {name_path(first)}, but they were saved untied, so one would be lost. "
        "Give each a tensor or an object of its own.",
        path=path,
    )


class Placement:
    """Each public method gives the result for one saved array, and adds to the lists that make up the plan."""

    def __init__(self, template: Template, outline: Outline, options: Options) -> None:
        self._reader, self._like_meshes, self.subject = template.reader, template.meshes, template.subject
        self._outline, self._options, self._is_target = outline, options, template.subject == TARGET
        self.scales = ScaleCheck(template, outline.root)
        self.wanted: list[Wanted] = []
        self.donations: list[Donation] = []
        self.equality_checks: list[EqualityCheck] = []
        self.meshes: dict[Mesh[Any], None] = {}
        self.tied_results: dict[Hashable, Result] = {}
        self._regions: dict[tuple[int, Shape], tuple[Region, Shape, NamedSharding | None]] = {}
        self._by_name: dict[Hashable, int | FromParts] = {}
        self._ties: dict[Hashable, _Tie] = {}
        self._donated: dict[int, int | FromParts] = {}
        """What is read for each result that is a tensor of `like`, by the result's id."""

    def as_saved(self, node: ArrayNode, path: Path) -> Result:
        """As the reader's rank had it."""
        return self.on_sharding(self._own_sharding(node), node, path)

    def unasked(self, node: ArrayNode, path: Path) -> Result:
        """An array in a part of `like` that has no tensors."""
        reader = self._reader
        own = self._own_sharding(node)
        if isinstance(reader, NoRank) or (own is None and not node.form.chunked):
            return self.on_sharding(None, node, path)
        if (sharding := self.standing_sharding(node)) is not None:
            return self.at(Place(sharding, reader.device, self._like_meshes[sharding.mesh]), node, path)
        how = "in pieces" if own is None else f"on mesh {mesh_text(own.mesh)}, which {self.subject} does not use"
        cure = (
            "Put a tensor or a NamedSharding there. For an optimizer, use fmesh.restore_into, or save "
            "fmesh.optimizer_state(model, optimizer) and restore it with like=dict(model.named_parameters())."
        )
        if self._is_target:
            cure = "Have a tensor there, also in an object's state. An optimizer must lie in the target itself."
        raise CheckpointError(
            f"{name_path(path)} was saved {how}, and {self.subject} has no tensor there to say how to shard it now. "
            f"{cure}",
            path=path,
        )

    def standing_sharding(self, node: ArrayNode) -> NamedSharding | None:
        """A sharding that it was saved in, on a mesh that `like` uses."""
        saved = (self._own_sharding(node), node.form.sharding, *(form.sharding for _, form in node.other_forms))
        return next((each for each in saved if each is not None and each.mesh in self._like_meshes), None)

    def on_sharding(self, sharding: NamedSharding | None, node: ArrayNode, path: Path) -> Result:
        return self.at(Place(sharding, CPU if sharding is None else self._reader.device), node, path)

    def as_info(self, like: LikeInfo, node: ArrayNode, path: Path) -> Result:
        cast_to, sharding = self._check_fit(node, like.given.dtype, like.shape, path), like.sharding
        if sharding is not None and not node.form.is_tensor:
            cause = ValueError(f"only a tensor can be sharded, but {node.form.kind} was saved there")
            raise unusable(self.subject, path, cause)
        return self.at(Place(sharding, CPU if sharding is None else self._reader.device, None, cast_to), node, path)

    def beside(self, like: LikeTensor, stays_whole: Container[Node], node: ArrayNode, path: Path) -> Result:
        """An array in a subtree for which `like` has one tensor, such as one parameter's optimizer state."""
        form, place = node.form, self.place_of(like)
        if form.is_tensor and form.shape == like.shape and (form.shape or is_split(node)):
            return self.at(Place(None, place.device) if node in stays_whole else place, node, path)
        if is_split(node) and form.shape:
            replicated = place.sharding and NamedSharding(place.sharding.mesh, P())
            return self.at(Place(replicated, place.device, place.device_mesh), node, path)
        return self.on_sharding(None, node, path)

    def place_of(self, like: LikeTensor) -> Place:
        return Place(like.sharding, self._device_of(like), like.device_mesh)

    def can_cast(self, node: ArrayNode, dtype: object) -> bool:
        is_floating = node.form.read_as in CASTABLE and isinstance(dtype, torch.dtype) and dtype in CASTABLE
        return self._options.cast and is_floating and not node.in_parts

    def _check_fit(self, node: ArrayNode, dtype: object, shape: Shape, path: Path) -> torch.dtype | None:
        """The dtype to cast to, if any."""
        form = node.form
        is_same = type(dtype) is type(form.live_dtype) and dtype == form.live_dtype
        if shape == form.shape and (is_same or self.can_cast(node, dtype)):
            return dtype if isinstance(dtype, torch.dtype) and not is_same else None
        cure = "Restore it as it was saved, then convert it."
        if shape == form.shape and {form.read_as, dtype} <= CASTABLE and not node.in_parts:
            self.scales.check_cast_is_an_option(node, dtype, path)
            cure = "To convert it, pass cast=True."
        raise CheckpointError(
            f"{name_path(path)} was saved as {form.dtype} {form.shape}, but {self.subject} has "
            f"{str(dtype).removeprefix('torch.')} {shape}. {cure}",
            path=path,
        )

    def fits(self, like: LikeTensor, node: ArrayNode, path: Path) -> bool:
        """Whether `as_tensor` can read it into `like`, as far as the two tell."""
        dtype, tie = like.local.dtype, self._ties.get(tie_of(like))
        if like.shape != node.form.shape or not (dtype == node.form.read_as or self.can_cast(node, dtype)):
            return False
        if (tie is not None and tie.name != node.name) or any(map(is_expanded, plain_tensors(like.stored))):
            return False
        parts = self._find_parts(self._want(node, path, self.place_of(like)))
        return not part_misfit(like.stored, parts)

    def as_tensor(self, like: LikeTensor, node: ArrayNode, path: Path, *, may_donate: bool = True) -> Result:
        local, cast_to = like.local, None
        if like.shape != node.form.shape or local.dtype != node.form.read_as:
            cast_to = self._check_fit(node, local.dtype, like.shape, path)
        place = Place(like.sharding, self._device_of(like), like.device_mesh, cast_to)
        key, wanted = tie_of(like), self._want(node, path, place)
        tie = earlier = self._ties.get(key)
        if earlier is not None and earlier.name != node.name:
            tie = self._tie_untied(earlier, like, wanted)
        if tie is None:
            is_donated = self._options.donate and may_donate and not local.is_meta and local.device == wanted.device
            tie = _Tie(node.name, self._read_for(like, wanted, is_donated=is_donated), is_donated)
        subclass = None if like.stored is local else local
        result: Result
        if tie.is_donated and (self._is_target or type(like.given) is not LocalShard):
            result = Constant(like.given)
            self._donated[id(result)] = tie.wanted
        elif self._is_target and type(like.given) is LocalShard and not local.is_meta:
            result = NewArray(tie.wanted, node.form, like.sharding, None, subclass, like.given.rank)
        else:
            result = self._new_array(tie.wanted, node, place, subclass)
        if earlier is None:
            self._ties[key], self.tied_results[key] = tie, result
        return result

    def _tie_untied(self, earlier: _Tie, like: LikeTensor, wanted: Wanted) -> _Tie | None:
        """`like` ties two tensors that were saved apart. Pipeline stages do that to a tie, and torch's format."""
        if not like.local.numel():
            return None  # Empty shards may only look tied.
        index = earlier.wanted if isinstance(earlier.wanted, int) else min(earlier.wanted.wanted.values())
        if isinstance(earlier.wanted, FromParts) or (self._outline.keeps.ties and not self._is_target):
            raise saved_untied(self.subject, wanted.path, self.wanted[index].path)
        self.equality_checks.append(EqualityCheck(index, wanted))
        return earlier

    def expect_equal(self, first: Result, second: Result) -> bool:
        """Has the values of two arrays compared when the plan runs. False if they cannot be equal."""
        ours, theirs = self._boxes_of(first), self._boxes_of(second)
        if len(ours) != len(theirs):
            return False
        for index, other in zip(ours, theirs, strict=True):
            wanted, compared = self.wanted[index], self.wanted[other]
            if _stored_as(wanted) != _stored_as(compared):
                return False
            if wanted.array.name != compared.array.name:
                self.equality_checks.append(EqualityCheck(index, compared))
        return True

    def _boxes_of(self, result: Result) -> list[int]:
        """The wanted boxes that make up an array, which is new or donated."""
        wanted = result.wanted if isinstance(result, NewArray) else self._donated.get(id(result))
        return [] if wanted is None else [wanted] if isinstance(wanted, int) else list(wanted.wanted.values())

    def _read_for(self, like: LikeTensor, wanted: Wanted, *, is_donated: bool) -> int | FromParts:
        stored = like.stored
        if not wanted.array.in_parts and not isinstance(stored, Parts):
            if is_donated:
                self.donations.append(Donation(len(self.wanted), stored, like.given))
            return self._add(wanted)
        parts = self._find_parts(wanted)
        if (isinstance(stored, Parts) or is_donated) and (problem := part_misfit(like.stored, parts)):
            raise unusable(self.subject, wanted.path, ValueError(problem))
        found = (
            self._add(wanted) if parts is None else self._add_parts(parts, wanted, has_class=isinstance(stored, Parts))
        )
        if is_donated:
            places = found.wanted.values() if isinstance(found, FromParts) else [found]
            self.donations += [
                Donation(at, each, like.given) for at, each in zip(places, plain_tensors(stored), strict=True)
            ]
        return found

    def _find_parts(self, wanted: Wanted) -> SavedParts | None:
        node = wanted.array
        return (
            find_parts(self._outline, node, wanted.region, wanted.path)
            if node.in_parts and 0 not in wanted.shape
            else None
        )

    def _add(self, wanted: Wanted) -> int:
        self.wanted.append(wanted)
        return len(self.wanted) - 1

    def _add_parts(self, parts: SavedParts, wanted: Wanted, *, has_class: bool) -> FromParts:
        recipe = recipe_of(parts, wanted.path, has_class=has_class)
        places = {
            name: self._add(
                Wanted(part, as_region(whole(part.form.shape)), part.form.shape, wanted.device, wanted.path)
            )
            for name, part in parts.arrays.items()
        }
        return FromParts(recipe, places)

    def kept(self, like: Like) -> Result:
        """A skipped part of `like`."""
        if isinstance(like, LikeContainer) and like.is_explicit:
            return NewContainer(like.shell, list(map(self.kept, like.children)))
        return KeptTensor(like.given, tie_of(like)) if isinstance(like, LikeTensor) else Constant(like.given)

    def _own_sharding(self, node: ArrayNode) -> NamedSharding | None:
        reader = self._reader
        return None if isinstance(reader, NoRank) else form_for(reader.rank, node.form, node.other_forms).sharding

    def _device_of(self, like: LikeTensor) -> torch.device:
        """A tensor stays where its `like` is. A shard that has no place yet, or no job, goes to the reader's device."""
        if like.sharding is None:
            return CPU if like.local.is_meta else like.local.device
        if self._is_target and not like.local.is_meta:
            return like.local.device
        if like.local.is_meta or type(like.given) is LocalShard or not isinstance(self._reader, JobRank):
            return self._reader.device
        return like.local.device

    def _want(self, node: ArrayNode, path: Path, place: Place) -> Wanted:
        key = id(place.sharding), node.form.shape
        found = self._regions.get(key)
        if found is None:
            region = self._region(place.sharding, node.form.shape, path)
            # The sharding is kept so that its id stays its own.
            found = self._regions[key] = region, region_shape(region), place.sharding
        return Wanted(node, found[0], found[1], place.device, path, place.cast_to, place.stride, place.sharding)

    def _region(self, sharding: NamedSharding | None, shape: Shape, path: Path) -> Region:
        if sharding is None:
            return as_region(whole(shape))
        if isinstance(self._reader, NoRank):
            text = f"`like` asks for a shard of {name_path(path)}, so say whose: pass rank=..."
            raise CheckpointError(text, path=path)
        try:
            region = held_region(sharding, shape, self._reader.rank)
        except LayoutError as error:
            raise unusable(self.subject, path, error) from None
        return NOTHING if region is None else region

    def at(self, place: Place, node: ArrayNode, path: Path) -> Result:
        """In new memory, and tied as it was saved."""
        form = node.form
        key = (
            node.name,
            node.writer,
            form.dtype,
            form.shape,
            form.is_tensor,
            place.sharding,
            place.device,
            place.cast_to,
        )
        found = self._by_name.get(key)
        if found is None:
            wanted = self._want(node, path, place)
            parts = self._find_parts(wanted)
            found = self._add(wanted) if parts is None else self._add_parts(parts, wanted, has_class=False)
            self._by_name[key] = found
        return self._new_array(found, node, place, None)

    def _new_array(
        self, wanted: int | FromParts, node: ArrayNode, place: Place, subclass: torch.Tensor | None
    ) -> Result:
        if place.sharding is not None and place.device_mesh is None:
            self.meshes[place.sharding.mesh] = None
        return NewArray(wanted, node.form, place.sharding, place.device_mesh, subclass)
