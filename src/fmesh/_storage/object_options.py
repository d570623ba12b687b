"""The user's settings for the HTTP client. obstore forgets those of the environment once it is given any option."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from fmesh._core.errors import CheckpointError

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
    """`ca_bundle` is the file of certificate authorities that AWS's own settings name, if they do."""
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
    """Those to which the client may connect: the web's, Azurite's, and any that an endpoint or a proxy names."""
    return frozenset([80, 443, 10_000, *(int(port) for text in settings for port in _PORT.findall(text))])
