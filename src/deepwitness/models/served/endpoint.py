"""The address of a served model: the limits on its use, its token, and what its errors mean.

urllib3 makes the connections, the retries and the pauses between them. The URL's path may hold a
secret, so only `Endpoint.name` is ever shown, logged or stored.
"""

import hashlib
import html
import json
import math
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from urllib3 import HTTPConnectionPool, Retry, connection_from_url, exceptions

from deepwitness.core.errors import InputError, ServerError, first_line
from deepwitness.core.urls import is_url, public_url
from deepwitness.models.served.messages import JSON_LENGTH, Message

TOKEN = "DEEPWITNESS_TOKEN"
"""The environment variable that holds the bearer token."""
BACKOFF_FACTOR = 0.25
LONGEST_PAUSE = 300
"""The most seconds to wait before a retry, whatever the server asks for."""
_MODEL_PATH = re.compile(
    r"((?:/[!-~]*)?/v2/models/[\w.%~-]+(?:/versions/[\w.-]+)?)(?:/infer)?/?", re.ASCII
)


class RefusedError(ServerError):
    """The server has rejected a request as invalid or too large."""


@dataclass(frozen=True)
class Limits:
    """The limits that follow a URL, as in `#batch=8,rate=2`. That part of a URL is never sent."""

    batch: int = 64
    timeout: float = 30.0
    """Seconds for which the server may stay silent."""
    retries: int = 4
    rate: float = math.inf
    """Requests in a second."""
    max_queries: float = math.inf
    """Inputs that may be sent, including those of the set-up check and of retries."""
    insecure: int = 0
    """1 lets the token travel to another machine without encryption."""

    @classmethod
    def parse(cls, fragment: str) -> Self:
        values: dict[str, Any] = {}
        names = [field.name.replace("_", "-") for field in fields(cls)]
        for setting in filter(None, re.split("[,&]", fragment)):
            name, _, value = setting.partition("=")
            if name not in names:
                raise InputError(
                    "the part of the URL behind # holds something that is not a limit.\n"
                    f"Choose from {', '.join(map(repr, names))}, as in #batch=8,rate=2."
                )
            is_float = name in ("timeout", "rate")
            try:
                number = float(value) if is_float else int(value)
            except ValueError:
                number = -1
            if not (0 < number < 1e15 or (number == 0 and name in ("retries", "insecure"))):
                kind = "number" if is_float else "whole number"
                raise InputError(f"the URL's {name} must be a positive {kind}.")
            values[name.replace("-", "_")] = number
        return cls(**values)


