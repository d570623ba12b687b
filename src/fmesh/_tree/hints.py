"""How a type checker tells the kinds of tree apart, for the overloads that make a result follow its tree.

No alias here is recursive. Under a recursive bound mypy types `{"weights": w, "moments": m}` as a dict of a union,
whose items have no usable fields. Under these it finds no match, and goes on to an overload with Any for the items.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, SupportsFloat, SupportsIndex, TypeAlias

from typing_extensions import TypeVar

from fmesh._core.value import Opaque

Item = TypeVar("Item", covariant=True)


class WithFields(Protocol):
    """A dataclass, an attrs class or a NamedTuple. fmesh's own leaves pass `match_args=False`, so as not to match."""

    @property
    def __match_args__(self) -> tuple[str, ...]: ...


class WithKeys(Protocol):
    """A TypedDict."""

    __required_keys__: ClassVar[frozenset[str]]


class DictOf(Protocol[Item]):
    """A dict with str keys. Unlike a `Mapping`, it does not match `{}`, which in `like` stands for any tree."""

    def __getitem__(self, key: str, /) -> Item: ...
    def popitem(self) -> object: ...


class ListOf(Protocol[Item]):
    """A list or a deque. `list` itself is invariant, and a `Sequence` may be a str."""

    def pop(self) -> Item: ...
    def reverse(self) -> None: ...


class TensorOf(Protocol[Item]):
    """A tensor, whose class this package cannot import."""

    def detach(self) -> Item: ...


class AnyTree(Protocol[Item]):
    """Matches every object and infers `Item` as Any. With plain `object`, mypy would ignore the rest of a union."""

    def __reduce_ex__(self, protocol: SupportsIndex, /) -> str | tuple[Item, ...]: ...


Class: TypeAlias = WithFields | WithKeys
FlatClasses: TypeAlias = Class | DictOf[Class] | ListOf[Class]
Classes: TypeAlias = FlatClasses | tuple[FlatClasses, ...]
"""Classes, and containers of them. They keep their type whatever becomes of their leaves."""

Part: TypeAlias = TensorOf[object] | Class
FlatParts: TypeAlias = Part | DictOf[Part] | ListOf[Part]
States: TypeAlias = FlatParts | tuple[FlatParts | int | float | str, ...]
"""The same with tensors among them, and with plain values in a tuple, as in `(weights, step)`."""

ClassTree = TypeVar("ClassTree", bound=Classes)
StateTree = TypeVar("StateTree", bound=States)
Row = TypeVar("Row", bound=DictOf[TensorOf[object]] | ListOf[TensorOf[object]])
"""A flat dict or list of tensors."""
Leaf = TypeVar("Leaf", bound=SupportsFloat | Opaque)
"""A tensor, an array, a number, or one of fmesh's values."""
Key = TypeVar("Key")
New = TypeVar("New")

NoTensor = TypeVar("NoTensor", bound=None)
NotFlat: TypeAlias = TensorOf[NoTensor] | Mapping[Any, TensorOf[NoTensor]] | AnyTree[NoTensor] | None
"""To mypy, anything but a tensor or a flat mapping of them, for which `NoTensor` would break its bound.

mypy gives Any for a lambda that fits two overloads with different parameters, so the last one must leave those out.
"""
