"""Keeps the store of a job on loopback from listening anywhere else.

The store asks for no password, and torch has it listen on every interface whatever MASTER_ADDR says.
"""

import contextlib
import ipaddress
import os
import socket
from datetime import timedelta

from torch.distributed import TCPStore


def _is_loopback(host: str) -> bool:
    """Decides without a DNS lookup: on Debian a host's own name resolves to loopback, though other hosts use it too."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _listen(host: str, port: int) -> socket.socket | None:
    with contextlib.suppress(OSError):
        for family, _, _, _, address in sorted(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)):
            with contextlib.suppress(OSError):
                return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    return None


def host_store(timeout: timedelta) -> TCPStore | None:
    """Starts the store's server if this process is to host it on loopback. torch's rendezvous then shares it."""
    host, port, world_size = (os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"))
    is_ours = int(os.environ["RANK"]) == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    is_one_host = (os.environ.get("LOCAL_WORLD_SIZE") or world_size) == world_size
    if not (is_ours and is_one_host and _is_loopback(host) and 0 < int(port) < 1 << 16):
        return None
    # If the port is taken, torch either shares this process's server on it or reports the error.
    if (listener := _listen(host, int(port))) is None:
        return None
    return TCPStore(
        host,
        int(port),
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
    )
