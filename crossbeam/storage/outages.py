"""Distinguishes a storage outage, which a restart may outlast, from a permanent storage error.

The clients retry by themselves, so an outage that reaches this code has outlasted those retries.
Client libraries are slow to import, so their exceptions are recognized by package and class name.
"""

import contextlib
import errno
import os
import re
import socket
from collections.abc import Iterator

from crossbeam.errors import Stopped

# A network file system or a FUSE mount reports a lost server as EIO, ESTALE or ENOTCONN.
TRANSIENT_ERRNOS = frozenset(
    {
        errno.ECONNABORTED,
        errno.ECONNREFUSED,
        errno.ECONNRESET,
        errno.EHOSTDOWN,
        errno.EHOSTUNREACH,
        errno.EIO,
        errno.ENETDOWN,
        errno.ENETRESET,
        errno.ENETUNREACH,
        errno.ENOTCONN,
        errno.ESTALE,
        errno.ETIMEDOUT,
    }
)
# 501 (not implemented) and 507 (insufficient storage) are permanent.
TRANSIENT_HTTP_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
HTTP_STATUS_ATTRIBUTES = {"aiohttp": "status", "gcsfs": "code", "google": "code"}
# By top-level package, the base classes of errors in connecting or in transferring a response.
TRANSIENT_CLASSES = {
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "botocore": {"ConnectionError", "HTTPClientError", "IncompleteReadError"},
    "google": {"RetryError", "TransportError"},
    "httpx": {"NetworkError", "RemoteProtocolError", "TimeoutException"},
    "httpx2": {"NetworkError", "RemoteProtocolError", "TimeoutException"},
    "requests": {"ChunkedEncodingError", "ConnectionError", "Timeout"},
    "urllib3": {"ProtocolError", "TimeoutError"},
}
# These are permanent even when a connection error, such as a metadata server's, is their cause.
PERMANENT_CLASSES = {"botocore": {"NoCredentialsError"}, "google": {"DefaultCredentialsError"}}
# TensorStore raises a plain ValueError. ABORTED is its status once the retries are used up.
TENSORSTORE_TRANSIENT_STATUS = re.compile(r"(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED): ")
TENSORSTORE_ERRNO = re.compile(r"os_error_code='(\w+)'")


class StorageOutageError(Stopped):
    """Storage is unreachable for now. The same command continues once it is back."""

    def __init__(self, context: str, cause: BaseException) -> None:
        """Takes what failed as `context`, such as "can't reach gs://bucket/run"."""
        super().__init__(
            f"{context}: {summarize_error(cause)}; "
            "run the same command again once the storage is available"
        )


def summarize_error(error: BaseException) -> str:
    """Returns the first line of `error`, without TensorStore's long paths and source locations."""
    line = str(error).partition("\n")[0] or type(error).__name__
    return re.sub(r'"[^"]{40,}"| \[source locations.*', "...", line)[:400]


def _has_base_class(error: BaseException, names_by_package: dict[str, set[str]]) -> bool:
    """Returns whether `error` is an instance of one of these classes, without importing them."""
    return any(
        base.__name__ in names_by_package.get(base.__module__.partition(".")[0], ())
        for base in type(error).__mro__
    )


def _get_http_status(error: BaseException) -> int | None:
    """Returns the HTTP status in any client's exception, or None if it has none."""
    response = getattr(error, "response", None)
    if _has_base_class(error, {"botocore": {"ClientError"}}) and isinstance(response, dict):
        if response.get("Error", {}).get("Code") == "RequestTimeout":  # S3 sends it with 400.
            return 408
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    package = type(error).__module__.partition(".")[0]
    if package in HTTP_STATUS_ATTRIBUTES:
        status = getattr(error, HTTP_STATUS_ATTRIBUTES[package], None)
        if isinstance(status, int):
            return status
    return getattr(response, "status_code", None)  # requests and httpx


def _is_transient_tensorstore_error(error: BaseException) -> bool:
    if type(error) is not ValueError:
        return False
    if match := TENSORSTORE_ERRNO.search(str(error)):
        code = int(match[1]) if match[1].isdecimal() else getattr(errno, match[1], None)
        return code in TRANSIENT_ERRNOS
    return bool(TENSORSTORE_TRANSIENT_STATUS.match(str(error)))


def _is_transient(error: BaseException) -> bool:
    return (
        isinstance(error, StorageOutageError | TimeoutError | socket.gaierror)
        or (isinstance(error, OSError) and error.errno in TRANSIENT_ERRNOS)
        or _get_http_status(error) in TRANSIENT_HTTP_STATUSES
        or _has_base_class(error, TRANSIENT_CLASSES)
        or _is_transient_tensorstore_error(error)
    )


def _is_permanent(error: BaseException) -> bool:
    # Clients wrap a rejected certificate in their connection errors.
    return _has_base_class(error, PERMANENT_CLASSES) or "CERTIFICATE_VERIFY_FAILED" in str(error)


def find_outage(error: BaseException) -> BaseException | None:
    """Returns the exception among `error` and its causes that shows an outage, or None.

    A permission error, a missing bucket or object and a full disk are not outages.
    """
    visited: list[BaseException] = []
    current: BaseException | None = error
    while current is not None and current not in visited and not _is_permanent(current):
        if _is_transient(current):
            return current
        visited.append(current)
        current = current.__cause__
    return None


@contextlib.contextmanager
def detect_outage(path: str | os.PathLike[str] = "the storage") -> Iterator[None]:
    """Raises `StorageOutageError` in place of an exception that an outage caused."""
    try:
        yield
    except Stopped:
        raise
    except Exception as error:
        if cause := find_outage(error):
            raise StorageOutageError(f"can't reach {path}", cause) from error
        raise
