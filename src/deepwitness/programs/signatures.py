"""Telling the user's own suites from a stranger's, before code that one names is run."""

import hmac
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path


def signature(content: object) -> str | None:
    """None if there is nowhere to keep the key."""
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        if not (file := folder / "deepwitness" / "key").exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            draft = file.with_name(f"key.{os.getpid()}")
            draft.touch(0o600)
            draft.write_bytes(secrets.token_bytes(32))
            with suppress(FileExistsError):
                file.hardlink_to(draft)
            draft.unlink()
        return hmac.new(
            file.read_bytes(), json.dumps(content, sort_keys=True).encode(), "sha256"
        ).hexdigest()
    return None


def is_own(content: object, signed: object) -> bool:
    return signed is not None and signature(content) == signed
