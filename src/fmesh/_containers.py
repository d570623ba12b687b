"""A pickled `tree.Structure` names these two classes by this module, so it must stay."""

from fmesh._tree.containers import Kind as Kind
from fmesh._tree.containers import Shell as Shell
