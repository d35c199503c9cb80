"""What KV contexts save when one prefix branches, and what an operation's round trip costs."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.measurements import Metric
from benchmarks.servers import MODEL_UID, Xinf
from xinf.client import Context, RESTfulClient

PREFIX, BRANCHES, OWN, NEW = 1000, 8, 16, 32  # a branch has OWN prompt tokens after the prefix
TRIPS = 100
UNCACHED = "uncached"
SAMPLING = {"max_tokens": NEW, "temperature": 0, "ignore_eos": True}


def measure_contexts(server: Xinf) -> Iterator[tuple[Metric, float]]:
    with (
        tempfile.TemporaryDirectory(prefix="xinf-bench-") as home,
        server.start(Path(home)) as running,
        RESTfulClient(running.url) as client,
    ):
        server.launch(running.url, UNCACHED, "--enable-prefix-caching", "false")
        for uid, cache in ((UNCACHED, "off"), (MODEL_UID, "on")):
            _as_requests(client, uid)  # to touch the memory that the timed runs will use
            forks = _seconds(partial(_as_forks, client, uid))
            requests = _seconds(partial(_as_requests, client, uid))
            yield Metric(f"branches as forks, prefix cache {cache}", "s", 2), forks
            yield Metric(f"branches as requests, prefix cache {cache}", "s", 2), requests
            yield Metric(f"forks' speed-up, prefix cache {cache}", "x", 2), requests / forks
        yield from _round_trips(client.create_context(MODEL_UID))


def _as_forks(client: RESTfulClient, uid: str) -> None:
    def branch(_: int) -> None:
        with root.fork() as fork:
            fork.append(_tokens(OWN))
            fork.generate(**SAMPLING)

    with client.create_context(uid) as root, ThreadPoolExecutor(BRANCHES) as threads:
        root.append(_tokens(PREFIX))
        list(threads.map(branch, range(BRANCHES)))


def _as_requests(client: RESTfulClient, uid: str) -> None:
    model, prefix = client.get_model(uid), _tokens(PREFIX)
    prompts = [prefix + _tokens(OWN) for _ in range(BRANCHES)]
    with ThreadPoolExecutor(BRANCHES) as threads:
        list(threads.map(partial(model.generate, generate_config=SAMPLING), prompts))


def _round_trips(context: Context) -> Iterator[tuple[Metric, float]]:
    def median_ms(operation: Callable[[], object]) -> float:
        return 1000 * statistics.median(_seconds(operation) for _ in range(TRIPS))

    context.append(_tokens(TRIPS))
    by_forward = median_ms(lambda: context.forward(_tokens(1), top_k=5))
    yield Metric("a token by forward", "ms"), by_forward
    yield Metric("truncate", "ms"), median_ms(lambda: context.truncate(-1))
    whole = _seconds(lambda: context.generate(**SAMPLING | {"max_tokens": TRIPS}))
    yield Metric("a token by generate", "ms"), 1000 * whole / TRIPS
    yield Metric("fork and delete", "ms"), median_ms(lambda: context.fork().delete())


def _tokens(count: int) -> list[int]:
    return random.choices(range(100, 1000), k=count)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
