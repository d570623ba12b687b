"""Checks that an object which occurs twice in a target gets one state."""

from typing import Any

import torch

from fmesh._objects.capture import is_same
from fmesh._outline.nodes import ATTRIBUTES
from fmesh._plan.placement import Placement, saved_untied
from fmesh._plan.plan import Constant, KeptTensor, NewArray, NewContainer, NewPerRank, NewStates, Result
from fmesh._tree.traversal import Path


def _children(result: NewContainer) -> dict[Any, Result]:
    attributes = {} if result.attributes is None else {ATTRIBUTES: result.attributes}
    return dict(zip(result.shell.keys, result.children, strict=True)) | attributes


def _is_array(result: Result) -> bool:
    return isinstance(result, NewArray) or (isinstance(result, Constant) and isinstance(result.value, torch.Tensor))


def require_same(placement: Placement, first: Result, first_path: Path, second: Result, path: Path) -> None:
    """Raises where the outline shows a difference. Arrays that were saved apart are compared when the plan runs."""
    match first, second:
        case (KeptTensor(), _) | (_, KeptTensor()):
            return  # A skipped tensor follows the one that is read.
        case NewContainer(), NewContainer() if (ours := _children(first)).keys() == (
            theirs := _children(second)
        ).keys():
            for key, child in ours.items():
                require_same(placement, child, (*first_path, key), theirs[key], (*path, key))
            return
        case NewPerRank(), NewPerRank():
            return require_same(placement, first.inner, first_path, second.inner, path)
        case NewStates(), NewStates():
            is_equal = first.given is second.given  # That object's states are compared for themselves.
        case _ if _is_array(first) and _is_array(second):
            is_equal = placement.expect_equal(first, second)
        case Constant(), Constant():
            is_equal = is_same(first.value, second.value)
        case _:
            is_equal = type(first) is type(second) and not isinstance(first, NewContainer) and first == second
    if not is_equal:
        raise saved_untied(placement.subject, path, first_path)
