"""`device_put` and `reshard` move state, so they refuse a tensor through which gradients are meant to flow back."""

from collections.abc import Iterator, Mapping

import torch

from fmesh._core.text import name_path
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import LocalShard
from fmesh._tree.containers import entries, saved_kind_of
from fmesh._tree.traversal import Path


def would_lose_gradients(tensor: torch.Tensor) -> bool:
    return tensor.grad_fn is not None and torch.is_grad_enabled()


def paths_with_history(tree: object, states: Mapping[int, object], path: Path = ()) -> Iterator[Path]:
    """Yields the path of each tensor that would lose gradients. The tree must have been scanned for cycles."""
    tree = tree if isinstance(tree, torch.Tensor) else states.get(id(tree), tree)
    if isinstance(tree, torch.Tensor):
        yield from [path] if would_lose_gradients(tree) else []
    elif isinstance(tree, PerRank | LocalShard):
        yield from paths_with_history(tree.value if isinstance(tree, PerRank) else tree.data, states, path)
    elif (kind := saved_kind_of(tree)) is not None:
        for key, child in zip(*entries(tree, kind), strict=True):
            yield from paths_with_history(child, states, path + (key,))


def history_refused(verb: str, path: Path) -> str:
    return (
        f"{verb} gives tensors with no history, but {name_path(path)} was computed from one that requires a gradient, "
        "which backward would then not reach. If only its values are meant, pass its detach(), or make the call under "
        "torch.no_grad(). DTensor's own redistribute is differentiable."
    )
