"""The engine alone on a GPU, beside transformers' continuous batching and the memory's bandwidth.

It needs only torch, transformers and Triton. The weights are random, and in bfloat16.
"""

import argparse
import gc
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.shapes import SHAPES, save_random_model
from xinf.engine.options import EngineOptions
from xinf.engine.request import Output, Request, SamplingParams
from xinf.model.llm.transformers.loader import load_engine

# Requests, prompt tokens and new tokens. In `mixed`, requests leave and join all the time.
WORKLOADS = {"single": (1, (128, 128), (256, 256)), "mixed": (96, (32, 512), (32, 256))}
SLOTS = 32
CONTEXT_LENGTH = 1024

Job = tuple[list[int], int]  # a prompt, and how many tokens to add
Run = Callable[[list[Job]], int]  # returns the number of new tokens


@contextmanager
def xinf(folder: Path, device: str, runner: str) -> Iterator[Run]:
    tokens = SLOTS * CONTEXT_LENGTH * (4 if runner == "padded" else 1)  # which uses a quarter
    options = EngineOptions(
        CONTEXT_LENGTH, SLOTS, kv_cache_tokens=tokens, device=device, runner=runner
    )
    engine, outputs, ended = (
        load_engine(folder, options, folder / "cache"),
        [],
        threading.Semaphore(0),
    )
    print(f"xinf: {engine.info.summary}")

    def collect(news: list[Output]) -> None:
        outputs.extend(news)
        for _ in filter(lambda output: output.finish_reason, news):
            ended.release()

    def run(jobs: list[Job]) -> int:
        outputs.clear()
        for number, (prompt, count) in enumerate(jobs):
            engine.submit(Request(str(number), tuple(prompt), SamplingParams(0), count))
        for _ in jobs:
            ended.acquire()
        return sum(len(output.token_ids) for output in outputs)

    engine.start(collect)
    try:
        yield run
    finally:
        engine.close()


@contextmanager
def stock(folder: Path, device: str) -> Iterator[Run]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=CONTEXT_LENGTH)
    batching = ContinuousBatchingConfig(
        num_blocks=2 * SLOTS * CONTEXT_LENGTH // 256,
        max_requests_per_batch=SLOTS,
        max_batch_tokens=2048,
    )
    with model.continuous_batching_context_manager(
        greedy, continuous_batching_config=batching
    ) as manager:

        def run(jobs: list[Job]) -> int:
            for prompt, count in jobs:
                manager.add_request(prompt, max_new_tokens=count)
            results = [manager.get_result(timeout=600) for _ in jobs]
            print(f"transformers: attention by {model.config._attn_implementation}")
            return sum(len(result.generated_tokens) for result in results)

        yield run


def jobs_of(workload: str, vocab_size: int) -> list[Job]:
    """Always as long, and never the same."""
    (count, prompt, new), lengths = WORKLOADS[workload], random.Random(0)
    return [
        (random.choices(range(vocab_size), k=lengths.randint(*prompt)), lengths.randint(*new))
        for _ in range(count)
    ]


def tokens_per_second(run: Run, workload: str, vocab_size: int) -> float:
    run(jobs_of(workload, vocab_size)[:SLOTS])  # to warm up
    jobs = jobs_of(workload, vocab_size)
    started = time.perf_counter()
    if (count := run(jobs)) != sum(new for _, new in jobs):
        raise RuntimeError(f"{workload} gave only {count} tokens")
    return count / (time.perf_counter() - started)


def bytes_per_second(device: str) -> float:
    data = torch.ones(2**28, device=device)
    data.sum().item()
    started = time.perf_counter()
    torch.stack([data.sum() for _ in range(20)]).tolist()
    return 20 * data.nbytes / (time.perf_counter() - started)


def limit(shape: str, folder: Path, workload: str, bandwidth: float) -> float:
    """If each full batch read the weights once, each token its KV, and prompts cost nothing."""
    _, vocab_size, width, _, layers, _, heads, head_width, is_tied = SHAPES[shape]
    stored = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    weights = stored - (0 if is_tied else 2 * vocab_size * width)  # a lookup reads one row
    jobs = jobs_of(workload, vocab_size)
    tokens = sum(new for _, new in jobs)
    attended = sum(new * (len(prompt) + new / 2) for prompt, new in jobs)
    total = weights * tokens / min(len(jobs), SLOTS) + attended * 4 * layers * heads * head_width
    return tokens * bandwidth / total


def main(shapes: list[str], device: str) -> None:
    bandwidth = bytes_per_second(device)
    name = torch.cuda.get_device_name() if device == "cuda" else device
    lines = [f"{name}, reading {bandwidth / 1e9:.0f} GB/s. New tokens per second:\n"]
    lines += [
        f"| Shape | Engine | {' | '.join(WORKLOADS)} |",
        "|---|---|" + "---|" * len(WORKLOADS),
    ]
    for shape in shapes:
        with tempfile.TemporaryDirectory(prefix="xinf-bench-") as scratch:
            folder, rows = save_random_model(shape, Path(scratch), device), {}
            for title, engine in {
                "xinf, packed": xinf(folder, device, "packed"),
                "xinf, padded": xinf(folder, device, "padded"),
                "transformers": stock(folder, device),
            }.items():
                with engine as run:
                    rows[title] = [tokens_per_second(run, w, SHAPES[shape][1]) for w in WORKLOADS]
                del run
                gc.collect()
                torch.cuda.empty_cache()
            rows["bandwidth limit"] = [limit(shape, folder, w, bandwidth) for w in WORKLOADS]
        for title, rates in rows.items():
            lines.append(f"| {shape} | {title} | {' | '.join(f'{rate:,.0f}' for rate in rates)} |")
    print("\n".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", choices=SHAPES, help="May be repeated.")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU. `--device cpu --shape tiny` tries this script without one")
    main(arguments.shape or ["qwen3-0.6b", "llama-3.1-8b"], arguments.device)
