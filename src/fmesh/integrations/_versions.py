"""Checks that a framework is installed in a version that its integration supports."""

import importlib.metadata
import re


def _release(version: str) -> list[int]:
    """Returns the first three numbers of a version, so that 5.1.0.dev0 and 5.1+cpu count as 5.1.0."""
    numbers = re.split(r"[^0-9.]", version)[0].strip(".").split(".")
    return [int(each or 0) for each in [*numbers, "0", "0"][:3]]


def require(package: str, *, at_least: str, below: str, extra: str) -> None:
    """Raises an ImportError that says what to install. Call it before importing the framework."""
    try:
        found = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found is None or not _release(at_least) <= _release(found) < _release(below):
        raise ImportError(
            f"fmesh.integrations.{extra} needs {package}>={at_least},<{below}, but "
            f"{'that is not' if found is None else f'{found} is'} installed. Run: pip install 'fmesh[{extra}]'",
            name=package,
        )
