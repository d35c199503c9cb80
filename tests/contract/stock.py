"""What stock transformers makes of the test model, in float32."""

from contextlib import contextmanager
from functools import cache

from tests.servers import SMOL


@cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)


@cache
def _model():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32").requires_grad_(False)


@contextmanager
def _on_one_thread():
    """More would spin while the other test process has the cores."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def encode(text):
    return tuple(tokenizer().encode(text))


def encode_chat(messages):
    return encode(
        tokenizer().apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    )


def decode(token_ids):
    return tokenizer().decode(token_ids, skip_special_tokens=True)


@cache
@_on_one_thread()
def greedy(prompt, max_tokens, *processors, **options):
    import torch

    ids = torch.tensor([prompt])
    options |= {"attention_mask": torch.ones_like(ids), "do_sample": False}
    whole = _model().generate(
        ids, max_new_tokens=max_tokens, logits_processor=list(processors), **options
    )
    return tuple(whole[0, len(prompt) :].tolist())


@cache
@_on_one_thread()
def logprobs(token_ids):
    """[position, vocabulary]: of the token that follows each of these."""
    import torch

    return _model()(torch.tensor([token_ids])).logits[0].log_softmax(-1)


def scores(prompt, continuation):
    rows = logprobs(prompt + continuation)[len(prompt) - 1 :]
    return [float(rows[position, token]) for position, token in enumerate(continuation)]
