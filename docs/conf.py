"""Sphinx's settings for the manual. `.ci/docs` builds it, and takes every warning for an error."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator

from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.ext.autodoc.mock import mock
from sphinx.util import logging

import fmesh
from fmesh.integrations import _versions

project, release = "fmesh", fmesh.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", f"fmesh {release}", False
html_static_path, html_css_files = ["static"], ["wide.css"]
myst_heading_anchors = 3
default_role = "code"  # The docstrings mark code as Markdown does.
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

autodoc_default_options = {"members": True, "undoc-members": True, "special-members": "__getitem__, __contains__"}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # Several calls have dozens of overloads, which reference/typing.md sums up.

# The frameworks need different versions of torch, so stand-ins take their place.
autodoc_mock_imports = ["accelerate", "lightning", "torch_checkpointing", "torchtitan", "transformers"]
_versions.require = lambda *args, **kwargs: None


def public_names() -> Iterator[str]:
    with mock(autodoc_mock_imports):
        found = [each.name for each in pkgutil.walk_packages(fmesh.__path__, "fmesh.") if "._" not in each.name]
        modules = [fmesh, *map(importlib.import_module, found)]
    for module in modules:
        for name in getattr(module, "__all__", ()):
            if not inspect.ismodule(getattr(module, name)):
                yield f"{module.__name__}.{name}"


def check_entries(app: Sphinx, environment: BuildEnvironment) -> None:
    entries = environment.domains.python_domain.objects
    for name in public_names():
        if name not in entries:
            logging.getLogger(__name__).warning("%s is public, but api.md has no entry for it.", name)


def setup(app: Sphinx) -> None:
    app.connect("env-check-consistency", check_entries)
