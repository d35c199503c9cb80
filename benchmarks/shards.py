"""What it costs to cut a model in two on one host, and what each stage then holds."""

import os
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks import loadgen
from benchmarks.measurements import Metric
from benchmarks.servers import MODEL_UID, XINF, Xinf
from xinf import RESTfulClient

SHARDED = "sharded"
_JOIN_SECONDS = 60


def measure_shards(server: Xinf) -> Iterator[tuple[Metric, float]]:
    with (
        tempfile.TemporaryDirectory(prefix="xinf-bench-") as home,
        server.start(Path(home)) as running,
        RESTfulClient(running.url) as client,
        _second_worker(client, home),
    ):
        server.launch(running.url, SHARDED, "--shards", "2")
        for uid in (MODEL_UID, SHARDED):
            for part in client.describe_model(uid)["replicas"]:
                name = f"stage {part['rank'] + 1}" if part["layers"] else "the whole model"
                private = psutil.Process(part["pid"]).memory_full_info().uss
                yield Metric(f"private memory of {name}", "MB", 0), private / 1e6
        for workload in ("mixed", "single"):
            seed = random.randrange(1, 2**31)
            whole, cut = (
                loadgen.measure(running.url, uid, workload, seed)["tokens_per_s"]
                for uid in (MODEL_UID, SHARDED)
            )
            yield Metric(f"{workload}, whole", "tokens/s"), whole
            yield Metric(f"{workload}, two shards", "tokens/s"), cut
            yield Metric(f"{workload}, kept by two shards", "%", 0), 100 * cut / whole


@contextmanager
def _second_worker(client: RESTfulClient, home: str) -> Iterator[None]:
    command = [XINF, "worker", "--endpoint", client.base_url]
    env, deadline = os.environ | {"XINF_HOME": home}, time.monotonic() + _JOIN_SECONDS
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as worker:
        try:
            while len(client.get_workers_info()) < 2:
                if worker.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("the second worker did not join")
                time.sleep(0.1)
            yield
        finally:
            worker.terminate()
