"""The choices of one request read their prompt once, and answer as each would alone."""

from dataclasses import replace

import pytest
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from tests.engine.driving import generate, load, tokens_of
from tests.engine.tiny_models import save_tiny_model
from xinf.engine.options import PAGE_SIZE
from xinf.engine.request import Request, SamplingParams

PROMPT = tuple(range(3, 3 + 2 * PAGE_SIZE + 2))  # in chunks of 13, the last is a single token


def generate_counting(engine, requests):
    """The replies, and how many tokens the model embedded for them."""
    counts = []

    def count(module, inputs, _):
        if isinstance(module, nn.Embedding):
            counts.append(inputs[0].numel())

    with register_module_forward_hook(count):
        return tokens_of(generate(engine, requests)), sum(counts)


@pytest.mark.parametrize(
    ("family", "options", "read_again"),
    [
        ("llama", {}, len(PROMPT) % PAGE_SIZE),  # only full pages are shared
        ("llama", {"runner": "padded"}, 0),
        ("lfm2", {"max_num_seqs": 2}, 0),  # recurrent, and the third must queue
    ],
    ids=["fused", "padded", "recurrent"],
)
def test_a_shared_prompt_is_read_once(family, options, read_again, tmp_path):
    folder = save_tiny_model(family, tmp_path)
    alone = [Request(str(seed), PROMPT, SamplingParams(seed=seed), 8) for seed in range(3)]
    choices = [replace(request, shares_prompt=True) for request in alone]
    engine = load(folder, max_num_batched_tokens=13, **options)
    replies, num_read = generate_counting(engine, choices)
    assert num_read == len(PROMPT) + 2 * read_again + 3 * 7

    unshared = load(folder, **options | {"max_num_seqs": 1, "enable_prefix_caching": False})
    assert generate_counting(unshared, alone) == (replies, 3 * (len(PROMPT) + 7))
    assert len({tuple(reply) for reply in replies.values()}) == 3
