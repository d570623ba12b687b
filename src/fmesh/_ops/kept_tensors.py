"""Refuses a gradient that enters a `shard_map` through a tensor which its function has kept instead of returning it.

Such a tensor has no spec, so its gradient would count once for each rank. It shows in autograd's graph as a path from
the loss into the call that does not lead through the call's outputs.
"""

import functools
from typing import Any

from fmesh._core.errors import BindError
from fmesh._torch.backward import roots_of_backward, running_backward


class Guard:
    """It lies on an autograd node within a call, as `guard`."""

    def __init__(self) -> None:
        self.has_returned = False
        """Whether the call has ended, and the node is part of its history."""
        self.bypassed_in: set[int] = set()
        """The backward passes that reach the node otherwise than through the call's outputs."""

    def check_is_not_bypassed(self) -> None:
        _mark_bypassed(backward := running_backward())
        if backward in self.bypassed_in:
            raise BindError(
                "a gradient has come into shard_map through a tensor that the function kept instead of returning it, "
                "so it would count once for each rank. Return all that you differentiate, and detach what you keep."
            )


@functools.lru_cache(maxsize=16)
def _mark_bypassed(backward: int) -> None:
    """Walks the graph once in each backward pass, and jumps from each call's outputs to its inputs."""
    nodes: list[Any] = roots_of_backward()
    seen = {None}
    while nodes:
        if (node := nodes.pop()) in seen:
            continue
        seen.add(node)
        if isinstance(guard := getattr(node, "guard", None), Guard):
            guard.bypassed_in.add(backward)
        nodes += [earlier for earlier, _ in (getattr(node, "fmesh_entry", None) or node).next_functions]
