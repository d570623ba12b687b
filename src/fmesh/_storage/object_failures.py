"""What an error of obstore's means, and whether trying again can help.

obstore has few kinds of error, so the cause is read from the dump of Rust values that ends each message. No text of
obstore's gets out: a server may repeat the access key in it, and a URL may hold a token.
"""

import enum
import re

import attrs

_DUMP = "\n\nDebug source:\n"
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_STATUS, _RETRIES = re.compile(r"\bstatus: ([0-9]{3})"), re.compile(r"\bretries: [1-9]")
_BODY = re.compile(rf"^ *body: (?:Some\(\s*)?({_STRING.pattern})", re.MULTILINE)
_CODE, _KEYS_CODE = re.compile(r"<Code>([A-Za-z0-9.]{1,60})</Code>"), re.compile(r'^ *code: "(\w{1,60})"', re.MULTILINE)
_AZURE_EXPIRY = re.compile(r"expired|expiry|specified time frame")


class Cause(enum.Enum):
    """Why a request failed. Each value is the wording for an error message."""

    UNREACHABLE = "the server cannot be reached, or drops the connection"
    SILENT = "the server does not answer"
    GARBLED = "the answer is not an object store's, and may be a gateway's page. Check the endpoint and the proxy"
    THROTTLED = "the server throttles the requests"
    SERVER_ERROR = "the server fails"
    STALLED = "the server stopped waiting for the upload"
    CONTENDED = "another write to it is under way"

    MISSING = "it is not there"
    CONDITION = "it has changed"
    NO_BUCKET = "the bucket does not exist, or the endpoint is wrong"
    DENIED = "access is denied. Check the credentials, and their rights to the bucket"
    WRONG_KEYS = "access is denied, since the server does not accept the credentials. Check them"
    EXPIRED = "the credentials have expired. Renew them"
    NO_CREDENTIALS = "the credentials could not be fetched or renewed. Sign in again"
    CLOCK = "this host's clock is too far from the server's. Set it"
    REGION = "the bucket is in another region. Set AWS_REGION to its own"
    UNTRUSTED = "the server's certificate is not trusted. Name its authority's file in AWS_CA_BUNDLE or SSL_CERT_FILE"
    NO_TLS = "the server does not speak TLS. Check whether the endpoint should start with http://"
    PLAIN_HTTP = (
        "the endpoint starts with http://, which is not allowed. Set AWS_ALLOW_HTTP or AZURE_ALLOW_HTTP to true"
    )
    BAD_SETTINGS = "the client cannot make a request from the endpoint and the keys in the environment. Check them"
    BAD_KEY = "it holds a key with an empty part, as in 'a//b', which the client cannot list. Remove that key"
    PROXY = "the proxy wants credentials. Put them in its URL"
    REFUSED = "the server refuses the request"


