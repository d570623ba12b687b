"""Finds the saved shard of a tensor that is stored in parts. Such a shard can only come back as it was."""

import torch

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._core.text import brief, name_path
from fmesh._sharding.boxes import Region, as_region, boxes_in, whole
from fmesh._sharding.holders import region_of
from fmesh._sharding.pieces import pieces_of
from fmesh._state import values
from fmesh._state.outline import ArrayNode, Outline, SavedParts
from fmesh._tensors.dtypes import DTYPE_NAMES
from fmesh._tensors.subclasses import Parts, Recipe, check_can_make
from fmesh._tree.traversal import Path


def only_as_saved(node: ArrayNode, path: Path) -> CheckpointError:
    sharding = node.form.sharding
    how = "whole" if sharding is None else f"as {sharding}"
    return CheckpointError(
        f"{name_path(path)} is a tensor subclass that is stored in parts, such as quantized blocks, so it comes back "
        f"only as that class and in the same shards. It was saved {how}, so restore it that way. To go on "
        "with other shards, start a whole optimizer afresh, or dequantise weights before you save them.",
        path=path,
    )


def saved_shards(node: ArrayNode, wanted: Region) -> dict[int, Region]:
    """The shards that have some of a region, by the rank that wrote each."""
    shape, sharding = node.form.shape, node.form.sharding
    ranks = {piece.rank for box, _ in boxes_in(wanted) for piece in pieces_of(shape, sharding, node.writer, box)}
    return {rank: region_of(sharding, shape, rank) if sharding else as_region(whole(shape)) for rank in sorted(ranks)}


def find_parts(outline: Outline, node: ArrayNode, wanted: Region, path: Path) -> SavedParts | None:
    """None if all of the region is stored as plain elements."""
    for rank, region in saved_shards(node, wanted).items():
        if (parts := outline.saved_parts(node, rank, path)) is not None:
            if region != wanted:
                raise only_as_saved(node, path)
            return parts
    return None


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
