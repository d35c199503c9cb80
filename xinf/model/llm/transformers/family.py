"""How the engine treats a model family, and the decorator that changes it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from transformers.cache_utils import get_layer_types_and_kwargs

from xinf.engine.options import EngineOptions
from xinf.model.blocks import Shard
from xinf.model.discovery import discover
from xinf.model.llm.transformers.checkpoint import load_model
from xinf.model.llm.transformers.kernels.paging import Forward, Pages
from xinf.model.llm.transformers.kernels.reference import Kernels
from xinf.model.llm.transformers.stock_cache import merge_caches, reduce_cache


class Family:
    """The defaults, read from the config. They suit most models."""

    def __init__(self, config: Any, context_length: int, with_images: bool = False) -> None:
        has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        self._loads_encoder = is_image_text(config) and (with_images or not has_text_class)
        self.config = config.get_text_config(decoder=True)
        self.context_length = context_length
        if _has_stray_window(self.config):
            self.config.sliding_window = None
        self.layer_types, layer_arguments = get_layer_types_and_kwargs(self.config)
        self.windows: list[int | None] = [kind.get("sliding_window") for kind in layer_arguments]

    def load(
        self, folder: Path, device: torch.device, options: EngineOptions, shard: Shard | None = None
    ) -> Any:
        # The default, PyTorch's fused attention, would silently leave the softcap out.
        has_softcap = getattr(self.config, "attn_logit_softcapping", None)
        attention = "eager" if has_softcap else None
        return load_model(
            folder,
            device,
            options.torch_dtype,
            shard,
            auto_class=(
                transformers.AutoModelForImageTextToText
                if self._loads_encoder
                else transformers.AutoModelForCausalLM
            ),
            attn_implementation=attention,
            trust_remote_code=options.trust_remote_code,
        )

    def why_not_packed(self) -> str | None:
        """A short check at warm-up reaches no window or threshold, so these go by the config."""
        if others := set(self.layer_types) - {"full_attention", "sliding_attention", "dummy"}:
            return f"it has {' and '.join(sorted(others))} layers"
        return self.why_not_batched()

    def why_not_batched(self) -> str | None:
        if self.restart_length() is not None:
            return "its rotary frequencies follow the longest sequence in the batch"
        return None

    def restart_length(self) -> int | None:
        """The length past which all of a sequence's KV must be computed anew, in one pass."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        for parameters in (rope, *rope.values()):  # some models have a set for each layer type
            if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
                original_length: int = parameters["original_max_position_embeddings"]
                return original_length if original_length < self.context_length else None
        return None

    def takes_embeddings(self) -> bool:
        """Whether the embedding layer's output is all that the model reads of a token."""
        return not getattr(self.config, "hidden_size_per_layer_input", None)

    def fuse(
        self, model: Any, kernels: Kernels, pages: Mapping[int, Pages], max_rows: int
    ) -> Forward | None:
        """A faster stand-in for the stock modules, if there is one for these kernels."""
        return None

    def new_cache(self) -> Any:
        return transformers.DynamicCache(config=self.config)

    def merge_caches(self, caches: Sequence[Any], length: int) -> Any:
        return merge_caches(caches, length)

    def reduce_cache(self, cache: Any, rows: list[int], length: int) -> Any:
        return reduce_cache(cache, rows, length)


def is_image_text(config: Any) -> bool:
    is_listed = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_listed and not config.is_encoder_decoder


def _has_stray_window(config: Any) -> bool:
    """A checkpoint converted from another family can carry a window that its model never reads."""
    if not vars(config).get("sliding_window") or not config.__module__.startswith("transformers."):
        return False
    return not hasattr(type(config)(), "sliding_window")


Override = TypeVar("Override", bound=type[Family])

_overrides: dict[str, type[Family]] = {}


def override_families(*model_types: str) -> Callable[[Override], Override]:
    """Use the decorated subclass of `Family` for configs with one of these `model_type`s."""

    def register(override: Override) -> Override:
        _overrides.update(dict.fromkeys(model_types, override))
        return override

    return register


def family_of(config: Any, context_length: int, with_images: bool = False) -> Family:
    _discover_overrides()
    model_type = config.get_text_config(decoder=True).model_type
    return _overrides.get(model_type, Family)(config, context_length, with_images)


@cache
def _discover_overrides() -> None:
    discover("override_families", "xinf.family_overrides")
