"""What only xinf is measured on: recovery, waking, shared cores and reconciling."""

import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks import loadgen, simulation
from benchmarks.measurements import Metric, first_token_time
from benchmarks.servers import MODEL_UID, Running, Xinf
from xinf import RESTfulClient

NEIGHBOUR_UID = "neighbour"
IDLE_TIMEOUT_S = 3
ASLEEP_AFTER_S = 20  # the idle timeout, and time for the spare process to finish its imports


def measure_cluster(server: Xinf) -> Iterator[tuple[Metric, float]]:
    with (
        tempfile.TemporaryDirectory(prefix="xinf-bench-") as home,
        server.start(Path(home)) as xinf,
    ):
        yield Metric("kill -9 of the model to first token", "s"), _seconds_to_recover(xinf)

        server.launch(xinf.url, NEIGHBOUR_UID)
        for workload in ("single", "mixed"):
            name = f"two models on {workload}, together against in turn"
            yield Metric(name, "%", decimals=0), 100 * _share_kept_together(xinf, workload)

        for uid in (MODEL_UID, NEIGHBOUR_UID):
            RESTfulClient(xinf.url).terminate_model(uid)
        server.launch(xinf.url, MODEL_UID, "--idle-timeout", str(IDLE_TIMEOUT_S))
        yield Metric("asleep to first token", "s"), _seconds_to_wake(xinf)
    yield (
        Metric("reconcile 2,000 replicas on 200 workers", "s", 2),
        simulation.seconds_to_reconcile(),
    )


def _seconds_to_recover(xinf: Running) -> float:
    model = _model_process(xinf)
    started = time.perf_counter()
    model.kill()
    return first_token_time(xinf) - started


def _seconds_to_wake(xinf: Running) -> float:
    model = _model_process(xinf)
    time.sleep(ASLEEP_AFTER_S)
    if model.is_running():
        raise RuntimeError("the model never fell asleep")
    started = time.perf_counter()
    return first_token_time(xinf) - started


def _share_kept_together(xinf: Running, workload: str) -> float:
    def tokens_from(uid: str) -> int:
        result = loadgen.measure(xinf.url, uid, workload, seed=random.randrange(1, 2**31))
        return int(result["new_tokens"])

    def throughput(at_once: int) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(at_once) as pool:
            tokens = sum(pool.map(tokens_from, (MODEL_UID, NEIGHBOUR_UID)))
        return tokens / (time.perf_counter() - started)

    return throughput(at_once=2) / throughput(at_once=1)


def _model_process(xinf: Running) -> psutil.Process:
    return max(xinf.processes.members(), key=lambda process: process.memory_info().rss)
