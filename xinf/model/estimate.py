"""The memory for a model on a GPU, with one sequence of a given length. Nothing is loaded."""

import re
from dataclasses import dataclass

from xinf.errors import InvalidRequestError
from xinf.model.backends import find_backend
from xinf.model.memory import Architecture
from xinf.model.spec import GGUF
from xinf.model.survey import Survey

_SCALE_BITS = 0.5  # for each quantized weight, its share of its block's scale


@dataclass(frozen=True, slots=True)
class Estimate:
    weight_bytes: int
    kv_bytes: int
    overhead_bytes: int


def estimate(files: Survey, context_length: int, kv_bits: int) -> Estimate:
    """The weights and the overhead are what placement would reserve."""
    model = Architecture.from_config(files.config)
    if model.context_length and context_length > model.context_length:
        raise InvalidRequestError(
            f"The model's context is {model.context_length} tokens, less than {context_length}.",
            param="context_length",
        )
    backend = find_backend("llama.cpp" if files.format == GGUF else "Transformers")({})
    fixed_bytes = backend.footprint(files.config, files.weight_bytes).accelerator.fixed_bytes
    kv_bytes = model.kv_values_per_token * context_length * kv_bits // 8
    return Estimate(files.weight_bytes, kv_bytes, max(fixed_bytes - files.weight_bytes, 0))


def typical_model(billions: float, format: str, quantization: str) -> Survey:
    """A dense model of this size, shaped like Llama 3: 32 layers at 8B and 80 at 70B."""
    config = {
        "num_hidden_layers": max(round(32 * (billions / 8) ** 0.42), 1),
        "num_key_value_heads": 8,
        "head_dim": 128,
        "dtype": "bfloat16",
    }
    weight_bytes = int(billions * 1e9 * _bits(format, quantization) / 8)
    return Survey(config, weight_bytes, format, quantization)


def _bits(format: str, quantization: str) -> float:
    if quantization.lower() == "none":
        return {"pytorch": 16, "fp8": 8}.get(format, 4 + _SCALE_BITS)
    if not (found := re.search(r"\d+", quantization)) or not 1 <= int(found[0]) <= 32:
        raise InvalidRequestError(
            f"The quantization {quantization!r} does not say how many bits a weight has. Give one "
            "like Int4, 8-bit or Q4_K_M.",
            param="quantization",
        )
    bits = int(found[0])
    return bits if bits >= 16 or format == "fp8" else bits + _SCALE_BITS
