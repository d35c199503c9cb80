"""Real servers and workers for tests."""

import os
import re
import signal
import socket
import subprocess
import sys
import time

import openai
import psutil
import requests

from tests.cache import SHARED_CACHE

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def make_home(folder):
    """Turn `folder` into an XINF_HOME that uses the shared cache."""
    folder.mkdir(parents=True, exist_ok=True)
    SHARED_CACHE.mkdir(exist_ok=True)
    if not (folder / "cache").exists():
        (folder / "cache").symlink_to(SHARED_CACHE)
    return folder


def wait_until(condition, what, timeout=120):
    """Poll until `condition()` is true, and return its value. The timeout only catches hangs."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Daemon:
    """An `xinf` command that runs for the length of a `with` block, with `home` as its XINF_HOME.

    `prefix` is a command that runs it, such as `ip netns exec`.
    """

    def __init__(self, home, arguments, env=None, prefix=()):
        self.home = make_home(home)
        self.command = [*prefix, sys.executable, "-m", "xinf", *arguments]
        self.env = {**os.environ, "XINF_HOME": str(self.home), **(env or {})}

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()

    def start(self):
        """Start it, or start it again, and wait until it is up."""
        with (self.home / "server.log").open("w") as log:
            self.process = subprocess.Popen(self.command, env=self.env, stdout=log, stderr=log)
        try:
            wait_until(self._has_started, "it is up")
        except BaseException:
            self.__exit__()
            raise
        return self

    def kill(self):
        """`kill -9`. Returns the processes that it had started, and that they had."""
        descendants = self.children()
        self.process.kill()
        self.process.wait()
        return descendants

    @property
    def log(self):
        return (self.home / "server.log").read_text()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def _has_started(self):
        assert self.process.poll() is None, f"it exited:\n{self.log}"
        return self._is_up()


class Worker(Daemon):
    def __init__(self, home, endpoint, *arguments, env=None, prefix=()):
        super().__init__(home, ["worker", "--endpoint", endpoint, *arguments], env, prefix)

    @property
    def address(self):
        return re.search(r"Joined \S+ as (\S+)", self.log)[1]

    def _is_up(self):
        return "Joined" in self.log


class Server(Daemon):
    """`xinf serve` or `xinf supervisor`, on a free port. The tests reach it on loopback."""

    def __init__(self, home, env=None, role="serve", host="127.0.0.1", api_key=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        env = (env or {}) | ({"XINF_API_KEY": api_key} if api_key else {})
        super().__init__(home, [role, "--host", host, "--port", str(self.port)], env)

    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def get(self, path, **kwargs):
        return self._call("GET", path, **kwargs)

    def post(self, path, json=None, **kwargs):
        return self._call("POST", path, json=json, **kwargs)

    def delete(self, path):
        return self._call("DELETE", path)

    def launch(self, model_name, **body):
        reply = self.post("/v1/models", {"model_name": str(model_name), **body})
        assert reply.status_code == 200, reply.text
        return reply.json()["model_uid"]

    def _call(self, method, path, headers=None, **kwargs):
        headers = self._headers | (headers or {})
        return requests.request(method, self.url + path, headers=headers, timeout=300, **kwargs)

    def _is_up(self):
        try:
            return self.get("/health").ok
        except requests.ConnectionError:
            return False
