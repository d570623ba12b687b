"""Refuses to differentiate through, or by, a tensor that a mapped function has kept instead of returning it.

Such a tensor has no spec, so a gradient through it would count once for each rank, and its own is one rank's share.
It shows in autograd's graph as a path into the call that does not lead through the call's outputs.
"""

import functools
from typing import Any

import attrs
from torch import Tensor

from fmesh._core.errors import BindError
from fmesh._torch.backward import ends_of_backward, running_backward


@attrs.define
class Guard:
    """Says whether the backward of a call's entry or of a collective may run. The node has it as `guard`."""

    is_entry: bool = False
    has_returned: bool = False
    """Whether the call has ended, and the node is part of its history."""
    bypassed_in: set[int] = attrs.Factory(set)
    """The backward passes that reach the node otherwise than through the call's outputs."""

    def check_is_not_bypassed(self) -> None:
        _mark_bypassed(backward := running_backward())
        if backward in self.bypassed_in:
            raise BindError(
                "the function of a shard_map has kept a tensor instead of returning it, and that is differentiated, or "
                "in compiled code could be. Its gradient would be off by the number of ranks. Return all that you "
                "differentiate, and detach what you keep."
            )


def guard_of(node: object) -> Guard | None:
    guard = getattr(node, "guard", None)
    return guard if isinstance(guard, Guard) else None


def _first_nodes() -> list[Any]:
    """An edge into a call's entry is sound: a pipeline starts there to find the weights' gradients later."""
    ends = ends_of_backward()
    edges = [end.node for end in ends if not isinstance(end, Tensor)]
    nodes = [node for node in edges if (guard := guard_of(node)) is None or not guard.is_entry]
    return nodes + [end.grad_fn for end in ends if isinstance(end, Tensor)]


@functools.lru_cache(maxsize=16)
def _mark_bypassed(backward: int) -> None:
    """Walks the graph once in each backward pass, and jumps from each call's outputs to its inputs."""
    nodes, seen = _first_nodes(), {None}
    while nodes:
        if (node := nodes.pop()) in seen:
            continue
        seen.add(node)
        if (guard := guard_of(node)) is not None:
            guard.bypassed_in.add(backward)
        nodes += [earlier for earlier, _ in (getattr(node, "fmesh_entry", None) or node).next_functions]
