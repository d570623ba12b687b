"""`defer`, which makes a lazy tree over live tensors, and the look at those tensors that begins each use of one."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch

from fmesh._core.errors import CheckpointError
from fmesh._core.text import brief, name_path
from fmesh._formats.lazy.deferred import Deferred, Expression, LiveLeaf
from fmesh._objects.capture import is_same, take_states
from fmesh._outline.scan import OwnState, States
from fmesh._tensors.shard import LocalShard
from fmesh._tree.containers import entries, saved_kind_of, shell_of
from fmesh._tree.traversal import MAX_DEPTH, Path

LiveTensor: TypeAlias = torch.Tensor | LocalShard

_numbers = itertools.count()


def with_leaves(tree: object, replace: Callable[[Path, Any], object], states: States | None = None) -> Any:
    """Returns a tree with each leaf replaced, and each object by its state. It leaves cycles for the scan to report."""
    above: set[int] = set()

    def visit(given: object, path: Path) -> object:
        if states and not isinstance(state := states.get(id(given), given), OwnState):
            given = state
        if isinstance(given, torch.Tensor) or (kind := saved_kind_of(given)) is None:
            return replace(path, given)
        if id(given) in above or len(path) > MAX_DEPTH:
            return given
        above.add(id(given))
        keys, children = entries(given, kind)
        replaced = [visit(child, (*path, key)) for key, child in zip(keys, children, strict=True)]
        above.remove(id(given))
        return shell_of(given, kind, keys).fill(replaced)

    return visit(tree, ())


def leaves_in(tree: object, states: States | None = None) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    with_leaves(tree, found.setdefault, states)
    return found


def _layout(leaf: object) -> tuple[torch.dtype, tuple[int, ...]] | None:
    """Returns the dtype and the whole shape of a live tensor, or None for any other leaf."""
    if isinstance(leaf, LocalShard):
        return leaf.data.dtype, leaf.shape
    if isinstance(leaf, torch.Tensor) and not isinstance(leaf, Deferred):
        return leaf.dtype, tuple(leaf.shape)
    return None


class _DeferredTree:
    """A tree that was passed to `defer`. It keeps no state of the objects in it, since that may be a copy."""

    def __init__(self, tree: object) -> None:
        self.tree, self.number = tree, next(_numbers)
        self.values: dict[Path, object] = {}
        """The leaves that are no tensors, as `defer` returned them."""

    def deferred(self, path: Path, leaf: object) -> object:
        if (layout := _layout(leaf)) is None:
            return leaf if isinstance(leaf, Deferred) else self.values.setdefault(path, leaf)
        with torch.inference_mode(False):
            return Deferred.of(LiveLeaf(torch.empty(layout[1], dtype=layout[0], device="meta"), self, path))

    def leaves_now(self, used: object) -> Mapping[Path, Any]:
        """Raises if the tree `used` still has a value that has changed here since, such as an optimizer's rate."""
        leaves = leaves_in(self.tree, take_states(self.tree).states)
        stale = {path: old for path, old in self.values.items() if not is_same(old, leaves.get(path))}
        kept = {(path[-1:], id(leaf)) for path, leaf in leaves_in(used).items()} if stale else set()
        for path, old in stale.items():
            if (path[-1:], id(old)) in kept:
                raise CheckpointError(
                    f"only tensors are read anew in a deferred tree, but {name_path(path)} was {brief(old)} when it "
                    f"was deferred and is {brief(leaves.get(path))} now. Call fmesh.defer again, or leave it out.",
                    path=path,
                )
        return leaves


def defer(tree: object) -> Any:
    """A lazy tree over live tensors, to rename, fuse, split or cast on their way somewhere. It copies nothing.

    Local. Each tensor, DTensor or LocalShard becomes a deferred tensor of the whole shape, as those of
    `load(path, lazy=True)` are, and a module becomes its state dict, with names free of wrappers. Any tree of such
    tensors is a source for `reshard`, `reshard_into`, `stream` and the exports. Each of those calls asks the objects
    for their states again, and reads the tensors as they are then.

    >>> layer = torch.nn.Linear(1, 2, bias=False)
    >>> weights = {"row": fmesh.defer(layer)["weight"].T}
    >>> _ = torch.nn.init.ones_(layer.weight)
    >>> fmesh.load(weights)
    {'row': tensor([[1., 1.]])}
    """
    return with_leaves(tree, _DeferredTree(tree).deferred, take_states(tree).states)


def current_tensors(expressions: Iterable[Expression], used: object) -> dict[Expression, LiveTensor]:
    """Returns what each live one among the expressions of the tree `used` stands for now.

    The objects' own code runs here, in the order in which they were deferred, since it may make collective calls.
    """
    lives = [each for each in expressions if isinstance(each, LiveLeaf)]
    origins = sorted({each.origin for each in lives}, key=lambda origin: origin.number)
    leaves = {origin: origin.leaves_now(used) for origin in origins}
    found: dict[Expression, LiveTensor] = {}
    for each in lives:
        leaf: Any = leaves[each.origin].get(each.path)
        if (layout := _layout(leaf)) != (each.meta.dtype, each.meta.shape):
            raise CheckpointError(
                f"a deferred tensor must keep its dtype and shape, but {name_path(each.path)} was {each.meta.dtype} "
                f"{tuple(each.meta.shape)} when it was deferred, and is "
                f"{'gone' if layout is None else f'{layout[0]} {layout[1]}'} now. Call fmesh.defer again.",
                path=each.path,
            )
        found[each] = leaf
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
            with torch.inference_mode(False):
                found[each] = leaf.detach()
    return found
