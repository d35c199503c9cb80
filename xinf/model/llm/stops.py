"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Lets text through only once it cannot be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self.held = ""  # to be sent if the output ends without a match
        self.matched: str | None = None

    def push(self, piece: str) -> str:
        if not self._stops:
            return piece
        text = self.held + piece
        # The stop that is completed first wins, so the result is the same however text is split.
        spans = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans:
            end, start = min(spans)
            self.held, self.matched = "", text[start:end]
            return text[:start]
        safe = min(_start_of_partial_match(text, stop) for stop in self._stops)
        self.held = text[safe:]
        return text[:safe]


def _start_of_partial_match(text: str, stop: str) -> int:
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
