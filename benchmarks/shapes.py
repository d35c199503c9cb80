"""Models with random weights, in the shapes of real ones."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_FIELDS = """model_type vocab_size hidden_size intermediate_size num_hidden_layers
num_attention_heads num_key_value_heads head_dim tie_word_embeddings""".split()

SHAPES = {
    "tiny": ("llama", 256, 64, 96, 2, 4, 2, 16, False),
    "qwen3-0.6b": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True),
    "1b": ("llama", 49152, 2048, 8192, 16, 32, 8, 64, True),  # Llama 3.2 1B's layers
    "llama-3.1-8b": ("llama", 128256, 4096, 14336, 32, 32, 8, 128, False),
}


def save_random_model(shape: str, folder: Path, device: str = "cpu") -> Path:
    """In bfloat16. It has no stop token."""
    fields = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    config = AutoConfig.for_model(**fields, max_position_embeddings=8192, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder
