"""How much memory a model needs, worked out from its files before anything is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from xinf.model.blocks import Blocks, Shard

_MAX_LAYERS = 10_000  # a config that claims more is refused for its size all the same
_MAX_NUMBER = 2**63  # likewise, and products of a few of these still fit a float


@dataclass(frozen=True, slots=True)
class Demand:
    """A replica needs `fixed_bytes + min_kv_bytes`, and has no use for more KV than the maximum."""

    fixed_bytes: int  # the weights, the process and its working memory
    min_kv_bytes: int
    max_kv_bytes: int
    kv_bytes_per_token: int = 0
    context_length: int = 0  # the whole of it, which the least KV may not hold
    blocks: Blocks | None = None  # if it is to be cut into stages

    @property
    def context_kv_bytes(self) -> int:
        return min(self.context_length * self.kv_bytes_per_token, self.max_kv_bytes)

    def holding(self, tokens: int) -> "Demand":
        needed = min(tokens * self.kv_bytes_per_token, self.max_kv_bytes)
        return replace(self, min_kv_bytes=max(self.min_kv_bytes, needed))

    def divided(self, parts: int) -> "Demand":
        """Each worker's share, when a replica spans several."""
        sizes = self.fixed_bytes, self.min_kv_bytes, self.max_kv_bytes, self.kv_bytes_per_token
        fixed, least, most, per_token = (-(-size // parts) for size in sizes)
        return Demand(fixed, least, most, per_token, self.context_length)


@dataclass(frozen=True, slots=True)
class Footprint:
    cpu: Demand
    accelerator: Demand

    def on(self, device_kind: str) -> Demand:
        return self.cpu if device_kind == "cpu" else self.accelerator

    def holding(self, tokens: int) -> "Footprint":
        """The same, but not content with room for fewer tokens than this."""
        return Footprint(self.cpu.holding(tokens), self.accelerator.holding(tokens))


@dataclass(frozen=True, slots=True)
class Node:
    """One worker's part in a replica that spans several. Only rank 0 serves requests."""

    rank: int
    count: int
    host: str  # this worker's, as the others reach it
    head_host: str
    head_port: int  # where the engine's own processes meet


@dataclass(frozen=True, slots=True)
class Grant:
    """What placement gave a replica."""

    device_kind: str
    kv_bytes: int
    gpu_count: int = 0  # on this worker
    memory_share: float = 1.0  # of each of its devices, the weights and the KV cache together
    node: Node | None = None
    shard: Shard | None = None


@dataclass(frozen=True, slots=True)
class Architecture:
    """What a transformers `config.json` says about size, in whichever words its family uses."""

    kv_values_per_token: int
    context_length: int | None
    bytes_per_value: int  # of the stored weights

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        fields = {**config, **(config.get("text_config") or {})}
        num_layers = count_layers(fields) - first_number(fields, "num_kv_shared_layers")
        dtype = fields.get("dtype") or fields.get("torch_dtype")
        return cls(
            kv_values_per_token=sum(kv_values(fields, layer) for layer in range(num_layers)),
            context_length=_context_length(fields) or None,
            bytes_per_value=2 if dtype in ("bfloat16", "float16") else 4,
        )


def count_layers(fields: Mapping[str, Any]) -> int:
    names = "num_hidden_layers", "n_layer", "n_layers", "num_layers"
    return min(first_number(fields, *names), _MAX_LAYERS)


def _context_length(fields: Mapping[str, Any]) -> int:
    length = first_number(fields, "max_position_embeddings", "n_positions", "max_seq_len")
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) == "yarn":  # often added without raising the length
        stretched = first_number(rope, "original_max_position_embeddings") * (
            rope.get("factor") or 1
        )
        return max(length, int(stretched))
    return length


def kv_values(fields: Mapping[str, Any], layer: int) -> int:
    kinds = fields.get("layer_types") or fields.get("layers_block_type") or []
    kind = kinds[layer] if layer < len(kinds) else None
    period, offset = (
        first_number(fields, "attn_layer_period") or 1,
        first_number(fields, "attn_layer_offset"),
    )
    if kind in ("conv", "linear_attention", "mamba") or layer % period != offset % period:
        return 0
    exceptions = fields.get("per_layer_config") or {}
    fields = {**fields, **next((v for k, v in exceptions.items() if int(k) == layer), {})}
    if latent_width := first_number(fields, "kv_lora_rank"):
        return latent_width + first_number(fields, "qk_rope_head_dim")
    heads = first_number(fields, "num_attention_heads", "n_head", "n_heads", "num_heads") or 1
    is_multi_query = fields.get("multi_query") and not fields.get("new_decoder_architecture")
    kv_heads = 1 if is_multi_query else first_number(fields, "num_key_value_heads", "num_kv_heads")
    width = first_number(fields, "global_head_dim" if kind == "full_attention" else "", "head_dim")
    hidden_size = first_number(fields, "hidden_size", "n_embd", "n_embed", "d_model")
    return 2 * (kv_heads or heads) * (width or hidden_size // heads)


def first_number(fields: Mapping[str, Any], *names: str) -> int:
    """The first of these fields that holds a positive integer, or 0."""
    values = (fields.get(name) for name in names)
    return min(next((each for each in values if type(each) is int and each > 0), 0), _MAX_NUMBER)
