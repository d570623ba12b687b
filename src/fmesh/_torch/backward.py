"""What an autograd function can find out about the backward pass that has called it."""

import sys
from types import FrameType

import torch
from torch.autograd.graph import GradientEdge

_INPUTS = 3
"""The place of `inputs` among the engine's arguments after the outputs."""


def running_backward() -> int:
    """Returns a number that no other backward pass of this process has."""
    return torch._C._current_graph_task_id()


def _nearest_ends(frame: FrameType | None) -> list[torch.Tensor | GradientEdge]:
    while frame is not None:
        if frame.f_code.co_name == "_engine_run_backward":
            given = frame.f_locals
            named = dict(enumerate(given["args"])).get(_INPUTS, given["kwargs"].get("inputs"))
            return [*given["t_outputs"], *(named or ())]
        frame = frame.f_back
    return []


def ends_of_backward() -> list[torch.Tensor | GradientEdge]:
    """Returns what is being differentiated, and what it is differentiated by if the caller has named that.

    torch has no call for this, but `backward` and `grad` wait in a function that holds them. On a GPU they wait on
    another thread, and then the ends of unrelated passes may be among these.
    """
    return _nearest_ends(sys._getframe()) or [
        end for frame in sys._current_frames().values() for end in _nearest_ends(frame)
    ]
