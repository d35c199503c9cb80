"""Adds messages to a context whose earlier turns are only tokens by now.

A template renders whole conversations. So the new messages are rendered after a stand-in for the
last turn, and what follows the stand-in's text is what the context lacks.
"""

from dataclasses import dataclass, replace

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
    kept = len(tokens)
    stand_in: tuple[Message, ...] = ()
    if last is not None:
        if chat.tools:
            raise InvalidRequestError(
                "tools: send them with a context's first messages. They hold from then on.",
                param="tools",
            )
        role = "assistant" if last.reply_start is not None else last.role
        if last.reply_start is not None and kept <= last.reply_start:  # no reply came
            kept, role = last.end, last.role
        chat, stand_in = replace(chat, tools=last.tools), _STAND_INS[role]

    def written(messages: tuple[Message, ...], opens_reply: bool) -> Tokens:
        whole = replace(chat, messages=(*stand_in, *messages), opens_reply=opens_reply)
        text = tokenizer.render(whole)
        text = text[max(text.find(_MARK), 0) :] if stand_in else text
        _check_shown(text, _MARK if stand_in else "", messages)
        encoded = tokenizer.encode(text, max_length, add_special_tokens=False)
        mark = tokenizer.encode(_MARK, max_length, add_special_tokens=False) if stand_in else ()
        return encoded[_num_shared(encoded, mark) :]

    # The last turn may have been closed already, by its template or by a generated stop token.
    closing = written((), opens_reply=False) if stand_in else ()
    kept -= max(n for n in range(len(closing) + 1) if tokens[kept - n : kept] == closing[:n])
    closed = written(chat.messages, opens_reply=False)
    new = written(chat.messages, opens_reply=True) if chat.opens_reply else closed
    end, reply_start = kept + _num_shared(closed, new), kept + len(new)
    turn = Turn(chat.messages[-1].role, end, reply_start if chat.opens_reply else None, chat.tools)
    unchanged = _num_shared(tokens[kept:], new)
    return kept + unchanged, new[unchanged:], turn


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
