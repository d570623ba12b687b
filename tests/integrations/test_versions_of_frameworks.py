"""What an integration says when its framework is missing or of another version."""

import importlib.metadata
from unittest import mock

import pytest

from fmesh.integrations._versions import require

RANGE = {"at_least": "5.9", "below": "6", "extra": "engine"}


@pytest.mark.parametrize("version", ["5.9", "5.10.1", "5.27.0.dev0", "5.9.0+cpu", "5.9rc1"])
def test_a_version_in_the_range_passes(version):
    with mock.patch.object(importlib.metadata, "version", return_value=version):
        assert require("engine", **RANGE) is None


@pytest.mark.parametrize("version", ["5.8.9", "6.0.0rc1", "10.0"])
def test_another_version_is_refused_with_what_to_install(version):
    with mock.patch.object(importlib.metadata, "version", return_value=version), pytest.raises(ImportError) as caught:
        require("engine", **RANGE)
    assert f"engine>=5.9,<6, but {version} is installed. Run: pip install 'fmesh[engine]'" in str(caught.value)


def test_a_missing_framework_is_refused_with_what_to_install():
    with pytest.raises(ImportError, match=r"not installed. Run: pip install 'fmesh\[engine\]'"):
        require("no-such-engine", **RANGE)
