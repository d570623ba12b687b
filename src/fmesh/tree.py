"""Paths through state dicts, and functions over their leaves.

Containers are dicts (with their subclasses), lists, deques, tuples, namedtuples, and dataclass and attrs
instances. Everything else is a leaf, None and fmesh's own values included. A rebuilt container keeps its
class, its key types and order, and attributes such as a state dict's `_metadata`. Every function here is local.
"""

from fmesh._tree.access import get
from fmesh._tree.access import set_path as set
from fmesh._tree.flat import from_flat, to_flat
from fmesh._tree.traversal import Path, Structure, flatten, leaves, leaves_with_path, unflatten
from fmesh._tree.traversal import map_leaves as map
from fmesh._tree.traversal import map_with_path as map_with_path

__all__ = [
    "Path",
    "Structure",
    "flatten",
    "from_flat",
    "get",
    "leaves",
    "leaves_with_path",
    "map",
    "map_with_path",
    "set",
    "to_flat",
    "unflatten",
]
