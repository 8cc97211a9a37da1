"""The URLs of served models, and the part of them that may be stored and shown."""

import re
from urllib.parse import urlsplit

from deepwitness.core.errors import InputError

_MODEL_URL = re.compile(r'https?://[^\s"]*?/v2/models/[\w.%~-]+(?:/versions/[\w.-]+)?', re.I)


def is_url(text: object) -> bool:
    """Return whether a model is given by an HTTP or HTTPS address."""
    return isinstance(text, str) and text.lower().startswith(("http://", "https://"))


def public_url(url: str) -> str:
    """Return the scheme, host and port of a URL. Any other part of it could hold a secret."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/..."


def without_model_paths(text: str) -> str:
    """Cut each served model's URL in a text to its public part. Older suites hold whole URLs."""
    return _MODEL_URL.sub(lambda match: public_url(match[0]), text)


def url_needed_error(suite: object, url: str, flag: str) -> InputError:
    """Return the error that asks the user for the URL of a suite's served model.

    The suite does not hold the whole URL, and a stranger's suite must not choose where the user's
    token is sent.
    """
    return InputError(
        f"{suite} was made with a served model at {public_url(url)}, which is contacted only if "
        f"you name it.\nPass its whole URL as {flag}."
    )
