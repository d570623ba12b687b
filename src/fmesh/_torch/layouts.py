"""torch's mesh layouts: one nested (shape, stride) pair on 2.11, and a sequence of flat axes later."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch.distributed import _mesh_layout

from fmesh._mesh.factors import Factors

_module: Any = _mesh_layout
_NESTED = not hasattr(_module, "_FlatLayout")


def to_torch(axes: Sequence[Factors]) -> Any:
    """Returns torch's layout for these axes. Only torch 2.11 keeps the stride of a factor of size 1."""
    sizes = [tuple([size for size, _ in axis]) or (1,) for axis in axes]
    strides = [tuple([stride for _, stride in axis]) or (0,) for axis in axes]
    if not _NESTED:
        return _module._MeshLayout(list(map(_module._FlatLayout, sizes, strides)))
    return _module._MeshLayout(
        *(tuple(axis[0] if len(axis) == 1 else axis for axis in part) for part in (sizes, strides))
    )


def as_flattened(layout: Any) -> Any:
    """Puts a one-axis layout in the form that `_flatten` gives it, since torch 2.11 compares the exact nesting."""
    if not _NESTED:
        return layout
    flat = layout.coalesce()
    return flat.nest() if len(flat) > 1 else flat


def _ints(nested: Any) -> list[int]:
    return [nested] if isinstance(nested, int) else [item for part in nested for item in _ints(part)]


def from_torch(layout: object) -> list[Factors]:
    """Returns the axes of torch's layout. It reads only stored fields, so it also takes another version's pickle."""
    fields = vars(layout)
    if "axes" in fields:
        pairs = [(vars(axis)["shape"], vars(axis)["stride"]) for axis in fields["axes"]]
    elif isinstance(fields["shape"], int):
        pairs = [(fields["shape"], fields["stride"])]
    else:
        pairs = list(zip(fields["shape"], fields["stride"], strict=True))
    return [tuple(zip(_ints(sizes), _ints(strides), strict=True)) for sizes, strides in pairs]


def torch_can_slice(axes: Sequence[Factors]) -> bool:
    """Returns whether torch's own slicing accepts every subsequence of these axes."""
    strides = [stride for axis in axes for size, stride in axis if _NESTED or size > 1]
    descending = all(a >= b for a, b in itertools.pairwise(strides))
    return descending and not (_NESTED and any(len(axis) > 1 for axis in axes))
