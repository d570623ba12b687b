"""The user's endpoints, proxies and certificates. Every address here is on loopback, or is never connected to."""

import datetime
import ipaddress
import os
import ssl
import sys

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fmesh import CheckpointError, load, save
from fmesh._storage.object_settings import s3_settings

import clouds
from harness import free_port, message_of
from mock_store import MockStore, give_up_after, in_a_process

PREFIXES = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}


def works(store):
    save(store.url, os.getpid(), overwrite=True)
    return load(store.url) == os.getpid()


@pytest.fixture
def tls(tmp_path):
    """A server's context, with a certificate that nobody trusts, which is in ca.pem."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=tests"), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    (tmp_path / "ca.pem").write_bytes(certificate.public_bytes(pem))
    (tmp_path / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key")
    return context


@pytest.mark.parametrize("scheme", PREFIXES)
@in_a_process
def test_a_certificate_is_untrusted_until_a_setting_says_otherwise(scheme, tls, tmp_path, monkeypatch):
    store, bundle = MockStore(scheme).start(tls), str(tmp_path / "ca.pem")
    assert "certificate is not trusted" in (text := message_of(CheckpointError, load, store.url))
    assert "tried" not in text
    (tmp_path / "config").write_text(f"[default]\nca_bundle = {bundle}\n")
    settings = {f"{PREFIXES[scheme]}_ALLOW_INVALID_CERTIFICATES": "true", "REQUESTS_CA_BUNDLE": bundle}
    settings |= {"SSL_CERT_FILE": bundle} if sys.platform == "linux" else {}
    settings |= {"AWS_CA_BUNDLE": bundle, "AWS_CONFIG_FILE": str(tmp_path / "config")} if scheme == "s3" else {}
    for name, value in settings.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert works(store), name


@pytest.mark.parametrize("scheme", PREFIXES)
@in_a_process
def test_requests_go_through_the_users_proxy(scheme, monkeypatch):
    """The mock is the proxy, and nothing listens at the endpoint."""
    store, endpoint = MockStore(scheme).start(), free_port()
    os.environ.update(clouds.environment(scheme, endpoint))
    del os.environ["NO_PROXY"], os.environ["no_proxy"]
    for name in (f"{PREFIXES[scheme]}_PROXY_URL", "HTTP_PROXY"):
        with monkeypatch.context() as patch:
            patch.setenv(name, f"http://user:hunter2@127.0.0.1:{store.port}")
            assert works(store)
    assert all(path.startswith(f"http://127.0.0.1:{endpoint}/") for _, path in store.log)
    os.environ[f"{PREFIXES[scheme]}_PROXY_URL"] = f"http://user:hunter2@127.0.0.1:{endpoint}"
    give_up_after(0.2)
    assert "cannot be reached" in (text := message_of(CheckpointError, load, store.url)) and "hunter2" not in text


@in_a_process
def test_the_users_options_win_over_ours():
    store, agents = MockStore().start(), set()
    store.choose = lambda number, request: agents.add(request.headers["User-Agent"])
    os.environ["AWS_USER_AGENT"] = "theirs"
    assert works(store) and agents == {"theirs"}
    os.environ["AWS_ALLOW_HTTP"] = "false"
    assert "starts with http://" in message_of(CheckpointError, load, store.url)


@in_a_process
def test_settings_that_cannot_work_are_named_at_once(tmp_path):
    store = MockStore("az").start()
    del os.environ["AZURE_ALLOW_HTTP"]
    assert "AZURE_ALLOW_HTTP" in message_of(CheckpointError, load, store.url)
    store = MockStore().start()
    os.environ["AWS_CA_BUNDLE"] = str(tmp_path / "absent")
    assert "cannot read the CA bundle" in message_of(CheckpointError, load, store.url)


@in_a_process
def test_a_sign_in_that_is_refused_is_named():
    store = MockStore("az").start()
    store.choose = lambda number, request: (400, '{"error": "invalid_client"}') if "token" in request.path else None
    os.environ["AZURE_AUTHORITY_HOST"] = f"http://127.0.0.1:{store.port}"
    os.environ.update(dict.fromkeys(["AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_TENANT_ID"], "made-up"))
    del os.environ["AZURE_STORAGE_ACCOUNT_KEY"]
    assert "could not be fetched" in message_of(CheckpointError, load, store.url)


@pytest.mark.parametrize("form", ["endpoint_url = {}", "services = own\n[services own]\ns3 =\n  endpoint_url = {}"])
@in_a_process
def test_a_profile_gives_the_endpoint_where_the_keys_are_variables(form, tmp_path):
    """It looks at the settings alone, since a client that ignored them would go to Amazon."""
    MockStore().start()
    private = "https://bucket.vpce-0a1b-2c3d.s3.us-east-1.vpce.amazonaws.com"
    (tmp_path / "config").write_text(f"[default]\n{form.format(private)}\n")
    os.environ["AWS_CONFIG_FILE"] = str(tmp_path / "config")
    assert s3_settings()["endpoint"] == os.environ.pop("AWS_ENDPOINT_URL")
    assert s3_settings()["endpoint"] == private
    sys.modules["botocore"] = None
    assert "profiles need boto3" in message_of(CheckpointError, s3_settings)
