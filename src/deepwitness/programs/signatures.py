"""Signatures that tell the user's own suites from a stranger's.

Replaying a suite about Python code runs the code that it names. So each suite is signed with a
secret key, which is made on first use and kept in the user's state folder.
"""

import hmac
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path


def signature(content: object) -> str | None:
    """Return the HMAC of the content as JSON, or None if there is nowhere to keep the key."""
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        if not (file := folder / "deepwitness" / "key").exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            draft = file.with_name(f"key.{os.getpid()}")
            draft.touch(0o600)
            draft.write_bytes(secrets.token_bytes(32))
            with suppress(FileExistsError):  # Another process has made the key first.
                file.hardlink_to(draft)
            draft.unlink()
        message = json.dumps(content, sort_keys=True).encode()
        return hmac.new(file.read_bytes(), message, "sha256").hexdigest()
    return None
