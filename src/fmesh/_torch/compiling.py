"""The ways in which a function of ours can appear in code that `torch.compile` traces."""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch._library.effects import EffectType
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.autograd.forward_ad import unpack_dual
from torch.distributed._functional_collectives import _are_we_tracing
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes

Params = ParamSpec("Params")
R = TypeVar("R")


def opaque(function: Callable[Params, R]) -> Callable[Params, R]:
    """Makes Dynamo put calls of `function` in its graph unread. The compiler then traces the operations that it runs.

    The function is plain eager code, and sees the autograd graph. It may take only tensors and constants.
    """
    hidden: Callable[Params, R] = torch.compiler.disable(function)
    torch.compiler.allow_in_graph(hidden)
    return hidden


def at_run_time(fake: Callable[..., R]) -> Callable[[Callable[Params, R]], Callable[Params, R]]:
    """Makes a compiled graph call the function on real tensors each time it runs, in the order of tracing.

    The compiler then cannot drop a call, merge two, or move one between the forward and the backward.
    `fake` stands for the function during tracing.
    """

    def register(function: Callable[Params, R]) -> Callable[Params, R]:
        name = function.__name__.lstrip("_")
        op: Any = torch.library.custom_op(
            f"fmesh::{name}", function, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
        )
        op.register_fake(fake)
        op.register_effect(EffectType.ORDERED)

        @functools.wraps(function)
        def call(*args: Params.args, **kwargs: Params.kwargs) -> R:
            if not is_tracing():
                return function(*args, **kwargs)
            with _never_recomputed():
                result: R = op(*args, **kwargs)
            return result

        return call

    return register


@contextlib.contextmanager
def _never_recomputed() -> Iterator[None]:
    """Exempts what is traced from activation checkpointing, which would repeat it only on the ranks that need it."""
    mode: Any = get_proxy_mode()
    nodes = () if mode is None else mode.tracer.graph.nodes
    earlier = len(nodes)
    yield
    for node in itertools.islice(reversed(nodes), len(nodes) - earlier):
        node.meta.pop("recompute", None)


def compiled_apart(wrapper: Callable[Params, R], wrapped: Any) -> Callable[Params, R]:
    """Gives a closure a code object for each function that it wraps, since Dynamo allows one code only a few graphs."""
    wrapper.__code__ = _code_for(wrapper.__code__, getattr(wrapped, "__code__", wrapped.__class__))
    return wrapper


@functools.lru_cache(maxsize=1024)
def _code_for(code: types.CodeType, wrapped: object) -> types.CodeType:
    return code.replace(co_name=f"{code.co_name}_{getattr(wrapped, 'co_name', 'object')}")


def is_tracing() -> bool:
    return _are_we_tracing()


def is_transformed(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor belongs to a transform of `torch.func`, or has a tangent of forward-mode AD."""
    bindings: Any = torch._C
    return bindings._functorch.is_functorch_wrapped_tensor(tensor) or unpack_dual(tensor).tangent is not None


def is_fake(tensor: torch.Tensor) -> bool:
    """Returns whether Dynamo is only working out shapes. The tensor's history may then be incomplete."""
    return isinstance(tensor, FakeTensor)


def with_real_tensors(action: Callable[[], R]) -> R:
    """Runs `action` outside any tracing, so that it can read tensors which are no part of the graph."""
    with unset_fake_temporarily(), _disable_current_modes():
        return action()


def version_of(tensor: torch.Tensor) -> int:
    """Returns how often the tensor has been changed in place."""
    return tensor._version
