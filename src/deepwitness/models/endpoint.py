"""Refusing to contact a served model that only a suite names, and not the user."""

from deepwitness.core.errors import InputError
from deepwitness.core.urls import is_url, public_url

__all__ = ["is_url", "only_if_given"]


def only_if_given(suite: object, url: str, flag: str) -> InputError:
    """Return the error that asks the user for the URL of a suite's served model.

    The suite does not hold the whole URL, and a stranger's suite must not choose where the user's
    token is sent.
    """
    return InputError(
        f"{suite} was made with a served model at {public_url(url)}, which is contacted only if "
        f"you name it.\nPass its whole URL as {flag}."
    )
