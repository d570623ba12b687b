"""A tensor without its data."""

from typing import Any, final

import attrs
import numpy as np
import torch

from fmesh._core.value import Opaque
from fmesh._sharding.spec import NamedSharding


@final
@attrs.frozen(match_args=False)
class TensorInfo(Opaque):
    """A saved tensor, numpy array or bytes object without its data. `sharding` is None if it was not sharded. Local.

    In `like`, it asks for this shape, dtype and sharding.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype | np.dtype[Any]
    sharding: NamedSharding | None
