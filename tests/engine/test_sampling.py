from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from xinf.engine.request import SamplingParams
from xinf.engine.step import Admission
from xinf.model.llm.transformers.sampling import Sampler


def perturbed(logits, prompt=(0,), generated=(), **params):
    logits = logits.clone()
    Sampler(Admission(0, SamplingParams(**params), prompt, generated)).perturb(logits)
    return logits


@pytest.mark.parametrize("top_k", [0, 1, 50, 5000])
@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.95, 1.0])
@pytest.mark.parametrize("min_p", [0.0, 0.02, 1.0])
def test_filters_keep_the_tokens_that_transformers_keeps(top_k, top_p, min_p):
    logits = torch.randn(2000, generator=torch.Generator().manual_seed(0))
    expected = logits[None]
    for warper in (
        TemperatureLogitsWarper(0.7),
        TopKLogitsWarper(top_k or len(logits)),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        expected = warper(None, expected)
    actual = perturbed(logits, temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p)
    assert torch.equal(actual.isfinite(), expected[0].isfinite())


def test_tokens_are_drawn_as_often_as_their_probability_says():
    logits = torch.tensor([2.0, 1.0, 0.0, -1.0])
    draws = Counter(int(perturbed(logits, temperature=1.5, seed=n).argmax()) for n in range(5000))
    shares = [draws[token] / 5000 for token in range(4)]
    assert shares == pytest.approx((logits / 1.5).softmax(0).tolist(), abs=0.02)


def test_a_seed_draws_anew_for_each_token_and_no_seed_for_each_request():
    flat = torch.zeros(1000)
    assert torch.equal(perturbed(flat, seed=-1), perturbed(flat, seed=-1))
    assert not torch.equal(perturbed(flat, seed=1), perturbed(flat, generated=(5,), seed=1))
    assert not torch.equal(perturbed(flat), perturbed(flat))


def test_the_repetition_penalty_is_that_of_transformers():
    logits = torch.tensor([2.0, -1.0, 3.0, 1.0])
    expected = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([[0, 1, 1]]), logits[None])
    actual = perturbed(logits, (0,), (1, 1), temperature=0, repetition_penalty=1.3)
    assert torch.equal(actual, expected[0])


def test_presence_frequency_and_bias_follow_openais_formula():
    params = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": ((3, 7.0),)}
    actual = perturbed(torch.zeros(4), (0,), (1, 2, 1), temperature=0, **params)
    assert actual.tolist() == [0, -1, -0.75, 7]


def test_a_batch_sampled_together_is_changed_as_each_row_is_alone():
    settings = [
        {"temperature": 0, "repetition_penalty": 1.5, "logit_bias": ((3, 2.0),)},
        {"temperature": 0.7},
        {"top_k": 1},
        {"top_k": 5000, "min_p": 0.02},
        {"top_p": 0.0},
        {"top_p": 0.95, "frequency_penalty": 1},
        {"top_p": 0.3, "top_k": 50, "temperature": 1.5},
    ]
    logits = torch.randn(len(settings), 2000, generator=torch.Generator().manual_seed(0))
    expected = [
        perturbed(row, (0,), (7, 7), seed=1, **s) for row, s in zip(logits, settings, strict=True)
    ]
    admissions = (Admission(0, SamplingParams(seed=1, **s), (0,), (7, 7)) for s in settings)
    Sampler.perturb_together(list(map(Sampler, admissions)), logits)
    torch.testing.assert_close(logits, torch.stack(expected))
