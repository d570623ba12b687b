"""An S3 server on loopback, and a proxy before it that can misbehave.

The server is moto, or SeaweedFS if WEED names its program. obstore must never run in the process that forks the ranks.
"""

import contextlib
import http.client
import http.server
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

from harness import free_port

KEY, SECRET = "MADEUPKEYID", "made-up-secret"


def environment(port):
    """All that a client needs, so that it looks for nothing else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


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
    with tempfile.TemporaryDirectory() as folder:
        port, command = _command(folder)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=os.environ | environment(port), cwd=folder, **quiet) as process:
            try:
                client, deadline = outside_client(port), time.monotonic() + 90
                while True:
                    with contextlib.suppress(Exception):
                        client.create_bucket(Bucket=bucket)
                    with contextlib.suppress(Exception):
                        client.put_object(Bucket=bucket, Key="ready", Body=b"yes")
                        break
                    assert time.monotonic() < deadline and process.poll() is None, "the S3 server did not start"
                    time.sleep(0.2)
                yield port
            finally:
                process.kill()


class _Forwarding(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        """The proxy keeps its own."""

    def forward(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with proxy.count.get_lock():
            number, proxy.count.value = proxy.count.value, proxy.count.value + 1
        fault = proxy.choose(number, self)
        self.close_connection = fault in ("drop", "lose", "cut")
        if fault == "drop":
            return
        if isinstance(fault, tuple):
            self.answer(fault[0], [], fault[1].encode())
            return
        headers = self.without_conditions() if fault == "unconditional" else dict(self.headers)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.behind, timeout=60)) as connection:
            connection.request(self.command, self.path, body, headers)
            reply = connection.getresponse()
            data = reply.read()
        with proxy.log_file.open("a") as log:
            log.write(json.dumps([self.command, self.path, len(body), len(data)]) + "\n")
        if callable(fault):
            fault()
        if fault != "lose":
            self.answer(reply.status, reply.getheaders(), data, is_cut=fault == "cut")

    def without_conditions(self):
        """The headers, signed anew, since the signature covers the conditions."""
        dropped = ("if-", "authorization", "x-amz-date")
        headers = {name: value for name, value in self.headers.items() if not name.lower().startswith(dropped)}
        request = AWSRequest(self.command, f"http://{self.headers['Host']}{self.path}", headers)
        SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(request)
        return dict(request.headers)

    def answer(self, status, headers, data, is_cut=False):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding", "content-length"):
                self.send_header(name, value)
        given = next((value for name, value in headers if name.lower() == "content-length"), 0)
        self.send_header("Content-Length", str(given if self.command == "HEAD" else len(data)))
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(b"" if self.command == "HEAD" else data[: len(data) // 2] if is_cut else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class Proxy:
    """`choose(number, request)` gives each request's fault, or None.

    "drop" ends the connection at once, "lose" once the server has acted, and "cut" halfway through the reply. A status
    and a text are the answer. "unconditional" takes the conditions off. A function is called before the reply.
    """

    def __init__(self, behind, log_file, choose=lambda number, request: None):
        self.behind, self.log_file, self.choose = behind, Path(log_file), choose
        self.count = multiprocessing.get_context("fork").Value("l")

    def __enter__(self):
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Forwarding) as listener:
            listener.proxy, listener.handle_error, self.port = self, lambda *args: None, listener.server_port
            listener.socket.listen(128)
            self._process = multiprocessing.get_context("fork").Process(target=listener.serve_forever)
            self._process.start()
        self._before = os.environ["AWS_ENDPOINT_URL"]
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *error):
        os.environ["AWS_ENDPOINT_URL"] = self._before
        self._process.kill()
        self._process.join()

    def take_log(self):
        """The method, the path, and the bytes each way, of what has reached the server since the last call."""
        lines = self.log_file.read_text().splitlines()
        self.log_file.write_text("")
        return list(map(json.loads, lines))
