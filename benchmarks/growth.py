"""How cost grows at ten times the clients, and at ten times the prompt's length."""

import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import loadgen
from benchmarks.loadgen import Workload
from benchmarks.measurements import Metric, first_token_time
from benchmarks.servers import MODEL_UID, Xinf

# A template adds about 35 tokens to the words.
CASES = {
    "16 clients": Workload(16, 16, 0, (30, 30), (32, 32)),
    "160 clients": Workload(160, 160, 0, (30, 30), (32, 32)),
    "prompts of 180 tokens": Workload(1, 4, 0, (145, 145), (32, 32)),
    "prompts of 1,800 tokens": Workload(1, 4, 0, (1765, 1765), (32, 32)),
}


def measure_growth(server: Xinf) -> Iterator[tuple[Metric, float]]:
    with (
        tempfile.TemporaryDirectory(prefix="xinf-bench-") as home,
        server.start(Path(home)) as running,
    ):
        first_token_time(running)
        for name, workload in CASES.items():
            bodies = loadgen.bodies(workload, MODEL_UID, seed=random.randrange(1, 2**31))
            started = time.perf_counter()
            with ThreadPoolExecutor(workload.clients) as threads:
                replies = list(threads.map(partial(loadgen.ask, running.url), bodies))
            seconds = time.perf_counter() - started
            yield Metric(f"{name}, for each request", "s", 2), seconds / len(replies)
            first_token = statistics.median(reply.first_token_s for reply in replies)
            yield Metric(f"{name}, median first token", "s", 2), first_token
