"""The key that signs actor traffic. The wire is pickle: whoever has the key can run code."""

import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from xinf import settings
from xinf.errors import XinfError


def cluster_key() -> str:
    return settings.cluster_key() or load_or_create_key(settings.home())


def load_or_create_key(home: Path) -> str:
    path = home / "cluster.key"
    try:
        if not path.exists():
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Written in full under mode 0600, then linked: servers that start together agree.
            with tempfile.NamedTemporaryFile("w", dir=home) as draft, suppress(FileExistsError):
                draft.write(secrets.token_hex(32))
                draft.flush()
                path.hardlink_to(draft.name)
        key = path.read_text(encoding="utf-8").strip()
    except OSError as error:
        raise XinfError(
            f"Cannot keep a key in {home}: {error.strerror}. Set XINF_HOME to a writable folder."
        ) from error
    if not key:  # xoscar would take that to mean no authentication
        raise XinfError(f"{path} is empty. Delete it, and a new key is made.")
    return key
