"""Who holds which KV pages. Every page is used, cached or free."""

from collections import Counter, OrderedDict

from xinf.engine.prefix_index import EMPTY_PREFIX, Content, Entry, PrefixIndex
from xinf.engine.sequence import Sequence


class PagePool:
    def __init__(self, num_pages: int, page_size: int, *, cache_prefixes: bool) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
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
        if self.pages_for(len(sequence.tokens)) - num_shared > self.num_pages - self.num_used:
            return False
        for hit in hits:
            self._cached.pop(hit.page, None)
            self._holders[hit.page] += 1
            sequence.pages.append(hit.page)
            sequence.prefixes.append(hit.prefix)
        sequence.num_scheduled_tokens = sequence.num_computed_tokens = len(hits) * self.page_size
        return self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Add the pages that the sequence's newest tokens need. All or nothing."""
        num_missing = self.pages_for(len(sequence.tokens)) - len(sequence.pages)
        if num_missing > self.num_pages - self.num_used:
            return False
        for _ in range(num_missing):
            if not self._free:
                self._evict()
            page = self._free.pop()
            self._holders[page] = 1
            sequence.pages.append(page)
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offer the sequence's full pages to others.

        This happens on scheduling rather than on completion, so that requests which arrive
        together compute their common prefix once.
        """
        if not self._cache_prefixes:
            return
        num_full = sequence.num_scheduled_tokens // self.page_size
        for number in range(len(sequence.prefixes), num_full):
            prefix = sequence.prefixes[-1] if number else EMPTY_PREFIX
            entry = self._index.add(prefix, self._content(sequence, number), sequence.pages[number])
            sequence.prefixes.append(entry.prefix)

    def release(self, sequence: Sequence) -> None:
        # Last page first: a prefix must outlive its continuations, which are useless without it.
        for page in reversed(sequence.pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._index:
                self._cached[page] = None
            else:
                self._free.append(page)
        sequence.pages.clear()
        sequence.prefixes.clear()
        sequence.num_scheduled_tokens = sequence.num_computed_tokens = 0

    def forget_prefixes(self) -> None:
        while self._cached:
            self._evict()
        self._index = PrefixIndex()

    def _evict(self) -> None:
        page, _ = self._cached.popitem(last=False)
        self._index.discard(page)
        self._free.append(page)

    def _longest_prefix(self, sequence: Sequence) -> list[Entry]:
        if sequence.owes_prompt_scores:  # which a cached page does not hold
            return []
        hits: list[Entry] = []
        # The last token is always computed: its logits are not cached.
        for number in range((len(sequence.tokens) - 1) // self.page_size):
            prefix = hits[-1].prefix if hits else EMPTY_PREFIX
            hit = self._index.find(prefix, self._content(sequence, number))
            if hit is None:
                break
            hits.append(hit)
        return hits

    def _content(self, sequence: Sequence, number: int) -> Content:
        start, end = number * self.page_size, (number + 1) * self.page_size
        images = [(i.start, i.digest) for i in sequence.request.images if start <= i.start < end]
        return (*sequence.tokens[start:end], *images)
