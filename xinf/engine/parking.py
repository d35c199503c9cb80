"""Keeps idle contexts' pages, for as long as no request needs them."""

from collections import OrderedDict
from dataclasses import dataclass, replace

from xinf.engine.history import History
from xinf.engine.page_pool import PagePool
from xinf.engine.sequence import Sequence
from xinf.engine.step import DROPPED


@dataclass(frozen=True, slots=True)
class _Parked:
    pages: tuple[int, ...]
    prefixes: tuple[int, ...]
    num_tokens: int
    logits: object  # after the last of them, or None


class Parking:
    """Hands out pages as the pool does, but takes them from idle contexts when it must.

    A context that is not here has lost nothing: its next request computes its history again.
    """

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._parked: OrderedDict[str, _Parked] = OrderedDict()  # least recently used first

    def admit(self, sequence: Sequence) -> bool:
        context_id = sequence.request.context_id
        if context_id is not None and context_id in self._parked:
            self._rewind_for(sequence, context_id)
        while not self._try_to_admit(sequence):
            if not self._evict(sparing=context_id):
                return False
        return True

    def grow(self, sequence: Sequence) -> bool:
        while not self._pool.grow(sequence):
            if not self._evict():
                return False
        return True

    def park(self, context_id: str, sequence: Sequence) -> None:
        """Hold on to the pages of a finished sequence, which is about to be released."""
        pages, prefixes = tuple(sequence.pages), tuple(sequence.prefixes)
        self._put(context_id, _Parked(pages, prefixes, len(sequence.tokens), sequence.logits))
        self.trim(context_id, sequence.request.history, sequence.num_computed_tokens)

    def is_ready(self, context_id: str, length: int) -> bool:
        """Whether the token after `length` others can be sampled with no forward pass."""
        parked = self._parked.get(context_id)
        return parked is not None and parked.num_tokens == length and parked.logits is not None

    def fork(self, context_id: str, new_id: str) -> None:
        if parked := self._parked.get(context_id):
            self._put(new_id, parked)

    def trim(self, context_id: str, history: History, length: int) -> None:
        """Keep only what the tokens from `length` on will read."""
        if (parked := self._parked.get(context_id)) is None:
            return
        pool = self._pool
        if length < parked.num_tokens:
            pages, full = pool.pages_for(length), length // pool.page_size
            parked = _Parked(parked.pages[:pages], parked.prefixes[:full], length, None)
        unread = set(history.mask_at(parked.num_tokens).dropped_pages(pool.page_size))
        if any(page == DROPPED and at not in unread for at, page in enumerate(parked.pages)):
            self.forget(context_id)  # it has gone back to before a drop
            return
        kept = (DROPPED if at in unread else page for at, page in enumerate(parked.pages))
        self._put(context_id, replace(parked, pages=tuple(kept)))

    def forget(self, context_id: str) -> None:
        if parked := self._parked.pop(context_id, None):
            self._pool.let_go(parked.pages)

    def clear(self) -> None:
        while self._evict():
            pass

    def _rewind_for(self, sequence: Sequence, context_id: str) -> None:
        request = sequence.request
        if request.reading is None and self.is_ready(context_id, len(sequence.tokens)):
            return
        self.trim(context_id, request.history, sequence.max_reused_tokens)
        parked = self._parked.get(context_id)
        if parked and parked.num_tokens < self._pool.count_cached_tokens(sequence):
            self.forget(context_id)

    def _try_to_admit(self, sequence: Sequence) -> bool:
        context_id = sequence.request.context_id
        if context_id is None or (parked := self._parked.get(context_id)) is None:
            return self._pool.admit(sequence)
        if not self._pool.take_over(sequence, parked.pages, parked.prefixes, parked.num_tokens):
            return False
        sequence.logits = parked.logits if sequence.is_computed else None
        del self._parked[context_id]
        return True

    def _put(self, context_id: str, parked: _Parked) -> None:
        self._pool.hold(parked.pages)
        self.forget(context_id)
        self._parked[context_id] = parked

    def _evict(self, sparing: str | None = None) -> bool:
        oldest = next((each for each in self._parked if each != sparing), None)
        if oldest is not None:
            self.forget(oldest)
        return oldest is not None
