"""Puts restored plain values into the target's own containers. An immutable one is replaced as a whole."""

import collections
from typing import Any

from fmesh._core.errors import CheckpointError
from fmesh._core.text import name_path
from fmesh._state.like import Like, LikeContainer, LikeObject, LikePerRank, LikeTensor
from fmesh._state.objects.uniting import is_same
from fmesh._tensors.per_rank import PerRank
from fmesh._tree.containers import Kind, entries, saved_kind_of, shell_of
from fmesh._tree.selection import Selection
from fmesh._tree.traversal import Path


def _is_mutable(container: Any, kind: Kind) -> bool:
    """Frozen classes have no common mark, so this assigns one child to its own place and sees whether that works."""
    if kind is Kind.SEQUENCE or kind is Kind.NAMEDTUPLE:
        return not isinstance(container, tuple)
    for key, child in list(zip(*entries(container, kind), strict=True))[:1]:
        try:
            _assign(container, kind, key, child)
        except (AttributeError, TypeError):
            return False
    return True


def _assign(container: Any, kind: Kind, key: Any, child: object) -> None:
    if kind is Kind.MAPPING:
        container[key] = child
    else:
        setattr(container, key, child)


def _no_place(path: Path) -> CheckpointError:
    return CheckpointError(
        f"a restored plain value needs a mutable container to go into, but {name_path(path)} of the target lies in "
        "none. Put the target in a dict, or get the value from fmesh.restore.",
        path=path,
    )


def check_has_places(like: Like, skips: Selection, path: Path = ()) -> None:
    """Looks through the immutable containers at the top of the target."""
    if path in skips or isinstance(like, LikeObject) or (isinstance(like, LikeTensor) and not like.local.is_meta):
        return
    if isinstance(like, LikePerRank):
        check_has_places(like.inner, skips, path)
    elif not isinstance(like, LikeContainer):
        raise _no_place(path)
    elif not _is_mutable(like.given, like.shell.kind):
        if not like.children:
            raise _no_place(path)
        for key, child in zip(like.shell.keys, like.children, strict=True):
            check_has_places(child, skips, path + (key,))


def put_back(target: object, restored: object) -> None:
    if _merge(target, restored, set()) is not target:
        raise _no_place(())


def _merge(old: Any, new: Any, changed: set[int]) -> Any:
    """What is to stand in the place of `old`, which is `old` itself if that could be changed."""
    if old is new:
        return old
    if isinstance(old, PerRank) and isinstance(new, PerRank):
        value = _merge(old.value, new.value, changed)
        return old if value is old.value else PerRank(value, new.over)
    kind = saved_kind_of(old)
    if kind is None or kind is not saved_kind_of(new):
        return new
    if id(old) in changed:  # It occurs twice in the target.
        return old if is_same(old, new) else new
    before, (keys, children) = dict(zip(*entries(old, kind), strict=True)), entries(new, kind)
    pairs = zip(keys, children, strict=True)
    after = {key: _merge(before[key], child, changed) if key in before else child for key, child in pairs}
    shell = shell_of(new, kind, keys)
    if not _is_mutable(old, kind) or (isinstance(old, collections.deque) and old.maxlen != shell.setting):
        is_kept = after.keys() == before.keys() and all(after[key] is before[key] for key in after)
        return old if is_kept else shell.fill(list(after.values()))
    changed.add(id(old))
    if kind is Kind.SEQUENCE:
        old.clear()
        old.extend(after.values())
        return old
    is_reordered = kind is Kind.MAPPING and list(after)[: len(before)] != list(before)
    for key, child in after.items():
        if is_reordered and key in before:
            del old[key]
        if is_reordered or key not in before or child is not before[key]:
            _assign(old, kind, key, child)
    if shell.attributes and hasattr(old, "__dict__"):
        vars(old).update(shell.attributes)
    return old
