"""Whisper's tokens: text, then the markers of language and task, then timestamps."""

import re
from collections.abc import Iterator, Sequence
from typing import Any
from unicodedata import category

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from xinf.errors import InvalidRequestError

_MULTILINGUAL_SIZE = 51_865  # English-only checkpoints have the markers too, but one token fewer
_UNSPACED = frozenset({"ja", "lo", "my", "th", "yue", "zh"})


class Vocabulary:
    """Read from the tokenizer, since many fine-tunes have lost their generation config."""

    def __init__(self, tokenizer: Any, config: Any) -> None:
        ids: dict[str, int] = tokenizer.get_vocab()
        self._tokenizer = tokenizer.backend_tokenizer
        self.max_length: int = config.max_target_positions
        self.end = ids["<|endoftext|>"]  # every token before it is text
        self.start = ids["<|startoftranscript|>"]
        self.no_timestamps = ids["<|notimestamps|>"]
        self.no_speech = self.no_timestamps - 1  # whose name differs between checkpoints
        self.first_timestamp = self.no_timestamps + 1
        self._previous = ids["<|startofprev|>"]
        self._tasks = {False: ids["<|transcribe|>"], True: ids["<|translate|>"]}
        self.is_multilingual: bool = config.vocab_size >= _MULTILINGUAL_SIZE
        codes = LANGUAGES if self.is_multilingual else ["en"]
        self.languages = {code: ids[f"<|{code}|>"] for code in codes if f"<|{code}|>" in ids}

    def language_code(self, given: str) -> str:
        """From a code, a locale such as pt-BR, or an English name."""
        code: str = TO_LANGUAGE_CODE.get(given.lower()) or re.split("[-_]", given.lower())[0]
        if code not in self.languages:
            raise InvalidRequestError(
                f"language: this model does not know {given!r}. "
                f"Leave it out, or choose from {', '.join(sorted(self.languages))}.",
                param="language",
            )
        return code

    @staticmethod
    def language_name(code: str) -> str:
        return LANGUAGES[code]

    def context(self, prompt: str) -> tuple[int, ...]:
        """As much of the prompt's end as Whisper was trained to read."""
        if not prompt.strip():
            return ()
        # Not `encode`, which would take "<|en|>" in a prompt for the marker.
        pieces = self._tokenizer.pre_tokenizer.pre_tokenize_str(f" {prompt.strip()}")
        ids = [token.id for piece, _ in pieces for token in self._tokenizer.model.tokenize(piece)]
        return (self._previous, *ids[-(self.max_length // 2 - 1) :])

    def opening(self, language: str, translate: bool) -> tuple[int, ...]:
        if not self.is_multilingual:
            return (self.start,)
        return (self.start, self.languages[language], self._tasks[translate])

    def text(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode([token for token in tokens if token < self.end]))

    def words(self, tokens: Sequence[int], language: str) -> list[tuple[str, int, int]]:
        """Each word with its punctuation, and where in `tokens` its spoken part starts and ends."""
        words: list[tuple[str, int, int]] = []
        for text, start, end in self._pieces(tokens):
            is_new = text[:1].isspace() or (language in _UNSPACED and text[:1].isalnum())
            if words and not is_new:
                before, start, end_before = words.pop()
                is_spoken = any(not category(character).startswith("P") for character in text)
                text, end = before + text, end if is_spoken else end_before
            words.append((text, start, end))
        return [(text.strip(), start, end) for text, start, end in words if text.strip()]

    def _pieces(self, tokens: Sequence[int]) -> Iterator[tuple[str, int, int]]:
        """The shortest runs of tokens that end on a whole character."""
        start = 0
        for end in range(1, len(tokens) + 1):
            text = self.text(tokens[start:end])
            if not text.endswith("\N{REPLACEMENT CHARACTER}") or end == len(tokens):
                yield text, start, end
                start = end
