"""The bucket of these tests. It is on S3, unless STORE is `gs`, for the mock of GCS, or `az`, for Azurite."""

import os
import secrets

import pytest

import azurite
import clouds
import s3
from mock_store import BUCKET, MockStore

SCHEME = os.environ.get("STORE", "s3")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "storage" and ("port" in item.fixturenames or "[bucket]" in item.name):
            item.add_marker("served")


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("store")) and SCHEME not in marker.args:
        pytest.skip(f"is not for {SCHEME}://")


@pytest.fixture(scope="session")
def port():
    servers = {"s3": s3.server, "az": azurite.server, "gs": lambda _: MockStore("gs", write_interval=1).in_a_process()}
    with servers[SCHEME](BUCKET) as port:
        yield port


@pytest.fixture
def url(port, monkeypatch):
    """A new prefix in the test bucket, and an environment that leads to it alone."""
    for name in clouds.own_settings():
        monkeypatch.delenv(name)
    for name, value in clouds.environment(SCHEME, port).items():
        monkeypatch.setenv(name, value)
    return f"{SCHEME}://{BUCKET}/{secrets.token_hex(4)}"
