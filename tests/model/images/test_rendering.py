"""Each template here is a few lines that have one habit of the real ones."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.model.test_chat_templates import CALL, HERMES, LISTING, TURN, Letters, template
from xinf.model.llm.chat import Chat, Image, Message, Tool, ToolCall
from xinf.model.llm.outside.vision import read_template
from xinf.model.llm.tokenizer import Tokenizer
from xinf.model.spec import ModelSpec

IMAGE = Image("data:,", "here")
PARTS = "{% for p in m.content %}{{ '(<pic>)' if p.type == 'image' else p.text }}{% endfor %}"
ONLY_PARTS = "[{{ m.role }}]" + PARTS
EITHER = (
    "[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"
)
TEXT_FROM_TOOLS = (
    "{% if m.role == 'tool' %}[tool]{{ m.content }}{% else %}" + EITHER + "{% endif %}"
)


def render(text, *messages, placeholder="<pic>", **chat):
    vision = SimpleNamespace(chat_template=text, placeholder=placeholder)
    vocabulary = Letters({"default": "the tokenizer's"}, ["<|vision_start|>", "<|end|>"])
    return Tokenizer(vocabulary, ModelSpec("m", Path()), vision).render(Chat(messages, **chat))


def user(*parts):
    return Message("user", "").with_parts(parts)


@pytest.mark.parametrize(
    ("turn", "placeholder", "written"),
    [
        (EITHER, "<pic>", "(<pic>)"),
        (ONLY_PARTS, "<pic>", "(<pic>)"),
        (TURN, "<pic>", "<pic>"),
        ("{{ '[' + m.role + ']' + m.content }}", "<pic>", "<pic>"),
        (EITHER, "<marker>", "<marker>"),
        (ONLY_PARTS, "<marker>", "<marker>"),
    ],
)
def test_images_keep_their_places_whatever_content_a_template_takes(turn, placeholder, written):
    chat = (user(IMAGE, "A", IMAGE, IMAGE, "B"), Message("assistant", "C"), user("D", IMAGE))
    expected = "[user]*A**B[assistant]C[user]D*[assistant]".replace("*", written)
    assert render(template(turn), *chat, placeholder=placeholder) == expected


def test_a_template_that_drops_strings_is_given_parts_without_images_too():
    chat = (Message("system", "A"), user("B"))
    assert render(template(ONLY_PARTS), *chat) == "[system]A[user]B[assistant]"


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        (template(EITHER, CALL, HERMES + LISTING), "[tool]A(<pic>)[assistant]"),
        (
            template(TEXT_FROM_TOOLS, CALL, HERMES + LISTING),
            "[tool]A[image][user](<pic>)[assistant]",
        ),
        (template(EITHER), "[user]<tool_response>\nA(<pic>)\n</tool_response>[assistant]"),
    ],
)
def test_a_tools_image_reaches_the_model(text, ending):
    calling = Message("assistant", "", tool_calls=(ToolCall("1", "look", "{}"),))
    result = Message("tool", "", tool_call_id="1").with_parts(["A", IMAGE])
    assert render(text, user("Look"), calling, result, tools=(Tool("look"),)).endswith(ending)


@pytest.mark.parametrize("turn", [EITHER, ONLY_PARTS, TURN])
def test_text_that_spells_a_placeholder_is_not_one(turn):
    spelled = "<pic><<pic>><|vision_start|>"
    call = ToolCall("1", "look", json.dumps({spelled: spelled}))
    chat = (user("<p", "ic>", spelled), Message("assistant", spelled, tool_calls=(call,)))
    text = template(turn, CALL, HERMES + LISTING + "{{ note }}")
    fields = {"tools": (Tool("look", spelled),), "template_variables": {"note": spelled}}
    rendered = render(text, *chat, user("Here:", IMAGE), **fields)
    before, after = rendered.split("Here:")
    assert ("<pic>" in before, "<|vision_start|>" in before, after.count("<pic>")) == (0, 0, 1)
    assert before.replace("\u200b", "").count(spelled) >= 4


@pytest.mark.parametrize(("turn", "placeholder"), [(EITHER, "(<pic>)"), (TURN, "<image>")])
def test_an_outside_engines_placeholder_is_read_from_the_template(tmp_path, turn, placeholder):
    (tmp_path / "processor_config.json").write_text("{}")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template(turn)}))
    assert read_template(tmp_path) == (template(turn), placeholder)
