"""Many clients that each embed one sentence at a time, against `encode` called once for each.

The clients are coroutines on bare sockets, since they share the cores with the server.
"""

import asyncio
import json
import multiprocessing
import random
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.loadgen import WORDS
from benchmarks.measurements import Metric
from benchmarks.processes import ProcessTree
from benchmarks.servers import MODEL_UID, Setup, Xinf

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLIENTS = 32
REQUESTS = 10_000
WARM_UP = 1000  # after which the allocator holds what a full batch needs
UNBATCHED = 1000
SENTENCE_WORDS = 5, 20

RATE = Metric("one sentence a request", "sentences/s", decimals=0, has_ratio=True)


class EmbeddingXinf(Xinf):
    context_length = 256

    def __init__(self) -> None:
        self.setup = Setup(MODEL, ())


def measure_served(requests: int = REQUESTS) -> Iterator[tuple[Metric, float]]:
    with (
        tempfile.TemporaryDirectory(prefix="xinf-bench-") as home,
        EmbeddingXinf().start(Path(home)) as running,
    ):
        asyncio.run(_load(running.url, _sentences(WARM_UP)))
        yield _memory("before", running.processes)
        cpu, started = running.processes.cpu_seconds(), time.perf_counter()
        latencies = asyncio.run(_load(running.url, _sentences(requests)))
        yield RATE, requests / (time.perf_counter() - started)
        yield Metric("median latency", "ms"), 1000 * statistics.median(latencies)
        yield _cpu(running.processes.cpu_seconds() - cpu, requests)
        yield _memory(f"after {requests:,} requests", running.processes)


def measure_unbatched() -> Iterator[tuple[Metric, float]]:
    """In a process of its own, whose threads are gone before anything else is measured."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, cpu = pool.submit(_encode_one_by_one).result()
    yield RATE, UNBATCHED / seconds
    yield _cpu(cpu, UNBATCHED)


def _encode_one_by_one() -> tuple[float, float]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MODEL)
    for sentence in _sentences(CLIENTS):
        model.encode(sentence)
    started, cpu = time.perf_counter(), time.process_time()
    for sentence in _sentences(UNBATCHED):
        model.encode(sentence)
    return time.perf_counter() - started, time.process_time() - cpu


def _sentences(count: int) -> list[str]:
    chance = random.Random(count)
    lengths = (chance.randint(*SENTENCE_WORDS) for _ in range(count))
    return [" ".join(chance.choices(WORDS, k=length)) + "." for length in lengths]


async def _load(url: str, sentences: list[str]) -> list[float]:
    """The seconds that each request took."""
    address, left, latencies = urlsplit(url), iter(sentences), []

    async def client() -> None:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        for sentence in left:
            started = time.perf_counter()
            writer.write(_request(address.netloc, sentence))
            head = await reader.readuntil(b"\r\n\r\n")
            reply = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"{head[:12]!r}: {reply[:300]!r}")
            latencies.append(time.perf_counter() - started)
        writer.close()
        await writer.wait_closed()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return latencies


def _request(host: str, sentence: str) -> bytes:
    """In base64, which OpenAI's client asks for by default."""
    body = json.dumps({"model": MODEL_UID, "input": sentence, "encoding_format": "base64"})
    headers = f"Host: {host}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"POST /v1/embeddings HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


def _cpu(seconds: float, sentences: int) -> tuple[Metric, float]:
    return Metric("CPU time a sentence", "ms"), 1000 * seconds / sentences


def _memory(when: str, processes: ProcessTree) -> tuple[Metric, float]:
    return Metric(f"PSS {when}", "MB", decimals=0), processes.memory_bytes() / 1e6
