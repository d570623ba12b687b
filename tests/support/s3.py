"""An S3 server on loopback, and a proxy before it that can misbehave.

The server is moto, or SeaweedFS if WEED names its program. obstore must never run in the process that forks the ranks.
"""

import contextlib
import http.client
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import botocore.config
import botocore.session
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import clouds
import faults
from clouds import KEY, SECRET
from harness import free_port


def environment(port):
    return clouds.environment("s3", port)


def outside_client(port):
    """AWS's own, as an ordinary tool."""
    config = botocore.config.Config(proxies={}, retries={"total_max_attempts": 1}, read_timeout=20)
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return botocore.session.get_session().create_client(
        "s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", config=config, **keys
    )


def _command(folder):
    if not (weed := os.environ.get("WEED")):
        port = free_port()
        return port, [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    port = 20_000 + os.getpid() % 500 * 4  # It also uses each of its four ports plus 10,000.
    options = f"""-dir={folder} -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none
        -master.port={port + 1} -volume.port={port + 2} -filer.port={port + 3} -s3 -s3.port={port} -s3.port.iceberg=0
        -filer.localSocket={folder}/f.sock -s3.localSocket={folder}/s.sock
        -master.volumeSizeLimitMB=256 -volume.max=100"""
    return port, [weed, "server", *options.split()]


@contextlib.contextmanager
def server(bucket):
    """Gives the port, once the bucket takes files."""
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as log:
        port, command = _command(folder)
        quiet = {"stdout": log, "stderr": log}
        with subprocess.Popen(command, env=os.environ | environment(port), cwd=folder, **quiet) as process:
            try:
                client, deadline = outside_client(port), time.monotonic() + 90
                while True:
                    with contextlib.suppress(Exception):
                        client.create_bucket(Bucket=bucket)
                    with contextlib.suppress(Exception):
                        client.put_object(Bucket=bucket, Key="ready", Body=b"yes")
                        break
                    assert time.monotonic() < deadline and process.poll() is None, (
                        f"the S3 server did not start: {Path(log.name).read_text()[-2000:]}"
                    )
                    time.sleep(0.2)
                yield port
            finally:
                process.kill()


def _without_conditions(request):
    """The headers, signed anew if they are for S3, since its signature covers the conditions."""
    dropped = ("if-", "x-goog-if-", "authorization", "x-amz-date")
    headers = {name: value for name, value in request.headers.items() if not name.lower().startswith(dropped)}
    signed = AWSRequest(request.command, f"http://{request.headers['Host']}{request.path}", headers)
    SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(signed)
    return dict(signed.headers)


class Proxy:
    """Stands before the server on the port `behind`, and the environment leads to it. faults.py describes `choose`."""

    def __init__(self, behind, log_file, choose=lambda number, request: None):
        self.behind, self.log_file, self.choose = behind, Path(log_file), choose
        self.count = multiprocessing.get_context("fork").Value("l")

    def __enter__(self):
        with faults.listen(self) as listener:
            self.port = listener.server_port
            self._process = multiprocessing.get_context("fork").Process(target=listener.serve_forever)
            self._process.start()
        old, new = (f"127.0.0.1:{port}" for port in (self.behind, self.port))
        self._before = {name: value for name, value in os.environ.items() if old in value}
        os.environ.update({name: value.replace(old, new) for name, value in self._before.items()})
        return self

    def __exit__(self, *error):
        os.environ.update(self._before)
        self._process.kill()
        self._process.join()

    def next_number(self):
        with self.count.get_lock():
            self.count.value += 1
            return self.count.value - 1

    def answer(self, request, is_unconditional):
        headers = _without_conditions(request) if is_unconditional else dict(request.headers)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.behind, timeout=60)) as connection:
            connection.request(request.command, request.path, request.body, headers)
            reply = connection.getresponse()
            data = reply.read()
        with self.log_file.open("a") as log:
            log.write(json.dumps([request.command, request.path, len(request.body), len(data)]) + "\n")
        return reply.status, dict(reply.getheaders()), data

    def take_log(self):
        """The method, the path, and the bytes each way, of what has reached the server since the last call."""
        lines = self.log_file.read_text().splitlines()
        self.log_file.write_text("")
        return list(map(json.loads, lines))
