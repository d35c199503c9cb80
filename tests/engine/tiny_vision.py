"""Random image-text models, each with a tokenizer, a processor and a chat template."""

import json
import random

import PIL.Image
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

CONTEXT = 256

_TOKENS = {
    "pad_token": "<pad>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "boi_token": "<begin>",
    "eoi_token": "<end>",
    "image_token": "<image>",
    "video_token": "<video>",
}
IDS = {name: number for number, name in enumerate(_TOKENS)}
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role + '\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>{{ 'assistant\n' }}{% endif %}"
)

TEXT = {
    "vocab_size": 270,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
    "tie_word_embeddings": False,
    **{f"{name}_id": IDS[name] for name in ("pad_token", "bos_token", "eos_token")},
}
VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
WINDOWS = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 3, 3]}}
QWEN_IDS = {
    "vision_start_token_id": IDS["boi_token"],
    "vision_end_token_id": IDS["eoi_token"],
    "video_token_id": IDS["video_token"],
}
QWEN_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 14,
    "size": {"shortest_edge": 56 * 56, "longest_edge": 200 * 200},
}
QWEN3_VIT = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "patch_size": 14,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0},
}

# name: (its config, its processor's config, what its template writes for an image)
FAMILIES = {
    "gemma3": (
        {
            "text_config": TEXT | WINDOWS,
            "vision_config": VIT | {"image_size": 48, "patch_size": 8},
            "mm_tokens_per_image": 36,
        },
        {
            "processor_class": "Gemma3Processor",
            "image_seq_length": 36,
            "image_processor": {
                "image_processor_type": "Gemma3ImageProcessor",
                "size": {"height": 48, "width": 48},
            },
        },
        "<begin>",
    ),
    "qwen2_vl": (
        {
            "text_config": TEXT | MROPE,
            "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2},
            **QWEN_IDS,
        },
        {"processor_class": "Qwen2VLProcessor", "image_processor": QWEN_PIXELS},
        "<begin><image><end>",
    ),
    "qwen3_vl": (
        {
            "text_config": TEXT | MROPE,
            "vision_config": QWEN3_VIT | {"deepstack_visual_indexes": [0, 1]},
            **QWEN_IDS,
        },
        {"processor_class": "Qwen3VLProcessor", "image_processor": QWEN_PIXELS},
        "<begin><image><end>",
    ),
    "qwen3_5": (
        {"text_config": TEXT | HYBRID, "vision_config": QWEN3_VIT, **QWEN_IDS},
        {"processor_class": "Qwen3VLProcessor", "image_processor": QWEN_PIXELS},
        "<begin><image><end>",
    ),
    "llava": (
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": VIT | {"image_size": 48, "patch_size": 8},
        },
        {
            "processor_class": "LlavaProcessor",
            "patch_size": 8,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
            "image_processor": {
                "image_processor_type": "CLIPImageProcessor",
                "size": {"shortest_edge": 48},
                "crop_size": {"height": 48, "width": 48},
            },
        },
        "<image>",
    ),
}


def save_tiny_vision_model(name, folder, dtype=torch.float32):
    settings, processor, image = FAMILIES[name]
    common = {"image_token_id": IDS["image_token"], "tie_word_embeddings": False}
    config = AutoConfig.for_model(name, **json.loads(json.dumps(common | settings)))
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # as initialised, a model hardly attends and repeats one token
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    model.to(dtype).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(processor))
    template = {"chat_template": _TEMPLATE.replace("IMAGE", image)}
    (folder / "chat_template.json").write_text(json.dumps(template))
    return folder


def noise(seed, width=140, height=112):
    pixels = random.Random(seed).randbytes(3 * width * height)
    return PIL.Image.frombytes("RGB", (width, height), pixels)


def _tokenizer():
    """Bytes, but line breaks merge, as Gemma's do with those that it writes around an image."""
    names = [*_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]
    core = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, **_TOKENS)
