"""A real, tiny Llama that reasons and calls tools, which the small real models will not do.

Its layers add nothing, so each token decides the next. The template ends the prompt with a
character that starts one of the scripts. Every byte of a prompt is one token.
"""

import json
from itertools import pairwise

THOUGHT = "Two and two… four."
ANSWER = "It is four."
PREFACE = "I will look."
CALLS = [("weather", {"city": "Zürich"}), ("notes__write", {"input": "sunny\nwarm"})]
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NOTE = {"type": "object", "properties": {"input": {"type": "string"}}}

_END = "<|im_end|>"
_ANSWER = ["It is", " four.", _END]
# Tokens split the markup on purpose, but only where a strict tool's grammar leaves a choice.
_SCRIPTS = [
    [":", *_ANSWER],
    ["\n", "Two and two", "… four.", "\n</th", "ink>\n\n", *_ANSWER],
    [
        "!",
        "I will",
        " look.<tool",
        '_call>\n{"name": "weather", "arguments": {"city": "Z',
        "ür",
        'ich"}}\n</tool_call>',
        '\n<tool_call>\n{"name": "notes__write", "arguments": {"input": "sunny\\',
        'nwarm"}}\n</tool_call>',
        _END,
    ],
]

_TEMPLATE = """
{%- if tools %}<|im_start|>system
Call these in <tool_call></tool_call> tags: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{%- if enable_thinking %}{{ "\\n<think>\\n" }}
{%- elif tools and messages[-1].role == "user" %}!
{%- else %}:{% endif %}{% endif %}"""


def write_scripted_model(folder):
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM

    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    scripts = [[to_bytes.pre_tokenize_str(piece)[0][0] for piece in each] for each in _SCRIPTS]
    following = dict(pair for script in scripts for pair in pairwise(script))
    words = dict.fromkeys([*sorted(to_bytes.alphabet()), *following, "<|im_start|>", _END])
    ids = {word: number for number, word in enumerate(words)}

    config = LlamaConfig(
        vocab_size=len(ids),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=4096,
        eos_token_id=ids[_END],
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config).requires_grad_(False)
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    embedding, head = model.model.embed_tokens.weight.zero_(), model.lm_head.weight.zero_()
    embedding[:, 0], head[ids[_END], 0] = 1, 5  # off the script, it stops
    for state, (word, after) in enumerate(following.items(), start=1):
        embedding[ids[word]] = torch.eye(64)[state]
        head[ids[after], state] = 5
    model.save_pretrained(folder)

    tokenizer = Tokenizer(models.BPE(ids, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = to_bytes, decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", _END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": _TEMPLATE})
    )
    return folder


def prompt_of(server, model, **chat):
    """The text that a chat request's fields make."""
    tokens = server.post("/v1/tokenize", {"model": model, **chat}).json()["tokens"]
    return server.post("/v1/detokenize", {"model": model, "tokens": tokens}).json()["prompt"]


def function(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [function("weather", WEATHER), function("notes__write", NOTE)]
