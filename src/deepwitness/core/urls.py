"""The URLs of served models, and the part of them that may be stored and shown."""

from urllib.parse import urlsplit


def is_url(text: object) -> bool:
    """Return whether a model is given by an HTTP or HTTPS address."""
    return isinstance(text, str) and text.lower().startswith(("http://", "https://"))


def public_url(url: str) -> str:
    """Return the scheme, host and port of a URL. Any other part of it could hold a secret."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/..."
