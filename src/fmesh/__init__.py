"""Immutable device meshes for PyTorch.

A `Mesh` is a plain value. A `Backend` owns the process groups, and `bind` joins the two.
"""

import torch as _pytorch

from fmesh import tree
from fmesh._binding.backend import Backend
from fmesh._binding.bind import bind
from fmesh._binding.bound import BoundMesh
from fmesh._binding.hosts import host_mesh
from fmesh._binding.options import GroupOptions
from fmesh._binding.unbind import unbind
from fmesh._checkpoint.copy import copy
from fmesh._checkpoint.delete import delete
from fmesh._checkpoint.export import export, export_pretrained
from fmesh._checkpoint.keep import Keep
from fmesh._checkpoint.restore import load, metadata, restore, restore_into
from fmesh._checkpoint.save import save, save_async
from fmesh._checkpoint.series import Series
from fmesh._checkpoint.series_root import Saved
from fmesh._checkpoint.verify import verify
from fmesh._core.errors import (
    AxisError,
    BindError,
    CheckpointDamaged,
    CheckpointError,
    CheckpointNotFound,
    FmeshError,
    LayoutError,
    TreeError,
)
from fmesh._display.describe import Description, TensorRow, describe
from fmesh._display.visualize import Picture, visualize
from fmesh._formats.lazy.live import defer
from fmesh._link.link import Link
from fmesh._mesh.layout import Layout
from fmesh._mesh.mesh import Mesh, concatenate, make_mesh
from fmesh._mesh.universe import Universe
from fmesh._objects.capture import merged
from fmesh._ops.axes import Axes
from fmesh._ops.clip import clip_grad_norm_
from fmesh._ops.constraint import with_sharding_constraint
from fmesh._ops.device_put import device_put
from fmesh._ops.from_callback import make_array_from_callback
from fmesh._ops.shard_map import shard_map
from fmesh._sharding.spec import NamedSharding, P
from fmesh._tensors.info import TensorInfo
from fmesh._tensors.per_rank import PerRank
from fmesh._tensors.shard import LocalShard
from fmesh._torch import dtensor as _dtensor
from fmesh._torch import rank_map as _rank_map
from fmesh._training.batches import batches
from fmesh._training.trigger import Trigger
from fmesh._transfer.reshard import reshard, reshard_into
from fmesh._transfer.stream import stream
from fmesh._version import __version__ as __version__

__all__ = [
    "Axes",
    "AxisError",
    "Backend",
    "BindError",
    "BoundMesh",
    "CheckpointDamaged",
    "CheckpointError",
    "CheckpointNotFound",
    "Description",
    "FmeshError",
    "GroupOptions",
    "Keep",
    "Layout",
    "LayoutError",
    "Link",
    "LocalShard",
    "Mesh",
    "NamedSharding",
    "P",
    "PerRank",
    "Picture",
    "Saved",
    "Series",
    "TensorInfo",
    "TensorRow",
    "TreeError",
    "Trigger",
    "Universe",
    "batches",
    "bind",
    "clip_grad_norm_",
    "concatenate",
    "copy",
    "defer",
    "delete",
    "describe",
    "device_put",
    "export",
    "export_pretrained",
    "host_mesh",
    "load",
    "make_array_from_callback",
    "make_mesh",
    "merged",
    "metadata",
    "reshard",
    "reshard_into",
    "restore",
    "restore_into",
    "save",
    "save_async",
    "shard_map",
    "stream",
    "tree",
    "unbind",
    "verify",
    "visualize",
    "with_sharding_constraint",
]


def _publish() -> None:
    """Makes pickles and tracebacks name `fmesh.X`, so that the private modules which define them are free to move."""
    classes = {name: globals()[name] for name in __all__ if isinstance(globals()[name], type)}
    for name, value in (classes | _rank_map.PICKLED).items():
        value.__module__, value.__qualname__ = __name__, name
    globals().update(_rank_map.PICKLED)
    values = [Layout, Universe, Mesh, P, NamedSharding, LocalShard, PerRank]
    _pytorch.serialization.add_safe_globals([*values, *_rank_map.PICKLED.values(), *_dtensor.SAFE_GLOBALS])


_publish()
