"""The three services as the tests reach them: always on loopback, and with made-up keys."""

import base64
import json
import os
import re

KEY, SECRET = "MADEUPKEYID", "made-up-secret"
AZURE_ACCOUNT, AZURE_KEY = "madeup", base64.b64encode(SECRET.encode()).decode()
_SETTING = re.compile(r"(AWS|GOOGLE|AZURE|AZURITE)_.*|SERVICE_ACCOUNT|.*_PROXY|REQUESTS_CA_BUNDLE", re.IGNORECASE)


def environment(scheme, port, protocol="http"):
    """All that a client needs, so that it looks for nothing else."""
    endpoint = f"{protocol}://127.0.0.1:{port}"
    account = {"gcs_base_url": endpoint, "disable_oauth": True}
    account |= dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
    own = {
        "s3": {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        },
        "gs": {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account)},
        "az": {
            "AZURE_STORAGE_ENDPOINT": f"{endpoint}/{AZURE_ACCOUNT}",
            "AZURE_ALLOW_HTTP": "true",
            "AZURE_STORAGE_ACCOUNT_NAME": AZURE_ACCOUNT,
            "AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY,
        },
    }
    return own[scheme] | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


def own_settings():
    """The variables of whoever runs the tests that could lead a client elsewhere."""
    return list(filter(_SETTING.fullmatch, os.environ))
