"""Finds the function of torch's that called one of our objects.

torch's meshes cannot be subclassed, and fmesh never patches torch. So where torch goes wrong, an object of ours that
torch calls on the way looks at its caller, and corrects that call alone.
"""

import sys
from types import FrameType
from typing import Any


def locals_of(function: str, *, within: int) -> dict[str, Any] | None:
    """Returns the variables of the nearest call of `function`, if that is at most `within` frames above our caller.

    `function` is the end of a qualified name. DTensor gets here in each operation, so a miss must be cheap.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and within:
        if frame.f_code.co_qualname.endswith(function):
            return dict(frame.f_locals)
        frame, within = frame.f_back, within - 1
    return None
