"""With staggered load, chunks, prefix hits and preemption, greedy output is the stock model's."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from tests.engine.driving import (
    GREEDY,
    TIGHT,
    generate,
    load,
    random_requests,
    stock_greedy,
    tokens_of,
)
from tests.engine.tiny_models import (
    ALONE,
    FAMILIES,
    PACKED,
    PADDED,
    VOCAB_SIZE,
    save_tiny_model,
)
from tests.servers import GPT2, SMOL
from xinf.engine.request import Request

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


def assert_equals_stock(folder, requests, summary, **options):
    engine = load(folder, device="cpu", **TIGHT | options)
    assert engine.info.summary == summary
    replies = tokens_of(generate(engine, requests))
    assert replies == stock_greedy(folder, requests)
    assert len({token for reply in replies.values() for token in reply}) > 10
    stats = engine.stats()
    assert stats.preemptions > 0
    assert (stats.cached_prompt_tokens > 0) == summary.startswith(PACKED)
    assert stats.used_pages == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_16_bit_checkpoint_on_the_default_path(family, tmp_path):
    folder = save_tiny_model(family, tmp_path, torch.bfloat16)
    summary = f"{FAMILIES[family][0]}, tuned CPU kernels"
    assert_equals_stock(folder, random_requests(VOCAB_SIZE), summary)


@pytest.mark.parametrize("family", [f for f, (runner, _) in FAMILIES.items() if PACKED in runner])
def test_the_packed_runner_on_portable_kernels(family, tmp_path):
    folder = save_tiny_model(family, tmp_path, torch.bfloat16)
    summary = f"{PACKED}, portable kernels"
    assert_equals_stock(folder, random_requests(VOCAB_SIZE), summary, tuned_kernels=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_padded_runner(family, tmp_path):
    folder = save_tiny_model(family, tmp_path)
    summary = f"{ALONE if FAMILIES[family][0] == ALONE else PADDED}, portable kernels"
    options = {"runner": "padded", "tuned_kernels": False}
    assert_equals_stock(folder, random_requests(VOCAB_SIZE), summary, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_fused_step_in_other_precisions(dtype, tmp_path):
    folder = save_tiny_model("llama", tmp_path, dtype, attention_bias=True, mlp_bias=True)
    summary = "packed runner, fused step, tuned CPU kernels"
    assert_equals_stock(folder, random_requests(VOCAB_SIZE), summary, num_threads=3)


STORY = (
    "The lighthouse keeper had lived on the island for thirty years. Every evening he climbed the "
    "two hundred steps, trimmed the wick and wrote the weather in a book that nobody read. His "
    "daughter sent letters from the city, which came with the flour and the oil on the first boat "
    "of each month. "
)


@pytest.mark.parametrize(
    ("model", "runner"),
    [
        (SMOL, "packed runner, fused step"),
        pytest.param(GPT2, "packed runner", marks=pytest.mark.slow),
    ],
)
def test_real_models(model, runner):
    patterns = ["*.json", "*.txt", "model.safetensors"]
    folder = Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = [
        (STORY + "One winter night", 30),
        ("Paris", 40),
        (STORY + "When the boat did not come,", 20),
        (STORY[:190], 35),
        ("def fibonacci(n):", 45),
    ]
    requests = [Request(text, tuple(tokenizer.encode(text)), GREEDY, new) for text, new in prompts]
    assert_equals_stock(folder, requests, f"{runner}, tuned CPU kernels", kv_cache_tokens=128)
