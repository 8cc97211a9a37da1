"""HTTP to one host through urllib3, with no proxy and no redirect."""

from collections.abc import Callable
from typing import Any

from urllib3 import HTTPConnectionPool, Retry, connection_from_url
from urllib3.exceptions import (
    HTTPError,
    InvalidHeader,
    NewConnectionError,
    ProtocolError,
    TimeoutError,
)

from deepwitness.core.errors import first_line

BACKOFF_FACTOR = 0.25
LONGEST_PAUSE = 300
"""The most seconds to wait before a retry, whatever the server asks for."""
RETRIED_STATUSES = frozenset({408, 429, *range(500, 600)})


class _Retry(Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """Fall back on the usual pause if the header is malformed, rather than end the run."""
        try:
            return super().parse_retry_after(retry_after)
        except InvalidHeader:
            return 0


def connect(
    host_url: str, path: str, timeout: float, retries: int, before_each_try: Callable[[], None]
) -> HTTPConnectionPool:
    """Return a pool whose requests name only what follows `path`, such as `/infer`, or `/`.

    urllib3 writes a request's path into its log and its exceptions, and ours may hold a secret.
    So the path is added only when the request line is written.
    """
    policy = _Retry(
        total=retries,
        other=0,  # A bad certificate stays bad.
        redirect=False,
        allowed_methods=None,
        status_forcelist=RETRIED_STATUSES,
        backoff_factor=BACKOFF_FACTOR,
        retry_after_max=LONGEST_PAUSE,
        raise_on_status=False,
    )
    pool = connection_from_url(host_url, timeout=timeout, retries=policy)

    class Connection(pool.ConnectionCls):  # type: ignore[misc, name-defined]
        def putrequest(self, method: str, url: str, **options: Any) -> None:
            before_each_try()
            super().putrequest(method, path + url.rstrip("/"), **options)

    pool.ConnectionCls = Connection
    return pool


def describe_failure(error: HTTPError, timeout: float) -> str:
    """Complete the sentence "The server ..." for a request that got no whole reply."""
    cause = getattr(error, "reason", None) or error
    if isinstance(cause, NewConnectionError):  # It is a subclass of TimeoutError.
        return f"cannot be reached ({first_line(cause.__cause__ or cause)})"
    if isinstance(cause, TimeoutError):
        return f"did not answer within {timeout:g} s"
    if isinstance(cause, ProtocolError):
        return "sent a reply that is cut short, or is not HTTP"
    return f"cannot be reached ({first_line(cause)})"