_MAY_PASS = {
    Cause.UNREACHABLE,
    Cause.SILENT,
    Cause.GARBLED,
    Cause.THROTTLED,
    Cause.SERVER_ERROR,
    Cause.STALLED,
    Cause.CONTENDED,
}
_BY_CODE = {
    code: cause
    for cause, codes in {
        Cause.THROTTLED: "SlowDown ServerBusy TooManyRequests RequestLimitExceeded",
        Cause.SERVER_ERROR: "InternalError ServiceUnavailable",
        Cause.STALLED: "RequestTimeout",
        Cause.CONTENDED: "ConditionalRequestConflict OperationAborted",
        Cause.MISSING: "NoSuchKey",
        Cause.NO_BUCKET: "NoSuchBucket ContainerNotFound",
        Cause.DENIED: "AccessDenied",
        Cause.WRONG_KEYS: "InvalidAccessKeyId SignatureDoesNotMatch InvalidToken AuthenticationFailed",
        Cause.EXPIRED: "ExpiredToken TokenRefreshRequired",
        Cause.CLOCK: "RequestTimeTooSkewed",
        Cause.REGION: "AuthorizationHeaderMalformed IllegalLocationConstraintException PermanentRedirect",
    }.items()
    for code in codes.split()
}
_BY_STATUS = {
    304: Cause.CONDITION,
    401: Cause.WRONG_KEYS,
    403: Cause.DENIED,
    404: Cause.MISSING,
    407: Cause.PROXY,
    408: Cause.STALLED,
    409: Cause.CONDITION,
    412: Cause.CONDITION,
    429: Cause.THROTTLED,
    501: Cause.REFUSED,
}
_BY_WORD = {
    "InvalidCertificate": Cause.UNTRUSTED,
    "InvalidContentType,": Cause.NO_TLS,
    "BadScheme": Cause.PLAIN_HTTP,
    "kind: Builder": Cause.BAD_SETTINGS,
    "BareRedirect": Cause.REGION,
    "kind: Timeout": Cause.SILENT,
    "HttpError": Cause.UNREACHABLE,
    "InvalidRangeRequest": Cause.REFUSED,
}
"""The causes of a failure without an HTTP status. The first of these words that occurs in the dump decides."""
_BY_KIND = {
    "GenericError": Cause.GARBLED,  # An answer came, with status 200, and could not be parsed.
    "FileNotFoundError": Cause.MISSING,
    "UnauthenticatedError": Cause.NO_CREDENTIALS,
    "InvalidPathError": Cause.BAD_KEY,
    "PanicException": Cause.BAD_SETTINGS,
}


@attrs.frozen
class Failed:
    """What went wrong with one attempt."""

    cause: Cause
    status: int | None = None
    code: str = ""
    """The service's name for the error."""
    was_repeated: bool = False
    """Whether obstore itself has tried again."""

    @property
    def may_pass(self) -> bool:
        return self.cause in _MAY_PASS

    def __str__(self) -> str:
        what, _, advice = self.cause.value.partition(". ")
        answer = f"{self.status or ''} {self.code}".strip()
        return what + (f" ({answer})" if answer else "") + (f". {advice}" if advice else "")


class AttemptError(Exception):
    """Ends an attempt for a reason that obstore did not see."""

    def __init__(self, failed: Failed) -> None:
        self.failed = failed


def failure_of(error: BaseException) -> Failed:
    if isinstance(error, AttemptError):
        return error.failed
    kind, dump = type(error).__name__, str(error).partition(_DUMP)[2]
    words = _STRING.sub("", dump)  # Paths and answers are strings there, and may have any word in them.
    if status := _STATUS.search(words):
        body = found[1] if (found := _BODY.search(dump)) else ""
        failed = _answered(int(status[1]), code[1] if (code := _CODE.search(body)) else "", body)
        if "TokenRequest" in words and not failed.may_pass:
            failed = Failed(Cause.NO_CREDENTIALS, failed.status)
    elif code := _KEYS_CODE.search(dump):  # A delete has an error for each key: a status on Azure, and on S3 a code.
        failed = _answered(int(code[1]), "") if code[1].isdecimal() else _answered(None, code[1])
    elif cause := next((cause for word, cause in _BY_WORD.items() if word in words), _BY_KIND.get(kind)):
        failed = Failed(cause)
    else:
        failed = Failed(Cause.REFUSED, code=kind)
    return attrs.evolve(failed, was_repeated=bool(_RETRIES.search(words)))


def _answered(status: int | None, code: str, body: str = "") -> Failed:
    if code in ("AuthenticationFailed", "InvalidAuthenticationInfo") and _AZURE_EXPIRY.search(body):
        return Failed(Cause.EXPIRED, status, code)
    if code in _BY_CODE or status is None:
        return Failed(_BY_CODE.get(code, Cause.REFUSED), status, code)
    by_class = {3: Cause.REGION, 4: Cause.REFUSED}.get(status // 100, Cause.SERVER_ERROR)
    return Failed(_BY_STATUS.get(status, by_class), status, code)
