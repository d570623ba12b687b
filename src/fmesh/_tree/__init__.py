"""Containers, walks over trees, and choosing paths in them. This package does not import torch."""

# Stored pickles name `fmesh._tree.Structure`.
from fmesh._tree.traversal import Structure as Structure
