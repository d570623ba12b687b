"""Refuses what is not one model's weights under their own names. A loader would keep random weights, and go on."""

import re
from collections.abc import Sequence

from fmesh._checkpoint.exporting.tensors import Leaf, node_at
from fmesh._core.errors import CheckpointError
from fmesh._core.text import dotted, some
from fmesh._formats.source import Source
from fmesh._outline.nodes import ArrayNode, PerRankNode, leaf_nodes
from fmesh._plan.scales import needs_its_scale, saved_scales
from fmesh._torch.modules import is_extra_state

_MERGE = (
    "Merge the adapter first, with merge_and_unload or in a lazy tree, or publish it alone with PEFT's save_pretrained"
)
_FOREIGN_NAMES = [
    (r"(^|\.)(base_layer|modules_to_save|lora_A|lora_B)\.", "PEFT", _MERGE),
    (r"^prompt_encoder\.\w+\.embedding\.weight$", "PEFT", _MERGE),
    (r"\.(exp_avg|exp_avg_sq|momentum_buffer)$|(^|\.)state\.(\d+\.)?step$", "an optimizer", "Pass the model's key"),
    (r"(^|\.)n_averaged$", "an AveragedModel", "Pass the key of its child `module`"),
]
"""A pattern for names that are not a model's own, where they come from, and the way out."""
HEAD = "lm_head.weight"
_PEFT_PREFIX = "base_model.model."


def check_one_model(source: Source, leaves: Sequence[Leaf], *, has_key: bool) -> None:
    # What a module keeps as its extra state may have any structure, and is no weight.
    leaves = [leaf for leaf in leaves if not any(map(is_extra_state, leaf.path))]
    tensors = [leaf for leaf in leaves if leaf.is_tensor]
    nested = [leaf for leaf in tensors if len(leaf.keys) > 1 and (not has_key or _lies_in_state_dict(leaf))]
    if keys := list({dotted(leaf.path[: len(leaf.path) - len(leaf.keys) + 1]): None for leaf in nested}):
        raise CheckpointError(
            f"a model's folder takes one model's weights, but these lie under the keys {some(list(map(repr, keys)))} "
            f"of a larger tree, so a loader would not find them. To export a model, pass its key, such as "
            f"key={keys[0]!r}. If those keys are part of its names, pass fmesh.tree.to_flat of the lazy tree.",
            path=nested[0].path,
        )
    if tensors and _head_left_behind(source, tensors[0]):
        raise CheckpointError(
            f"the key picks a child of the model and leaves out {HEAD!r}, which a loader would keep random. Pass the "
            "key of the whole model, or none if it is the whole tree. To publish the child alone, pick its names from "
            "a lazy tree.",
            path=tensors[0].path,
        )
    if lost := [leaf for leaf in leaves if not leaf.is_tensor and _holds_arrays(source, leaf)]:
        raise CheckpointError(
            f"an export has only tensors that are the same on all ranks, so a loader would lack "
            f"{some([repr(leaf.name) for leaf in lost])}. Each is a PerRank or a numpy array. In a lazy tree, put "
            "a tensor in its place, or delete it.",
            path=lost[0].path,
        )
    _check_names(tensors)


def _head_left_behind(source: Source, leaf: Leaf) -> bool:
    """Whether a key that ends within a module's names, as "model" does in a Llama's, leaves its head out."""
    beside = node_at(source.root, (*leaf.path[:-1], HEAD)) if leaf.path and not leaf.keys else None
    return beside is not None and leaf.path[-1] != HEAD


def _lies_in_state_dict(leaf: Leaf) -> bool:
    return leaf.versions is not None or "." in str(leaf.keys[-1])


def _holds_arrays(source: Source, leaf: Leaf) -> bool:
    node = leaf.node
    inside = leaf_nodes(source.per_rank_values(node, [0], leaf.path)[0]) if isinstance(node, PerRankNode) else [node]
    return any(isinstance(each, ArrayNode) and (each.form.is_tensor or each.form.kind == "ndarray") for each in inside)


def _check_names(tensors: Sequence[Leaf]) -> None:
    rules = list(_FOREIGN_NAMES)
    if all(leaf.name.startswith(_PEFT_PREFIX) for leaf in tensors):
        rules.append((re.escape(_PEFT_PREFIX), "PEFT", f"Add {_PEFT_PREFIX[:-1]!r} to the key"))
    if any(leaf.name.endswith("weight_orig") for leaf in tensors):  # Alone, that is a spectral norm's.
        rules.append((r"weight_mask$", "torch's pruning", "Call torch.nn.utils.prune.remove first"))
    for pattern, origin, way_out in rules:
        if found := [leaf for leaf in tensors if re.search(pattern, leaf.name)]:
            raise CheckpointError(
                f"a model's folder takes the model's own names, but {some([repr(leaf.name) for leaf in found], 3)} "
                f"come from {origin}, so a loader would keep random weights. {way_out}. If the loader does have "
                "these names, write them with fmesh.export before you add the config.",
                path=found[0].path,
            )


def check_no_scaled_codes(source: Source, leaves: Sequence[Leaf]) -> None:
    """For an export that converts. The scale of some codes may lie anywhere in the source, also outside the key."""
    scales = saved_scales(source.root)
    for leaf in leaves:
        if found := scales.get(leaf.node):
            cause = needs_its_scale(leaf.path, found[0][0])
            raise CheckpointError(f"dtype cannot convert quantised weights: {cause}", path=leaf.path)
