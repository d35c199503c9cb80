"""A real `xinf serve` process for tests."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil
import requests

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

# Compiled kernels and check verdicts, shared by all test servers so that only one launch pays.
SHARED_CACHE = Path(__file__).parent.parent / ".xinf_cache"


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


class Server:
    """Runs for the length of a `with` block, on a free port, with `home` as its XINF_HOME."""

    def __init__(self, home, env=None):
        self.home = make_home(home)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {**os.environ, "XINF_HOME": str(self.home), **(env or {})}

    def __enter__(self):
        command = [sys.executable, "-m", "xinf", "serve", "--port", str(self.port)]
        with (self.home / "server.log").open("w") as log:
            self.process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
        try:
            wait_until(self._is_up, "the server is up")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()

    @property
    def log(self):
        return (self.home / "server.log").read_text()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def get(self, path, **kwargs):
        return requests.get(self.url + path, timeout=300, **kwargs)

    def post(self, path, json=None, **kwargs):
        return requests.post(self.url + path, json=json, timeout=300, **kwargs)

    def delete(self, path):
        return requests.delete(self.url + path, timeout=300)

    def launch(self, model_name, **body):
        reply = self.post("/v1/models", {"model_name": str(model_name), **body})
        assert reply.status_code == 200, reply.text
        return reply.json()["model_uid"]

    def _is_up(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log}"
        try:
            return self.get("/health").ok
        except requests.ConnectionError:
            return False
