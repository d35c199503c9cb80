"""Finds the page that already holds the KV for some tokens after some prefix."""

from itertools import count
from typing import NamedTuple

EMPTY_PREFIX = 0

Content = tuple[int | tuple[int, bytes] | None, ...]
"""A page's adapter and tokens, and then the start and digest of each image that begins in it."""

_Key = tuple[int, Content]


class Entry(NamedTuple):
    page: int
    prefix: int  # names all the tokens up to the end of this page, and is never reused


class PrefixIndex:
    """A trie of full pages. Keys hold the tokens themselves, so a hit is never a collision."""

    def __init__(self) -> None:
        self._entries: dict[_Key, Entry] = {}
        self._keys: dict[int, _Key] = {}
        self._prefixes = count(EMPTY_PREFIX + 1)

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def find(self, prefix: int, content: Content) -> Entry | None:
        return self._entries.get((prefix, content))

    def add(self, prefix: int, content: Content, page: int) -> Entry:
        """Record `page`, unless another page holds the same. Either way, return the entry."""
        key = (prefix, content)
        if key not in self._entries:
            self._entries[key] = Entry(page, next(self._prefixes))
            self._keys[page] = key
        return self._entries[key]

    def discard(self, page: int) -> None:
        if page in self._keys:
            del self._entries[self._keys.pop(page)]
