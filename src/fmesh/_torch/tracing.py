"""What walks over trees must know of the tracer behind `torch.compile`. `_tree` may import this module."""

import collections
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from fmesh._torch.version import TORCH

F = TypeVar("F", bound=Callable[..., Any])

_OWN_MODELS = (collections.OrderedDict, collections.defaultdict, collections.deque)


is_traced: Callable[[], bool] = torch.compiler.is_dynamo_compiling
"""Returns whether the caller is being traced. Unlike `is_compiling`, it stays False in other threads."""


def not_traced(function: F) -> F:
    """Marks a pure function from constants to a bool, which the tracer then simply calls. An enum would not survive."""
    marked: F = torch.compiler.assume_constant_result(function)
    return marked


def new_namedtuple(cls: Any, children: Iterable[object]) -> Any:
    """Builds a namedtuple without running a constructor of the user's."""
    # torch 2.11 forgets where the class of a namedtuple that compiled code made came from, and can then only call it.
    if TORCH < (2, 13) and is_traced() and cls.__mro__[1] is tuple:
        return cls(*children)
    return tuple.__new__(cls, children)


def attributes_of(node: Any, keys: Iterable[object]) -> Any:
    """Returns the `__dict__` of a container with these keys, or in compiled code what the tracer can see of it."""
    if not is_traced():
        return getattr(node, "__dict__", {})
    cls = type(node)
    # The tracer has models of its own for these classes, which on torch 2.11 and 2.16 hold no attributes.
    if cls in _OWN_MODELS or not cls.__dictoffset__:
        return {}
    if TORCH >= (2, 13):
        return vars(node)
    # Earlier tracers cannot list a `__dict__`, but can look a name up in it. Asking for the names of the class too
    # ensures that an attribute which is lost raises an AttributeError, and does not fall back on a default.
    bases = [base for base in cls.__mro__ if base not in (object, dict, list, tuple, *_OWN_MODELS)]
    names = [*keys, *[name for base in bases for name in dict(base.__dict__)]]
    return {name: getattr(node, name) for name in names if isinstance(name, str) and name in node.__dict__}
