"""Messages added a few at a time give what the template writes for the whole conversation."""

from dataclasses import replace

import pytest

from tests.model.parsing.replies import WEATHER
from tests.model.test_chat_templates import (
    CALL,
    CALLS,
    HERMES,
    LISTING,
    SYSTEM,
    TURN,
    USER,
    refuse,
    template,
    tokenizer,
)
from xinf.errors import InvalidRequestError
from xinf.model.llm.chat import Chat, Message
from xinf.model.llm.contexts.conversation import with_messages

STOPS = frozenset(map(ord, "$%"))  # each character is a token
CLOSED = TURN + "$\n"
ANSWER = Message("assistant", "No.")
CALLING = Message("assistant", "", tool_calls=CALLS[:1])
RESULT = Message("tool", "Dry", "get_weather", tool_call_id=CALLS[0].id)
WRITTEN_CALL = '<get_weather {"city": "Oslo"}>'
IS_UNASKED = "m.role == 'tool' and not loop.previtem.tool_calls"


def converse(text, *steps, tools=()):
    """Each step is some messages, or text that the model generates."""
    model, tokens, turn = tokenizer(text, stop_token_ids=STOPS), (), None
    for step in steps:
        if isinstance(step, str):
            tokens += tuple(map(ord, step))
            continue
        opens_reply = step[-1].role in ("user", "tool")
        chat = Chat(tuple(step), () if turn else tools, opens_reply=opens_reply)
        kept, new, turn = with_messages(model, tokens, turn, chat, 9999)
        tokens = tokens[:kept] + new
    return "".join(map(chr, tokens))


def whole(text, *messages, tools=()):
    return tokenizer(text).render(Chat(messages, tools))


@pytest.mark.parametrize("reply", ["No.", "No.$", "No.%", [ANSWER]], ids=str)
@pytest.mark.parametrize(
    "turn",
    [
        CLOSED,
        TURN + " $",
        "$" + TURN,
        CLOSED + refuse("m.role == 'system'"),
    ],
    ids=["chatml", "llama 2", "glm", "no system"],
)
def test_a_reply_is_closed_once_however_it_ended(turn, reply):
    text = template(turn, before="^")
    text = text.replace("%}[assistant]", "%}$[assistant]") if turn.startswith("$") else text
    steps = [SYSTEM], [USER], reply, [USER]
    assert converse(text, *steps) == whole(text, SYSTEM, USER, ANSWER, USER)


def test_a_reply_that_never_came_is_not_left_open():
    text = template(CLOSED, after="<think>")
    assert converse(text, [USER], [USER]) == whole(text, USER, USER)


@pytest.mark.parametrize(
    "turn",
    [
        TURN,
        TURN + refuse(IS_UNASKED),
        f"{{% if not ({IS_UNASKED}) %}}{TURN}{{{{ m.name }}}}{{% endif %}}",
    ],
    ids=["hermes", "harmony", "gemma 4"],
)
def test_a_tools_result_follows_a_generated_call(turn):
    text = template(turn, CALL + "$", before=HERMES + LISTING)
    text = text.replace(
        "{% endfor %}{% endfor %}", "{% endfor %}{{ '$' if m.content }}{% endfor %}"
    )
    found = converse(text, [USER], WRITTEN_CALL + "$", [RESULT], tools=(WEATHER,))
    assert found == whole(text, USER, CALLING, RESULT, tools=(WEATHER,))


def test_a_result_needs_its_tools_name_if_the_template_reads_the_call():
    text = template(TURN + refuse(IS_UNASKED), CALL, before=HERMES)
    with pytest.raises(InvalidRequestError, match="Give each tool message a name"):
        converse(text, [USER], WRITTEN_CALL, [replace(RESULT, name=None)])
