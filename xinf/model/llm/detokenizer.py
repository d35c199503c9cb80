"""Turns a growing list of tokens into text, a piece at a time."""

from collections.abc import Callable, Mapping, Sequence

_INCOMPLETE = "\ufffd"  # what a character decodes to until its last byte arrives
_MAX_HELD_TOKENS = 32  # past this the bytes are not incomplete but invalid
_MAX_CONTEXT_TOKENS = 8


class Detokenizer:
    """The pieces add up to what decoding all the tokens at once gives.

    A token's text depends on what precedes it (a leading space is dropped at the start), so new
    tokens are decoded behind the last piece's tokens, and that piece's text is cut off again.
    `tokenizers.DecodeStream` does the same, but cannot flush what it holds when the output ends.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        continuing: Sequence[int] = (),
        visible: Mapping[int, str] | None = None,
    ) -> None:
        """`visible` has the text of the special tokens that should not be left out."""
        self._visible = visible or {}
        self._decode = decode
        self._context: list[int] = []
        self._context_chars = 0
        self._held: list[int] = []
        for count in range(1, min(len(continuing), _MAX_CONTEXT_TOKENS) + 1):
            tail = list(continuing[-count:])
            if (text := decode(tail)) and _INCOMPLETE not in text:
                self._context, self._context_chars = tail, len(text)
                break

    def push(self, token_id: int) -> str:
        if token_id in self._visible:
            piece, self._held = self.held_text(), []
            return piece + self._visible[token_id]
        self._held.append(token_id)
        piece = self.held_text()
        if piece.endswith(_INCOMPLETE) and len(self._held) < _MAX_HELD_TOKENS:
            return ""
        if piece or self._decode(self._held * 2):
            self._context, self._context_chars = self._held, len(self._decode(self._held))
        # Otherwise it was a special token, which has no text and so cannot serve as context.
        self._held = []
        return piece

    def held_text(self) -> str:
        """What is left when the output ends in the middle of a character."""
        return self._decode(self._context + self._held)[self._context_chars :]
