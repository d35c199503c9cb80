"""Run a server's command, and read what it and all its descendants use."""

import http.client
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

import psutil

START_TIMEOUT_S = 600
STOP_TIMEOUT_S = 30


def available_cores() -> int:
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else None
    return min(count for count in (allowed, psutil.cpu_count(logical=False)) if count)


class ProcessTree:
    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)

    def members(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]

    def memory_bytes(self) -> int:
        """Proportional set size, which counts a shared page once. Unique size off Linux."""
        usages = (member.memory_full_info() for member in self.members())
        return sum(getattr(usage, "pss", usage.uss) for usage in usages)

    def cpu_seconds(self) -> float:
        times = (member.cpu_times() for member in self.members())
        return sum(spent.user + spent.system for spent in times)

    def stop(self) -> None:
        """Leave nothing running, since a survivor would slow down the next server."""
        with suppress(psutil.NoSuchProcess):
            members = self.members()
            self._root.terminate()
            _, survivors = psutil.wait_procs(members, timeout=STOP_TIMEOUT_S)
            for survivor in survivors:
                with suppress(psutil.NoSuchProcess):
                    survivor.kill()


@contextmanager
def serving(
    command: list[str], env: dict[str, str], url: str, route: str = "/health"
) -> Iterator[ProcessTree]:
    """Run `command` for the length of the block, which begins once `url` is healthy."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
    ):
        tree = ProcessTree(process.pid)
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while not _is_healthy(url, route):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{' '.join(command)} did not start")
                time.sleep(0.05)
            yield tree
        except Exception as error:
            log.seek(0)
            error.add_note(f"The server's log ends:\n{log.read()[-4000:]}")
            raise
        finally:
            tree.stop()


def _is_healthy(url: str, route: str) -> bool:
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=5)) as connection:
        try:
            connection.request("GET", route)
            return connection.getresponse().status == 200
        except OSError:
            return False
