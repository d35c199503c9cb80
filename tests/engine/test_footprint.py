import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.cache import SHARED_CACHE
from tests.engine.tiny_models import CONTEXT, FAMILIES, save_tiny_model
from xinf.engine.options import EngineOptions
from xinf.model.llm.transformers.footprint import footprint
from xinf.model.llm.transformers.loader import load_engine
from xinf.model.memory import Architecture, Grant

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


@pytest.mark.parametrize("family", FAMILIES)
def test_kv_estimated_from_the_config_is_what_the_stock_cache_holds(family, tmp_path):
    folder = save_tiny_model(family, tmp_path)
    cache = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[5]]), use_cache=True).cache
    layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    held = sum(layer.keys.numel() + layer.values.numel() for layer in layers)
    estimate = Architecture.from_config(json.loads((folder / "config.json").read_text()))
    assert estimate.kv_values_per_token == held


@pytest.mark.parametrize("runner", ["packed", "padded"])
def test_the_least_grant_holds_exactly_one_context(tiny_llama, runner):
    options = EngineOptions(context_length=CONTEXT, runner=runner, device="cpu")
    demand = footprint(options, json.loads((tiny_llama / "config.json").read_text()), 0).cpu
    stats = load_engine(
        tiny_llama, options, SHARED_CACHE, Grant("cpu", demand.min_kv_bytes)
    ).stats()
    assert stats.total_pages * stats.page_size == CONTEXT


def test_llama_3_1_8b_needs_its_weights_and_128_kib_for_each_token_on_a_gpu():
    config = {
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "num_hidden_layers": 32,
        "torch_dtype": "bfloat16",
    }
    needs = footprint(EngineOptions(context_length=8192), config, weight_bytes=16 * 10**9)
    assert needs.on("cuda").min_kv_bytes == 8192 * 128 * 1024
    assert needs.on("cpu").min_kv_bytes == 8192 * 256 * 1024
    assert 16 * 10**9 < needs.on("cuda").fixed_bytes < 18 * 10**9
