"""What an autograd function can find out about the backward pass that has called it."""

import sys
from types import FrameType
from typing import Any

import torch


def running_backward() -> int:
    """Returns a number that no other backward pass of this process has."""
    return torch._C._current_graph_task_id()


def _nearest_roots(frame: FrameType | None) -> list[Any]:
    while frame is not None:
        if frame.f_code.co_name == "_engine_run_backward":
            # A GradientEdge is left out: a pipeline uses those to go on from the middle of a graph.
            return [each.grad_fn for each in frame.f_locals["t_outputs"] if isinstance(each, torch.Tensor)]
        frame = frame.f_back
    return []


def roots_of_backward() -> list[Any]:
    """Returns the autograd nodes of the tensors that are being differentiated.

    torch has no call for this, but `backward` and `grad` wait in a function that holds them. On a GPU they wait on
    another thread, and then the roots of unrelated passes may be among these.
    """
    return _nearest_roots(sys._getframe()) or [
        root for frame in sys._current_frames().values() for root in _nearest_roots(frame)
    ]
