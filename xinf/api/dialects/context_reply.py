"""Words a generation in a context."""

from xinf.api.context_directory import Record
from xinf.api.dialects.openai_reply import usage_of
from xinf.api.replies import Json, event
from xinf.errors import XinfError
from xinf.model.llm.deltas import Delta, text_of
from xinf.model.llm.generation import Ending
from xinf.model.tasks import Answer


class ContextReply:
    """A stream's events have only `text`, except the last, which is a whole reply without it."""

    def __init__(self, record: Record) -> None:
        self._record = record

    def whole(self, deltas: list[Delta], ending: Ending) -> Json:
        outcome = ending.result if isinstance(ending, Answer) else None  # unless aborted at once
        return self._record.describe(outcome).model_dump() | {
            "text": text_of(deltas),
            "tokens": outcome.tokens if outcome else [],
            "logprobs": outcome.logprobs if outcome else [],
            "finish_reason": ending.reason,
            "usage": usage_of(ending),
        }

    def opening(self) -> str:
        return ""

    def events(self, deltas: list[Delta]) -> str:
        return event({"text": text}) if (text := text_of(deltas)) else ""

    def closing(self, ending: Ending) -> str:
        return event(self.whole([], ending)) + "data: [DONE]\n\n"

    def failure(self, error: XinfError) -> str:
        return event(self._record.explain(error).to_body())
