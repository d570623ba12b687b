"""Where an S3 client gets its keys, its region and its endpoint: the usual variables, and then AWS's own files."""

import datetime
import functools
import importlib
import importlib.util
import os
from typing import Any

from fmesh._core.errors import CheckpointError

_KEYS = ("access_key_id", "secret_access_key", "session_token")
_LIFE = datetime.timedelta(minutes=8)
"""botocore renews a token at least ten minutes before it expires, so one that it hands out lasts this long."""


def _variable(*names: str) -> str | None:
    """Without the line break that a value from a file often ends in."""
    return next(filter(None, [os.environ.get(name, "").strip() for name in names]), None)


def _is_public() -> bool:
    return (_variable("AWS_SKIP_SIGNATURE") or "").lower() in ("1", "true", "yes", "on", "y")


def s3_settings() -> dict[str, Any]:
    """Arguments for obstore's S3Store, which reads the rest of the variables itself."""
    settings: dict[str, Any] = {
        "region": _variable("AWS_REGION", "AWS_DEFAULT_REGION"),
        "endpoint": _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    }
    if not (settings["endpoint"] or "https://").startswith(("http://", "https://")):
        raise CheckpointError("the endpoint, as in AWS_ENDPOINT_URL, must start with https:// or http://.")
    has_keys, profile = _variable("AWS_ACCESS_KEY_ID"), _variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
    is_complete = (has_keys or _is_public()) and settings["region"] and not profile
    if not is_complete and importlib.util.find_spec("botocore") is not None:
        settings = _from_botocore() | {name: value for name, value in settings.items() if value}
    elif profile and not has_keys:
        raise CheckpointError(f"AWS_PROFILE is {profile!r}, and profiles need boto3. Run `pip install boto3`.")
    else:
        settings |= {name: _variable(f"AWS_{name.upper()}") for name in _KEYS}
    return {name: value for name, value in settings.items() if value}


def _from_botocore() -> dict[str, Any]:
    session = importlib.import_module("botocore.session").get_session()
    try:
        settings = {"region": session.get_config_variable("region")}
        credentials = None if _is_public() else session.get_credentials()
        endpoint = session.create_client("s3").meta.endpoint_url
        if credentials is not None:
            credentials.get_frozen_credentials()  # An SSO session that has ended fails here.
    except Exception as error:
        # The text of others, such as a credential process's output, may hold a secret.
        is_safe = type(error).__name__ in ("ProfileNotFound", "UnauthorizedSSOTokenError", "SSOTokenLoadError")
        cause = str(error).rstrip(".") if is_safe else f"{type(error).__name__}. Try `aws sts get-caller-identity`"
    else:
        if credentials is None and not _is_public():
            raise CheckpointError(
                "there are no AWS credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or for "
                "a public bucket AWS_SKIP_SIGNATURE=true."
            )
        settings["endpoint"] = None if endpoint.endswith(".amazonaws.com") else endpoint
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
