"""fmesh's own connections to the job's store.

A client serves one call at a time, and NCCL's heartbeat monitor shares the job's, so fmesh never waits on that one.
"""

import socket
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from torch.distributed import PrefixStore, Store, TCPStore

from fmesh._core.threads import Helper, Task, Unanswered
from fmesh._job.peers import StoreLost

T = TypeVar("T")

FROZEN = "it does not answer, so the process that hosts it is likely frozen"
SLACK = 2.0
"""How many seconds after its own timeout a store may answer before it counts as frozen."""


def _innermost(store: Store) -> Store:
    return _innermost(store.underlying_store) if isinstance(store, PrefixStore) else store


class Client:
    """A client of the store. Only its connection's thread may use it."""

    def __init__(self, store: Store, *, is_own: bool) -> None:
        self.store: Any = store
        self._is_own = is_own

    def get(self, key: str, seconds: float) -> str | None:
        """Returns the key's value once it is set, or None after `seconds`."""
        timeout = timedelta(seconds=max(seconds, 0.002))
        try:
            if self._is_own:
                self.store.set_timeout(timeout)  # This is local, and spares a request.
            else:
                self.store.wait([key], timeout)
            return str(self.store.get(key).decode())
        except RuntimeError:
            # Each kind of store has its own error for a timeout. If the store is gone, this raises again.
            return str(self.store.get(key).decode()) if self.store.check([key]) else None


def _check_host_listens(store: TCPStore) -> None:
    """The store has answered before, so a refusal means that its host has ended. torch would go on trying."""
    try:
        socket.create_connection((store.host, store.port)).close()
    except ConnectionRefusedError:
        raise RuntimeError(f"nothing listens at {store.host}:{store.port} any more") from None
    except OSError:
        pass  # Any other failure may be brief, so it is left to torch's retries.


def connect(store: Any) -> Client:
    """Clones the store. An in-process store is its own clone, and one written in Python may not support cloning."""
    socket.socket().close()  # This fails at once if descriptors have run out. torch would retry until its timeout.
    if isinstance(innermost := _innermost(store), TCPStore):
        _check_host_listens(innermost)
    try:
        clone = store.clone()
    except RuntimeError:
        if type(innermost).__module__.startswith("torch"):
            raise
        clone = store
    return Client(clone, is_own=_innermost(clone) is not innermost)


class _Connection:
    def __init__(self) -> None:
        self.helper = Helper("fmesh-store")
        self.client: Client | None = None
        weakref.finalize(self, self.helper.stop).atexit = False  # A Backend may be dropped without `close`.

    def close(self) -> None:
        self.helper.start(self._drop_client)
        self.helper.stop()

    def _drop_client(self) -> None:
        self.client = None


class Connections:
    """A pool of connections, made on demand. A second one is made only when two calls are waiting at once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._idle: list[_Connection] = []
        self._all: list[_Connection] = []

    def run(self, action: Callable[[Client], T], deadline: float, check: Callable[[], None] = lambda: None) -> T:
        """Runs `action` on a connection's thread and returns its result. `action` must stop waiting at the deadline."""
        try:
            return self._start(action, may_connect=True).result(deadline + SLACK, check)
        except Unanswered:
            raise StoreLost(FROZEN, is_timeout=True) from None
        except (RuntimeError, OSError) as error:
            cause = str(error).partition("\n")[0][:300]
            raise StoreLost(f"the process that hosts it has likely ended: {cause}") from error

    def post(self, action: Callable[[Client], None]) -> None:
        """Starts an action that never waits for a key, and does not look at how it ends.

        Without a free connection it uses the job's client, so that it works in a process that is out of descriptors.
        """
        self._start(action, may_connect=False)

    def _start(self, action: Callable[[Client], T], *, may_connect: bool) -> Task[T]:
        try:
            connection = self._idle.pop()
        except IndexError:
            self._all.append(connection := _Connection())

        def serve() -> T:
            try:
                if may_connect and connection.client is None:
                    connection.client = connect(self._store)
                return action(connection.client or Client(self._store, is_own=False))
            except BaseException:
                connection.client = None
                raise
            finally:
                self._idle.append(connection)

        return connection.helper.start(serve)

    def close(self) -> None:
        """Closes all connections, after giving posted actions a moment to finish."""
        connections, deadline = list(self._all), time.monotonic() + SLACK
        self._all.clear()
        for connection in connections:
            connection.close()
        for connection in connections:
            connection.helper.join(deadline)
        self._idle.clear()
