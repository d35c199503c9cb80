"""Whatever happens to one request, the others get the tokens they would have had alone."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.driving import (
    GREEDY,
    TIGHT,
    generate,
    load,
    random_requests,
    stock_greedy,
    tokens_of,
)
from tests.engine.tiny_models import CONTEXT, VOCAB_SIZE, save_tiny_model
from xinf.engine.request import Request, SamplingParams
from xinf.errors import InvalidRequestError
from xinf.model.llm.transformers.packed import PackedRunner
from xinf.model.llm.transformers.sampling import Sampler


def test_a_seed_gives_the_same_tokens_alone_and_when_crowded_and_preempted(tiny_llama):
    sampling = SamplingParams(top_p=0.9, frequency_penalty=0.4, repetition_penalty=1.2, seed=7)
    requests = random_requests(VOCAB_SIZE, sampling)
    crowded = load(tiny_llama, **TIGHT)
    replies = tokens_of(generate(crowded, requests))
    assert crowded.stats().preemptions > 0
    assert replies == tokens_of(generate(load(tiny_llama, max_num_seqs=1), requests))
    assert replies != stock_greedy(tiny_llama, requests)


@pytest.mark.parametrize("runner", ["packed", "padded"])
def test_an_abort_changes_no_other_request(tiny_llama, runner):
    requests = random_requests(VOCAB_SIZE)
    engine = load(tiny_llama, runner=runner, **TIGHT)
    outputs = generate(engine, requests, lambda o: o.request_id == "r1" and engine.abort("r0"))
    expected = stock_greedy(tiny_llama, requests)
    replies = tokens_of(outputs)
    assert outputs["r0"][-1].finish_reason == "abort"
    assert len(replies.pop("r0")) < len(expected.pop("r0"))
    assert replies == expected
    assert engine.stats().used_pages == 0


@pytest.mark.parametrize("options", [{}, {"tuned_kernels": False}, {"runner": "padded"}], ids=str)
def test_a_request_that_makes_nans_fails_alone(tmp_path, options):
    folder = save_tiny_model("llama", tmp_path)
    requests = random_requests(VOCAB_SIZE)
    expected = stock_greedy(folder, requests)
    used = {t for r in requests for t in (*r.prompt, *expected[r.id])}
    poison = max(set(range(VOCAB_SIZE)) - used)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][poison] = torch.nan
    save_file(weights, folder / "model.safetensors")

    bad = Request("bad", (poison,) * 60, GREEDY, 5)
    outputs = generate(load(folder, **TIGHT, **options), [bad, *requests])
    assert [(o.finish_reason, o.token_ids) for o in outputs.pop("bad")] == [("error", ())]
    assert tokens_of(outputs) == expected


def test_the_engine_carries_on_after_a_step_fails(tiny_llama, monkeypatch):
    engine = load(tiny_llama, max_num_seqs=1)
    first = random_requests(VOCAB_SIZE)[0]

    def fail_once(*_):
        monkeypatch.undo()
        raise RuntimeError("no room")

    monkeypatch.setattr(PackedRunner, "__call__", fail_once)
    outputs = generate(engine, [first, again := replace(first, id="again")])
    assert "no room" in outputs.pop(first.id)[-1].error
    assert tokens_of(outputs) == stock_greedy(tiny_llama, [again])


@pytest.mark.parametrize(
    ("request_", "complaint"),
    [
        (Request("a", ()), "empty"),
        (Request("a", (1,) * CONTEXT), f"{CONTEXT} tokens"),
        (Request("a", (1, VOCAB_SIZE)), f"token id {VOCAB_SIZE}"),
        (Request("a", (1,), SamplingParams(logit_bias=((-1, 1.0),))), "logit_bias"),
        (Request("a", (1,), max_tokens=0), "max_tokens"),
    ],
)
def test_a_request_that_cannot_run_never_reaches_a_batch(tiny_llama, request_, complaint):
    engine = load(tiny_llama)
    with pytest.raises(InvalidRequestError, match=complaint):
        engine.submit(request_)
    assert engine.stats().waiting == 0


def test_the_fused_step_gives_the_same_bits_under_any_load(tiny_llama, monkeypatch):
    def logits_seen(**options):
        engine, seen, perturb = load(tiny_llama, device="cpu", **options), set(), Sampler.perturb

        def spy(sampler, logits):
            seen.add(logits.numpy().tobytes())
            perturb(sampler, logits)

        with monkeypatch.context() as patch:
            patch.setattr(Sampler, "perturb", spy)
            generate(engine, random_requests(VOCAB_SIZE))
        return seen

    alone = logits_seen(max_num_seqs=1, enable_prefix_caching=False, num_threads=1)
    assert len(alone) == sum(request.max_tokens for request in random_requests(VOCAB_SIZE))
    assert logits_seen(**TIGHT, num_threads=3) == alone
