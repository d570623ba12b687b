import os
import secrets

import pytest

import s3

BUCKET = "checkpoints"


@pytest.fixture(scope="session")
def port():
    with s3.server(BUCKET) as port:
        yield port


@pytest.fixture
def url(port, monkeypatch):
    """A new prefix in the test bucket, and an environment that leads to it alone."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.environment(port).items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{secrets.token_hex(4)}"
