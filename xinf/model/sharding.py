"""Divides a model's layers among stages, in proportion to their free memory. Pure."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from xinf.model.blocks import Blocks

Layers = tuple[int, int]  # without the end


def divide(blocks: Blocks, rooms: Sequence[int], tokens: int) -> list[Layers] | None:
    """Each stage's layers, or `None` if no legal cuts let them all fit with KV for `tokens`.

    It takes the least sum of load squared over room, which is where loads follow the rooms.
    """
    num_layers = len(blocks.kv_bytes_per_token)
    kv_before = list(accumulate(blocks.kv_bytes_per_token, initial=0))
    # For each layer that the stages so far could end before: the least cost, and its cuts.
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, (0,))}
    for index, whole_room in enumerate(rooms):
        room, reached = whole_room - blocks.overhead_bytes, {}
        for end in blocks.cuts if index < len(rooms) - 1 else (num_layers,):
            options = []
            for start, (cost, cuts) in best.items():
                load = blocks.weight_bytes(start, end) + tokens * (
                    kv_before[end] - kv_before[start]
                )
                if start < end and load <= room:
                    options.append((cost + load * load / max(room, 1), (*cuts, end)))
            if options:
                reached[end] = min(options)
        best = reached
    return list(pairwise(best[num_layers][1])) if best else None


def spare_tokens(blocks: Blocks, rooms: Sequence[int], stages: Sequence[Layers]) -> int:
    """For how many tokens every stage has room beside its weights."""
    return min(
        (room - blocks.overhead_bytes - blocks.weight_bytes(*own)) // max(blocks.kv_bytes(*own), 1)
        for room, own in zip(rooms, stages, strict=True)
    )
