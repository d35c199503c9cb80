"""Words a generation as OpenAI's chat and completion routes do."""

import codecs
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar
from uuid import uuid4

from xinf.api.replies import Json, event
from xinf.errors import XinfError
from xinf.model.llm.deltas import (
    CallArguments,
    CallStart,
    Delta,
    Finish,
    Reasoning,
    ScoredToken,
    Scores,
    Text,
)
from xinf.model.llm.generation import Ending
from xinf.protocol.openai import GenerationBody

_Said = Text | Reasoning | CallStart | CallArguments


@dataclass(slots=True)
class _News:
    """What a batch of deltas has for one choice."""

    parts: list[_Said] = field(default_factory=list)
    tokens: list[ScoredToken] = field(default_factory=list)
    finish_reason: str | None = None

    def joined(self, kind: type[Text | Reasoning]) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, kind))


def _by_choice(deltas: list[Delta]) -> defaultdict[int, _News]:
    choices: defaultdict[int, _News] = defaultdict(_News)
    for index, part in deltas:
        news = choices[index]
        if isinstance(part, Scores):
            news.tokens += part.tokens
        elif isinstance(part, Finish):
            news.finish_reason = part.reason
        elif isinstance(part, _Said):
            news.parts.append(part)
    return choices


class _Reply(ABC):
    """The `Dialect` of one reply. The two routes differ only in what a choice holds."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    nothing_new: ClassVar[Json]

    def __init__(self, body: GenerationBody, choices: int) -> None:
        self.id = f"{self.id_prefix}-{uuid4().hex}"
        self._envelope = {"id": self.id, "created": int(time.time()), "model": body.model}
        self._include_usage = body.stream_options.include_usage
        self._unfinished = set(range(choices))

    @abstractmethod
    def _whole_fields(self, news: _News) -> Json: ...

    @abstractmethod
    def _chunk_fields(self, index: int, news: _News) -> Iterator[Json]:
        """Of each chunk that the news takes."""

    @abstractmethod
    def _logprobs(self, index: int, tokens: Sequence[ScoredToken]) -> Json: ...

    def whole(self, deltas: list[Delta], ending: Ending) -> Json:
        news = _by_choice(deltas)
        choices = [
            self._choice(
                i,
                self._whole_fields(news[i]),
                news[i].tokens,
                news[i].finish_reason or ending.reason,
            )
            for i in sorted(self._unfinished)
        ]
        usage = usage_of(ending)
        return {**self._envelope, "object": self.whole_object, "choices": choices, "usage": usage}

    def opening(self) -> str:
        return ""

    def events(self, deltas: list[Delta]) -> str:
        choices = []
        for index, news in _by_choice(deltas).items():
            *earlier, last = list(self._chunk_fields(index, news)) or [self.nothing_new]
            choices += [self._choice(index, fields) for fields in earlier]
            if last is not self.nothing_new or news.tokens:
                choices.append(self._choice(index, last, news.tokens))
            if news.finish_reason:
                self._unfinished.discard(index)
                choices.append(self._choice(index, self.nothing_new, (), news.finish_reason))
        return "".join(map(self._chunk, choices))

    def closing(self, ending: Ending) -> str:
        events = [
            self._chunk(self._choice(index, self.nothing_new, (), ending.reason))
            for index in sorted(self._unfinished)
        ]
        if self._include_usage:
            events.append(self._event(choices=[], usage=usage_of(ending)))
        return "".join(events) + "data: [DONE]\n\n"

    def failure(self, error: XinfError) -> str:
        return event(error.to_body())

    def _choice(
        self,
        index: int,
        fields: Json,
        tokens: Sequence[ScoredToken] = (),
        finish_reason: str | None = None,
    ) -> Json:
        logprobs = self._logprobs(index, tokens) if tokens else None
        return {"index": index, **fields, "logprobs": logprobs, "finish_reason": finish_reason}

    def _chunk(self, choice: Json) -> str:
        no_usage_yet = {"usage": None} if self._include_usage else {}
        return self._event(choices=[choice], **no_usage_yet)

    def _event(self, **fields: Any) -> str:
        return event({**self._envelope, "object": self.chunk_object, **fields})


class ChatReply(_Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    nothing_new: ClassVar[Json] = {"delta": {}}

    def __init__(self, body: GenerationBody, choices: int) -> None:
        super().__init__(body, choices)
        self._calls_begun: Counter[int] = Counter()  # by choice

    def opening(self) -> str:
        fields = {"delta": {"role": "assistant", "content": ""}}
        return "".join(self._chunk(self._choice(i, fields)) for i in sorted(self._unfinished))

    def _whole_fields(self, news: _News) -> Json:
        message: Json = {"role": "assistant", "content": news.joined(Text)}
        if reasoning := news.joined(Reasoning):
            message["reasoning_content"] = reasoning
        calls = []
        for part in news.parts:
            if isinstance(part, CallStart):
                calls.append(_new_call(part.name))
            elif isinstance(part, CallArguments):
                calls[-1]["function"]["arguments"] += part.text
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message}

    def _chunk_fields(self, index: int, news: _News) -> Iterator[Json]:
        """A chunk has one kind of part, since many clients look for only one in each."""
        for part in news.parts:
            delta: Json
            match part:
                case Text(text):
                    delta = {"content": text}
                case Reasoning(text):
                    delta = {"reasoning_content": text}
                case CallStart(name):
                    delta = {"tool_calls": [{"index": self._calls_begun[index], **_new_call(name)}]}
                    self._calls_begun[index] += 1
                case CallArguments(text):
                    more = {"index": self._calls_begun[index] - 1, "function": {"arguments": text}}
                    delta = {"tool_calls": [more]}
            yield {"delta": delta}

    def _logprobs(self, index: int, tokens: Sequence[ScoredToken]) -> Json:
        def entry(piece: bytes, logprob: float | None) -> Json:
            token = piece.decode(errors="backslashreplace")
            return {"token": token, "logprob": logprob, "bytes": list(piece)}

        content = [
            entry(token.piece, token.logprob) | {"top_logprobs": [entry(*top) for top in token.top]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}


class _Offset:
    """Counts the characters of tokens, which may each hold a part of one."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0

    def advance(self, piece: bytes) -> int:
        """Returns where the piece begins."""
        start = self._characters
        self._characters += len(self._decoder.decode(piece))
        return start


