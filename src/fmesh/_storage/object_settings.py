"""The settings of a bucket's client: its keys, region and endpoint, and the user's options for HTTP.

They come from the usual variables, and for S3 then from AWS's own files.
"""

import configparser
import contextlib
import datetime
import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fmesh._core.errors import CheckpointError

_KEYS = ("access_key_id", "secret_access_key", "session_token")
_PUBLIC_ENDPOINT = re.compile(r"https://s3(\.[a-z]+(-[a-z]+)+-[0-9]+)?\.amazonaws\.com")
"""The endpoint that obstore derives from the region by itself, and so need not be given."""
_LIFE = datetime.timedelta(minutes=8)
"""botocore renews a token at least ten minutes before it expires, so one that it hands out lasts this long."""


def _variable(*names: str) -> str | None:
    """Returns the first of these variables that is set, without the line break that values from files often have."""
    return next(filter(None, [os.environ.get(name, "").strip() for name in names]), None)


def _is_public() -> bool:
    return (_variable("AWS_SKIP_SIGNATURE") or "").lower() in ("1", "true", "yes", "on", "y")


def s3_settings() -> dict[str, Any]:
    """Returns arguments for obstore's S3Store, which reads the other variables itself, and perhaps a `ca_bundle`."""
    settings: dict[str, Any] = {
        "region": _variable("AWS_REGION", "AWS_DEFAULT_REGION"),
        "endpoint": _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "ca_bundle": _variable("AWS_CA_BUNDLE"),
    }
    if not (settings["endpoint"] or "https://").startswith(("http://", "https://")):
        raise CheckpointError("the endpoint, as in AWS_ENDPOINT_URL, must start with https:// or http://.")
    has_keys, profile = _variable("AWS_ACCESS_KEY_ID"), _variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
    is_complete = (has_keys or _is_public()) and settings["region"] and not profile
    unmet = [name for name in _in_profile(profile) if not settings[name]]
    if (unmet or not is_complete) and _has_botocore():
        settings = _from_botocore() | {name: value for name, value in settings.items() if value}
    elif profile and not has_keys:
        raise CheckpointError(f"AWS_PROFILE is {profile!r}, and profiles need boto3. Run `pip install boto3`.")
    elif unmet:
        raise CheckpointError(
            f"the AWS profile {profile or 'default'!r} sets the {unmet[0]}, and profiles need boto3. Run `pip install "
            "boto3`, or give that setting as AWS_ENDPOINT_URL or AWS_CA_BUNDLE."
        )
    else:
        settings |= {name: _variable(f"AWS_{name.upper()}") for name in _KEYS}
    return {name: value for name, value in settings.items() if value}


def _in_profile(profile: str | None) -> list[str]:
    """Returns the connection settings that AWS's config file sets. They apply even if the keys come from variables."""
    config = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error, UnicodeError):
        config.read(os.path.expanduser(_variable("AWS_CONFIG_FILE") or "~/.aws/config"))
    sections = [f"profile {profile or 'default'}", profile or "default"]

    def given(name: str) -> str:
        return next(filter(None, [config.get(section, name, fallback="") for section in sections]), "")

    has_endpoint = given("endpoint_url") or config.has_option(f"services {given('services')}", "s3")
    return [name for name, is_set in (("endpoint", has_endpoint), ("ca_bundle", given("ca_bundle"))) if is_set]


def _has_botocore() -> bool:
    try:
        import botocore  # noqa: F401
    except ImportError:
        return False
    return True


def _from_botocore() -> dict[str, Any]:
    import botocore.config
    import botocore.session

    session = botocore.session.get_session()
    # A client that signs would look for keys, also for a public bucket, and end at the cloud's metadata address.
    unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
    try:
        settings = {name: session.get_config_variable(name) for name in ("region", "ca_bundle")}
        credentials = None if _is_public() else session.get_credentials()
        endpoint = session.create_client("s3", config=unsigned).meta.endpoint_url
        if credentials is not None:
            credentials.get_frozen_credentials()  # An SSO session that has ended fails here.
    except Exception as error:
        # The text of any other error, such as a credential process's output, may hold a secret.
        is_safe = type(error).__name__ in ("ProfileNotFound", "UnauthorizedSSOTokenError", "SSOTokenLoadError")
        cause = str(error).rstrip(".") if is_safe else f"{type(error).__name__}. Try `aws sts get-caller-identity`"
    else:
        if credentials is None and not _is_public():
            raise CheckpointError(
                "there are no AWS credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or for "
                "a public bucket AWS_SKIP_SIGNATURE=true."
            )
        settings["endpoint"] = None if _PUBLIC_ENDPOINT.fullmatch(endpoint) else endpoint
        return settings | {"credential_provider": credentials and functools.partial(_current, credentials)}
    raise CheckpointError(f"cannot get AWS credentials: {cause}.")


def _current(credentials: Any) -> dict[str, Any]:
    now = credentials.get_frozen_credentials()
    expiry = datetime.datetime.now(datetime.UTC) + _LIFE
    return {
        "access_key_id": now.access_key.strip(),
        "secret_access_key": now.secret_key.strip(),
        "token": now.token and now.token.strip(),
        "expires_at": expiry,
    }


_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_"}
_OPTION = re.compile(
    r"allow_(http|invalid_certificates)|disable_system_certificates|(connect_|read_|pool_idle_)?timeout|http[12]_only"
    r"|http2_(keep_alive_(interval|timeout|while_idle)|max_frame_size)|pool_max_idle_per_host|default_content_type"
    r"|proxy_(url|ca_certificate|excludes)|randomize_addresses|user_agent"
)
_BEARS_ON_A_CLIENT = re.compile(r"(AWS|GOOGLE|AZURE|AZURITE|SSL_CERT)_.*|.*_(PROXY|CA_BUNDLE)", re.IGNORECASE)
_PORT = re.compile(r"[\w\]]:([0-9]{2,5})(?![\w@])")


def client_variables() -> list[tuple[str, str]]:
    return sorted(item for item in os.environ.items() if _BEARS_ON_A_CLIENT.fullmatch(item[0]))


def users_options(scheme: str, ca_bundle: str | None) -> dict[str, str | bytes]:
    """Returns the HTTP options that the environment sets. `ca_bundle` is the CA file from AWS's own settings."""
    prefix = _PREFIXES.get(scheme, "AZURE_")
    given = {name.removeprefix(prefix).lower(): value for name, value in os.environ.items() if name.startswith(prefix)}
    options: dict[str, str | bytes] = {
        name: value.strip() for name, value in given.items() if _OPTION.fullmatch(name) and value.strip()
    }
    # The clouds' own Python clients read REQUESTS_CA_BUNDLE. It may also name a folder, which obstore cannot take.
    if ca_bundle is None and os.path.isfile(of_requests := os.environ.get("REQUESTS_CA_BUNDLE", "")):
        ca_bundle = of_requests
    if ca_bundle is not None:
        try:
            options["root_certificate"] = Path(os.path.expanduser(ca_bundle)).read_bytes()
        except OSError as error:
            raise CheckpointError(f"cannot read the CA bundle {ca_bundle}: {error.strerror}.") from None
    return options


def server_ports(settings: Iterable[str]) -> frozenset[int]:
    """Returns the ports that the client may use: the web's, Azurite's, and any that an endpoint or a proxy names."""
    return frozenset([80, 443, 10_000, *(int(port) for text in settings for port in _PORT.findall(text))])
