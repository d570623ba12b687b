"""The target of a `restore_into` or a `reshard_into`. `Target` reads it once, and fills it once."""

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from fmesh._core.errors import CheckpointError
from fmesh._core.text import dotted, name_path
from fmesh._objects import meta
from fmesh._objects.capture import about_object, find_objects, is_same
from fmesh._objects.lending import load_as_copy
from fmesh._objects.loaders import prepare_to_resume
from fmesh._objects.optimizers import check_rates
from fmesh._plan.like import (
    Like,
    LikeContainer,
    LikeObject,
    LikePerRank,
    LikeTensor,
    Template,
    read_target,
    tie_of,
)
from fmesh._plan.plan import Built, JobRank, Plan
from fmesh._tensors.per_rank import PerRank
from fmesh._tree.containers import Kind, entries, saved_kind_of, shell_of
from fmesh._tree.selection import Selection
from fmesh._tree.traversal import Path


class Target:
    def __init__(self, tree: object, reader: JobRank, skips: Selection, *, is_allocated: bool = False) -> None:
        """Calls each object's `state_dict`. `is_allocated` says that `meta.allocate` has run on the tree."""
        self._tree, self._objects = tree, find_objects(tree, is_target=True)
        self.on_meta = meta.find_on_meta(tree, self._objects)
        if is_allocated and self.on_meta:
            paths = [each.path for each in self.on_meta]
            raise meta.would_stay(paths, "the object's state has only a copy or a view of what is there")
        self.template = read_target(tree, reader, self._objects)
        if not reader.has_backend and self.template.shard_meshes:
            raise CheckpointError("the target has sharded tensors or a PerRank over a mesh, so pass the Backend.")
        self.template.check_can_be_filled(skips)
        if isinstance(self.template.root, Like):
            _check_has_places(self.template.root, skips)

    def load(self, built: Built, marked: Sequence[meta.Marked]) -> None:
        """Gives each object its state, and then puts the plain values in their places."""
        loads = [
            (member, state, path)
            for given, states, path in built.to_load
            for member, state in zip(self._objects[id(given)].members, states, strict=True)
        ]
        failures = []
        # All ranks load in one order, and go on after a failure, so that the objects' collectives always pair.
        for member, state, path in sorted(loads, key=lambda each: (each[0].order, -len(each[2]), dotted(each[2]))):
            try:
                others = (other for other, _, _ in loads if other is not member)
                load = functools.partial(load_as_copy, member, state, others)
                about_object(path, member.given, "cannot load the state of", load)
            except CheckpointError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        prepare_to_resume([member for member, _, _ in loads])
        restored = {id(member.given) for member, _, _ in loads}
        for member, _, path in loads:
            if isinstance(member.given, LRScheduler) and id(member.given.optimizer) in restored:
                about_object(path, member.given, "cannot resume", functools.partial(_check_rates, member.given))
        if _merge(self._tree, built.tree, set()) is not self._tree:
            raise _no_place(())
        meta.check_filled(marked)


def check_none_stays_on_meta(template: Template, plan: Plan, skips: Selection) -> None:
    """Refuses to skip a target's tensor that is on the meta device, unless it is tied to one that is read."""
    likes = template.likes() if skips and template.is_target else ()
    on_meta = [(path, like) for path, like in likes if isinstance(like, LikeTensor) and like.local.is_meta]
    if stuck := [path for path, like in on_meta if skips.covers(path) and tie_of(like) not in plan.ties]:
        raise meta.would_stay(stuck, "it is skipped")


def _check_rates(scheduler: LRScheduler) -> None:
    """Checks what the plan could not: rates that are tensors, and a scheduler that loads in its own way."""
    rates = {"initial_lr": getattr(scheduler, "base_lrs", None)}
    with contextlib.suppress(AttributeError):  # Not all have one before their first step.
        rates["lr"] = scheduler.get_last_lr()
    check_rates(rates, scheduler.optimizer.param_groups)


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
        f"a plain value needs a mutable container to go into, but {name_path(path)} of the target lies in none. Put "
        "the target in a dict, or get the value from fmesh.restore or fmesh.reshard. For no target, pass {}.",
        path=path,
    )


def _check_has_places(like: Like, skips: Selection, path: Path = ()) -> None:
    """Raises if a plain value lies in no mutable container. Only the containers at the top can lack one."""
    if path in skips or isinstance(like, LikeObject) or (isinstance(like, LikeTensor) and not like.local.is_meta):
        return
    if isinstance(like, LikePerRank):
        _check_has_places(like.inner, skips, path)
    elif not isinstance(like, LikeContainer):
        raise _no_place(path)
    elif not _is_mutable(like.given, like.shell.kind):
        if not like.children:
            raise _no_place(path)
        for key, child in zip(like.shell.keys, like.children, strict=True):
            _check_has_places(child, skips, path + (key,))


def _merge(old: Any, new: Any, changed: set[int]) -> Any:
    """Returns what is to stand in the place of `old`, which is `old` itself if that could be changed."""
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
