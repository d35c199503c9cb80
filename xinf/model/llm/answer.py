"""A whole request's reply: its choices' parts on their way out, and its ending."""

from collections.abc import Sequence
from typing import Protocol

from xinf.engine.request import FinishReason
from xinf.model.llm.choice import Choice
from xinf.model.llm.deltas import Delta, Part, coalesce
from xinf.model.llm.generation import Ending, GenerationRequest
from xinf.model.llm.latency import combined


class Sink(Protocol):
    """Where a request's results go: any number of deltas, then one ending."""

    def write(self, request_id: str, deltas: list[Delta]) -> None: ...

    def end(self, request_id: str, ending: Ending) -> None: ...


class Answer:
    def __init__(self, request: GenerationRequest, choices: Sequence[Choice], sink: Sink) -> None:
        self.id = request.id
        self.choices = choices
        self._request = request
        self._sink = sink
        self._unsent: list[list[Delta]] = [[] for _ in choices]

    @property
    def is_complete(self) -> bool:
        return all(choice.reason is not None for choice in self.choices)

    def write(self, choice: Choice, parts: list[Part]) -> None:
        deltas = [Delta(choice.index, part) for part in parts]
        if not self._request.stream:
            coalesce(self._unsent[choice.index], deltas)
        elif deltas:
            self._sink.write(self.id, deltas)

    def end(self, error: str | None = None) -> None:
        self._sink.end(self.id, self.close(error))

    def close(self, error: str | None = None) -> Ending:
        """Send all but the ending."""
        if any(self._unsent) and error is None:
            self._sink.write(self.id, [delta for own in self._unsent for delta in own])
        firsts = self.choices[:: self._request.n]  # the others find their prompt cached by these
        return Ending(
            reason=self._reason() if error is None else "error",
            prompt_tokens=sum(len(choice.request.prompt) for choice in firsts),
            cached_tokens=sum(choice.cached_tokens for choice in firsts),
            completion_tokens=sum(choice.completion_tokens for choice in self.choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
            error=error,
            latency=combined(choice.clock.latency for choice in self.choices),
        )

    def _reason(self) -> FinishReason:
        reasons = {choice.reason for choice in self.choices}
        return "abort" if "abort" in reasons else "length" if "length" in reasons else "stop"
