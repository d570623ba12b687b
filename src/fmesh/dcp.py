"""Lets `torch.distributed.checkpoint.load` read an fmesh checkpoint.

Import it as `fmesh.dcp`. `import fmesh` leaves it out, because torch's package is slow to import.
"""

from fmesh._checkpoint.torch_reader import StorageReader

__all__ = ["StorageReader"]
