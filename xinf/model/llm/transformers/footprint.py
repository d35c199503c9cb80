"""The built-in engine's demand for memory. The worker asks, so this imports no torch."""

from collections.abc import Mapping
from typing import Any

from xinf.engine.options import (
    MAX_IMAGE_BYTES,
    PAGE_SIZE,
    UNSTATED_CONTEXT_LENGTH,
    EngineOptions,
    pages_for,
)
from xinf.model.llm.transformers.quantization import method_of
from xinf.model.llm.transformers.stage.cuts import with_blocks
from xinf.model.memory import Architecture, Demand, Footprint

_PROCESS_BYTES = 600 * 2**20  # Python, torch and transformers
_ACCELERATOR_BYTES = 2**30  # the device's context and a step's activations
_USEFUL_CONTEXT = 2048  # a context that nobody asked for may shrink to this
_PATCHES = 2**14  # of a large image. The true limit is the processor's, which no config states


def footprint(
    options: EngineOptions, config: Mapping[str, Any], weight_bytes: int, cuts: tuple[int, ...] = ()
) -> Footprint:
    """With `cuts`, it also says how the memory divides among stages."""
    model = Architecture.from_config(config)
    context = options.context_length or model.context_length or UNSTATED_CONTEXT_LENGTH
    least = options.kv_cache_tokens or options.context_length or min(context, _USEFUL_CONTEXT)
    most = options.kv_cache_tokens or options.max_num_seqs * _whole_pages(context)
    asked = {"auto": model.bytes_per_value, "float32": 4}.get(options.torch_dtype, 2)
    method = method_of(config)
    encoding = _encoder_values(config)
    host_bytes = _PROCESS_BYTES + (MAX_IMAGE_BYTES if encoding else 0)

    def demand(overhead: int, per_weight: int, per_kv_value: int) -> Demand:
        per_token = model.kv_values_per_token * per_kv_value
        if method is None:
            weights = weight_bytes * per_weight // model.bytes_per_value
        elif method.expands_from_bits:
            weights = weight_bytes * per_weight * 8 // method.expands_from_bits
        else:
            weights = weight_bytes
        whole = Demand(
            fixed_bytes=overhead + weights + encoding * per_kv_value,
            min_kv_bytes=_whole_pages(least) * per_token,
            max_kv_bytes=_whole_pages(most) * per_token,
            kv_bytes_per_token=per_token,
            context_length=_whole_pages(context),
        )
        return with_blocks(whole, config, cuts, overhead, per_weight) if cuts else whole

    return Footprint(
        cpu=demand(host_bytes, asked if options.tuned_kernels else 4, 4),
        accelerator=demand(_ACCELERATOR_BYTES, asked, asked),
    )


def _encoder_values(config: Mapping[str, Any]) -> int:
    """The activations of one layer of the vision encoder, if there is one."""
    if not isinstance(vision := config.get("vision_config"), Mapping):
        return 0

    def size(*names: str, default: int) -> int:
        values = (vision.get(name) for name in names)
        return next((value for value in values if type(value) is int and value > 0), default)

    width = size("embed_dim", "hidden_size", default=1024)
    return _PATCHES * (8 * width + 2 * size("intermediate_size", default=4 * width))


def _whole_pages(tokens: int) -> int:
    return pages_for(tokens) * PAGE_SIZE
