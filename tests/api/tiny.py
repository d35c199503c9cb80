"""Model folders that the tests write, with a tokenizer of a few words."""

import json

WORDS = ["<unk>", "<eos>", *"a b c d e f".split()]
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"

_CUSTOM_MODEL = """
from transformers import LlamaConfig, LlamaForCausalLM


class HomemadeConfig(LlamaConfig):
    model_type = "homemade"


class HomemadeForCausalLM(LlamaForCausalLM):
    config_class = HomemadeConfig
"""

_CUSTOM_TOKENIZER = """
from transformers import PreTrainedTokenizerFast


class HomemadeTokenizer(PreTrainedTokenizerFast):
    def apply_chat_template(self, *args, **kwargs):
        return "a b c d e f a"
"""


def write_tokenizer(folder, template=TEMPLATE):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_model(folder):
    """A random Llama that never ends its text, with a context that takes minutes to fill."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=2**17,
        eos_token_id=None,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return write_tokenizer(folder)


def write_model_with_code(folder, mark):
    """Its own tokenizer makes every chat 7 tokens. Importing either file creates `mark`."""
    write_model(folder)
    for name, code in (("network", _CUSTOM_MODEL), ("words", _CUSTOM_TOKENIZER)):
        (folder / f"{name}.py").write_text(f"{code}\nopen({str(mark)!r}, 'w').close()\n")
    _update(
        folder / "config.json",
        model_type="homemade",
        architectures=["HomemadeForCausalLM"],
        auto_map={
            "AutoConfig": "network.HomemadeConfig",
            "AutoModelForCausalLM": "network.HomemadeForCausalLM",
        },
    )
    _update(
        folder / "tokenizer_config.json",
        tokenizer_class="HomemadeTokenizer",
        auto_map={"AutoTokenizer": [None, "words.HomemadeTokenizer"]},
    )
    return folder


def _update(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
