"""Random models of many families, with windows and thresholds that short prompts cross."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB_SIZE = 203  # not a whole number of panels
CONTEXT = 128

_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
}
_WINDOWS = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
_GPT = {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 48,
    "short_factor": [1.0] * 8,
    "long_factor": [float(n) for n in range(2, 10)],
}

FUSED = "packed runner, fused step"
PACKED = "packed runner"
PADDED = "padded runner"
ALONE = "padded runner, batches of one"

# name: (the runner that should serve it, its config)
FAMILIES = {
    "llama": (FUSED, _LLAMA),
    "llama/odd-widths": (PACKED, _LLAMA | {"intermediate_size": 70, "head_dim": 10}),
    "mistral": (FUSED, _LLAMA | {"sliding_window": 11}),
    "ministral": (FUSED, _LLAMA | _WINDOWS),
    "qwen2": (FUSED, _LLAMA | _WINDOWS | {"use_sliding_window": True}),
    "qwen3": (FUSED, _LLAMA | {"tie_word_embeddings": True}),
    "qwen3_moe": (
        PACKED,
        _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    ),
    "mixtral": (PACKED, _LLAMA | {"num_local_experts": 4}),
    "granite": (PACKED, _LLAMA | {"embedding_multiplier": 3.0, "residual_multiplier": 0.7}),
    "phi3": (PACKED, _LLAMA | {"sliding_window": 11}),
    "phi3/longrope": (
        ALONE,
        _LLAMA | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 48},
    ),
    "gpt2": (PACKED, _GPT),
    "gptj": (PACKED, _GPT | {"rotary_dim": 8}),
    "opt": (
        PACKED,
        {k: _LLAMA[k] for k in ("hidden_size", "num_hidden_layers", "num_attention_heads")}
        | {"ffn_dim": 96, "word_embed_proj_dim": 32, "max_position_embeddings": CONTEXT},
    ),
    "gemma2": (
        PACKED,
        _LLAMA | _WINDOWS | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    ),
    "gemma3_text": (PACKED, _LLAMA | _WINDOWS | {"hidden_size": 72}),
    "gemma4_text": (
        PACKED,
        _LLAMA
        | {
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "sliding_window": 11,
            "layer_types": _WINDOWS["layer_types"] * 2,
            "global_head_dim": 32,
            "vocab_size_per_layer_input": VOCAB_SIZE,
            "hidden_size_per_layer_input": 8,
        },
    ),
    "gpt_oss": (PACKED, _LLAMA | _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v3": (
        PACKED,
        {k: v for k, v in _LLAMA.items() if k != "head_dim"}
        | {
            "num_key_value_heads": 4,
            "kv_lora_rank": 16,
            "q_lora_rank": 24,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 16,
            "v_head_dim": 12,
            "first_k_dense_replace": 1,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "n_group": 1,
            "topk_group": 1,
            "moe_intermediate_size": 24,
        },
    ),
    "llama4_text": (
        ALONE,
        _LLAMA
        | {
            "intermediate_size_mlp": 96,
            "num_local_experts": 2,
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 12,
            "attn_temperature_tuning": True,
            "floor_scale": 8,
            "attn_scale": 1.0,
        },
    ),
    "lfm2": (PADDED, _LLAMA | {"layer_types": ["conv", "full_attention"]}),
    "qwen3_5_text": (
        PADDED,
        _LLAMA
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "jamba": (
        PADDED,
        {k: v for k, v in _LLAMA.items() if k != "head_dim"}
        | {"num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1},
    ),
    "falcon": (PADDED, {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}),
    "bloom": (PADDED, {"hidden_size": 64, "n_layer": 2, "n_head": 4}),
}


def save_tiny_model(name, folder, dtype=torch.float32, **changes):
    ids = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    untied = {"tie_word_embeddings": False}  # a random model with a tied head echoes its input
    config = AutoConfig.for_model(name.split("/")[0], **untied | FAMILIES[name][1] | ids | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # as initialised, a model hardly attends and repeats one token
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    model.to(dtype).save_pretrained(folder)
    return folder
