"""A *snapshot* is a copy of a rank's tree in host memory, which background saves write while training goes on."""

import functools
import threading
from collections.abc import Iterator

import attrs
import torch

from fmesh._binding.calls import Team
from fmesh._outline.nodes import ArrayNode
from fmesh._outline.scan import ArrayLeaf, Leaf, PerRankLeaf, Scan
from fmesh._save.driver import RankSave
from fmesh._tensors.memory import Data, host_copy
from fmesh._tensors.subclasses import Parts, plain_tensors
from fmesh._union import writers
from fmesh._union.copies import MismatchPolicy, fingerprints_of, has_copies

_LEFT_OUT = b""
"""What a snapshot has in the place of an array that another rank writes."""


class Snapshot:
    """A save whose tree has been copied into the team's host buffers, which it keeps while it has users.

    The arrays that other ranks write are not copied. Those that must be compared are fingerprinted instead.
    """

    def __init__(self, team: Team, save: RankSave) -> None:
        scan, policy = save.scan, save.request.policy
        arrays = list(_needed_arrays(scan, team.peers.rank, policy))
        # The CPU can fingerprint a copy in the background. A GPU would have to fetch it back, beside training.
        later = {node for _, nodes in arrays for node in nodes} if team.device.type == "cpu" else set()
        now = [leaf for leaf in _maybe_compared(scan, team.size, policy) if leaf.node not in later]
        found = fingerprints_of([leaf.data for leaf in now], team.device)
        fingerprints = dict(zip([leaf.node for leaf in now], found, strict=True))
        tensors = [each for data, _ in arrays if isinstance(data, torch.Tensor | Parts) for each in plain_tensors(data)]
        self._users, self._lock = 1, threading.RLock()
        self._pool = team.buffers
        self._buffers = self._pool.lend(tensors)
        try:
            copied = iter(self._buffers.copy(tensors))
            copies: dict[ArrayNode, Data | Parts] = {}
            for data, nodes in arrays:
                copies |= dict.fromkeys(nodes, _copy_of(data, copied))
            self.save = attrs.evolve(save, scan=_with_copies(scan, copies), is_snapshot=True, fingerprints=fingerprints)
        except BaseException:
            self._pool.take_back(self._buffers)
            raise
        save.stopwatch.lap("copy")

    def retain(self) -> None:
        """Counts another user. Whoever made the snapshot is the first."""
        with self._lock:
            self._users += 1

    def release(self) -> None:
        """The last user gives the buffers back and drops the copy, which a failed save's traceback would keep."""
        with self._lock:
            self._users -= 1
            if not self._users:
                self._pool.take_back(self._buffers)
                del self.save, self._buffers


def _may_write(leaf: ArrayLeaf, rank: int, policy: MismatchPolicy) -> bool:
    must_agree = policy.must_agree(leaf.path)
    return not leaf.is_outside and writers.answers_for_array(rank, leaf.node.form, leaf.path, must_agree=must_agree)


def _needed_arrays(scan: Scan, rank: int, policy: MismatchPolicy) -> Iterator[tuple[Data | Parts, list[ArrayNode]]]:
    """Yields each array that must be copied, with the nodes that are tied to it.

    All arrays inside a PerRank are copied, because who writes them is known only later.
    """
    for part in (scan, *(leaf.inner for leaf in scan.leaves if isinstance(leaf, PerRankLeaf))):
        tied: dict[str, list[ArrayLeaf]] = {}
        for leaf in part.leaves:
            if isinstance(leaf, ArrayLeaf):
                tied.setdefault(leaf.node.name, []).append(leaf)
        for leaves in tied.values():
            if part is not scan or any(_may_write(leaf, rank, policy) for leaf in leaves):
                yield leaves[0].data, [leaf.node for leaf in leaves]


def _maybe_compared(scan: Scan, savers: int, policy: MismatchPolicy) -> Iterator[ArrayLeaf]:
    """Yields the arrays that other ranks may hold too. Only the leader's answer will tell whether they do."""
    is_shared = functools.cache(lambda form: has_copies(form.sharding, savers))
    for leaf in scan.leaves:
        if isinstance(leaf, ArrayLeaf):
            if not leaf.is_outside and is_shared(leaf.node.form) and policy.must_agree(leaf.path):
                yield leaf
        elif isinstance(leaf, PerRankLeaf) and (over := leaf.node.form.over) is not None and over.size < savers:
            yield from (
                each for each in leaf.inner.leaves if isinstance(each, ArrayLeaf) and policy.must_agree(each.path)
            )


def _with_copies(scan: Scan, copies: dict[ArrayNode, Data | Parts]) -> Scan:
    leaves: list[Leaf] = []
    for leaf in scan.leaves:
        if isinstance(leaf, PerRankLeaf):
            leaf = PerRankLeaf(leaf.path, leaf.node, _with_copies(leaf.inner, copies))
        elif isinstance(leaf, ArrayLeaf):
            leaf = ArrayLeaf(leaf.path, leaf.node, copies.get(leaf.node, _LEFT_OUT), leaf.is_outside)
        leaves.append(leaf)
    return Scan(scan.root, leaves)


def _copy_of(data: Data | Parts, copied: Iterator[torch.Tensor]) -> Data | Parts:
    if isinstance(data, Parts):
        return Parts(data.recipe, {name: next(copied) for name in data.tensors}, data.nbytes)
    return next(copied) if isinstance(data, torch.Tensor) else host_copy(data)
