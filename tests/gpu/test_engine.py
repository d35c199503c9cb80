"""The whole CUDA path, with graphs and a step ahead, against stock transformers."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.shapes import save_random_model
from tests.cache import SHARED_CACHE
from tests.engine.driving import GREEDY, generate, load, random_requests, stock_greedy, tokens_of
from tests.engine.tiny_models import CONTEXT, FAMILIES, VOCAB_SIZE, save_tiny_model
from tests.gpu.conftest import DEVICE, IS_INTERPRETED, on_a_gpu_only
from xinf.engine.options import EngineOptions
from xinf.engine.request import Request, SamplingParams
from xinf.model.llm.transformers import device as devices
from xinf.model.llm.transformers.assembly import Assembly
from xinf.model.llm.transformers.loader import load_engine
from xinf.model.memory import Grant

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")

SMALL = {
    "context_length": CONTEXT,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 40,
    "device": DEVICE,
}
FUSED = "packed runner, fused step, CUDA graphs, Triton kernels"


def few_requests(sampling=GREEDY):
    """The interpreter takes 0.1 s for each token. Three run together, so a graph is padded."""
    requests = random_requests(VOCAB_SIZE, sampling)
    if not IS_INTERPRETED:
        return requests
    shapes = zip(requests, (30, 1, 12), (4, 5, 6), strict=False)
    return [
        replace(each, prompt=each.prompt[:length], max_tokens=new) for each, length, new in shapes
    ]


@pytest.mark.parametrize(
    "family",
    [
        name if name in ("qwen3", "gemma2", "lfm2") else pytest.param(name, marks=on_a_gpu_only)
        for name in FAMILIES
    ],
)
def test_a_tiny_model_in_float32_equals_stock(family, tmp_path):
    folder, requests = save_tiny_model(family, tmp_path), few_requests()
    engine = load(folder, **SMALL)
    assert engine.info.summary.startswith(FAMILIES[family][0])
    assert engine.info.summary.endswith("Triton kernels")
    assert family not in ("qwen3", "gemma2") or "CUDA graphs" in engine.info.summary
    assert tokens_of(generate(engine, requests)) == stock_greedy(folder, requests)
    assert engine.stats().used_pages == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_can_rehearse_its_largest_step(family, tmp_path, monkeypatch):
    folder, rows = save_tiny_model(family, tmp_path), []
    options = EngineOptions(CONTEXT, max_num_batched_tokens=2 * CONTEXT, tuned_kernels=False)
    config, device = AutoConfig.from_pretrained(folder), torch.device(DEVICE)
    assembly = Assembly(folder, config, options, SHARED_CACHE, device)
    table = assembly.model.get_input_embeddings()
    table.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].numel()))
    monkeypatch.setattr(devices, "kv_budget", lambda _, __, rehearse: rehearse())
    assembly.kv_bytes(None)
    assert rows == [2 * CONTEXT]


def test_a_model_that_no_graph_can_hold_is_served_without_and_the_log_says_why(tmp_path, caplog):
    folder, requests = save_tiny_model("deepseek_v3", tmp_path), few_requests()
    engine = load(folder, **SMALL)
    assert engine.info.summary == "packed runner, Triton kernels"
    assert "Not using the CUDA graphs: its attention gathers each sequence's KV" in caplog.text
    assert tokens_of(generate(engine, requests)) == stock_greedy(folder, requests)


def test_sampling_a_step_ahead_draws_what_plain_steps_do(tmp_path):
    folder = save_tiny_model("llama", tmp_path, attention_bias=True)
    requests = few_requests(SamplingParams(0.9, top_p=0.8, top_k=50, seed=1))
    requests[0] = replace(
        requests[0], sampling=SamplingParams(seed=2, presence_penalty=1), max_tokens=2
    )
    fast, plain = (load(folder, **SMALL, tuned_kernels=is_tuned) for is_tuned in (True, False))
    assert fast.info.summary == FUSED
    assert tokens_of(generate(fast, requests)) == tokens_of(generate(plain, requests))


@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_layers_spread_over_two_devices(tmp_path):
    folder, requests = save_tiny_model("mistral", tmp_path), few_requests()
    grant = Grant(DEVICE, kv_bytes=2**20, gpu_count=2, memory_share=0.1)
    engine = load_engine(folder, EngineOptions(**SMALL), SHARED_CACHE, grant)
    assert engine.info.summary == f"2 devices, {FUSED}"
    assert tokens_of(generate(engine, requests)) == stock_greedy(folder, requests)


@pytest.fixture(
    scope="module",
    params=[
        "tiny",
        *(pytest.param(s, marks=on_a_gpu_only) for s in ("qwen3-0.6b", "llama-3.1-8b")),
    ],
)
def shaped(request, tmp_path_factory):
    return save_random_model(request.param, tmp_path_factory.mktemp("model"), DEVICE)


@pytest.mark.parametrize("runner", ["packed", "padded"])
@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=on_a_gpu_only)])
def test_in_16_bits_it_is_as_near_to_float32_as_stock_is(shaped, dtype, runner):
    """Requests join and leave, so the padded runner merges and reduces its caches."""
    requests = [replace(each, logprobs=0) for each in few_requests()]
    engine = load(shaped, **SMALL, torch_dtype=dtype, runner=runner)
    assert engine.info.summary == (FUSED if runner == "packed" else "padded runner, Triton kernels")
    outputs = generate(engine, requests)
    del engine
    replies = tokens_of(outputs)
    ours = torch.tensor([s.logprob for r in requests for o in outputs[r.id] for s in o.scores])

    @torch.inference_mode()
    def stock(precision):
        model = AutoModelForCausalLM.from_pretrained(shaped, dtype=precision).to(DEVICE)
        scores = []
        for request in requests:
            tokens = torch.tensor([*request.prompt, *replies[request.id]], device=DEVICE)
            logprobs = model(tokens[None, :-1]).logits[0].float().log_softmax(-1)
            scores.append(logprobs.gather(1, tokens[1:, None])[len(request.prompt) - 1 :, 0])
        return torch.cat(scores).cpu()

    exact = stock(torch.float32)
    assert (ours - exact).norm() <= 2 * (stock(getattr(torch, dtype)) - exact).norm()


@on_a_gpu_only
def test_a_decode_waits_for_the_device_only_to_fetch_its_tokens(tmp_path):
    """That wait is on an event, which this mode allows. Any other raises, and fails the step."""
    engine = load(save_tiny_model("qwen3", tmp_path), **SMALL)
    requests = few_requests(SamplingParams(0.9, top_p=0.8, repetition_penalty=1.1))
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = generate(engine, requests)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {own[-1].finish_reason for own in outputs.values()} == {"length"}


@on_a_gpu_only
def test_steps_shrink_when_a_neighbour_takes_the_memory(tmp_path):
    folder = save_random_model("qwen3-0.6b", tmp_path, DEVICE)
    engine = load(folder, context_length=4096, kv_cache_tokens=8192, max_num_batched_tokens=8192)
    torch.cuda.empty_cache()
    neighbour = torch.empty(torch.cuda.mem_get_info()[0] - 2**27, dtype=torch.uint8, device=DEVICE)
    outputs = generate(engine, [Request(str(n), (n,) * 4000, GREEDY, 4) for n in range(2)])
    del neighbour
    assert [own[-1].finish_reason for own in outputs.values()] == ["length"] * 2
    assert engine.stats().preemptions > 0
