"""Requests to one bucket through obstore, and for how long they are repeated."""

import os
import random
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import attrs

from fmesh._core.cleanup import with_cleanup
from fmesh._core.errors import CheckpointError
from fmesh._storage.interface import Denied
from fmesh._storage.object_failures import Cause, Failed, failure_of
from fmesh._storage.object_settings import client_variables, s3_settings, server_ports, users_options
from fmesh._storage.object_upload import LEAST_WATCHED, Sending, Silence

T = TypeVar("T")

_WITHOUT_BACKEND = timedelta(seconds=90)
_MOST_PATIENCE, _LONGEST_PAUSE, _LONGEST_SILENCE = 240.0, 2.0, 30.0
_GARBLED_PATIENCE = 3.0
"""A page with status 200 is retried only briefly, since it mostly means a wrong endpoint or a proxy's login."""
_FIRST_PAUSE, _FAILING_FAST = 0.05, 1.0
_MOST_RESTARTS = 5

_jitter = random.Random()  # The global generator's state belongs to the program.
_connections: dict[tuple[Any, ...], "BucketConnection"] = {}
_users: list[int] = []
"""The id of the process that has used obstore, if one has."""


@attrs.define
class BucketConnection:
    """The state that all calls of one process share. Its three obstore stores differ in timeouts and retries."""

    store: Any
    """The usual store. It makes one attempt, so that fmesh does the retrying and Ctrl-C can end it."""
    sender: Any
    """The store for a long put. It makes one attempt too, but has no timeout for silence."""
    uploader: Any
    """The store for a put in parts. It retries by itself, since only it still has the parts."""
    ports: frozenset[int]
    honours_conditions: bool | None = None
    has_warned_of_deletes: bool = False


def _connect(scheme: str, bucket: str, patience: float, silence: float) -> BucketConnection:
    try:
        from obstore.store import from_url
    except ImportError:
        raise CheckpointError(
            f"{scheme}:// needs obstore. Install fmesh with the extra `cloud`: fmesh[cloud]."
        ) from None
    settings = s3_settings() if scheme == "s3" else {}
    endpoint, users = settings.get("endpoint", ""), users_options(scheme, settings.pop("ca_bundle", None))
    ours: dict[str, Any] = {"timeout": timedelta(hours=1), "connect_timeout": timedelta(seconds=silence)}
    # For GCS, allowing HTTP is obstore's own default.
    ours["allow_http"] = scheme == "gs" or endpoint.startswith("http://")
    pauses = {"init_backoff": min(0.1, patience / 64), "max_backoff": min(_LONGEST_PAUSE, patience / 32)}
    retrying: dict[str, Any] = {"backoff": {name: timedelta(seconds=seconds) for name, seconds in pauses.items()}}
    # After obstore has given up on a part, it may take as long again over cancelling the upload.
    retrying["retry_timeout"] = timedelta(seconds=0.75 * patience)

    def store(retries: int, **options: timedelta) -> Any:
        client_options: Any = ours | options | users  # obstore's types cannot follow names from the environment.
        retry_config: Any = retrying | {"max_retries": retries}
        return from_url(f"{scheme}://{bucket}", client_options=client_options, retry_config=retry_config, **settings)

    ports = server_ports([endpoint, *(value for _, value in client_variables())])
    try:
        return BucketConnection(store(0, read_timeout=timedelta(seconds=silence)), store(0), store(10_000), ports)
    except Exception as error:
        kind = type(error).__name__
    raise CheckpointError(
        f"cannot make a client for {scheme}://{bucket} from the settings in the environment ({kind}). Check "
        f"{', '.join(sorted(users)) or 'the keys and the endpoint'}. A duration needs its unit, as in 10s, and "
        "AWS_CA_BUNDLE or REQUESTS_CA_BUNDLE must name a file of PEM certificates."
    )


def _try(action: Callable[[Any], T], store: Any) -> T | Failed:
    try:
        return action(store)
    except CheckpointError:
        raise
    except BaseException as error:
        # A panic in Rust is raised as this.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        return failure_of(error)


