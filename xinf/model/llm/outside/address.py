"""Where a child listens, out of other users' reach."""

import fcntl
import os
import secrets
import shutil
import socket
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

HOST = "127.0.0.1"
_PREFIX = "xinf-engine-"
_MAX_TEMP_DIR_BYTES = 60  # a socket's whole path holds about a hundred


@dataclass(frozen=True, slots=True)
class Address:
    """An engine listens on `socket` or on `port` of the loopback, and asks for `key`."""

    port: int
    socket: Path
    key: str = field(repr=False)

    @property
    def folder(self) -> Path:
        """Only this user can open it, so it can hold a file with the key."""
        return self.socket.parent


def new_address() -> Address:
    return Address(free_port(), _private_folder() / "engine.sock", secrets.token_hex(32))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port: int = probe.getsockname()[1]
        return port


def _private_folder() -> Path:
    """A model's process ends by SIGKILL, so the next one removes the folders that nobody holds."""
    parent = Path(tempfile.gettempdir())
    if len(bytes(parent)) > _MAX_TEMP_DIR_BYTES:
        parent = Path("/tmp")
    for old in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            held = _hold(old)
            if os.fstat(held).st_uid == os.getuid():
                shutil.rmtree(old, ignore_errors=True)
            os.close(held)
    folder = Path(tempfile.mkdtemp(dir=parent))
    _hold(folder)  # for the life of this process, and before it has the name that is swept
    return folder.rename(parent / f"{_PREFIX}{secrets.token_hex(8)}")


def _hold(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
