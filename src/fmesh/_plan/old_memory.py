"""Which tensors of a target are read where they lie, and which only show where a new one should go."""

import functools
from collections.abc import Hashable, Iterator, Mapping

from fmesh._objects.capture import FoundObject
from fmesh._objects.members import Member
from fmesh._plan.like import Like, LikeObject, LikePerRank, LikeTensor, by_key
from fmesh._plan.placement import tie_of


class TargetMemory:
    def __init__(self, root: Like, objects: Mapping[int, FoundObject]) -> None:
        members = [member for found in objects.values() for member in found.members]
        self._objects = objects
        self._weights = {id(tensor) for member in members for tensor in member.weights}
        self._in_place = {member: set(map(id, member.in_place())) for member in members}
        self._tensors = {id(like): (like, member) for like, member in self._walk(root, None)}

    def _walk(self, like: Like, member: Member | None) -> Iterator[tuple[LikeTensor, Member | None]]:
        """Each tensor, with the object in whose state it lies, if any."""
        if isinstance(like, LikeTensor):
            yield like, member
        elif isinstance(like, LikeObject):
            for inner, state in zip(self._objects[id(like.given)].members, like.states, strict=True):
                yield from self._walk(state, inner)
        else:
            for child in [like.inner] if isinstance(like, LikePerRank) else by_key(like).values():
                yield from self._walk(child, member)

    def is_weight(self, like: Like) -> bool:
        return id(like.given) in self._weights

    def is_in_object(self, like: LikeTensor) -> bool:
        return self._tensors[id(like)][1] is not None

    def _is_offered(self, like: LikeTensor) -> bool:
        member = self._tensors[id(like)][1]
        return member is None or id(like.given) in self._in_place[member]

    @functools.cached_property
    def _taken(self) -> Mapping[Hashable, bool]:
        """The ties that must get their own saved values, each with whether any of its tensors offers its memory."""
        found: dict[Hashable, bool] = {}
        for like, member in self._tensors.values():
            if member is None or self.is_weight(like):
                tie = tie_of(like)
                found[tie] = found.get(tie, False) or self._is_offered(like)
        return found

    def is_taken(self, like: LikeTensor) -> bool:
        """Whether it is the memory of a weight, or of a tensor outside any object, and so cannot take other values."""
        return tie_of(like) in self._taken

    def is_read_in_place(self, like: LikeTensor) -> bool:
        return self._is_offered(like) or self._taken.get(tie_of(like), False)
