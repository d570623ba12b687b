"""Decides for each saved array where it goes: into which memory, on which device and in which shards."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fmesh._core.errors import CheckpointDamaged, CheckpointError, LayoutError
from fmesh._core.text import brief, name_path
from fmesh._mesh.mesh import Mesh
from fmesh._mesh.queries import mesh_text
from fmesh._objects.capture import is_same
from fmesh._outline import values
from fmesh._outline.nodes import ATTRIBUTES, ArrayForm, ArrayNode, Outline, SavedParts, Words, form_for
from fmesh._outline.parts import find_parts
from fmesh._plan.like import Like, LikeContainer, LikeInfo, LikeTensor, Template, tie_of, unusable
from fmesh._plan.plan import (
    CPU,
    NOTHING,
    Constant,
    FillOptions,
    FromParts,
    JobRank,
    KeptTensor,
    NewArray,
    NewContainer,
    NewPerRank,
    NewStates,
    NoRank,
    Result,
    SavedApart,
    Wanted,
)
from fmesh._plan.scales import ScaleCheck
from fmesh._sharding.boxes import Region, Shape, as_region, region_shape, whole
from fmesh._sharding.holders import held_region
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import CASTABLE, DTYPE_NAMES
from fmesh._tensors.overlap import is_expanded
from fmesh._tensors.partials import Reductions, reductions_of
from fmesh._tensors.shard import LocalShard
from fmesh._tensors.subclasses import Parts, Recipe, check_can_make, plain_in, plain_tensors, storages_of
from fmesh._torch import modules
from fmesh._tree.traversal import Path


def _part_misfit(like: torch.Tensor | Parts, saved: SavedParts | None, words: Words) -> str | None:
    """Returns why a saved shard cannot be read into what `like` holds, or None if it can."""
    if not isinstance(like, Parts):
        return None if saved is None else f"it has a plain tensor there, but a subclass in parts was {words.saved}"
    if saved is None:
        cure = f"{words.restore.capitalize()} that, then convert it"
        return f"it has a {like.recipe['class']} there, but a plain tensor was {words.saved}. {cure}"
    ours = [(name, DTYPE_NAMES[each.dtype], tuple(each.shape)) for name, each in like.tensors.items()]
    theirs = [(name, each.form.dtype, each.form.shape) for name, each in saved.arrays.items()]
    if values.encode(like.recipe) != saved.recipe:
        return f"it has {brief(like.recipe, 300)}, but {brief(values.decode(saved.recipe), 300)} was {words.saved}"
    return None if ours == theirs else f"it has the parts {ours}, but {theirs} were {words.saved}"


def _recipe_of(saved: SavedParts, path: Path, words: Words, *, has_class: bool) -> Recipe:
    """Unless `like` has the subclass, that must be among torch's safe globals."""
    recipe: Recipe = values.decode(saved.recipe)
    try:
        if not has_class:
            check_can_make(recipe)
    except ValueError as error:
        raise CheckpointError(f"cannot {words.restore} {name_path(path)}: {error}.", path=path) from None
    except (TypeError, LookupError, AttributeError) as error:
        raise CheckpointDamaged(f"the list of the parts of {name_path(path)} is damaged.", path=path) from error
    return recipe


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
    reductions: Reductions = ()
    """How it is Partial, if `like` is."""


def is_split(node: ArrayNode) -> bool:
    return node.form.sharding is not None or node.form.chunked


def _stored_as(wanted: Wanted) -> Hashable:
    return wanted.array.form.dtype, wanted.array.form.shape, wanted.region, wanted.cast_to


def saved_untied(subject: str, words: Words, path: Path, first: Path) -> CheckpointError:
    return CheckpointError(
        f"{subject} ties {name_path(path)} to {name_path(first)}, but they were {words.saved} untied, so one would be "
        "lost. Give each a tensor or an object of its own.",
        path=path,
    )


def _places(wanted: int | FromParts) -> list[int]:
    return [wanted] if isinstance(wanted, int) else list(wanted.wanted.values())


def _children(result: NewContainer) -> dict[Any, Result]:
    attributes = {} if result.attributes is None else {ATTRIBUTES: result.attributes}
    return dict(zip(result.shell.keys, result.children, strict=True)) | attributes


def _is_array(result: Result) -> bool:
    return isinstance(result, NewArray) or (isinstance(result, Constant) and isinstance(result.value, torch.Tensor))