class CompletionReply(_Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    nothing_new: ClassVar[Json] = {"text": ""}

    def __init__(self, body: GenerationBody, choices: int) -> None:
        super().__init__(body, choices)
        self._offsets: defaultdict[int, _Offset] = defaultdict(_Offset)  # by choice

    def _whole_fields(self, news: _News) -> Json:
        return {"text": news.joined(Text)}

    def _chunk_fields(self, index: int, news: _News) -> Iterator[Json]:
        if news.parts:
            yield self._whole_fields(news)

    def _logprobs(self, index: int, tokens: Sequence[ScoredToken]) -> Json:
        return {
            "tokens": [_spelled(token.piece) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [_likeliest(token) for token in tokens],
            "text_offset": [self._offsets[index].advance(token.piece) for token in tokens],
        }


def _new_call(name: str) -> Json:
    function = {"name": name, "arguments": ""}
    return {"id": f"call_{uuid4().hex[:24]}", "type": "function", "function": function}


def _spelled(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _likeliest(token: ScoredToken) -> Json | None:
    """With the token itself, as OpenAI has it. Of two that are spelled alike, the likelier."""
    if token.logprob is None:
        return None
    likeliest: Json = {}
    for piece, logprob in (*token.top, (token.piece, token.logprob)):
        likeliest.setdefault(_spelled(piece), logprob)
    return likeliest


def usage_of(ending: Ending) -> Json:
    return {
        "prompt_tokens": ending.prompt_tokens,
        "completion_tokens": ending.completion_tokens,
        "total_tokens": ending.prompt_tokens + ending.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": ending.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
    }
