"""Real clusters, the load that tests put on them, and what must hold after a fault."""

import json
import os
import secrets
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import requests

from tests.servers import SMOL, free_port, is_gone, wait_until

PATIENCE = 10  # seconds of silence, after which a replica is frozen or a worker is lost
KEY = secrets.token_hex()  # some of these clusters listen on every address
QUESTION = {"prompt": "1, 2, 3, 4,", "max_tokens": 9, "temperature": 0}
ANSWER = " 5, 6, 7,"
_MAX_REQUESTS = 2000


def environment(folder):
    """Short timeouts, a proxy that must not be used, and the backends in this folder."""
    plugin = folder / "faulty-1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text(
        "[xinf.backends]\n"
        "faulty = tests.cluster.faulty_backend\n"
        "spanning = tests.cluster.spanning_backend\n"
    )
    dead_proxy = f"http://127.0.0.1:{free_port()}"
    return {
        "PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[2])]),
        "XINF_CLUSTER_KEY": KEY,
        "XINF_DRAIN_SECONDS": "120",
        "XINF_FREEZE_SECONDS": str(PATIENCE),
        "XINF_STUCK_SECONDS": str(PATIENCE),
        "XINF_WORKER_TIMEOUT_SECONDS": str(PATIENCE),
        **dict.fromkeys(["HTTP_PROXY", "http_proxy", "ALL_PROXY"], dead_proxy),
        **dict.fromkeys(["NO_PROXY", "no_proxy"], ""),
    }


def certify(folder, name):
    """The settings of a host with a new certificate, from the authority in `folder`."""

    def make_certificate(name, *arguments):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run(
            [*command.split(), *files, *arguments], cwd=folder, check=True, capture_output=True
        )

    if not folder.exists():
        folder.mkdir()
        make_certificate("ca", "-addext", "keyUsage=keyCertSign")
    make_certificate(name, *"-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE".split())
    return {
        "XINF_CLUSTER_TLS_CERT": str(folder / f"{name}.pem"),
        "XINF_CLUSTER_TLS_KEY": str(folder / f"{name}.key"),
        "XINF_CLUSTER_TLS_CA": str(folder / "ca.pem"),
    }


class Model:
    """SmolLM2 under the uid "m", seen through the API."""

    def __init__(self, server):
        self.server = server

    def launch(self, wait=True, **fields):
        body = {"model_name": SMOL, "model_uid": "m", "model_engine": "Faulty"}
        return self.server.post(
            f"/v1/models?wait_ready={wait}", body | {"context_length": 2048} | fields
        )

    def progress(self):
        return self.server.get("/v1/models/m/progress").json()

    def describe(self):
        return self.server.get("/v1/models/m").json()

    def log(self):
        return self.server.get("/v1/models/m/logs").text

    def loading(self):
        """Waits until a replica is loading and has started its child server."""

        def find():
            log, replicas = self.log(), self.progress()["replicas"]
            return next((r for r in replicas if f"Process {r['pid']} has started" in log), None)

        replica = wait_until(find, "a replica is loading")
        assert replica["stage"] == "loading"
        return replica

    def settled(self, count=1, without=None):
        """Waits for exactly `count` replicas, all ready, and none with the id of `without`."""

        def find():
            progress = self.progress()
            assert progress["stage"] != "failed", progress
            replicas = progress["replicas"]
            is_ready = [replica["stage"] for replica in replicas] == ["ready"] * count
            is_new = without is None or all(r["id"] != without["id"] for r in replicas)
            return progress["stage"] == "ready" and is_ready and is_new and replicas

        return wait_until(find, f"{count} replicas are ready and there are no others")

    def ask(self, stream=False):
        """The answer's text, or the error that came in its place."""
        body = {"model": "m", "stream": stream, **QUESTION}
        with self.server.post("/v1/completions", body) as reply:
            if not reply.ok or not stream:
                events = [reply.json()]
            else:
                lines = reply.text.split("\n\n")
                events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        if error := events[-1].get("error"):
            return error
        return "".join(choice["text"] for event in events for choice in event["choices"])


class Traffic:
    """Two clients that ask over and over. Each request gets the right answer or a clear error.

    A request that hangs fails the test by its timeout. With `api_dies`, connections may break.
    """

    def __init__(self, model, api_dies=False):
        self._model = model
        self._tolerated = (
            (requests.ConnectionError, requests.exceptions.ChunkedEncodingError) if api_dies else ()
        )
        self._done = threading.Event()
        self._answers = {False: 0, True: 0}  # by whether they were streamed
        self.errors = []

    def __enter__(self):
        self._threads = ThreadPoolExecutor()
        self._clients = [self._threads.submit(self._ask_on, stream) for stream in self._answers]
        try:
            self._wait_for_answers()
        except BaseException:
            self._done.set()
            raise
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self._wait_for_answers()
        finally:
            self._done.set()
            self._threads.shutdown()
        for client in self._clients:
            client.result()

    def _wait_for_answers(self):
        before = dict(self._answers)

        def both_are_answered():
            for client in self._clients:
                assert not client.done(), client.result()
            return all(self._answers[stream] > count for stream, count in before.items())

        wait_until(both_are_answered, "both clients get an answer")

    def _ask_on(self, stream):
        for _ in range(_MAX_REQUESTS):
            try:
                outcome = self._model.ask(stream)
            except self._tolerated:
                outcome = None
            if isinstance(outcome, str):
                assert outcome == ANSWER, outcome
                self._answers[stream] += 1
            elif outcome is not None:
                assert outcome["type"] == "unavailable_error", outcome
                self.errors.append(outcome["message"])
            if self._done.wait(0.1):
                return


def family_of(replica):
    """A replica's process, and the child server that it started."""
    process = psutil.Process(replica["pid"])
    [child_server] = filter(_is_child_server, process.children())
    return [process, child_server]


def _is_child_server(process):
    try:
        return process.name() == "sleep"
    except psutil.NoSuchProcess:  # imports run short commands
        return False


def wait_until_gone(processes):
    assert processes
    wait_until(lambda: all(map(is_gone, processes)), f"{processes} are gone")
