"""Finds the saved shard of a tensor that is stored in parts. Such a shard can only come back as it was."""

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._outline.nodes import STORED, ArrayNode, Outline, SavedParts, Words
from fmesh._sharding.boxes import Region, boxes_in
from fmesh._sharding.holders import region_of
from fmesh._sharding.pieces import pieces_of
from fmesh._tree.traversal import Path


def only_as_saved(node: ArrayNode, path: Path, words: Words = STORED) -> CheckpointError:
    sharding = node.form.sharding
    how = "whole" if sharding is None else f"as {sharding}"
    return CheckpointError(
        f"{name_path(path)} is a tensor subclass that is stored in parts, such as quantized blocks, so it comes back "
        f"only as that class and in the same shards. It was {words.saved} {how}, so {words.restore} it that way. To go "
        f"on with other shards, start a whole optimizer afresh, or dequantise weights before you {words.save} them.",
        path=path,
    )


def saved_shards(node: ArrayNode, wanted: Region) -> dict[int, Region]:
    """Returns the shards that have some of a region, by the rank that wrote each."""
    shape, sharding = node.form.shape, node.form.sharding
    ranks = {piece.rank for box, _ in boxes_in(wanted) for piece in pieces_of(shape, sharding, node.writer, box)}
    return {rank: region_of(sharding, shape, rank) for rank in sorted(ranks)}


def find_parts(outline: Outline, node: ArrayNode, wanted: Region, path: Path) -> SavedParts | None:
    """Returns the parts of the shard that is the wanted region, or None if the region is stored as plain elements."""
    for rank, region in saved_shards(node, wanted).items():
        if (parts := outline.saved_parts(node, rank, path)) is not None:
            if region != wanted:
                raise only_as_saved(node, path, outline.words)
            return parts
    return None
