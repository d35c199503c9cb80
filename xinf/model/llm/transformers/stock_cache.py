"""Merges and reduces the caches of stock models, whose rows are padded on the left."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import cache_utils

_MERGEABLE_LAYERS = {
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
}


def merge_caches(caches: Sequence[Any], length: int) -> Any:
    """One cache with the rows of all, padded to `length` tokens. The originals are unchanged."""
    merged = _clone(caches[0], length)
    for layer, *parts in zip(merged.layers, *(cache.layers for cache in caches), strict=True):
        if type(layer) not in _MERGEABLE_LAYERS:
            raise ValueError(f"a {type(layer).__name__} cannot be merged")
        if _holds_kv(layer):
            layer.keys = _pad_and_join([part.keys for part in parts])
            layer.values = _pad_and_join([part.values for part in parts])
        for name, index in _states(layer):
            getattr(layer, name)[index] = torch.cat([getattr(part, name)[index] for part in parts])
    return merged


def reduce_cache(cache: Any, rows: list[int], length: int) -> Any:
    """A cache of some rows, without the padding beyond `length`. The original is unchanged."""
    reduced = _clone(cache, length)
    for layer in reduced.layers:
        if _holds_kv(layer):
            layer.keys = layer.keys[rows, :, -length:]
            layer.values = layer.values[rows, :, -length:]
        for name, index in _states(layer):
            getattr(layer, name)[index] = getattr(layer, name)[index][rows]
    return reduced


def _clone(cache: Any, length: int) -> Any:
    """A copy that counts `length` tokens, and shares the tensors but nothing that holds them."""
    clone = copy.copy(cache)
    clone.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in clone.layers:
        fields = vars(layer)
        fields.update({name: dict(value) for name, value in fields.items() if type(value) is dict})
        if "cumulative_length" in fields:
            layer.cumulative_length = length
        if "cumulative_length_linear" in fields:
            layer.cumulative_length_linear = torch.full_like(layer.cumulative_length_linear, length)
    return clone


def _holds_kv(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def _states(layer: Any) -> list[tuple[str, int]]:
    """Where a recurrent layer keeps its states, which have a row per sequence and no padding."""
    return [
        (name, index)
        for name in ("conv_states", "recurrent_states")
        for index, state in getattr(layer, name, {}).items()
        if state is not None
    ]


def _pad_and_join(parts: list[Tensor]) -> Tensor:
    """[rows, heads, tokens, width] each. A sliding layer's tokens stop at its window."""
    length = max(part.shape[2] for part in parts)
    return torch.cat([functional.pad(part, (0, 0, length - part.shape[2], 0)) for part in parts])
