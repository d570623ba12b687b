"""Public classes go by `fmesh.<Name>`, so that the private modules that define them are free to move."""

import sys


class Public(type):
    """The metaclass of a public class: its `__module__` is "fmesh", except to the `inspect` module.

    Python has this one attribute for two jobs. `pickle` writes it into files, which must name only public places.
    `inspect`, and so debuggers and IPython's `??`, look there for the source. Only the caller tells them apart.
    """


def _module_of(cls: type) -> str:
    defined_in: str = vars(cls)["__module__"]
    is_inspected = sys._getframe(1).f_globals.get("__name__") == "inspect"
    # A user's subclass inherits the metaclass, but not the name.
    return defined_in if is_inspected or not defined_in.startswith("fmesh._") else "fmesh"


type.__setattr__(Public, "__module__", property(_module_of))
