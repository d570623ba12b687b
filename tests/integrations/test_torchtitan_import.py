"""What importing torchtitan's integration says without torchtitan 0.4. tests/real_stacks has the rest."""

import importlib.metadata
import runpy
from unittest import mock

import pytest


@pytest.mark.parametrize("version", ["0.3.0", "0.5.0", importlib.metadata.PackageNotFoundError()], ids=repr)
def test_the_error_says_what_to_install(version):
    with (
        mock.patch.object(importlib.metadata, "version", side_effect=[version]),
        pytest.raises(ImportError, match=r"torchtitan>=0.4,<0.5, but .* pip install 'fmesh\[torchtitan\]'"),
    ):
        runpy.run_module("fmesh.integrations.torchtitan")
