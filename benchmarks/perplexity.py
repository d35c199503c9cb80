"""What int8 costs in quality.

The text is the first two chapters of Mark Twain's "The Adventures of Tom Sawyer" (1876), which is
in the public domain.
"""

import math
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measurements import Metric
from benchmarks.servers import MODEL_UID, Xinf
from xinf import RESTfulClient

TEXT = Path(__file__).with_name("tom_sawyer.txt")
WINDOW = 1024  # tokens. Each is scored on its own


def measure_perplexity(server: Xinf) -> Iterator[tuple[Metric, float]]:
    with (
        tempfile.TemporaryDirectory(prefix="xinf-bench-") as home,
        server.start(Path(home)) as running,
        RESTfulClient(running.url) as client,
    ):
        server.launch(running.url, "int8", "--quantization", "int8")
        tokens = client.create_context(MODEL_UID).tokenize(TEXT.read_text(encoding="utf-8"))
        stored, rounded = (_perplexity(client, uid, tokens) for uid in (MODEL_UID, "int8"))
    yield Metric("text", "tokens", 0), len(tokens)
    yield Metric("perplexity as stored", "", 3), stored
    yield Metric("perplexity in int8", "", 3), rounded
    yield Metric("rise", "%", 2), 100 * (rounded / stored - 1)


def _perplexity(client: RESTfulClient, uid: str, tokens: list[int]) -> float:
    windows = [tokens[start : start + WINDOW] for start in range(0, len(tokens), WINDOW)]
    reply = client.get_model(uid).generate(windows, {"echo": True, "max_tokens": 0, "logprobs": 0})
    scores = [s for choice in reply["choices"] for s in choice["logprobs"]["token_logprobs"][1:]]
    return math.exp(-statistics.fmean(scores))
