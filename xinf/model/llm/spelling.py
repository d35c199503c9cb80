"""Tokens as bytes and as text, special ones included."""

import threading
from collections.abc import Sequence
from itertools import groupby

from xinf.model.llm.vocabulary import Vocabulary


class Spelling:
    """Slow, so for threads other than the event loop's."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self.special = {token_id: text for text, token_id in vocabulary.special_tokens.items()}
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._pieces: Sequence[bytes] = ()
        self._lock = threading.Lock()

    def pieces(self) -> Sequence[bytes]:
        """Read when first needed. A model may have more ids than tokens: those are empty."""
        with self._lock:
            if not self._pieces:
                known = self._vocabulary.pieces()[: self._vocab_size]
                self._pieces = [*known, *[b""] * (self._vocab_size - len(known))]
            return self._pieces

    def text(self, token_ids: Sequence[int]) -> str:
        return "".join(
            "".join(self.special[token_id] for token_id in run)
            if is_special
            else self._vocabulary.decode(list(run))
            for is_special, run in groupby(token_ids, self.special.__contains__)
        )
