"""Who holds which KV pages. Every page is used, cached or free."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Reversible

from xinf.engine.prefix_index import EMPTY_PREFIX, Content, Entry, PrefixIndex
from xinf.engine.sequence import Sequence
from xinf.engine.step import DROPPED


class PagePool:
    def __init__(self, num_pages: int, page_size: int, *, cache_prefixes: bool) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.copies: list[tuple[int, int]] = []  # that the next step must make, for it to take
        self._cache_prefixes = cache_prefixes
        self._index = PrefixIndex()
        self._holders: Counter[int] = Counter()
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        # A stack, so that memory already touched is reused before any other.
        self._free = list(reversed(range(num_pages)))

    @property
    def num_used(self) -> int:
        return len(self._holders)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_free(self) -> int:
        return len(self._free)

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def count_cached_tokens(self, sequence: Sequence) -> int:
        """How many of its tokens the sequence would not compute, if it were admitted now."""
        return len(self._longest_prefix(sequence)) * self.page_size

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence pages for all its tokens, cached ones first. All or nothing."""
        hits = self._longest_prefix(sequence)
        num_shared = sum(hit.page in self._holders for hit in hits)
        end = sequence.end_of_mask(len(hits) * self.page_size)
        if self.pages_for(end) - num_shared > self.num_pages - self.num_used:
            return False
        for hit in hits:
            self._cached.pop(hit.page, None)
            self._holders[hit.page] += 1
            sequence.pages.append(hit.page)
            sequence.prefixes.append(hit.prefix)
        sequence.num_scheduled_tokens = sequence.num_computed_tokens = len(hits) * self.page_size
        return self.grow(sequence)

    def take_over(
        self, sequence: Sequence, pages: tuple[int, ...], prefixes: tuple[int, ...], num_tokens: int
    ) -> bool:
        """Admit a sequence on the pages that its context holds. All or nothing.

        It will write to the last one if that is not full, so it copies one that others hold.
        """
        unfilled = pages[-1] if num_tokens % self.page_size else None
        must_copy = unfilled is not None and self._holders[unfilled] > 1
        num_missing = self.pages_for(sequence.end_of_mask(num_tokens)) - len(pages) + must_copy
        if num_missing > self.num_pages - self.num_used:
            return False
        sequence.pages, sequence.prefixes = list(pages), list(prefixes)
        sequence.num_scheduled_tokens = sequence.num_computed_tokens = num_tokens
        if unfilled is not None and must_copy:
            sequence.pages[-1] = self._allocate()
            self.copies.append((unfilled, sequence.pages[-1]))
            self.let_go([unfilled])
        elif unfilled is not None:
            self._index.discard(unfilled)  # it was full until a truncation
        return self.grow(sequence)

    def num_missing(self, sequence: Sequence) -> int:
        end = sequence.end_of_mask(sequence.num_scheduled_tokens)
        return max(self.pages_for(end) - len(sequence.pages), 0)

    def grow(self, sequence: Sequence) -> bool:
        """Add the pages that the sequence's next tokens need. All or nothing."""
        if not (num_missing := self.num_missing(sequence)):
            return True
        self._shed(sequence)
        if num_missing > self.num_pages - self.num_used:
            return False
        sequence.pages += [self._allocate() for _ in range(num_missing)]
        return True

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Add pages for tokens that it does not have yet, if nobody has to give any up."""
        num_missing = self.pages_for(length) - len(sequence.pages)
        if num_missing > self.num_pages - self.num_used:
            return False
        sequence.pages += [self._allocate() for _ in range(num_missing)]
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offer the sequence's full pages to others.

        This happens on scheduling rather than on completion, so that requests which arrive
        together compute their common prefix once.
        """
        if not self._cache_prefixes:
            return
        num_full = self._plain_pages(
            sequence, min(sequence.num_scheduled_tokens, len(sequence.tokens))
        )
        for number in range(len(sequence.prefixes), num_full):
            prefix = sequence.prefixes[-1] if number else EMPTY_PREFIX
            entry = self._index.add(prefix, self._content(sequence, number), sequence.pages[number])
            sequence.prefixes.append(entry.prefix)

    def release(self, sequence: Sequence) -> None:
        self.let_go(sequence.pages)
        sequence.pages.clear()
        sequence.prefixes.clear()
        sequence.num_scheduled_tokens = sequence.num_computed_tokens = 0

    def hold(self, pages: Iterable[int]) -> None:
        """Count one more holder of pages that are in use."""
        self._holders.update(page for page in pages if page != DROPPED)

    def let_go(self, pages: Reversible[int]) -> None:
        # Last page first: a prefix must outlive its continuations, which are useless without it.
        for page in reversed(pages):
            if page == DROPPED:
                continue
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._index:
                self._cached[page] = None
            else:
                self._free.append(page)

    def forget_prefixes(self) -> None:
        while self._cached:
            self._evict()
        self._index = PrefixIndex()

    def _allocate(self) -> int:
        if not self._free:
            self._evict()
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def _shed(self, sequence: Sequence) -> None:
        mask = sequence.request.history.mask_at(sequence.num_computed_tokens)
        for number in mask.dropped_pages(self.page_size):
            self.let_go([sequence.pages[number]])
            sequence.pages[number] = DROPPED

    def _plain_pages(self, sequence: Sequence, num_tokens: int) -> int:
        """Pages under a mask or after an embedding are not indexed. Only forks share them."""
        end = sequence.request.history.plain_end
        return (num_tokens if end is None else min(num_tokens, end)) // self.page_size

    def _evict(self) -> None:
        page, _ = self._cached.popitem(last=False)
        self._index.discard(page)
        self._free.append(page)

    def _longest_prefix(self, sequence: Sequence) -> list[Entry]:
        hits: list[Entry] = []
        for number in range(self._plain_pages(sequence, sequence.max_reused_tokens)):
            prefix = hits[-1].prefix if hits else EMPTY_PREFIX
            hit = self._index.find(prefix, self._content(sequence, number))
            if hit is None:
                break
            hits.append(hit)
        return hits

    def _content(self, sequence: Sequence, number: int) -> Content:
        start, end = number * self.page_size, (number + 1) * self.page_size
        images = [(i.start, i.digest) for i in sequence.request.images if start <= i.start < end]
        adapter = sequence.adapter.serial if sequence.adapter else None
        return (adapter, *sequence.tokens[start:end], *images)
