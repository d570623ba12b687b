"""What values that hold process groups have in common."""

from typing import Any, NoReturn, Self


class Live:
    """The base of values that hold process groups. They cannot be pickled, and copying returns the same object."""

    __slots__ = ()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} holds live process groups, which mean nothing in another job, so it cannot be "
            "pickled. Save fmesh.unbind(value) instead, and call fmesh.bind(value, backend) after loading."
        )

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
