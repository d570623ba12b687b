"""What loading and saving take from transformers beyond its documented API. Each name here has a test that pins it.

transformers knows how each model's files are renamed, fused and tied. Its own code runs here on a skeleton and on
deferred tensors, so it reads nothing, and fmesh needs no table of models.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    build_glob_alternation,
    convert_and_load_state_dict_in_model,
    revert_weight_conversion,
)
from transformers.modeling_utils import LoadStateDictConfig, remove_tied_weights_from_state_dict

import fmesh


@attrs.frozen
class Converted:
    """The tensors of a folder in a model's own layout."""

    weights: Mapping[str, torch.Tensor]
    """Deferred tensors, under the model's names and in the dtypes that `from_pretrained` gives them."""
    misfits: Mapping[str, torch.Size]
    """The shapes of the tensors that have a name of the model's, but not its shape."""
    unused: list[str]
    """The names that the model lacks, without those that transformers expects it to lack."""
    may_be_absent: frozenset[str]
    """The model's names that no file holds, and that transformers does not miss."""
    rules: list[Any]
    """The renames and fusions that applied, which a save undoes."""


def to_model_layout(skeleton: PreTrainedModel, stored: Mapping[str, torch.Tensor], dtype: torch.dtype) -> Converted:
    """Converts deferred tensors as `from_pretrained(dtype=dtype)` would. They replace the skeleton's own."""
    settings = LoadStateDictConfig(
        dtype=dtype, dtype_plan=skeleton._get_dtype_plan(dtype), weight_mapping=get_model_conversion_mapping(skeleton)
    )
    report, _ = convert_and_load_state_dict_in_model(skeleton, dict(stored), settings)
    for name, trace in report.conversion_errors.items():
        cause = " ".join(trace.strip().splitlines()[-2:])
        raise fmesh.CheckpointError(
            f"transformers cannot make {name!r} from the tensors in the files: {cause}. Check that the files are "
            "whole, and that the model was built from their config.",
            path=(name,),
        )
    absent, misfits = set(report.missing_keys), {name: shape for name, shape, _ in report.mismatched_keys}
    state = skeleton.state_dict()
    weights = {name: tensor for name, tensor in state.items() if name not in absent and name not in misfits}
    skeleton._adjust_missing_and_unexpected_keys(report)
    excused = frozenset(absent - report.missing_keys)
    return Converted(weights, misfits, sorted(report.unexpected_keys), excused, skeleton._weight_conversions)


def to_file_layout(skeleton: PreTrainedModel, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns what `save_pretrained` would write: one name for each tie, with the renames and fusions undone."""
    state = skeleton.state_dict()
    saved = {name: tensor for name, tensor in state.items() if name not in (skeleton._keys_to_ignore_on_save or ())}
    left_out = state.keys() - remove_tied_weights_from_state_dict(saved, skeleton).keys()
    return dict(revert_weight_conversion(skeleton, {name: weights[name] for name in weights if name not in left_out}))


def kept_in_float32(model: PreTrainedModel, names: Iterable[str], dtype: torch.dtype) -> set[str]:
    """Returns the names that transformers lists as float32 in a model of this dtype."""
    if not (plan := model._get_dtype_plan(dtype)):
        return set()
    pattern: re.Pattern[str] = build_glob_alternation(list(plan))[0]
    return set(filter(pattern.search, names))


def built_on_meta(model: PreTrainedModel, config: Any, dtype: torch.dtype) -> PreTrainedModel:
    """Builds another model of the same class, without memory."""
    with torch.device("meta"):
        return type(model)._from_config(config, dtype=dtype)


def remember_rules(model: PreTrainedModel, rules: list[Any]) -> None:
    """Makes later saves, transformers' own too, write the layout that the files had."""
    model._weight_conversions = rules


def has_been_loaded(model: PreTrainedModel) -> bool:
    """Whether `from_pretrained` made the model or `load_pretrained` filled it. Both leave their rules on it."""
    return getattr(model, "_weight_conversions", None) is not None


def set_initialised(things: Iterable[Any], is_initialised: bool) -> None:
    """Tells transformers whether its `initialize_weights` is to pass over these modules or tensors."""
    for each in things:
        each._is_hf_initialized = is_initialised
