"""A context's log: all that its KV depends on, so that the KV can be computed again exactly."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter, itemgetter
from typing import Self

Ranges = tuple[tuple[int, int], ...]
"""Positions as (start, end), without the end. They are in order, and no two touch."""

STAND_IN = 0  # the token at a position whose input is an embedding

_START = attrgetter("start")
_RANGE_BYTES = 64


@dataclass(frozen=True, slots=True)
class Mask:
    """What the tokens from `start` on do not see, up to the next mask."""

    start: int = 0
    hidden: Ranges = ()
    dropped: Ranges = ()  # the part of `hidden` that is never shown again

    def dropped_pages(self, page_size: int) -> Iterator[int]:
        """The numbers of those that hold dropped tokens only."""
        for start, end in self.dropped:
            yield from range(-(-start // page_size), end // page_size)


@dataclass(frozen=True, slots=True)
class History:
    """Immutable, so a fork shares it, and an operation that fails has changed nothing."""

    tokens: tuple[int, ...] = ()
    masks: tuple[Mask, ...] = (Mask(),)  # by start. The last is in force
    embeddings: tuple[tuple[int, bytes], ...] = ()  # by position: a row of float32

    @property
    def mask(self) -> Mask:
        return self.masks[-1]

    @property
    def plain_end(self) -> int | None:
        """The first position whose KV does not follow from the tokens alone."""
        ends = [mask.start for mask in self.masks[1:2]] + [at for at, _ in self.embeddings[:1]]
        return min(ends, default=None)

    @property
    def num_bytes(self) -> int:
        """Roughly, and apart from the tokens."""
        num_ranges = sum(1 + len(mask.hidden) + len(mask.dropped) for mask in self.masks)
        return num_ranges * _RANGE_BYTES + sum(len(row) for _, row in self.embeddings)

    def mask_at(self, position: int) -> Mask:
        return self.masks[bisect_right(self.masks, position, key=_START) - 1]

    def end_of_mask(self, position: int, length: int) -> int:
        """How far a chunk that starts at `position` may go, since a chunk has one mask."""
        following = bisect_right(self.masks, position, key=_START)
        return min(self.masks[following].start, length) if following < len(self.masks) else length

    def embeddings_in(self, start: int, end: int) -> tuple[tuple[int, bytes], ...]:
        first, last = (bisect_left(self.embeddings, at, key=itemgetter(0)) for at in (start, end))
        return self.embeddings[first:last]

    def extended(self, tokens: Iterable[int]) -> Self:
        return replace(self, tokens=(*self.tokens, *tokens))

    def with_embeddings(self, rows: Sequence[bytes]) -> Self:
        embeddings = (*self.embeddings, *enumerate(rows, len(self.tokens)))
        return replace(self.extended([STAND_IN] * len(rows)), embeddings=embeddings)

    def truncated(self, length: int) -> Self:
        """The tokens that stay are as hidden as they were."""
        gone = ((length, len(self.tokens)),)
        shorter = replace(
            self, tokens=self.tokens[:length], embeddings=self.embeddings_in(0, length)
        )
        return shorter._under(without(self.mask.hidden, gone), without(self.mask.dropped, gone))

    def masked(self, hide: Ranges = (), show: Ranges = (), *, drop: bool = False) -> Self:
        """Show, and then hide. Nothing shows a dropped token."""
        dropped = joined((*self.mask.dropped, *(hide if drop else ())))
        return self._under(joined((*without(self.mask.hidden, show), *hide, *dropped)), dropped)

    def _under(self, hidden: Ranges, dropped: Ranges) -> Self:
        length = len(self.tokens)
        earlier = self.masks[: max(bisect_left(self.masks, length, key=_START), 1)]
        is_new = (hidden, dropped) != (earlier[-1].hidden, earlier[-1].dropped)
        return replace(self, masks=(*earlier, Mask(length, hidden, dropped)) if is_new else earlier)


def joined(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """From any that may be empty, overlap or be out of order."""
    union: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if union and start <= union[-1][1]:
            union[-1] = union[-1][0], max(end, union[-1][1])
        elif start < end:
            union.append((start, end))
    return tuple(union)


def without(ranges: Ranges, removed: Ranges) -> Ranges:
    left = []
    for start, end in ranges:
        first = bisect_right(removed, start, key=itemgetter(1))
        last = bisect_left(removed, end, key=itemgetter(0))
        for cut_start, cut_end in removed[first:last]:
            left.append((start, cut_start))
            start = cut_end
        left.append((start, end))
    return joined(left)
