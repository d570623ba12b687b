"""Lightning's integration says what to install, before it imports the framework."""

import importlib
import importlib.metadata
import sys
from unittest import mock

import pytest


@pytest.mark.parametrize("found", ["2.5.0", "2.7.0", importlib.metadata.PackageNotFoundError()])
def test_without_a_supported_lightning_the_error_names_the_extra(found):
    with mock.patch.dict(sys.modules), mock.patch.object(importlib.metadata, "version", side_effect=[found]):
        sys.modules.pop("fmesh.integrations.lightning", None)
        with pytest.raises(ImportError, match=r"lightning>=2.6.6,<2.7.*pip install 'fmesh\[lightning\]'"):
            importlib.import_module("fmesh.integrations.lightning")
