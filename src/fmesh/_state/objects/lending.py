"""Lets an object load a state that lies in the object's own memory, as if the state were a copy.

Weights are read in place, so that they never exist twice, and a skipped tensor is handed back as it is. But
`load_state_dict` may clear its tensors before it copies the state into them. So it gets other tensor objects over that
memory, and these move to a copy of their own just before anything writes there.
"""

from collections.abc import Callable
from typing import Any

import torch

from fmesh._state.objects.members import Member, tensors_in
from fmesh._tensors.subclasses import memory_key, plain_in, storages_in, storages_of, with_plain
from fmesh._tensors.views import laid_over
from fmesh._torch.watching import Operation, Watch, tensors_among
from fmesh._tree.traversal import map_leaves


def load_as_copy(member: Member, state: object) -> None:
    shared = storages_of(tensors_in(state)) & storages_of(tensors_in(member.state)) if member.has_own_loading else None
    if not shared:
        member.load(state)
        return
    loan = _Loan(shared.__contains__)
    lent = map_leaves(loan.lend, state)
    with Watch(loan.run):
        member.load(lent)


class _Loan:
    def __init__(self, is_shared: Callable[[torch.UntypedStorage], bool]) -> None:
        self._is_shared = is_shared
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._lent: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = {}
        """The plain tensors that must keep their values, with the views that were made of them, by storage and id."""

    def lend(self, leaf: object) -> object:
        if not (isinstance(leaf, torch.Tensor) and any(map(self._is_shared, storages_in(leaf)))):
            return leaf
        if id(leaf) not in self._stand_ins:
            self._stand_ins[id(leaf)] = stand_in = with_plain(
                leaf, lambda each: laid_over(each.untyped_storage(), each)
            )
            self._note(stand_in)
        return self._stand_ins[id(leaf)]

    def run(self, operation: Operation) -> Any:
        if not _copies_onto_itself(operation):
            for storage in storages_of(operation.written()):
                self._move_from(storage)
        result = operation.run()
        if operation.op.is_view and self._is_lent(operation.args[0]):
            for view in tensors_among(result):
                self._note(view)
        return result

    def _note(self, tensor: torch.Tensor) -> None:
        for plain in plain_in(tensor):
            self._lent.setdefault(plain.untyped_storage(), {})[id(plain)] = plain

    def _is_lent(self, tensor: torch.Tensor) -> bool:
        return any(id(plain) in self._lent.get(plain.untyped_storage(), ()) for plain in plain_in(tensor))

    def _move_from(self, storage: torch.UntypedStorage) -> None:
        if lent := self._lent.pop(storage, None):
            copy = storage.clone()
            for plain in lent.values():
                plain.data = laid_over(copy, plain)


def _copies_onto_itself(operation: Operation) -> bool:
    return operation.op is torch.ops.aten.copy_.default and len(set(map(memory_key, operation.args[:2]))) == 1
