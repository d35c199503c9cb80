"""Guesses a sequence's next tokens by prompt lookup: what followed its last few the last time."""

from collections.abc import Sequence

_MATCH = 3  # tokens that must have occurred before


class Drafter:
    """One sequence's. It guesses further while it is right, since wrong guesses cost compute."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}  # where each run of tokens last ended
        self._num_indexed = _MATCH
        self._reach = 2

    def guess(self, tokens: Sequence[int], limit: int) -> tuple[int, ...]:
        for end in range(self._num_indexed, len(tokens)):
            self._ends[tuple(tokens[end - _MATCH : end])] = end
        self._num_indexed = max(self._num_indexed, len(tokens))
        if (end := self._ends.get(tuple(tokens[-_MATCH:]), 0)) == 0:
            return ()
        period = len(tokens) - end  # a guess that reaches the present goes round again
        return tuple(tokens[end + at % period] for at in range(min(limit, self._reach)))

    def note(self, num_guessed: int, num_right: int) -> None:
        self._reach = 2 * num_right if num_right == num_guessed else num_right + 1
