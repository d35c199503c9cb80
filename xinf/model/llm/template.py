"""A model's chat template, and what it turns out to take.

Templates declare nothing, so each is tried on a few small conversations when the model loads.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xinf.model.llm import turns
from xinf.model.llm.chat import Chat, Message, Tool, ToolCall
from xinf.model.llm.images import marks
from xinf.model.llm.parsing.format import ReplyFormat, Turn
from xinf.model.llm.reasoning import SWITCHES
from xinf.model.llm.vocabulary import RendersChats, Vocabulary

# Arguments of transformers' renderer, and functions that it gives a template.
RESERVED_VARIABLES = frozenset(
    "messages conversations tools documents chat_template add_generation_prompt "
    "continue_final_message return_assistant_tokens_mask raise_exception strftime_now "
    "dict namespace range self conversation tokenize".split()
)

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = Tool("probed_tool", "probed purpose", _SCHEMA)
_SYSTEM = Message("system", "probed rule")
_USER, _ASSISTANT = Message("user", "Question"), Message("assistant", "Answer")
_CALLS = tuple(ToolCall(f"probe000{n}", _TOOL.name, f'{{"key": "probed {n}"}}') for n in (1, 2))
_RESULTS = [Message("tool", f"probed result {c.id}", tool_call_id=c.id) for c in _CALLS]
_ONE_CALL = [_USER, Message("assistant", "", tool_calls=_CALLS[:1]), _RESULTS[0]]
_TWO_CALLS = [_USER, Message("assistant", "", tool_calls=_CALLS), *_RESULTS]
_IMAGE = Message("user", f"Look{marks.MARK}here")


class ChatTemplate:
    def __init__(
        self,
        text: str,
        vocabulary: Vocabulary,
        format: ReplyFormat,
        is_own_format: bool,
        placeholder: str | None = None,
    ) -> None:
        """Tools and calls are left to the template only if it writes them in `format`.

        `placeholder` is the text that stands for an image, if the model takes any.
        """
        self._text = text
        self._vocabulary = vocabulary
        self._format = format
        self._placeholder = placeholder or ""
        self._probe_content()

        listed = self._try([_USER], [_TOOL])
        self._lists_tools = is_own_format and _TOOL.description in listed
        tools = [_TOOL] if self._lists_tools else []

        # Given an object where it expects text, a template fails or prints Python's quotes.
        as_object = self._try(_ONE_CALL, tools)
        self._arguments_as_text = "probed 1" not in as_object or "'probed 1'" in as_object
        shown = self._try(_ONE_CALL, tools, self._arguments_as_text)
        self._shows_calls = is_own_format and "probed 1" in shown and _RESULTS[0].content in shown
        self._shows_two_calls = "probed 2" in self._try(_TWO_CALLS, tools, self._arguments_as_text)

        with_image = [*_ONE_CALL[:-1], replace(_RESULTS[0], content=_IMAGE.content)]
        self._shows_tools_images = self._shows_image(with_image, tools, self._arguments_as_text)

        self._takes_system = _SYSTEM.content in self._try([_SYSTEM, _USER], tools)
        twice = self._try([_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER], tools)
        self._takes_late_system = twice.count(_SYSTEM.content) == 2
        after_result = self._try([_SYSTEM, *_ONE_CALL], tools, self._arguments_as_text)
        self._keeps_system_after_result = _SYSTEM.content in after_result

        on, off = (self._try([_USER], (), **dict.fromkeys(SWITCHES, b)) for b in (True, False))
        self.switches_reasoning = on != off

    def render(self, chat: Chat) -> str:
        """A template is a program, so this can fail in any way."""
        messages = turns.link_results(map(marks.marked, chat.messages))
        if not self._shows_calls:
            messages = turns.spell_out_calls(messages, self._format)
        elif not self._shows_two_calls:
            messages = turns.split_calls(messages)
        if not self._shows_tools_images:
            messages = marks.shown_by_user(messages)
        if chat.tools and not self._lists_tools:
            messages = turns.describe_tools(messages, chat.tools, self._format)

        ends_in_result = bool(messages) and messages[-1].role == "tool"
        if not (self._keeps_system_after_result if ends_in_result else self._takes_system):
            messages = turns.without_system(messages)
        elif not self._takes_late_system:
            messages = turns.keep_one_system(messages)
        tools = chat.tools if self._lists_tools else ()
        return self._run(
            replace(chat, messages=tuple(messages), tools=tools), self._arguments_as_text
        )

    def _probe_content(self) -> None:
        """Some vision templates drop a plain string, and others fail on a list of parts."""

        def shows_text() -> bool:
            shown = self._try([_USER, _ASSISTANT, _USER], ())
            return _USER.content in shown and _ASSISTANT.content in shown and "'type'" not in shown

        self._text_as_parts, self._images_as_parts = False, True
        if not shows_text():
            self._text_as_parts = True
            self._text_as_parts = shows_text()
        self._images_as_parts = self._shows_image([_IMAGE], ())

    def _shows_image(
        self, messages: Sequence[Message], tools: Sequence[Tool], arguments_as_text: bool = False
    ) -> bool:
        shown = self._try(messages, tools, arguments_as_text) if self._placeholder else ""
        return bool(shown) and self._placeholder in shown and "'type': 'image'" not in shown

    def _with_content(self, turn: Turn) -> Turn:
        """The turn, with its text and images in the shape that this template takes."""
        content = turn["content"]
        if not self._images_as_parts:
            content = content.replace(marks.MARK, self._placeholder)
        is_list = self._text_as_parts or marks.MARK in content
        return turn | {"content": marks.as_parts(content) if is_list else content}

    def _try(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        arguments_as_text: bool = False,
        **variables: bool,
    ) -> str:
        chat = Chat(tuple(messages), tuple(tools), template_variables=variables)
        try:
            return self._run(chat, arguments_as_text)
        except Exception:  # noqa: BLE001 - any failure means that it does not take this
            return ""

    def _run(self, chat: Chat, arguments_as_text: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        tools = [turns.to_tool(tool) for tool in chat.tools]
        messages = self._format.arrange(turns.to_turns(chat.messages, arguments_as_text), tools)
        variables = chat.template_variables
        if any(marks.MARK in message.content for message in chat.messages):
            escaper = marks.Escaper(self._placeholder, self._vocabulary.special_tokens)
            messages, tools, variables = escaper.escape([messages, tools, variables])
        messages = [self._with_content(turn) for turn in messages]
        options = {
            **variables,
            "tools": tools or None,
            "chat_template": self._text,
            "add_generation_prompt": chat.opens_reply and not chat.continue_final_message,
            "continue_final_message": chat.continue_final_message,
        }
        vocabulary = self._vocabulary
        if isinstance(vocabulary, RendersChats) and vocabulary.has_own_renderer:
            return vocabulary.render_chat(messages, options)
        options |= vocabulary.template_tokens
        # transformers renders in Jinja's immutable sandbox.
        rendered: Any = render_jinja_template([messages], **options)
        [text], _ = rendered  # it is annotated as returning a string
        return str(text)
