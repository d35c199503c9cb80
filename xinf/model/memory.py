"""How much memory a model needs, worked out from its files before anything is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Demand:
    """A replica needs `fixed_bytes + min_kv_bytes`, and has no use for more KV than the maximum."""

    fixed_bytes: int  # the weights, the process and its working memory
    min_kv_bytes: int
    max_kv_bytes: int


@dataclass(frozen=True, slots=True)
class Footprint:
    cpu: Demand
    accelerator: Demand

    def on(self, device_kind: str) -> Demand:
        return self.cpu if device_kind == "cpu" else self.accelerator


@dataclass(frozen=True, slots=True)
class Grant:
    """What placement gave a replica."""

    device_kind: str
    kv_bytes: int


@dataclass(frozen=True, slots=True)
class Architecture:
    """What a transformers `config.json` says about size, in whichever words its family uses."""

    kv_values_per_token: int
    context_length: int | None
    bytes_per_value: int  # of the stored weights

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        fields = {**config, **(config.get("text_config") or {})}

        def number(*names: str) -> int:
            values = (fields.get(name) for name in names)
            return next((value for value in values if type(value) is int and value > 0), 0)

        heads = number("num_attention_heads", "n_head", "n_heads") or 1
        if latent_width := number("kv_lora_rank"):
            per_layer = latent_width + number("qk_rope_head_dim")
        else:
            is_multi_query = fields.get("multi_query") and not fields.get(
                "new_decoder_architecture"
            )
            kv_heads = 1 if is_multi_query else number("num_key_value_heads", "num_kv_heads")
            hidden_size = number("hidden_size", "n_embd", "n_embed", "d_model")
            width = max(number("head_dim") or hidden_size // heads, number("global_head_dim"))
            per_layer = 2 * (kv_heads or heads) * width
        num_layers = number("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        recurrent = [
            kind in ("conv", "linear_attention") for kind in fields.get("layer_types") or ()
        ]
        num_layers -= sum(recurrent) + number("num_kv_shared_layers")
        dtype = fields.get("dtype") or fields.get("torch_dtype")
        return cls(
            kv_values_per_token=max(num_layers, 0) * per_layer,
            context_length=number("max_position_embeddings", "n_positions") or None,
            bytes_per_value=2 if dtype in ("bfloat16", "float16") else 4,
        )
