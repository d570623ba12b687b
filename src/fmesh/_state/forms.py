"""A node's *form* says what it is. Nodes that are alike share one form, so what follows from it is worked out once."""

import argparse
import collections
import functools
import math
import types
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np
import torch

from fmesh._mesh.mesh import Mesh
from fmesh._sharding.boxes import Shape
from fmesh._sharding.spec import NamedSharding
from fmesh._tensors.dtypes import TORCH_DTYPES, Element, element, numpy_dtype
from fmesh._tree.containers import Kind

CONTAINERS: dict[str, tuple[type, Kind]] = {
    "dict": (dict, Kind.MAPPING),
    "OrderedDict": (collections.OrderedDict, Kind.MAPPING),
    "Counter": (collections.Counter, Kind.MAPPING),
    "defaultdict": (collections.defaultdict, Kind.MAPPING),
    "fields": (dict, Kind.MAPPING),
    "Namespace": (argparse.Namespace, Kind.NAMESPACE),
    "SimpleNamespace": (types.SimpleNamespace, Kind.NAMESPACE),
    "list": (list, Kind.SEQUENCE),
    "tuple": (tuple, Kind.SEQUENCE),
    "deque": (collections.deque, Kind.SEQUENCE),
    "namedtuple": (tuple, Kind.SEQUENCE),
}
"""What each kind of container comes back as, when `like` has no class for it."""
FACTORIES = {factory.__name__: factory for factory in (bool, dict, float, int, list, set, str, tuple)}

ArrayKind: TypeAlias = Literal["tensor", "parameter", "ndarray", "bytes", "BytesIO"]


@attrs.frozen(cache_hash=True)
class ContainerForm:
    kind: str
    """A key of CONTAINERS."""
    setting: str | int | None = None
    """The name of a defaultdict's factory, or a deque's maxlen."""

    @property
    def is_mapping(self) -> bool:
        return CONTAINERS[self.kind][1] is not Kind.SEQUENCE

    @property
    def takes_any_keys(self) -> bool:
        """Whether ranks may fill it with different keys. A sequence or a dataclass must be the same on all."""
        return self.is_mapping and self.kind != "fields"


@attrs.frozen(cache_hash=True)
class ArrayForm:
    kind: ArrayKind
    dtype: str
    """torch's name of the dtype, or for an ndarray numpy's `dtype.str`."""
    shape: Shape
    requires_grad: bool = False
    sharding: NamedSharding | None = None
    chunked: bool = False
    """Saved in pieces by a format that records no mesh."""
    position: int = 0
    """A BytesIO's."""

    @functools.cached_property
    def is_tensor(self) -> bool:
        return self.kind in ("tensor", "parameter")

    @functools.cached_property
    def element(self) -> Element:
        return element(self.dtype)

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.size

    @functools.cached_property
    def read_as(self) -> torch.dtype:
        """An array that is no tensor is read as its bytes."""
        return TORCH_DTYPES[self.dtype] if self.is_tensor else torch.uint8

    @property
    def live_dtype(self) -> torch.dtype | np.dtype[Any]:
        return numpy_dtype(self.dtype) if self.kind == "ndarray" else TORCH_DTYPES[self.dtype]


@attrs.frozen
class PerRankForm:
    over: Mesh[Any] | None


@attrs.frozen(eq=False)
class ValueForm:
    """All plain values have the one form VALUE."""


Form: TypeAlias = ContainerForm | ArrayForm | PerRankForm | ValueForm

VALUE = ValueForm()
DICT, LIST = ContainerForm("dict"), ContainerForm("list")


def mesh_of(form: Form) -> Mesh[Any] | None:
    if isinstance(form, ArrayForm) and form.sharding is not None:
        return form.sharding.mesh
    return form.over if isinstance(form, PerRankForm) else None
