"""The errors that fmesh raises. A value of the wrong Python type is a plain TypeError."""


class FmeshError(Exception):
    """Base of every error that fmesh defines."""


class LayoutError(FmeshError, ValueError):
    """Sizes, strides or ranks that do not describe a mesh or a shard of one."""


class AxisError(FmeshError, KeyError):
    """An axis name that is unknown, empty or used twice."""

    def __str__(self) -> str:
        # KeyError would print the repr of the message, quotes and all.
        return Exception.__str__(self)


class TreeError(FmeshError, ValueError):
    """A tree that is cyclic or too deep, lacks a path, or does not match another."""


class BindError(FmeshError, RuntimeError):
    """A value that cannot be attached to, or detached from, the running job."""


class CheckpointError(FmeshError, RuntimeError):
    """Stored data that cannot be written, or cannot be read as asked."""
