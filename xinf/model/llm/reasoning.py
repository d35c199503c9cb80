"""Where a model's reasoning begins and ends, and how to switch it off."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from xinf.model.llm.chat import Chat

Tags = tuple[str, str]

SWITCHES = ("enable_thinking", "thinking")  # as templates spell it

_END_TAG = re.compile(r"</(?:\w+:)?think>|\[/THINK\]")


def find_tags(template: str) -> Tags | None:
    # Only the end is sure to be there: a template looks for it to drop earlier reasoning.
    if found := _END_TAG.search(template):
        return found[0].replace("/", ""), found[0]
    return ("<think>", "</think>") if "<think>" in template else None


def is_wanted(variables: Mapping[str, Any]) -> bool | None:
    """What the request says, if it says anything."""
    for name in SWITCHES:
        if isinstance(switch := variables.get(name), bool):
            return switch
    effort = variables.get("reasoning_effort")
    return None if effort is None else effort != "none"


def stage(prompt: str, chat: Chat, tags: Tags) -> Literal["ahead", "open", "over"]:
    """How far the reasoning has come at the prompt's end."""
    start, end = tags
    if chat.continue_final_message:
        begun = chat.messages[-1].content
        return "open" if begun.rfind(start) > begun.rfind(end) else "over"
    tail = prompt.rstrip()
    return "open" if tail.endswith(start) else "over" if tail.endswith(end) else "ahead"


def skip(prompt: str, chat: Chat, tags: Tags, padded: bool) -> str:
    """End the prompt with empty reasoning, for a template that has no switch of its own."""
    start, end = tags
    gap = "\n\n" if padded else ""
    if chat.continue_final_message:
        return prompt
    match stage(prompt, chat, tags):
        case "ahead":
            return prompt + start + gap + end + gap
        case "open":
            return prompt.rstrip() + gap + end + gap
    return prompt
