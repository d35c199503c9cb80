"""What guessing by prompt lookup gains on replies that copy, and costs on those that do not."""

import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import loadgen
from benchmarks.measurements import Metric
from benchmarks.perplexity import TEXT
from benchmarks.servers import MODEL_UID, Xinf
from xinf import RESTfulClient

GUESSING = "guessing"
UIDS = MODEL_UID, GUESSING


def measure_speculation(server: Xinf) -> Iterator[tuple[Metric, float]]:
    with (
        tempfile.TemporaryDirectory(prefix="xinf-bench-") as home,
        server.start(Path(home)) as running,
        RESTfulClient(running.url) as client,
    ):
        server.launch(running.url, GUESSING, "--speculative-tokens", "8")
        (plain, expected), (guessing, actual) = (_copy(client, uid) for uid in UIDS)
        if actual != expected:
            raise RuntimeError("speculation changed a reply")
        rates, seed = {"copying": [plain, guessing]}, random.randrange(1, 2**31)
        for name in ("single", "mixed"):
            rates[name] = [
                loadgen.measure(running.url, uid, name, seed)["tokens_per_s"] for uid in UIDS
            ]
    for name, (plain, guessing) in rates.items():
        yield Metric(f"{name}, plain", "tokens/s"), plain
        yield Metric(f"{name}, guessing", "tokens/s"), guessing
        yield Metric(f"{name}, speed-up", "x", 2), guessing / plain


def _copy(client: RESTfulClient, uid: str) -> tuple[float, list[str]]:
    """One client has four paragraphs written out again, each from its first words."""
    paragraphs = [
        each for each in TEXT.read_text(encoding="utf-8").split("\n\n") if len(each) > 700
    ]
    prompts = [
        f"{each[:700]}\n\nOnce more:\n\n{' '.join(each.split()[:6])}" for each in paragraphs[:4]
    ]
    model, started = client.get_model(uid), time.perf_counter()
    replies = [model.generate(each, {"max_tokens": 128, "temperature": 0}) for each in prompts]
    rate = sum(each["usage"]["completion_tokens"] for each in replies) / (
        time.perf_counter() - started
    )
    return rate, [each["choices"][0]["text"] for each in replies]
