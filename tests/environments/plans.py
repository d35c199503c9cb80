"""The command that a backend would run, on hardware that this machine need not have."""

import json
from pathlib import Path

from xinf.model.llm.outside.address import Address
from xinf.model.llm.outside.backend import Plan
from xinf.model.llm.sglang import SGLangBackend
from xinf.model.llm.vllm import VLLMBackend
from xinf.model.memory import Grant, Node
from xinf.model.spec import ModelSpec

BACKENDS = {"vLLM": VLLMBackend, "SGLang": SGLangBackend}
KEY = "0123456789abcdef" * 4
LLAMA_8B = {  # 128 KiB of KV cache a token, in 16 bits
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "max_position_embeddings": 8192,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}


def gpus(count, node=None):
    return Grant("cuda", kv_bytes=2**32, gpu_count=count, memory_share=0.625, node=node)


def node(rank, count=2):
    return Node(rank, count, host="127.0.0.1", head_host="127.0.0.2", head_port=29555)


def command(engine, folder, grant, options=(), context=4096, **spec):
    spec = ModelSpec("llama", Path("/models/llama"), **spec)
    address = Address(30555, folder / "engine.sock", KEY)
    plan = Plan(spec, spec.source, folder, grant, address, LLAMA_8B, context, kv_tokens=32768)
    return BACKENDS[engine](dict(options)).command(plan)


def adapter_folder(folder, **config):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
