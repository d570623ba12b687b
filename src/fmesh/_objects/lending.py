"""Lets an object load a state that lies in the object's own memory, as if the state were a copy.

Weights are read in place, so that they never exist twice, and a skipped tensor is handed back as it is. But
`load_state_dict` may clear its tensors before it copies the state into them. So it gets other tensor objects over that
memory, and these move to a copy of their own just before anything writes there, or afterwards if the object
has kept them.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from fmesh._objects.members import Member, loose_tensors, tensors_in
from fmesh._tensors.memory import bytes_of
from fmesh._tensors.subclasses import memory_key, plain_in, storages_in, storages_of, with_plain
from fmesh._tensors.views import laid_over
from fmesh._torch.watching import Operation, Watch, tensors_among
from fmesh._tree.traversal import map_leaves

_SAMPLES = 8


def load_as_copy(member: Member, state: object, others: Iterable[Member]) -> None:
    """Loads a state that may lie in the member's own memory. `others` are the rest of the call's objects."""
    shared = storages_of(tensors_in(state)) & storages_of(tensors_in(member.state)) if member.has_own_loading else None
    if not shared:
        member.load(state)
        return
    loan = _Loan(shared.__contains__)
    lent = map_leaves(loan.lend, state)
    samples = [(plain, _sample(plain)) for plain in loan.tensors() if plain.is_cpu]
    with Watch(loan.run):
        member.load(lent)
    if any(_sample(plain) != before for plain, before in samples):
        raise ValueError(
            "it has changed its weights outside torch, as through numpy(), and the new values lay in that very "
            "memory. Use torch's own operations in load_state_dict"
        )
    kept = loan.move_out(loose_tensors(member.given))
    unloaded = (kept - loan.written) & storages_of(member.weights)
    if unloaded and unloaded - storages_of(each for other in others for each in other.weights):
        raise ValueError(
            "its state_dict shows a model's weights, which were therefore read in place, but it has only stored them. "
            "The model now has the new values too. Have its state_dict give tensors of its own"
        )


def _sample(plain: torch.Tensor) -> bytes:
    """Returns a few elements of the first row, which reveal a write that torch did not see."""
    return bytes(bytes_of(plain[(0,) * (plain.ndim - 1)][:_SAMPLES] if plain.ndim and plain.numel() else plain))


class _Loan:
    """The stand-ins that an object gets for the tensors of its state. They move to a copy before any write."""

    def __init__(self, is_shared: Callable[[torch.UntypedStorage], bool]) -> None:
        self._is_shared = is_shared
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._lent: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = {}
        """The plain tensors that must keep their values, with the views that were made of them, by storage and id."""
        self.written: set[torch.UntypedStorage] = set()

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
        self.written |= (written := storages_of(operation.written()))
        if not _copies_onto_itself(operation):
            for storage in written:
                self._move_from(storage)
        result = operation.run()
        if operation.op.is_view and self._is_lent(operation.args[0]):
            for view in tensors_among(result):
                self._note(view)
        return result

    def tensors(self) -> list[torch.Tensor]:
        return [plain for lent in self._lent.values() for plain in lent.values()]

    def move_out(self, tensors: Iterable[torch.Tensor]) -> set[torch.UntypedStorage]:
        """Gives those of these tensors that were lent memory of their own, and returns the storages that they left."""
        kept = [plain for tensor in tensors if self._is_lent(tensor) for plain in plain_in(tensor)]
        left = storages_of(kept)
        for plain in kept:
            plain.data = plain.detach().clone()
        return left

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
