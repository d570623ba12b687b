"""fmesh inside Lightning: a `ModelCheckpoint` to use in the place of Lightning's, and `to_file` for the way back."""

from fmesh.integrations._versions import require as _require

_require("lightning", at_least="2.6.6", below="2.7", extra="lightning")

from fmesh.integrations.lightning._callback import ModelCheckpoint  # noqa: E402
from fmesh.integrations.lightning._contents import to_file  # noqa: E402

__all__ = ["ModelCheckpoint", "to_file"]
