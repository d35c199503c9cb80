"""Log probabilities are the stock model's, on every path, with chunks and preemption."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engine.driving import GREEDY, TIGHT, generate, load, random_requests, tokens_of
from tests.engine.tiny_models import VOCAB_SIZE, save_tiny_model
from xinf.engine.request import Request, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")

PADDED = {"runner": "padded", "tuned_kernels": False}


def assert_are_stock(scores, token_ids, logits, num_top):
    logprobs = logits.log_softmax(-1)
    assert [score.token_id for score in scores] == list(token_ids)
    for score, row in zip(scores, logprobs, strict=True):
        assert score.logprob == pytest.approx(float(row[score.token_id]), abs=2e-3)
        best = row.topk(num_top).values.tolist()
        assert [logprob for _, logprob in score.top] == pytest.approx(best, abs=2e-3)
        assert [float(row[token]) for token, _ in score.top] == pytest.approx(best, abs=2e-3)


def stock_logits(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    model.requires_grad_(False)
    return lambda token_ids: model(torch.tensor([token_ids])).logits[0]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("gemma2", {"tuned_kernels": False}),  # which caps its logits
        ("llama", PADDED),
        ("jamba", PADDED),  # which cannot read a prompt in chunks
    ],
    ids=["fused", "packed", "padded", "unchunked"],
)
def test_scores_are_the_models_own_whatever_the_sampling(family, options, tmp_path):
    folder = save_tiny_model(family, tmp_path)
    sampling = SamplingParams(0.7, top_k=9, repetition_penalty=1.5, logit_bias=((5, 2),), seed=0)
    requests = random_requests(VOCAB_SIZE, sampling)
    # The first fills the prefix cache with pages of the third and the fourth.
    requests[1:] = [replace(each, logprobs=3, prompt_logprobs=2) for each in requests[1:]]
    engine, logits_of = load(folder, **TIGHT, **options), stock_logits(folder)
    outputs = generate(engine, requests)
    assert engine.stats().preemptions > 0

    assert not any(output.scores or output.prompt_scores for output in outputs["r0"])
    for request in requests[1:]:
        own, reply = outputs[request.id], tokens_of(outputs)[request.id]
        logits, length = logits_of([*request.prompt, *reply]), len(request.prompt)
        assert_are_stock(own[0].prompt_scores, request.prompt[1:], logits[: length - 1], 2)
        scores = [score for output in own for score in output.scores]
        assert_are_stock(scores, reply, logits[length - 1 : -1], 3)


def test_a_prompt_past_longropes_threshold_is_scored_as_one_pass_would(tmp_path):
    folder = save_tiny_model("phi3/longrope", tmp_path)
    request = Request("a", tuple(range(3, 93)), GREEDY, 1, prompt_logprobs=1)
    [output] = generate(load(folder, **TIGHT, tuned_kernels=False), [request])["a"]
    logits = stock_logits(folder)(request.prompt)
    assert_are_stock(output.prompt_scores, request.prompt[1:], logits[:-1], 1)
