"""Where a model may be cut, and how large its blocks are. It goes by the config, without torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xinf.errors import InvalidRequestError
from xinf.model.blocks import Blocks
from xinf.model.memory import Demand, count_layers, first_number, kv_values

# No stage has the whole model to check itself against, so only what the tests cover is cut. In
# these, nothing but the hidden state passes from one layer to the next.
FAMILIES = frozenset(
    """deepseek_v3 gemma2 gemma3_text gemma4_text gpt2 gpt_oss granite llama ministral mistral
    mixtral phi3 qwen2 qwen3 qwen3_moe""".split()
)

_MAX_LAYERS = 512  # plans are made in the supervisor's loop. The deepest real models have about 130


def legal_cuts(config: Mapping[str, Any], count: int, param: str) -> tuple[int, ...]:
    """The layers that a later stage may start with. Raises unless there are enough."""
    family, num_layers = config.get("model_type"), count_layers(config)
    lender = _first_lender(config)
    cuts = tuple(range(1, num_layers if lender is None else min(lender + 1, num_layers)))
    if str(family) not in FAMILIES:
        problem = f"only these families can be cut: {', '.join(sorted(FAMILIES))}"
        problem += f". This one is {family!r:.80}"
    elif not 2 <= num_layers <= _MAX_LAYERS:
        problem = f"a model needs 2 to {_MAX_LAYERS} layers to be cut, and this one's config.json"
        problem += f" gives {'more' if num_layers > _MAX_LAYERS else num_layers or 'none'}"
    elif first_number(config, "hidden_size_per_layer_input"):
        problem = "each layer of this model also reads the tokens' embeddings, so it cannot be cut"
    elif len(cuts) + 1 < count:
        problem = f"this model has {num_layers} layers"
        if lender is not None:
            problem += f", and those from {lender} on share their KV and must stay together"
        problem += f". It can have at most {len(cuts) + 1} stage{'s' * bool(cuts)}"
    else:
        return cuts
    raise InvalidRequestError(f"{param}: {problem}.", param=param, code="illegal_cut")


def with_blocks(
    demand: Demand, config: Mapping[str, Any], cuts: tuple[int, ...], overhead: int, per_weight: int
) -> Demand:
    """Sizes err on the large side: layers of experts are taken to be all of the layers' bytes."""
    num_layers = count_layers(config)
    width = first_number(config, "hidden_size", "n_embd")
    embedding = first_number(config, "vocab_size") * width * per_weight
    num_tables = 2 if config.get("tie_word_embeddings") is False else 1
    in_layers = max(demand.fixed_bytes - overhead - num_tables * embedding, 0)
    num_large = max(num_layers - first_number(config, "first_k_dense_replace"), 1)
    num_owners = num_layers - first_number(config, "num_kv_shared_layers")
    values = [kv_values(config, layer) * (layer < num_owners) for layer in range(num_layers)]
    kv_bytes = tuple(each * demand.kv_bytes_per_token // max(sum(values), 1) for each in values)
    blocks = Blocks(overhead, embedding, -(-in_layers // num_large), kv_bytes, cuts)
    return replace(demand, blocks=blocks)


def _first_lender(config: Mapping[str, Any]) -> int | None:
    """The last layers of Gemma 4 read the KV of the last earlier layer of their own type."""
    if not (num_borrowers := first_number(config, "num_kv_shared_layers")):
        return None
    kinds = list(config.get("layer_types") or [])
    owners, borrowed = kinds[:-num_borrowers], set(kinds[-num_borrowers:])
    last_of_kind = {kind: layer for layer, kind in enumerate(owners)}
    return min((last_of_kind.get(kind, 0) for kind in borrowed), default=0)
