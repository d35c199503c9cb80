"""Divides a model's layers among stages, in proportion to their free memory. Pure."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from xinf.model.blocks import Blocks

Layers = tuple[int, int]  # without the end


class _Plan(NamedTuple):
    cost: float
    bounds: tuple[int, ...]  # of the stages so far, from 0 on


def divide(blocks: Blocks, rooms: Sequence[int], tokens: int) -> list[Layers] | None:
    """Each stage's layers, or `None` if no legal cuts let them all fit with KV for `tokens`.

    It takes the least sum of load squared over room, which is where loads follow the rooms.
    """
    num_layers = len(blocks.kv_bytes_per_token)
    kv_before = accumulate(blocks.kv_bytes_per_token, initial=0)
    before = [blocks.weight_bytes(0, end) + tokens * kv for end, kv in enumerate(kv_before)]
    before[0] = 0
    plans = [_Plan(0.0, (0,))]
    for index, room in enumerate(rooms):
        ends = blocks.cuts if index < len(rooms) - 1 else (num_layers,)
        plans = list(_extended(plans, ends, before, room - blocks.overhead_bytes))
    return list(pairwise(plans[0].bounds)) if plans else None


def _extended(
    plans: Sequence[_Plan], ends: Sequence[int], before: Sequence[int], room: int
) -> Iterator[_Plan]:
    """The best plan with one more stage for each end, in order. `before` sums the layers' loads.

    The cost is convex, so a later end never has an earlier best start, and halving finds them all.
    """
    if not (plans and ends):
        return
    middle = len(ends) // 2
    end, options = ends[middle], []
    num_earlier = bisect_left(plans, end, key=lambda plan: plan.bounds[-1])
    for index, (cost, bounds) in enumerate(plans[:num_earlier]):
        if (load := before[end] - before[bounds[-1]]) <= room:
            options.append((cost + load * load / max(room, 1), index))
    cost, best = min(options, default=(0.0, num_earlier))
    yield from _extended(plans[: best + 1], ends[:middle], before, room)
    if options:
        yield _Plan(cost, (*plans[best].bounds, end))
    yield from _extended(plans[best:], ends[middle + 1 :], before, room)


def spare_tokens(blocks: Blocks, rooms: Sequence[int], stages: Sequence[Layers]) -> int:
    """For how many tokens every stage has room beside its weights."""
    return min(
        (room - blocks.overhead_bytes - blocks.weight_bytes(*own)) // max(blocks.kv_bytes(*own), 1)
        for room, own in zip(rooms, stages, strict=True)
    )