def check_is_not_gathered(tensor: object, path: Path) -> None:
    """DTensor gathers a sharded dim before it slices that, and then calls the result a view all the same."""
    if not isinstance(tensor, DTensor) or not isinstance(base := modules.viewed_by(tensor), DTensor):
        return
    own = storages_of(each for each in plain_in(tensor) if each.numel())
    if own and own.isdisjoint(storages_of([base])):
        raise CheckpointError(
            f"cannot read into {name_path(path)}: it was cut from a sharded dim of a DTensor, which gives a gathered "
            "copy, so that DTensor would stay as it is. Cut its local tensor and wrap each piece in an "
            "fmesh.LocalShard. Or clone the piece, and copy the result into place yourself.",
            path=path,
        )


def kept(like: Like) -> Result:
    """Returns the result for a part of `like` that is skipped."""
    if isinstance(like, LikeContainer) and like.has_tensors:
        return NewContainer(like.shell, list(map(kept, like.children)))
    return KeptTensor(like.given, tie_of(like)) if isinstance(like, LikeTensor) else Constant(like.given)


class Placement:
    """Its methods return the result for one saved array, and add to the lists that make up the plan."""

    def __init__(self, template: Template, outline: Outline, options: FillOptions) -> None:
        self._reader, self._like_meshes, self._subject = template.reader, template.meshes, template.subject
        self._outline, self._words, self._options, self._is_target = outline, outline.words, options, template.is_target
        self.scales = ScaleCheck(template, outline)
        self.wanted: list[Wanted] = []
        self.donors: list[torch.Tensor] = []
        self.saved_apart: list[SavedApart] = []
        self.meshes: dict[Mesh[Any], None] = {}
        self.tied_results: dict[Hashable, Result] = {}
        self._regions: dict[tuple[int, Shape], tuple[Region, Shape, NamedSharding | None]] = {}
        self._by_name: dict[Hashable, int | FromParts] = {}
        self._ties: dict[Hashable, _Tie] = {}
        self._donated: dict[int, int | FromParts] = {}
        """What is read for each result that is a tensor of `like`, by the result's id."""

    def as_saved(self, node: ArrayNode, path: Path) -> Result:
        """Places an array as the reader's rank had it."""
        return self.on_sharding(self._own_sharding(node), node, path)

    def unasked(self, node: ArrayNode, path: Path) -> Result:
        """Places an array for which `like` has no tensor. A sharded one needs a mesh that `like` uses elsewhere."""
        reader, own, subject = self._reader, self._own_sharding(node), self._subject
        is_meshless = isinstance(reader, NoRank) or (isinstance(reader, JobRank) and not reader.has_backend)
        if is_meshless or (own is None and not node.form.chunked):
            return self.on_sharding(None, node, path)
        if (sharding := self.standing_sharding(node)) is not None:
            return self.at(Place(sharding, reader.device, self._like_meshes[sharding.mesh]), node, path)
        how = "in pieces" if own is None else f"on mesh {mesh_text(own.mesh)}, which {subject} does not use"
        cure = f"Put a tensor or a NamedSharding there. For an optimizer, use {self._words.into}."
        if self._is_target:
            cure = "Have a tensor there, also in an object's state. An optimizer must lie in the target itself."
        raise CheckpointError(
            f"{name_path(path)} was {self._words.saved} {how}, and {subject} has no tensor there to say how to shard "
            f"it now. {cure}",
            path=path,
        )

    def standing_sharding(self, node: ArrayNode) -> NamedSharding | None:
        """Returns a sharding that the array was saved in and whose mesh `like` uses, if there is one."""
        saved = (self._own_sharding(node), node.form.sharding, *(form.sharding for _, form in node.other_forms))
        return next((each for each in saved if each is not None and each.mesh in self._like_meshes), None)

    def on_sharding(self, sharding: NamedSharding | None, node: ArrayNode, path: Path) -> Result:
        return self.at(Place(sharding, CPU if sharding is None else self._reader.device), node, path)

    def as_info(self, like: LikeInfo, node: ArrayNode, path: Path) -> Result:
        cast_to, sharding = self._check_fit(node, like.given.dtype, like.shape, path), like.sharding
        if sharding is not None and not node.form.is_tensor:
            cause = ValueError(f"only a tensor can be sharded, but {node.form.kind} was {self._words.saved} there")
            raise unusable(self._subject, path, cause)
        return self.at(Place(sharding, CPU if sharding is None else self._reader.device, None, cast_to), node, path)

    def place_of(self, like: LikeTensor) -> Place:
        return Place(like.sharding, self._device_of(like), like.device_mesh, reductions=reductions_of(like.given))

    def can_cast(self, node: ArrayNode, dtype: object) -> bool:
        is_floating = node.form.read_as in CASTABLE and isinstance(dtype, torch.dtype) and dtype in CASTABLE
        return self._options.cast and is_floating and not node.in_parts

    def _check_fit(self, node: ArrayNode, dtype: object, shape: Shape, path: Path) -> torch.dtype | None:
        """Returns the dtype to cast to, if any."""
        form, words = node.form, self._words
        is_same = type(dtype) is type(form.live_dtype) and dtype == form.live_dtype
        if shape == form.shape and (is_same or self.can_cast(node, dtype)):
            return dtype if isinstance(dtype, torch.dtype) and not is_same else None
        cure = f"{words.restore.capitalize()} it as it was {words.saved}, then convert it."
        if shape == form.shape and {form.read_as, dtype} <= CASTABLE and not node.in_parts:
            self.scales.check_cast_is_an_option(node, dtype, path)
            cure = "To convert it, pass cast=True."
        raise CheckpointError(
            f"{name_path(path)} was {words.saved} as {form.dtype} {form.shape}, but {self._subject} has "
            f"{str(dtype).removeprefix('torch.')} {shape}. {cure}",
            path=path,
        )

    def fits(self, like: LikeTensor, node: ArrayNode, path: Path) -> bool:
        """Returns whether `as_tensor` can read the array into `like`."""
        dtype, tie = like.local.dtype, self._ties.get(tie_of(like))
        if like.shape != node.form.shape or not (dtype == node.form.read_as or self.can_cast(node, dtype)):
            return False
        if (tie is not None and tie.name != node.name) or any(map(is_expanded, plain_tensors(like.stored))):
            return False
        parts = self._find_parts(self._want(node, path, self.place_of(like)))
        return not _part_misfit(like.stored, parts, self._words)

    def as_tensor(self, like: LikeTensor, node: ArrayNode, path: Path, *, may_donate: bool = True) -> Result:
        local, cast_to = like.local, None
        if like.shape != node.form.shape or local.dtype != node.form.read_as:
            cast_to = self._check_fit(node, local.dtype, like.shape, path)
        key, device = tie_of(like), self._device_of(like)
        is_donated = self._options.donate and may_donate and not local.is_meta and local.device == device
        into = like.stored if is_donated and not isinstance(like.stored, Parts) else None
        region, shape = self._region_of(like.sharding, node.form.shape, path)
        wanted = Wanted(node, region, shape, device, path, cast_to, None, like.sharding, into)
        tie = earlier = self._ties.get(key)
        if earlier is not None and earlier.name != node.name:
            tie = self._tie_untied(earlier, like, wanted)
        if tie is None:
            tie = _Tie(node.name, self._read_for(like, wanted, is_donated=is_donated), is_donated)
        result: Result
        if tie.is_donated and (self._is_target or type(like.given) is not LocalShard):
            result = Constant(like.given)
            self._donated[id(result)] = tie.wanted
        else:
            result = self._new_like(like, tie.wanted, node.form, self.place_of(like))
        if earlier is None:
            self._ties[key], self.tied_results[key] = tie, result
        return result

    def _new_like(self, like: LikeTensor, wanted: int | FromParts, form: ArrayForm, place: Place) -> Result:
        """Returns a new tensor of the class that `like` has."""
        subclass = None if like.stored is like.local else like.local
        if isinstance(like.given, torch.nn.Parameter):
            form = attrs.evolve(form, kind="parameter", requires_grad=like.given.requires_grad)
        if self._is_target and type(like.given) is LocalShard and not like.local.is_meta:
            return NewArray(wanted, form, like.sharding, None, subclass, stays_local=True)
        return self._new_array(wanted, form, place, subclass)

    def _tie_untied(self, earlier: _Tie, like: LikeTensor, wanted: Wanted) -> _Tie | None:
        """Handles a tie in `like` of two tensors that were saved apart, as pipeline stages and torch's format do."""
        if not like.local.numel():
            return None  # Empty shards may only look tied.
        first = self.wanted[min(_places(earlier.wanted))]
        if isinstance(earlier.wanted, FromParts) or (self._outline.keeps.ties and not self._is_target):
            raise saved_untied(self._subject, self._words, wanted.path, first.path)
        self.saved_apart.append(SavedApart(first, wanted))
        return earlier

    def require_same(self, first: Result, first_path: Path, second: Result, path: Path) -> None:
        """Raises unless an object that occurs twice in a target can get one state. Arrays are compared later."""
        match first, second:
            case (KeptTensor(), _) | (_, KeptTensor()):
                return  # A skipped tensor follows the one that is read.
            case NewContainer(), NewContainer():
                ours, theirs = _children(first), _children(second)
                is_equal = ours.keys() == theirs.keys()
                for key in ours if is_equal else ():
                    self.require_same(ours[key], (*first_path, key), theirs[key], (*path, key))
            case NewPerRank(), NewPerRank():
                return self.require_same(first.inner, first_path, second.inner, path)
            case NewStates(), NewStates():
                is_equal = first.given is second.given  # That object's states are compared for themselves.
            case _ if _is_array(first) and _is_array(second):
                is_equal = self._expect_equal(first, second)
            case Constant(), Constant():
                is_equal = is_same(first.value, second.value)
            case _:
                is_equal = type(first) is type(second) and first == second
        if not is_equal:
            raise saved_untied(self._subject, self._words, path, first_path)

    def _expect_equal(self, first: Result, second: Result) -> bool:
        """Has the values of two arrays compared before the plan runs. Returns False if they cannot be equal."""
        ours, theirs = self._boxes_of(first), self._boxes_of(second)
        if list(map(_stored_as, ours)) != list(map(_stored_as, theirs)):
            return False
        self.saved_apart += [
            SavedApart(a, b) for a, b in zip(ours, theirs, strict=True) if a.array.name != b.array.name
        ]
        return True

    def _boxes_of(self, result: Result) -> list[Wanted]:
        """Returns the wanted boxes that make up an array, which is new or donated."""
        wanted = result.wanted if isinstance(result, NewArray) else self._donated.get(id(result))
        return [] if wanted is None else [self.wanted[index] for index in _places(wanted)]

    def _read_for(self, like: LikeTensor, wanted: Wanted, *, is_donated: bool) -> int | FromParts:
        stored, parts = like.stored, self._find_parts(wanted)
        has_class = isinstance(stored, Parts)
        if (has_class or is_donated) and (problem := _part_misfit(stored, parts, self._words)):
            raise unusable(self._subject, wanted.path, ValueError(problem))
        found = self._add(wanted) if parts is None else self._add_parts(parts, wanted, has_class=has_class)
        if is_donated and has_class:
            for index, tensor in zip(_places(found), plain_tensors(stored), strict=True):
                self.wanted[index] = self.wanted[index]._replace(into=tensor)
        if is_donated and like.given is not stored and isinstance(like.given, torch.Tensor):
            self.donors.append(like.given)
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
        recipe = _recipe_of(parts, wanted.path, self._words, has_class=has_class)
        places = {
            name: self._add(
                Wanted(part, as_region(whole(part.form.shape)), part.form.shape, wanted.device, wanted.path)
            )
            for name, part in parts.arrays.items()
        }
        return FromParts(recipe, places)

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
        region, shape = self._region_of(place.sharding, node.form.shape, path)
        return Wanted(node, region, shape, place.device, path, place.cast_to, place.stride, place.sharding)

    def _region_of(self, sharding: NamedSharding | None, shape: Shape, path: Path) -> tuple[Region, Shape]:
        """Returns the reader's region of an array, and the shape of that region."""
        found = self._regions.get(key := (id(sharding), shape))
        if found is None:
            region = self._region(sharding, shape, path)
            # The sharding is kept so that its id stays its own.
            found = self._regions[key] = region, region_shape(region), sharding
        return found[:2]

    def _region(self, sharding: NamedSharding | None, shape: Shape, path: Path) -> Region:
        if sharding is None:
            return as_region(whole(shape))
        if isinstance(self._reader, NoRank):
            text = f"`like` asks for a shard of {name_path(path)}, so say whose: pass rank=..."
            raise CheckpointError(text, path=path)
        try:
            region = held_region(sharding, shape, self._reader.rank)
        except LayoutError as error:
            raise unusable(self._subject, path, error) from None
        return NOTHING if region is None else region

    def at(self, place: Place, node: ArrayNode, path: Path) -> Result:
        """Places an array in new memory, tied as it was saved."""
        form = node.form
        stored_as = node.name, node.writer, form.dtype, form.shape, form.is_tensor
        key = stored_as, place.sharding, place.device, place.cast_to
        found = self._by_name.get(key)
        if found is None:
            wanted = self._want(node, path, place)
            parts = self._find_parts(wanted)
            found = self._add(wanted) if parts is None else self._add_parts(parts, wanted, has_class=False)
            self._by_name[key] = found
        return self._new_array(found, form, place, None)

    def _new_array(
        self, wanted: int | FromParts, form: ArrayForm, place: Place, subclass: torch.Tensor | None
    ) -> Result:
        if place.sharding is not None and place.device_mesh is None:
            self.meshes[place.sharding.mesh] = None
        return NewArray(wanted, form, place.sharding, place.device_mesh, subclass, reductions=place.reductions)
