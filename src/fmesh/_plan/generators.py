"""Checks, before anything changes, that what was saved is the state of the kind of generator that is to get it."""

from collections.abc import Mapping

import torch

from fmesh._objects.generators import SEEDS, GeneratorMember
from fmesh._outline.nodes import ArrayNode, Node, Outline
from fmesh._plan.optimizer_layouts import children_of, value_of

_ALGORITHM = "bit_generator"


def _length_of(outline: Outline, node: Node) -> int | None:
    """Returns the length of a saved sequence, which is stored as one value if it holds only scalars."""
    children = children_of(outline, node)
    items = list(children) if 0 in children else value_of(outline, node)
    return len(items) if isinstance(items, list | tuple) else None


def fits_generator(member: GeneratorMember, outline: Outline, node: Node) -> bool:
    """Returns whether the generator can take the state. Raises ValueError for one of another of numpy's algorithms."""
    live, saved = member.state, children_of(outline, node)
    if isinstance(live, torch.Tensor):
        return isinstance(node, ArrayNode) and node.form.is_tensor and node.form.dtype == "uint8"
    if not isinstance(live, Mapping):  # Python's is a tuple, and a subclass may have any state.
        return not isinstance(live, tuple) or _length_of(outline, node) == len(live)
    if _ALGORITHM not in live:
        return True
    # A RandomState also takes the tuple that its `get_state` gives by default, which starts with the algorithm.
    algorithm = value_of(outline, saved.get(_ALGORITHM, saved.get(0)))
    if type(algorithm) is str and algorithm != live[_ALGORITHM]:
        raise ValueError(
            f"it has a generator of {live[_ALGORITHM]}, but one of {algorithm} was {outline.words.saved}. Make it with "
            "that bit generator"
        )
    return live.keys() - {SEEDS} <= saved.keys() or ("has_gauss" in live and type(algorithm) is str and 0 in saved)
