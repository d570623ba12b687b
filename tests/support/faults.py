"""The HTTP side of the test servers: it listens on loopback, and spoils the requests that a test chooses.

A test's `choose(number, request)` gives each request's fault, or None:

- "drop" ends the connection at once, "lose" once the server has acted, and "cut" halfway through the reply.
- "silent" takes the request and never answers.
- A status and a text, and perhaps headers, are the answer. The server does not act.
- `Slow(rate)` moves the request and the reply steadily, at so many bytes a second.
- "unconditional" takes the conditions off.
- A function is called between the server's act and its reply.
"""

import contextlib
import http.server
import socket
import time
from typing import NamedTuple

PAGE = "<html><head><title>Sign in</title></head><body><p>Please sign in.</p></body></html>"
HTML = 200, PAGE, {"Content-Type": "text/html"}
TAGGED_HTML = 200, PAGE, HTML[2] | {"ETag": '"5f3a-53"', "Last-Modified": "Mon, 05 Jan 2026 10:00:00 GMT"}
"""A gateway that serves its page from a file gives it the headers of an object."""
_STEP = 16 << 10


def error(status, code, message=""):
    return status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"


BUSY = error(503, "SlowDown")


class Slow(NamedTuple):
    rate: float


class Handler(http.server.BaseHTTPRequestHandler):
    """`server.owner` has `choose`, `next_number()`, and `answer(request, is_unconditional)` for a sound request."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        """The owner keeps its own log."""

    def serve(self):
        owner = self.server.owner
        fault = owner.choose(owner.next_number(), self)
        self.rate = fault.rate if isinstance(fault, Slow) else None
        self.body = self.receive(length := int(self.headers.get("Content-Length", 0)))
        self.close_connection = fault in ("drop", "lose", "cut", "silent") or len(self.body) < length
        if fault == "silent":
            self.rfile.read(1)  # This returns when the client hangs up.
        if fault in ("drop", "silent") or len(self.body) < length:
            return
        if type(fault) is tuple:
            status, text, *headers = fault
            self.reply(status, dict(*headers), text.encode())
            return
        status, headers, data = owner.answer(self, fault == "unconditional")
        if callable(fault):
            fault()
        if fault != "lose":
            self.reply(status, headers, data, is_cut=fault == "cut")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def receive(self, length):
        if self.rate is None:
            return self.rfile.read(length)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * _STEP)  # Or the kernel would take it all.
        return b"".join(self.rfile.read(min(_STEP, length - start)) for start in self.paced(length))

    def paced(self, length):
        began = time.monotonic()
        for start in range(0, length, _STEP):
            time.sleep(max(0, began + start / self.rate - time.monotonic()))
            yield start

    def reply(self, status, headers, data, is_cut=False):
        self.send_response_only(status)
        length = len(data)
        for name, value in headers.items():
            if name.lower() == "content-length" and self.command == "HEAD":
                length = value
            elif name.lower() not in ("connection", "transfer-encoding", "content-length"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        data = b"" if self.command == "HEAD" else data[: len(data) // 2] if is_cut else data
        with contextlib.suppress(OSError):
            for piece in [data] if self.rate is None else (data[at : at + _STEP] for at in self.paced(len(data))):
                self.wfile.write(piece)


def listen(owner):
    listener = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    listener.owner, listener.handle_error = owner, lambda *args: None
    listener.socket.listen(128)
    return listener
