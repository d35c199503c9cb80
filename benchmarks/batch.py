"""How `xinf batch` grows with its input, against a server that answers at once.

`python -m benchmarks.batch PORT` is that server.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import uvicorn

from benchmarks.measurements import Metric
from benchmarks.processes import serving

PROMPT = "Say something about this. " * 80  # 2 kB
_DESCRIPTION = {"model_name": "instant", "model_type": "LLM"}
_REPLY = {
    "choices": [{"message": {"role": "assistant", "content": PROMPT}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 400, "completion_tokens": 400},
}


def measure(num_rows: int) -> Iterator[tuple[Metric, float]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, server = f"http://127.0.0.1:{port}", [sys.executable, "-m", __name__, str(port)]
    with (
        tempfile.TemporaryDirectory(prefix="xinf-bench-") as folder,
        serving(server, dict(os.environ), url),
    ):
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            for number in range(num_rows):
                row = {"messages": [{"role": "user", "content": f"{number}. {PROMPT}"}]}
                file.write(json.dumps(row) + "\n")
        yield Metric("input", "MB", decimals=0), source.stat().st_size / 1e6
        job = [sys.executable, "-m", "xinf", "batch", str(source), "-o", str(output)]
        for name in ("first run", "rerun with nothing to do"):
            seconds, peak_bytes = _run([*job, "--model", "instant", "--endpoint", url])
            yield Metric(name, "s"), seconds
            yield Metric(f"{name}, peak memory", "MB", decimals=0), peak_bytes / 1e6


def _run(command: list[str]) -> tuple[float, int]:
    """Memory is sampled, since the system's own peak starts from that of the parent."""
    started, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed")
    return time.perf_counter() - started, peak_bytes


async def _answer(scope, receive, send) -> None:
    while (await receive()).get("more_body"):
        pass
    body = json.dumps(_REPLY if scope["method"] == "POST" else _DESCRIPTION).encode()
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


if __name__ == "__main__":
    uvicorn.run(_answer, port=int(sys.argv[1]), lifespan="off", access_log=False)
