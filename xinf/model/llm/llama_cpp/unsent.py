"""Finds the tokens that llama.cpp counts but does not stream.

While its text ends inside a character it sends nothing. Then it sends all of the text, with the
id of the last token only. Emoji and much of Chinese take several tokens for a character.
"""

from collections.abc import Sequence
from functools import cache

_MAX_EXACT = 64  # tokens. A longer run is noise, and not worth a search


class Speller:
    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        self._ids = {piece: token_id for token_id, piece in enumerate(pieces) if piece}
        self._longest = max(map(len, self._ids))

    def restore(self, text: str, count: int, last_id: int) -> tuple[int, ...]:
        """`count` tokens that spell `text` and end with `last_id`.

        llama.cpp replaces bytes that are not UTF-8. Then only the text is sure to be kept.
        """
        data, tail = text.encode(), self._pieces[last_id]
        if not data.endswith(tail):
            return self.spell(data)
        head = data.removesuffix(tail)
        exact = self._exactly(head, count - 1) if count <= _MAX_EXACT else None
        return (*(exact or self.spell(head)), last_id)

    def _exactly(self, data: bytes, count: int) -> tuple[int, ...] | None:
        @cache
        def search(start: int, count: int) -> tuple[int, ...] | None:
            if not count or start == len(data):
                return None if count or start < len(data) else ()
            for token_id, end in self._starting_at(data, start):
                if (rest := search(end, count - 1)) is not None:
                    return token_id, *rest
            return None

        return search(0, count)

    def spell(self, data: bytes) -> tuple[int, ...]:
        """In tokens as long as can be."""
        token_ids, start = [], 0
        while start < len(data):
            if found := self._starting_at(data, start):
                token_id, start = found[0]
                token_ids.append(token_id)
            else:
                start += 1
        return tuple(token_ids)

    def _starting_at(self, data: bytes, start: int) -> list[tuple[int, int]]:
        """Each token that fits here, with its end. The longest is first, as a tokenizer has it."""
        ends = range(min(start + self._longest, len(data)), start, -1)
        return [(self._ids[data[start:end]], end) for end in ends if data[start:end] in self._ids]
