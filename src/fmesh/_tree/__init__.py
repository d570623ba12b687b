"""Containers, walks over trees, and choosing paths in them. No torch."""

# Stored pickles name `fmesh._tree.Structure`.
from fmesh._tree.traversal import Structure as Structure
