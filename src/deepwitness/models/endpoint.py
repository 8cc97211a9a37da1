"""The address of a served model: the limits on its use, its token, and what its errors mean.

The URL's path may hold a secret, so only `Endpoint.name` is ever shown or stored.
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

from deepwitness.core.errors import InputError, ServerError
from deepwitness.core.urls import is_url, public_url
from deepwitness.models.tensor_messages import JSON_LENGTH, Message

__all__ = ["TOKEN", "Endpoint", "RefusedError", "is_url", "only_if_given"]

TOKEN = "DEEPWITNESS_TOKEN"
_MODEL = re.compile(r"((?:/[!-~]*)?/v2/models/[\w.%~-]+(?:/versions/[\w.-]+)?)(?:/infer)?/?", re.A)


def only_if_given(suite: object, url: str, flag: str) -> InputError:
    """Return the error for a suite of a served model. It does not hold the model's whole URL, and
    a stranger's suite must not choose where the token is sent."""
    return InputError(
        f"{suite} was made with a served model at {public_url(url)}, which is contacted only if "
        f"you name it.\nPass its whole URL as {flag}."
    )


class RefusedError(ServerError):
    """The server finds fault with the request."""


@dataclass(frozen=True)
class Limits:
    """They follow the URL, as in `#batch=8,rate=2`. That part of a URL is never sent."""

    batch: int = 64
    timeout: float = 30.0
    """Seconds for which the server may stay silent."""
    retries: int = 4
    rate: float = math.inf
    """Requests in a second."""
    max_queries: float = math.inf
    """Inputs that may be sent, the set-up's and repeated ones included."""
    insecure: int = 0
    """1 lets the token travel to another machine without encryption."""

    @classmethod
    def read(cls, text: str) -> Self:
        values: dict[str, Any] = {}
        known = [own.name.replace("_", "-") for own in fields(cls)]
        for key, _, value in (own.partition("=") for own in re.split("[,&]", text) if own):
            if key not in known:
                raise InputError(
                    "the part of the URL behind # holds something that is not a limit.\n"
                    f"Choose from {', '.join(map(repr, known))}, as in #batch=8,rate=2."
                )
            try:
                number = float(value) if key in ("timeout", "rate") else int(value)
            except ValueError:
                number = -1
            if not (0 < number < 1e15 or (key, number) == ("retries", 0)):
                kind = "number" if key in ("timeout", "rate") else "whole number"
                raise InputError(f"the URL's {key} must be a positive {kind}.")
            values[key.replace("-", "_")] = number
        return cls(**values)


class Endpoint:
    """Sends requests to the one model that a URL names."""

    def __init__(self, url: str) -> None:
        # Only runs on a served model pay for the import of urllib3.
        from deepwitness.models.connection import connect

        if "@" in url or "?" in url:
            raise InputError(
                "the URL holds a user, a password or a query, which deepwitness does not send.\n"
                f"Leave that out, and put a token into the environment variable {TOKEN}."
            )
        try:
            parts = urlsplit(url)
            if not is_url(url) or (model := _MODEL.fullmatch(parts.path)) is None:
                raise ValueError
            self._path, self.limits = model[1], Limits.read(parts.fragment)
            host_url, limits = f"{parts.scheme}://{parts.netloc}", self.limits
            self._pool = connect(host_url, self._path, limits.timeout, limits.retries, self._admit)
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
        self._queries_sent, self._queries_in_request, self._earliest = 0, 0, 0.0
        if not re.fullmatch("[ -~]*", _token()):
            raise InputError(f"{TOKEN} holds characters that HTTP cannot send.")
        local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        if _token() and not (parts.scheme == "https" or local or self.limits.insecure):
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
        """Send an inference request that holds so many inputs, and return the reply."""
        return self._request("POST", "/infer", *request.encode(), queries)

    def _request(
        self, method: str, suffix: str, body: bytes | None, headers: dict[str, str], queries: int
    ) -> Message:
        from urllib3.exceptions import HTTPError

        from deepwitness.models.connection import describe_failure

        if _token():
            headers = headers | {"Authorization": f"Bearer {_token()}"}
        self._queries_in_request = queries
        try:
            reply = self._pool.urlopen(method, suffix, body, headers, redirect=False)
        except HTTPError as error:
            failure = describe_failure(error, self.limits.timeout)
            raise ServerError(f"{self.name} {failure}.") from None
        if reply.status != 200:
            raise self._error(reply.status, reply.data)
        try:
            return Message.decode(reply.data, reply.headers.get(JSON_LENGTH))
        except (ValueError, RecursionError):
            raise ServerError(f"{self.name} sent a reply that is not JSON.") from None

    def _admit(self) -> None:
        """Count one try of a request against `max-queries`, and wait as `rate` requires."""
        sent, more = self._queries_sent, self._queries_in_request
        if sent + more > self.limits.max_queries:
            raise ServerError(
                f"{self.name} has had {sent:,} queries, and {more:,} more would exceed "
                f"max-queries={self.limits.max_queries}."
            )
        self._queries_sent += more
        time.sleep(max(self._earliest - time.monotonic(), 0))
        self._earliest = time.monotonic() + 1 / self.limits.rate

    def _error(self, status: int, body: bytes) -> ServerError:
        if 300 <= status < 400:  # The body would quote the new address, with its own secrets.
            return ServerError(
                f"{self.name} answers with status {status}.\n"
                "No redirect is followed: give the final URL."
            )
        reason = self._reason(body)
        finding = f"{self.name} answers with status {status}{f' ({reason})' if reason else ''}."
        if status in (400, 413, 415, 422):
            return RefusedError(finding)
        if status in (401, 403):
            return ServerError(f"{finding}\nPut a valid token into {TOKEN}.")
        if status == 404:
            return ServerError(f"{finding}\nCheck the name of the model, and the rest of the URL.")
        return ServerError(finding)

    def _reason(self, body: bytes) -> str:
        """Return the server's explanation, without any echo of the token or the path."""
        text = body.decode(errors="replace")
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            text = str(json.loads(text)["error"])
        text = html.unescape(unquote(text)).replace("\\/", "/")
        own_parts = re.sub(r"/v2/models/|/versions/\d+$", "/", unquote(self._path))
        secrets = {unquote(_token()), json.dumps(_token())[1:-1], *re.split("[/=;]", own_parts)}
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            # A model may be named "m", which is no reason to hide that letter in every word.
            pattern = re.escape(secret) if len(secret) > 3 else rf"\b{re.escape(secret)}\b"
            text = re.sub(pattern, "***", text)
        return "".join(filter(str.isprintable, " ".join(text.split())[:200]))


def _token() -> str:
    return os.environ.get(TOKEN, "").strip()
