"""Microsoft's emulator of Azure's blob service on loopback, and a client for it that is not obstore."""

import base64
import contextlib
import email.utils
import hmac
import html
import http.client
import os
import re
import subprocess
import tempfile
import time
import urllib.parse

from clouds import AZURE_ACCOUNT, AZURE_KEY
from harness import free_port


def request(port, method, path, body=b"", **query):
    """Signs with the account's shared key. `path` starts with the container."""
    path = urllib.parse.quote(f"/{AZURE_ACCOUNT}/{path}")
    headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    headers |= {"x-ms-blob-type": "BlockBlob"} if method == "PUT" and not query else {}
    standard = ["", "", str(len(body) or ""), *[""] * 8]  # Of the standard headers only Content-Length is sent.
    own, parameters = ([f"{name}:{value}" for name, value in sorted(each.items())] for each in (headers, query))
    signed = "\n".join([method, *standard, *own, f"/{AZURE_ACCOUNT}{path}", *parameters])
    signature = base64.b64encode(hmac.digest(base64.b64decode(AZURE_KEY), signed.encode(), "sha256")).decode()
    headers["Authorization"] = f"SharedKey {AZURE_ACCOUNT}:{signature}"
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        connection.request(
            method, f"{path}?{urllib.parse.urlencode(query, quote_via=urllib.parse.quote)}", body, headers
        )
        reply = connection.getresponse()
        data = reply.read()
    assert reply.status < 300, (reply.status, data)
    return data


def keys(port, container, prefix):
    listing = request(port, "GET", container, restype="container", comp="list", prefix=prefix)
    return list(map(html.unescape, re.findall(r"<Name>(.*?)</Name>", listing.decode())))


@contextlib.contextmanager
def server(container):
    """Gives the port, once the container is made. AZURITE names the folder of the npm package."""
    port = free_port()
    options = f"--blobHost 127.0.0.1 --blobPort {port} --inMemoryPersistence --extentMemoryLimit 2000"
    options += " --disableTelemetry --skipApiVersionCheck --silent"
    command = ["node", f"{os.environ['AZURITE']}/dist/src/blob/main.js", *options.split()]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, env=environment, cwd=folder, stdout=subprocess.DEVNULL) as process,
    ):
        try:
            deadline = time.monotonic() + 90
            while True:
                with contextlib.suppress(ConnectionError):
                    request(port, "PUT", container, restype="container")
                    break
                assert time.monotonic() < deadline and process.poll() is None, "Azurite did not start"
                time.sleep(0.2)
            yield port
        finally:
            process.kill()
