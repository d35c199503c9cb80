"""The Triton attention against the portable one, on random data."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.conftest import DEVICE, on_a_gpu_only
from xinf.engine.step import DROPPED, Chunk
from xinf.model.llm.transformers.kernels.cuda.kernels import TritonKernels
from xinf.model.llm.transformers.kernels.paging import PackedBatch, Scoring
from xinf.model.llm.transformers.kernels.reference import Kernels

# The interpreter has no arithmetic in bfloat16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=on_a_gpu_only)]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
LONG, SHORT = (5, 0, 7, 2, 6), (3, 1)


def chunk(pages, start, end, **fields):
    return Chunk(0, (0,) * (end - start), start, pages[: -(-end // 32)], True, **fields)


def attended(kernels, steps, dtype, heads=(4, 2), widths=(16, 16), **scoring):
    """What each step after the first gives. Unwritten slots hold NaN."""
    generator, (query_heads, kv_heads) = torch.Generator().manual_seed(0), heads

    def random(*shape):
        return torch.randn(shape, generator=generator).to(DEVICE, dtype)

    pages = kernels.allocate(8, *(random(1, kv_heads, width) for width in widths))
    pages.keys.fill_(torch.nan), pages.values.fill_(torch.nan)
    results = []
    for number, chunks in enumerate(steps):
        batch = PackedBatch(chunks, torch.device(DEVICE))
        kernels.store(pages, *(random(batch.num_rows, kv_heads, w) for w in widths), batch)
        if number:
            queries = random(batch.num_rows, query_heads, widths[0])
            results.append(kernels.attend(queries, pages, batch, Scoring(0.3, **scoring)))
    return torch.cat(results)


def assert_alike(steps, dtype, **options):
    ours, plain = (attended(each, steps, dtype, **options) for each in (TritonKernels(), Kernels()))
    torch.testing.assert_close(ours, plain, atol=TOLERANCES[dtype], rtol=0)


STEPS = [
    [chunk(LONG, 0, 100)],
    [chunk(LONG, 100, 141), chunk(SHORT, 0, 33)],  # a prompt's later chunk, beside a whole one
    [chunk(LONG, 141, 142)],  # whose keys are split
    [chunk(SHORT, 33, 34), chunk(LONG, 142, 145)],
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": (7, 1), "widths": (24, 10)},
        {"heads": (2, 2), "widths": (128, 128)},
        {"window": 11},
        {"window": 90, "softcap": 1.5},
        {"sinks": [2.0, -1.0, 0.0, 5.0]},
    ],
    ids=str,
)
def test_prefill_and_decode(dtype, options):
    if "sinks" in options:
        options = {"sinks": torch.tensor(options["sinks"], device=DEVICE, dtype=dtype)}
    assert_alike(STEPS, dtype, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_hidden_keys_and_dropped_pages_are_not_read(dtype):
    def masked(each):
        if each.start < 100:
            return each
        pages = (each.pages[0], DROPPED, DROPPED, *each.pages[3:])
        return replace(each, pages=pages, hidden=((0, 2), (30, 99)))

    assert_alike([list(map(masked, step)) for step in STEPS], dtype)


def test_tokens_of_an_image_see_later_ones():
    ahead = torch.tensor([0] * 5 + [*range(29, -1, -1)] + [0] * 6, device=DEVICE)
    assert_alike([STEPS[0], STEPS[1][:1]], torch.float32, ahead=ahead, window=40)
