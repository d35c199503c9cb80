"""The built-in engine's launch options. `None` lets the engine choose."""

from dataclasses import dataclass, field
from typing import Any, Literal

PAGE_SIZE = 32  # tokens
UNSTATED_CONTEXT_LENGTH = 2048  # for a model whose config names none
MAX_IMAGE_BYTES = 2**30  # for the pixels and features of all the images that a model holds


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


@dataclass(frozen=True, slots=True)
class EngineOptions:
    context_length: int | None = None
    max_num_seqs: int = 32
    max_num_batched_tokens: int | None = None
    max_queued_requests: int = 256
    kv_cache_tokens: int | None = None
    enable_prefix_caching: bool = True
    speculative_tokens: int | None = None  # the most that are guessed in one step
    quantization: Literal["int8"] | None = None
    device: str | None = None
    torch_dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    runner: Literal["auto", "packed", "padded"] = "auto"
    tuned_kernels: bool = True
    num_threads: int | None = None
    trust_remote_code: bool = False
    image_detail: Literal["low", "high"] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    adapters: dict[str, str] = field(default_factory=dict)  # a LoRA adapter's folder, by its name