class _LenientRetry(Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """Use the usual pause if the header is malformed, rather than end the run."""
        with suppress(exceptions.InvalidHeader):
            return super().parse_retry_after(retry_after)
        return 0


class Endpoint:
    """Sends requests to the one model that a URL names, with no proxy and no redirect."""

    def __init__(self, url: str) -> None:
        if "@" in url or "?" in url:
            raise InputError(
                "the URL holds a user, a password or a query, which deepwitness does not send.\n"
                f"Leave that out, and put a token into the environment variable {TOKEN}."
            )
        try:
            address = urlsplit(url)
            model_path = _MODEL_PATH.fullmatch(address.path)
            if not is_url(url) or model_path is None:
                raise ValueError
            self._path = model_path[1]
            self.limits = Limits.parse(address.fragment)
            self._pool = self._connect(f"{address.scheme}://{address.netloc}")
        except InputError:
            raise
        except ValueError:
            raise InputError(
                "the URL names no model of the Open Inference Protocol.\n"
                "Give it as http://HOST:PORT/v2/models/NAME."
            ) from None
        self.name = public_url(url)
        # The host is left out, since the same model may come back on another one.
        self.fingerprint = hashlib.sha256(self._path.encode()).hexdigest()
        self._queries_sent = self._queries_in_request = 0
        self._next_request_time = 0.0
        if not re.fullmatch("[ -~]*", _token()):
            raise InputError(f"{TOKEN} holds characters that HTTP cannot send.")
        is_local = address.hostname in ("localhost", "127.0.0.1", "::1")
        if _token() and not (address.scheme == "https" or is_local or self.limits.insecure):
            raise InputError(
                f"the token in {TOKEN} would travel to {self.name} unencrypted.\n"
                "Use https, or unset the token. On a network that you trust, add #insecure=1."
            )

    def __getstate__(self) -> None:
        raise InputError(
            "workers could not keep to a served model's limits.\n"
            "Leave out --workers and --scheduler."
        )

    def metadata(self) -> Any:
        """Return the server's description of the model."""
        return self._request("GET", "/", None, {}, queries=0).content

    def infer(self, request: Message, queries: int) -> Message:
        """Send an inference request that holds `queries` inputs, and return the reply."""
        body, headers = request.encode()
        return self._request("POST", "/infer", body, headers, queries)

    def _connect(self, host_url: str) -> HTTPConnectionPool:
        """Return a pool whose requests name only what follows the model's path, such as `/infer`.

        urllib3 writes a request's path into its log and its exceptions. So the model's path is
        added only when the request line is written, which happens once for each try.
        """
        retries = _LenientRetry(
            total=self.limits.retries,
            other=0,  # A bad certificate stays bad.
            redirect=False,
            allowed_methods=None,
            status_forcelist={408, 429, *range(500, 600)},
            backoff_factor=BACKOFF_FACTOR,
            retry_after_max=LONGEST_PAUSE,
            raise_on_status=False,
        )
        pool = connection_from_url(host_url, timeout=self.limits.timeout, retries=retries)
        path, keep_limits = self._path, self._keep_limits

        class Connection(pool.ConnectionCls):  # type: ignore[misc, name-defined]
            def putrequest(self, method: str, url: str, **options: Any) -> None:
                keep_limits()
                super().putrequest(method, path + url.rstrip("/"), **options)

        pool.ConnectionCls = Connection
        return pool

    def _keep_limits(self) -> None:
        """Count one try of a request against `max-queries`, and wait as `rate` requires."""
        sent, more = self._queries_sent, self._queries_in_request
        if sent + more > self.limits.max_queries:
            raise ServerError(
                f"{self.name} has had {sent:,} queries, and {more:,} more would exceed "
                f"max-queries={self.limits.max_queries}."
            )
        self._queries_sent += more
        time.sleep(max(self._next_request_time - time.monotonic(), 0))
        self._next_request_time = time.monotonic() + 1 / self.limits.rate

    def _request(
        self, method: str, suffix: str, body: bytes | None, headers: dict[str, str], queries: int
    ) -> Message:
        if _token():
            headers = headers | {"Authorization": f"Bearer {_token()}"}
        self._queries_in_request = queries
        try:
            reply = self._pool.urlopen(method, suffix, body, headers, redirect=False)
        except exceptions.HTTPError as error:
            raise self._no_reply_error(getattr(error, "reason", None) or error) from None
        if reply.status != 200:
            raise self._status_error(reply.status, reply.data)
        try:
            return Message.decode(reply.data, reply.headers.get(JSON_LENGTH))
        except (ValueError, RecursionError):
            raise ServerError(f"{self.name} sent a reply that is not JSON.") from None

    def _no_reply_error(self, cause: BaseException) -> ServerError:
        if isinstance(cause, exceptions.NewConnectionError):  # It is a subclass of TimeoutError.
            cause = cause.__cause__ or cause
        elif isinstance(cause, exceptions.TimeoutError):
            return ServerError(f"{self.name} did not answer within {self.limits.timeout:g} s.")
        elif isinstance(cause, exceptions.ProtocolError):
            return ServerError(f"{self.name} sent a reply that is cut short, or is not HTTP.")
        return ServerError(f"{self.name} cannot be reached ({first_line(cause)}).")

    def _status_error(self, status: int, body: bytes) -> ServerError:
        finding = f"{self.name} answers with status {status}"
        if 300 <= status < 400:  # The body would quote the new address, with its own secrets.
            return ServerError(f"{finding}.\nNo redirect is followed: give the final URL.")
        if reason := self._redacted_reason(body):
            finding += f" ({reason})"
        if status in (400, 413, 415, 422):
            return RefusedError(f"{finding}.")
        if status in (401, 403):
            return ServerError(f"{finding}.\nPut a valid token into {TOKEN}.")
        if status == 404:
            return ServerError(f"{finding}.\nCheck the name of the model, and the rest of the URL.")
        return ServerError(f"{finding}.")

    def _redacted_reason(self, body: bytes) -> str:
        """Return the server's explanation of an error, without any echo of the token or path."""
        text = body.decode(errors="replace")
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            text = str(json.loads(text)["error"])
        text = html.unescape(unquote(text)).replace("\\/", "/")
        secret_path = re.sub(r"/v2/models/|/versions/\d+$", "/", unquote(self._path))
        secrets = {unquote(_token()), json.dumps(_token())[1:-1], *re.split("[/=;]", secret_path)}
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            # A model may be named "m", which is no reason to hide that letter in every word.
            pattern = re.escape(secret) if len(secret) > 3 else rf"\b{re.escape(secret)}\b"
            text = re.sub(pattern, "***", text)
        return "".join(filter(str.isprintable, " ".join(text.split())[:200]))


def _token() -> str:
    return os.environ.get(TOKEN, "").strip()
