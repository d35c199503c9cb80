"""Adds messages to a context whose earlier turns are only tokens by now.

A template renders whole conversations. So the new messages are rendered after a stand-in for the
last turn, and what follows the stand-in's text is what the context lacks.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile

from xinf.errors import InvalidRequestError
from xinf.model.llm.chat import Chat, Message, Tool, ToolCall
from xinf.model.llm.tokenizer import Tokenizer

Tokens = tuple[int, ...]

_MARK = "qzxinfqz"
_ASKING = Message("user", "Question")
_CALLING = Message("assistant", "", tool_calls=(ToolCall("standin00", "tool", "{}"),))
_STAND_INS = {
    "system": (Message("system", _MARK),),
    "user": (Message("user", _MARK),),
    "assistant": (_ASKING, Message("assistant", _MARK)),
    "tool": (_ASKING, _CALLING, Message("tool", _MARK, "tool", tool_call_id="standin00")),
}


@dataclass(frozen=True, slots=True)
class Turn:
    """Where some appended messages ended."""

    role: str  # of the last of them
    end: int
    reply_start: int | None  # after the words that open a reply, if they were written
    tools: tuple[Tool, ...]


def with_messages(
    tokenizer: Tokenizer, tokens: Tokens, last: Turn | None, chat: Chat, max_length: int
) -> tuple[int, Tokens, Turn]:
    """How many of `tokens` stay, the tokens that follow those, and the turn that these end."""
    kept, role = len(tokens), None
    if last is not None:
        if chat.tools:
            raise InvalidRequestError(
                "tools: send them with a context's first messages. They hold from then on.",
                param="tools",
            )
        role = "assistant" if last.reply_start is not None else last.role
        if last.reply_start is not None and kept <= last.reply_start:  # no reply came
            kept, role = last.end, last.role
        chat = replace(chat, tools=last.tools)
    stand_in = _STAND_INS[role] if role else ()
    calls = _calls_answered(tokenizer, chat) if role == "assistant" else ()
    if calls:
        stand_in = _ASKING, Message("assistant", "", tool_calls=calls)
    mark = _MARK if stand_in and not calls else ""

    def encoded(text: str) -> Tokens:
        return tokenizer.encode(text, max_length, add_special_tokens=False)

    def rendered(messages: tuple[Message, ...], opens_reply: bool) -> Tokens:
        whole = replace(chat, messages=(*stand_in, *messages), opens_reply=opens_reply)
        text = tokenizer.render(whole)
        text = text[max(text.find(mark), 0) :]
        _check_shown(text, mark, messages)
        return encoded(text)

    # A call is taken to be complete, so all of its stand-in is left out.
    left_out = rendered((), opens_reply=False) if calls else encoded(mark)

    def written(messages: tuple[Message, ...], opens_reply: bool) -> Tokens:
        whole = rendered(messages, opens_reply)
        return whole[_num_shared(whole, left_out) :]

    if mark:
        stops = tokenizer.stop_token_ids if role == "assistant" else frozenset()
        kept = _before_closing(tokens, kept, written((), opens_reply=False), stops)
    closed = written(chat.messages, opens_reply=False)
    new = written(chat.messages, opens_reply=True) if chat.opens_reply else closed
    end, reply_start = kept + _num_shared(closed, new), kept + len(new)
    turn = Turn(chat.messages[-1].role, end, reply_start if chat.opens_reply else None, chat.tools)
    unchanged = _num_shared(tokens[kept:], new)
    return kept + unchanged, new[unchanged:], turn


def _before_closing(tokens: Tokens, end: int, closing: Tokens, stops: frozenset[int]) -> int:
    """The last turn may have been closed already, by its template or by a generated stop token.

    That token need not be the template's. GLM, for one, stops at the one that opens the next turn.
    """
    count = max(n for n in range(len(closing) + 1) if tokens[end - n : end] == closing[:n])
    return end - (count or not stops.isdisjoint(tokens[end - 1 : end]))


def _calls_answered(tokenizer: Tokenizer, chat: Chat) -> tuple[ToolCall, ...]:
    """Stand-ins for them, if the template writes a tool's result only after its call."""
    results = list(takewhile(lambda message: message.role == "tool", chat.messages))
    if not results:
        return ()
    unasked = _ASKING, Message("assistant", "Answer"), replace(results[0], content=_MARK)
    with suppress(InvalidRequestError):
        if _MARK in tokenizer.render(replace(chat, messages=unasked)):
            return ()
    if not all(result.name for result in results):
        raise InvalidRequestError(
            "messages: this model's template names the tool in each result, and a context does "
            "not read the calls that it generated. Give each tool message a name.",
            param="messages",
        )
    return tuple(ToolCall(each.tool_call_id or "", each.name or "", "{}") for each in results)


def _check_shown(text: str, mark: str, messages: tuple[Message, ...]) -> None:
    """Some templates move a system message into another turn."""
    rules = (message.content.strip() for message in messages if message.role == "system")
    if not all(each in text for each in (mark, *rules)):
        raise InvalidRequestError(
            "messages: this model's template cannot write these apart from the rest. Send a "
            "system message first, together with a user's, or append text.",
            param="messages",
        )


def _num_shared(left: Tokens, right: Tokens) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(left), len(right)))
