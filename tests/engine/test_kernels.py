import os
import re
import subprocess
import sys

import numba
import pytest
import torch
from torch import nn
from torch.nn import functional

from xinf.engine.options import PAGE_SIZE
from xinf.engine.step import Chunk
from xinf.model.llm.transformers.kernels.cpu.kernels import CpuKernels
from xinf.model.llm.transformers.kernels.cpu.tile import TILE_ROWS, multiply_tile
from xinf.model.llm.transformers.kernels.paging import PackedBatch, Scoring
from xinf.model.llm.transformers.kernels.reference import Kernels, attend_gathered

LENGTH = 1200  # more than two segments of the tuned kernel
SCORINGS = {
    "plain": Scoring(0.3),
    "window": Scoring(0.3, window=530),
    "softcap": Scoring(0.3, softcap=2.0),
    "sinks": Scoring(0.3, window=7, sinks=torch.linspace(-2, 5, 6)),
}


@pytest.fixture(autouse=True)
def _uneven_threads(one_thread):
    torch.set_num_threads(3)


def packed_linear(depth, outputs, dtype, is_int8=False):
    torch.manual_seed(0)
    layer = nn.Linear(depth, outputs).requires_grad_(False)
    layer.weight.data = layer.weight.to(dtype)
    weight = layer.weight.double()
    CpuKernels(is_int8).prepare_weights(layer)
    return layer, weight


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("depth", "outputs"), [(1, 1), (70, 50), (2500, 130)])
def test_products_have_float32_precision_and_the_same_bits_in_any_batch(dtype, depth, outputs):
    layer, weight = packed_linear(depth, outputs, dtype)
    x = torch.randn(300, depth)
    whole = layer(x)
    expected = (x.double() @ weight.T + layer.bias).float()
    torch.testing.assert_close(whole, expected, atol=1e-5, rtol=1e-5)
    for rows in range(26):
        assert torch.equal(layer(x[3 : 3 + rows]), whole[3 : 3 + rows])
    assert layer.weight.panels.dtype == dtype


@pytest.mark.parametrize(("depth", "outputs"), [(1, 1), (71, 50), (2500, 130)])
def test_int8_products_are_those_of_the_rounded_weights_in_any_batch(depth, outputs):
    layer, weight = packed_linear(depth, outputs, torch.bfloat16, is_int8=True)
    steps = weight.abs().amax(1, keepdim=True) / 127
    rounded = layer.weight.widen().double()
    assert ((rounded - weight).abs() <= 0.5001 * steps).all()
    assert layer.weight.panels.nbytes <= (depth + 1) * (outputs + 31)
    x = torch.randn(300, depth)
    whole = layer(x)
    torch.testing.assert_close(
        whole, (x.double() @ rounded.T + layer.bias).float(), atol=5e-4, rtol=0
    )
    for rows in range(26):
        assert torch.equal(layer(x[3 : 3 + rows]), whole[3 : 3 + rows])
    assert layer(x[:1] * torch.nan).isnan().all()


def test_int8_sums_do_not_overflow_at_their_largest():
    layer = nn.Linear(4096, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(-3)
    CpuKernels(is_int8=True).prepare_weights(layer)
    assert float(layer(torch.full((1, 4096), 2.0))) == pytest.approx(-6 * 4096)


def test_a_packed_weight_acts_as_its_values_in_any_other_operation():
    layer, weight = packed_linear(70, 50, torch.bfloat16)
    assert torch.equal(layer.weight.T * 2, weight.T.float() * 2)
    ids = torch.arange(50).view(5, 10)
    assert torch.equal(functional.embedding(ids, layer.weight), weight.float()[ids])


def attention_inputs():
    torch.manual_seed(0)
    return torch.randn(LENGTH, 6, 40), torch.randn(LENGTH, 2, 40), torch.randn(LENGTH, 2, 24)


def attend_in_chunks(kernels, scoring, sizes):
    queries, keys, values = attention_inputs()
    table = torch.randperm(LENGTH // PAGE_SIZE + 1).tolist()
    pages = kernels.allocate(len(table), keys, values)
    pages.keys.fill_(torch.nan)  # what an earlier request may have left behind
    pages.values.fill_(torch.nan)
    results, start = [], 0
    for size in sizes:
        rows = slice(start, start + size)
        batch = PackedBatch([Chunk(0, (0,) * size, start, tuple(table), True)], queries.device)
        kernels.store(pages, keys[rows], values[rows], batch)
        results.append(kernels.attend(queries[rows], pages, batch, scoring))
        start += size
    return torch.cat(results)


def attention_by_definition(scoring):
    queries, keys, values = (x.double().transpose(0, 1) for x in attention_inputs())
    scores = queries @ keys.repeat_interleave(3, 0).mT * scoring.scale
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    visible = torch.ones(LENGTH, LENGTH).tril().triu(1 - (scoring.window or LENGTH))
    weights = scores.exp() * visible
    sinks = 0 if scoring.sinks is None else scoring.sinks.exp().view(-1, 1, 1)
    weights /= weights.sum(-1, keepdim=True) + sinks
    return (weights @ values.repeat_interleave(3, 0)).transpose(0, 1).float()


@pytest.mark.parametrize("kernels", [Kernels(), CpuKernels()], ids=lambda kernels: kernels.name)
@pytest.mark.parametrize("name", SCORINGS)
def test_paged_attention_follows_its_definition(kernels, name):
    actual = attend_in_chunks(kernels, SCORINGS[name], [500, 1, 30, 668, 1])
    torch.testing.assert_close(actual, attention_by_definition(SCORINGS[name]))


@pytest.mark.parametrize("name", SCORINGS)
def test_tuned_attention_gives_the_same_bits_however_a_prompt_is_chunked(name):
    whole = attend_in_chunks(CpuKernels(), SCORINGS[name], [LENGTH])
    for sizes in ([1] * LENGTH, [7, 93] * 12):
        assert torch.equal(attend_in_chunks(CpuKernels(), SCORINGS[name], sizes), whole)


def test_a_tile_is_not_unrolled_since_its_sums_would_spill_from_the_registers():
    @numba.cfunc("void(CPointer(float32), CPointer(float32), CPointer(float32), int64, int64)")
    def product(a, panel, out, rows, n):
        multiply_tile(a, n, panel, n, out, n, rows, n, False, panel, n, out)

    multiply_adds = re.findall(r"call .*@llvm\.fmuladd", product.inspect_llvm())
    assert len(multiply_adds) == sum(2 * rows for rows in range(1, TILE_ROWS + 1))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="covered above")
def test_the_kernels_are_also_right_when_built_for_avx2(tmp_path):
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not avx2 and not portable"],
        env=os.environ | avx2 | {"NUMBA_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_portable_attention_keeps_its_precision_on_large_16_bit_keys(dtype):
    queries, keys, values = (x[:40].to(dtype) for x in attention_inputs())
    queries, keys = queries + 50, keys + 50
    batch = PackedBatch([Chunk(0, (0,) * 40, 0, (0, 1), True)], queries.device)
    actual = attend_gathered(queries, keys, values, batch, Scoring(0.01))
    heads_first = (x.double().transpose(0, 1) for x in (queries, keys, values))
    expected = functional.scaled_dot_product_attention(
        *heads_first, is_causal=True, scale=0.01, enable_gqa=True
    )
    torch.testing.assert_close(actual.double(), expected.transpose(0, 1), atol=0.03, rtol=0)
