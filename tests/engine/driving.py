"""Runs requests through the engine and through stock transformers."""

import random
from collections import defaultdict, deque
from threading import Event

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from tests.cache import SHARED_CACHE
from tests.engine.tiny_models import CONTEXT
from xinf.engine.options import EngineOptions
from xinf.engine.request import Request, SamplingParams
from xinf.model.llm.transformers.loader import load_engine

GREEDY = SamplingParams(temperature=0)
# So little room that prompts are chunked and requests preempted.
TIGHT = {"context_length": CONTEXT, "kv_cache_tokens": 192, "max_num_batched_tokens": 13}


def load(folder, **options):
    return load_engine(folder, EngineOptions(**options), SHARED_CACHE)


def generate(engine, requests, on_output=lambda output: None):
    """Submit the requests two at a time as steps go by. Return each one's outputs by id."""
    pending, outputs, done = deque(requests), defaultdict(list), Event()

    def submit_some():
        for _ in range(min(2, len(pending))):
            engine.submit(pending.popleft())

    def collect(news):
        for output in news:
            outputs[output.request_id].append(output)
            on_output(output)
        submit_some()
        if sum(bool(own[-1].finish_reason) for own in outputs.values()) == len(requests):
            done.set()

    submit_some()
    engine.start(collect)
    assert done.wait(500)
    engine.close()
    return outputs


def tokens_of(outputs):
    return {id_: [t for output in own for t in output.token_ids] for id_, own in outputs.items()}


def stock_greedy(folder, requests):
    """Each request alone, in float32, by transformers' own `generate`."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    model.generation_config = GenerationConfig()
    replies = {}
    for request in requests:
        prompt = torch.tensor([request.prompt])
        whole = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=request.max_tokens
        )
        replies[request.id] = whole[0, len(request.prompt) :].tolist()
    return replies


def random_requests(vocab_size, sampling=GREEDY):
    """Some share two pages, some one and some none. The shortest is a single token."""
    draw = random.Random(0)
    stem = draw.choices(range(3, vocab_size), k=70)
    shapes = [(70, 5, 30), (0, 1, 40), (70, 9, 20), (40, 3, 35), (0, 20, 1), (0, 28, 45)]
    return [
        Request(
            f"r{n}", (*stem[:shared], *draw.choices(range(3, vocab_size), k=own)), sampling, new
        )
        for n, (shared, own, new) in enumerate(shapes)
    ]
