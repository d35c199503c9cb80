"""Measures and cuts texts in a model's tokens, without reading much more than the model will."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tokenizers import Encoding, Tokenizer

_READ_CHARS = 2**16  # a text up to this long is counted exactly
_TEXTS_AT_ONCE = 32


@dataclass(frozen=True, slots=True)
class Measure:
    text: str
    encoding: Encoding  # with no special tokens
    is_whole: bool  # if not, only the text's start was read

    @property
    def tokens(self) -> int:
        return len(self.encoding)

    def piece(self, start: int, stop: int) -> str:
        """The text of these tokens."""
        first = self._span(start)[0] if start else 0
        if stop >= self.tokens:
            return self.text[first:]
        return self.text[first : self._span(stop - 1)[1]]

    def _span(self, token: int) -> tuple[int, int]:
        return self.encoding.token_to_chars(token) or (len(self.text), len(self.text))


class Ruler:
    """Has its own copy of the tokenizer, since the model's is set anew for each batch."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def count(self, text: str) -> int:
        return len(self._encode([text])[0])

    def measure(self, texts: Sequence[str], enough: int) -> Iterator[Measure]:
        """Of each text, all of it or more than `enough` tokens."""
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            group = texts[start : start + _TEXTS_AT_ONCE]
            heads = self._encode([text[:_READ_CHARS] for text in group])
            for text, encoding in zip(group, heads, strict=True):
                read = _READ_CHARS
                while read < len(text) and len(encoding) <= enough:
                    read *= 4
                    [encoding] = self._encode([text[:read]])
                yield Measure(text, encoding, read >= len(text))

    def _encode(self, texts: list[str]) -> list[Encoding]:
        # Unlike `encode`, this lets other threads run.
        encodings: list[Encoding] = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return encodings
