"""Requests to one bucket through obstore: how long they are retried, and what their failures mean.

No text of obstore's gets out. It is long, and a server may repeat the access key in it.
"""

import importlib
import os
import random
import re
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import attrs

from fmesh._core.errors import CheckpointError
from fmesh._storage.object_credentials import s3_settings

T = TypeVar("T")

_WITHOUT_BACKEND = timedelta(seconds=90)
_MOST_PATIENCE, _LONGEST_PAUSE, _LONGEST_SILENCE = 240.0, 2.0, 30.0
_FAILING_FAST = 1.0
_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_")
_STATUS, _CODE = re.compile(r"status code: ([0-9]{3})"), re.compile(r"<Code>([A-Za-z0-9.]{1,60})</Code>")

_jitter = random.Random()  # The global one is the program's state.
_connections: dict[tuple[Any, ...], "Connection"] = {}
_users: list[int] = []
"""The process that has used obstore, if one has."""


class Failed(NamedTuple):
    """What went wrong with one attempt."""

    status: int | None
    """HTTP's, or None if no whole answer came."""
    code: str = ""

    @property
    def may_pass(self) -> bool:
        is_busy = self.status in (None, 408, 429) or self.code in ("RequestTimeout", "ConditionalRequestConflict")
        return is_busy or (self.status is not None and self.status >= 500 and self.status != 501)

    def __str__(self) -> str:
        answer = f"{self.status} {self.code}".strip()
        if self.status is None:
            return "the server cannot be reached, or does not answer"
        if self.code == "InvalidPathError":
            return "it holds a key with an empty part, as in 'a//b', which the client cannot list. Remove that key"
        if self.code == "PanicException":
            return "the client cannot make a request from the endpoint and the keys in the environment. Check them"
        if self.status == 404 and self.code in ("", "NoSuchBucket"):
            return "the bucket does not exist, or the endpoint is wrong"
        if self.status in (401, 403):
            return f"access is denied ({answer}). Check the credentials, and their rights to the bucket"
        if self.status < 400 or self.code == "AuthorizationHeaderMalformed":
            return "the bucket is in another region. Set AWS_REGION to its own"
        return f"the server answers {answer}"


class Contended(Exception):
    """A conditional write that is worth repeating."""


def failure_of(error: BaseException) -> Failed:
    text, kind = str(error), type(error).__name__
    known = {"FileNotFoundError": 404, "PermissionDeniedError": 403, "UnauthenticatedError": 401}
    known |= {"PreconditionError": 412, "AlreadyExistsError": 412, "NotSupportedError": 501, "NotImplementedError": 501}
    status, code = _STATUS.search(text), _CODE.search(text)
    if isinstance(error, Contended):
        return Failed(409, "ConditionalRequestConflict")
    if kind not in known and not status and (kind != "GenericError" or "redirect" in text.lower()):
        return Failed(301) if kind == "GenericError" else Failed(400, kind)
    return Failed(known.get(kind) or (int(status[1]) if status else None), code[1] if code else "")


@attrs.define
class Connection:
    """What the calls of one process share."""

    store: Any
    """It makes one attempt, so that the retries are ours and Ctrl-C ends them."""
    uploader: Any
    """It retries by itself, since only it still has the parts."""
    honours_conditions: bool | None = None


def _connect(scheme: str, bucket: str, patience: float, silence: float) -> Connection:
    try:
        stores = importlib.import_module("obstore.store")
    except ImportError:
        raise CheckpointError(
            f"{scheme}:// needs obstore. Install fmesh with the extra `cloud`: fmesh[cloud]."
        ) from None
    settings = s3_settings() if scheme == "s3" else {}
    backoff = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=_LONGEST_PAUSE)}
    options: dict[str, Any] = {"timeout": timedelta(hours=1), "connect_timeout": timedelta(seconds=silence)}
    options |= {"allow_http": True} if settings.get("endpoint", "").startswith("http://") else {}

    def store(retries: int, seconds: float) -> Any:
        return stores.from_url(
            f"{scheme}://{bucket}",
            client_options=options | {"read_timeout": timedelta(seconds=seconds)},
            retry_config={"max_retries": retries, "backoff": backoff, "retry_timeout": timedelta(seconds=patience)},
            **settings,
        )

    try:
        return Connection(store(0, silence), store(10_000, patience / 2))  # A large part takes long to send.
    except Exception as error:
        kind = type(error).__name__
    raise CheckpointError(
        f"cannot make a client for {scheme}://{bucket} from the settings in the environment ({kind})."
    )


class Client:
    """For one call of fmesh. It connects when it is first used."""

    def __init__(self, scheme: str, bucket: str, timeout: timedelta | None) -> None:
        """It gives up in time for the other ranks, which wait for `timeout`, to hear why."""
        self.scheme, self.bucket = scheme, bucket
        seconds = (timeout or _WITHOUT_BACKEND).total_seconds()
        self._patience, self._silence = min(_MOST_PATIENCE, 0.6 * seconds), min(_LONGEST_SILENCE, 0.2 * seconds)
        self._connection: Connection | None = None
        self._gave_up: tuple[float, Failed] | None = None

    @property
    def connection(self) -> Connection:
        if _users and _users[0] != os.getpid():  # Its threads did not survive the fork, so it would hang.
            raise CheckpointError(
                "a forked child cannot use an object store once its parent has. Use it in the parent, or start the "
                "child with multiprocessing's 'spawn' or 'forkserver'."
            )
        if self._connection is None:
            variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
            key = self.scheme, self.bucket, self._patience, *variables
            if key not in _connections:
                _connections[key] = _connect(self.scheme, self.bucket, self._patience, self._silence)
                _users[:] = [os.getpid()]
            self._connection = _connections[key]
        return self._connection

    def attempt(self, action: Callable[[Any], T]) -> T | Failed:
        """Retries while the trouble may pass. After giving up it fails at once for a moment, to clean up quickly."""
        store, start, pause = self.connection.store, time.monotonic(), 0.05
        if self._gave_up is not None and start < self._gave_up[0] + _FAILING_FAST:
            return self._gave_up[1]
        while True:
            try:
                return action(store)
            except CheckpointError:
                raise
            except BaseException as error:
                if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # Rust's.
                    raise
                failed = failure_of(error)
            if not failed.may_pass or time.monotonic() + pause > start + self._patience:
                return self.ended_in(failed)
            time.sleep(pause * _jitter.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE, self._patience / 8)

    def ended_in(self, failed: Failed) -> Failed:
        if failed.may_pass:
            self._gave_up = time.monotonic(), failed
        return failed

    def error(self, verb: str, place: str, failed: Failed) -> CheckpointError:
        tried = f", after trying for up to {self._patience:.3g} s" if failed.may_pass else ""
        return CheckpointError(f"cannot {verb} {place}: {failed}{tried}.")
