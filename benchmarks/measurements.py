"""What is measured. A new figure is one more `yield` of a metric and its value."""

import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import loadgen
from benchmarks.servers import MODEL_UID, Running, Server

SETTLE_S = 2
IDLE_S = 10


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    decimals: int = 1
    has_ratio: bool = False

    def format(self, value: float) -> str:
        return f"{value:.{self.decimals}f} {self.unit}"


def measure(
    server: Server, workloads: Sequence[str], throughput_only: bool
) -> Iterator[tuple[Metric, float]]:
    """One round for one server, beginning with an empty home folder."""
    with tempfile.TemporaryDirectory(prefix="xinf-bench-") as home:
        if not throughput_only:
            started = time.perf_counter()
            with server.start(Path(home)) as running:
                seconds = first_token_time(running) - started
                yield Metric("start to first token, empty home", "s"), seconds
            for state in Path(home).glob("state.db*"):  # or the launch would come back by itself
                state.unlink()
        started = time.perf_counter()
        with server.start(Path(home)) as running:
            if not throughput_only:
                seconds = first_token_time(running) - started
                yield Metric("start to first token, warm home", "s"), seconds
            yield _memory(running, after="launch")
            for workload in workloads:
                yield from _throughput(running, workload)
                if workload == "mixed":
                    yield _memory(running, after=workload)
            if not throughput_only:
                yield Metric("idle CPU", "% of a core"), _idle_cpu_percent(running)
    if server.help_command and not throughput_only:
        yield Metric("--help", "s", decimals=2), _median_seconds(server.help_command)


def _throughput(running: Running, workload: str) -> Iterator[tuple[Metric, float]]:
    # A fresh seed gives new prompts of the same lengths, so no run profits from an earlier one.
    result = loadgen.measure(running.url, MODEL_UID, workload, seed=random.randrange(1, 2**31))
    yield Metric(workload, "tokens/s", has_ratio=True), result["tokens_per_s"]
    yield Metric(f"{workload}, median first token", "s", decimals=2), result["median_first_token_s"]
    yield Metric(f"{workload}, longest gap", "s", decimals=2), result["longest_gap_s"]


def first_token_time(running: Running) -> float:
    """Ask a short question, and return the moment at which the first token arrived."""
    (body,) = loadgen.bodies(loadgen.Workload(1, 1, 0, (8, 8), (4, 4)), MODEL_UID, seed=0)
    return time.perf_counter() + loadgen.ask(running.url, body).first_token_s


def _memory(running: Running, after: str) -> tuple[Metric, float]:
    return Metric(f"PSS after {after}", "GB", decimals=2), running.processes.memory_bytes() / 1e9


def _idle_cpu_percent(running: Running) -> float:
    time.sleep(SETTLE_S)
    before = running.processes.cpu_seconds()
    time.sleep(IDLE_S)
    return 100 * (running.processes.cpu_seconds() - before) / IDLE_S


def _median_seconds(command: Sequence[str]) -> float:
    def once() -> float:
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(5))