class BucketClient:
    """The client of a bucket for one call of fmesh. It connects when it is first used."""

    def __init__(self, scheme: str, bucket: str, timeout: timedelta | None) -> None:
        """Sets the limits so that it gives up in time for the other ranks, which wait `timeout`, to hear why."""
        self.scheme, self.bucket = scheme, bucket
        seconds = (timeout or _WITHOUT_BACKEND).total_seconds()
        self._patience, self._silence = min(_MOST_PATIENCE, 0.6 * seconds), min(_LONGEST_SILENCE, 0.2 * seconds)
        self._connection: BucketConnection | None = None
        self._gave_up: tuple[float, Failed] | None = None
        self._interruptions: dict[str, list[Cause]] = {}
        self.stray_probes: set[str] = set()
        """The keys of probes that a listing has shown, which a killed or failed call may have left."""

    @property
    def is_azure(self) -> bool:
        return self.scheme not in ("s3", "gs")

    @property
    def connection(self) -> BucketConnection:
        if _users and _users[0] != os.getpid():  # obstore's threads do not survive a fork, so it would hang.
            raise CheckpointError(
                "a forked child cannot use an object store once its parent has. Use it in the parent, or start the "
                "child with multiprocessing's 'spawn' or 'forkserver'."
            )
        if self._connection is None:
            key = self.scheme, self.bucket, self._patience, *client_variables()
            if key not in _connections:
                _connections[key] = _connect(self.scheme, self.bucket, self._patience, self._silence)
                _users[:] = [os.getpid()]
            self._connection = _connections[key]
        return self._connection

    def attempt(self, action: Callable[[Any], T], *, repeats: bool = True) -> T | Failed:
        """Runs `action`, retrying transient failures. Just after giving up it fails fast, so that cleanup is quick."""
        store, start, pause = self.connection.store, time.monotonic(), _FIRST_PAUSE
        if self._gave_up is not None and start < self._gave_up[0] + _FAILING_FAST:
            if self._gave_up[1].cause in (Cause.SILENT, Cause.UNREACHABLE):
                return self._gave_up[1]
            repeats = False  # The server answers, and may well take another request.
        found = _try(action, store)
        # A long transfer that broke at its end has used up no patience, except for the silence that may have ended it.
        start = max(start, time.monotonic() - self._patience / 2)
        while repeats and isinstance(found, Failed) and found.may_pass:
            if time.monotonic() + pause > start + self._patience_for(found):
                return self.ended_in(found)
            time.sleep(pause * _jitter.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE, self._patience / 8)
            found = _try(action, store)
        return found

    def _patience_for(self, failed: Failed) -> float:
        return min(self._patience, _GARBLED_PATIENCE) if failed.cause is Cause.GARBLED else self._patience

    def ended_in(self, failed: Failed) -> Failed:
        if failed.may_pass:
            self._gave_up = time.monotonic(), failed
        return failed

    def put(self, key: str, data: bytes, mode: object = "overwrite") -> dict[str, Any]:
        """Makes one attempt at a put. It is meant to be called inside an action of `attempt`."""
        connection = self.connection
        options = {"mode": mode, "use_multipart": False}
        if len(data) < LEAST_WATCHED:
            return dict(connection.store.put(key, data, **options))
        try:
            sending = Sending(lambda: connection.sender.put_async(key, data, **options))
        except RuntimeError:  # The process may have no more threads, or is exiting.
            return dict(connection.store.put(key, data, **options))
        return dict(with_cleanup(lambda: sending.wait(self.watch(len(data))), sending.cancel))

    def watch(self, under_way: int, *, in_parts: bool = False) -> Silence:
        """Returns the watch for one upload. It allows a silence of half the patience, so that two use it up.

        For an upload in parts it waits longer, since obstore retries a part and then the request that cancels them all.
        """
        return Silence(0.5 * self._patience, self.connection.ports, under_way, 1.6 * self._patience if in_parts else 0)

    def may_start_again(self, key: str, failed: Failed) -> bool:
        """Returns whether to send a file anew after its upload in parts has failed. obstore cannot resume one."""
        earlier = self._interruptions.setdefault(key, [])
        is_exhausted = failed.was_repeated and failed.cause not in (Cause.STALLED, Cause.GARBLED)
        is_silent_again = failed.cause is Cause.SILENT and Cause.SILENT in earlier
        earlier.append(failed.cause)
        return failed.may_pass and not (is_exhausted or is_silent_again or len(earlier) > _MOST_RESTARTS)

    def url_of(self, key: str) -> str:
        return f"{self.scheme}://{self.bucket}/{key}"

    def error(self, verb: str, place: str, failed: Failed) -> CheckpointError:
        tried = f" It was tried for up to {self._patience_for(failed):.3g} s." if failed.may_pass else ""
        return (Denied if failed.cause is Cause.DENIED else CheckpointError)(f"cannot {verb} {place}: {failed}.{tried}")
