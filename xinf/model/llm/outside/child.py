"""An engine's process. It stays in the model's process group, and so is killed with it."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx2

from xinf.errors import LOG_TAIL, LaunchError
from xinf.model.llm.outside.address import HOST, Address

_RECENT_BYTES = 2**14
_LINES_IN_AN_ERROR = 20
_HEALTH_POLL_SECONDS = 0.05
_OUR_SECRETS = ("XOSCAR_AUTH_KEY", "XINF_API_KEY", "XINF_CLUSTER_KEY")


@dataclass(frozen=True, slots=True)
class Command:
    """Any user can read `argv`, so the key belongs in `env` or in a file in the private folder."""

    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)  # on top of the model process's
    uses_socket: bool = False  # it listens on the address's socket, and not on its port


class Child:
    def __init__(self, name: str, command: Command, address: Address) -> None:
        self.name = name
        self.address = address
        self.uses_socket = command.uses_socket
        self.calls_started: list[float] = []  # when each unanswered `call` began
        self._recent = b""
        self._ended = threading.Event()
        try:
            self._process = subprocess.Popen(
                command.argv,
                env=_inherited_environment() | dict(command.env),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except (OSError, ValueError) as error:
            raise LaunchError(f"Could not start {name}: {error}") from error
        self.pid = self._process.pid
        self._http = httpx2.Client(
            base_url=f"http://{HOST}:{address.port}",
            headers={"Authorization": f"Bearer {address.key}"},
            transport=httpx2.HTTPTransport(
                uds=str(address.socket) if command.uses_socket else None,
                verify=False,  # there is no TLS, and loading certificates is slow
                limits=httpx2.Limits(max_keepalive_connections=0),  # one would hold a thread
            ),
            timeout=None,  # the worker ends a replica that is stuck
            trust_env=False,
        )
        threading.Thread(target=self._watch, name=name, daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def wait(self, seconds: float | None = None) -> bool:
        """True once it has ended, and the last of its output has been read."""
        return self._ended.wait(seconds)

    def wait_until_healthy(self, route: str) -> None:
        """Has no deadline: the worker ends a load that uses neither CPU nor disk."""
        while not self.wait(_HEALTH_POLL_SECONDS):
            if self.uses_socket and not self.address.socket.exists():
                continue
            with suppress(httpx2.TransportError):
                if self._http.get(route).is_success:
                    return
        raise LaunchError(self.explain("did not start"))

    def call(self, route: str, body: object = None) -> Any:
        """GET, or POST if there is a body. It blocks, and returns the reply's JSON."""
        self.calls_started.append(started := time.monotonic())
        try:
            reply = self._http.request("GET" if body is None else "POST", route, json=body)
        finally:
            self.calls_started.remove(started)
        return reply.raise_for_status().json()

    def kill(self) -> None:
        self._process.kill()
        self.wait()
        self._http.close()

    def explain(self, trouble: str) -> str:
        """How it died, or else `trouble`, and then the end of its log."""
        match self._process.returncode:
            case None:
                pass
            case -9 if b"Traceback" in self._recent:  # some engines answer an error that way
                trouble = "was killed (signal 9) after an error"
            case -9:
                trouble = "was killed (signal 9), perhaps for lack of memory"
            case code if code < 0:
                trouble = f"crashed with signal {-code} ({signal.strsignal(-code)})"
            case code:
                trouble = f"died with exit code {code}"
        lines = self._recent.decode(errors="replace").strip().splitlines()
        ending = "\n".join(lines[-_LINES_IN_AN_ERROR:])[-3000:]
        return f"{self.name} {trouble.rstrip('.')}." + (LOG_TAIL + ending if ending else "")

    def _watch(self) -> None:
        copying = threading.Thread(target=self._copy_output, daemon=True)
        copying.start()
        self._process.wait()
        copying.join(1)  # its own children may keep the pipe open
        self._ended.set()

    def _copy_output(self) -> None:
        """By lines, so that the key is never cut in two: engines print their settings."""
        assert self._process.stdout is not None
        with self._process.stdout as output:
            while line := output.readline(2**20):
                line = line.replace(self.address.key.encode(), b"<key>")
                self._recent = (self._recent + line)[-_RECENT_BYTES:]
                with suppress(OSError, ValueError):
                    sys.stderr.buffer.write(line)
                    sys.stderr.buffer.flush()


def _inherited_environment() -> dict[str, str]:
    """An engine calls itself over HTTP too, and must not do so through a proxy."""
    env = {name: value for name, value in os.environ.items() if name not in _OUR_SECRETS}
    for name in ("no_proxy", "NO_PROXY"):
        known = os.environ.get(name) or os.environ.get(name.swapcase())
        env[name] = known if known == "*" else ",".join(filter(None, (known, HOST, "localhost")))
    return env
