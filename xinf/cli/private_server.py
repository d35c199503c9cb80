"""A server that belongs to one command, with a throwaway home.

The command holds a pipe to the server's stdin, and the server stops when that pipe closes. The
system closes it however the command ends, so not even `kill -9` leaves a server behind.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from xinf import settings
from xinf.cli import launching, terminal
from xinf.client import RESTfulClient
from xinf.errors import UnavailableError, XinfError

HOST = "127.0.0.1"
STOP_TIMEOUT_S = 30


def free_port(wanted: int | None = None) -> int:
    """`wanted` if nothing listens there, or without it any free port."""
    try:
        with socket.create_server((HOST, wanted or 0)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise XinfError(f"Cannot listen on port {wanted}: {reason}. Choose another.") from error


class PrivateServer:
    """Runs for the length of a `with` block."""

    def __init__(self, port: int | None) -> None:
        self._port = free_port(port)
        self.client = RESTfulClient(f"http://{HOST}:{self._port}")

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._log = cleanup.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(self._port)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C in a conversation stops the reply, not the server
            )
            cleanup.callback(self._stop)
            cleanup.enter_context(self.client)
            while not launching.is_up(self.client):
                if self._process.poll() is not None:
                    raise self._exited()
                time.sleep(launching.POLL_S)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    def serve_until_interrupted(self, announcement: str) -> None:
        with suppress(KeyboardInterrupt):
            terminal.note(announcement)
            self._process.wait()
            raise self._exited()

    def _stop(self) -> None:
        try:
            self._process.communicate(timeout=STOP_TIMEOUT_S)  # closes the pipe, then waits
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _exited(self) -> XinfError:
        self._log.seek(0)
        last_line = self._log.read().strip().rpartition("\n")[2]
        status = self._process.returncode
        return UnavailableError(f"The server exited with status {status}. {last_line}")


def _serve(port: int) -> None:
    from xinf.api import server

    # Whenever the signal comes, unwind the stack, so that the home folder is removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with tempfile.TemporaryDirectory(prefix="xinf-run-") as home:
        _move_home(Path(home))
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
        server.serve(HOST, port)


def _move_home(home: Path) -> None:
    """Keep only the cache, so that a model's kernels are compiled and checked once."""
    cache = settings.cache_dir()
    os.environ["XINF_HOME"] = str(home)
    os.environ["XINF_SPARE_PROCESS"] = "never"  # it runs one model, once
    with suppress(OSError):
        cache.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        cache.mkdir(exist_ok=True)
        settings.cache_dir().symlink_to(cache)


def _stop_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    try:
        _serve(int(sys.argv[1]))
    except XinfError as failure:
        sys.exit(failure.message)
