"""GLM-4: a tool's name on a line of its own, then its arguments as JSON."""

import json
from collections.abc import Sequence

from xinf.model.llm.chat import Tool
from xinf.model.llm.parsing.format import NAME, ReplyFormat, Turn, register_format
from xinf.model.llm.parsing.json_calls import read_arguments
from xinf.model.llm.parsing.scanner import Reading, Scanner
from xinf.model.llm.parsing.transcript import Transcript

_TURN = "<|assistant|>"


@register_format
class Glm4(ReplyFormat):
    names = ("glm4",)
    signs = ("[gMASK]<sop>", "metadata", "tools")
    priority = -1
    markers = (_TURN,)
    stop_tokens = ("<|observation|>",)
    opening, separator = "", _TURN

    def frame(self, name: str) -> tuple[str, str]:
        return f"{name}\n", ""

    def openers(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        return _TURN, *(tool.name + gap + "{" for tool in tools for gap in ("\n", " \n"))

    def read_calls(self, scanner: Scanner, out: Transcript) -> Reading[None]:
        if (yield from scanner.take(_TURN)):
            scanner.mark()  # it only parts one of the model's turns from the next
            return
        name = yield from scanner.span(NAME)
        yield from read_arguments(scanner, out, name, ends=(_TURN,))

    def arrange(self, turns: list[Turn], tools: list[Turn]) -> list[Turn]:
        """Each call is a turn with its name as metadata, and a result is an observation."""
        arranged: list[Turn] = []
        if tools and "['tools']" in self.template:  # the first templates find them in a message
            arranged.append({"role": "system", "content": "", "tools": tools})
        for turn in turns:
            calls = [call["function"] for call in turn.get("tool_calls", ())]
            if turn["content"] or not calls:
                role = "observation" if turn["role"] == "tool" else turn["role"]
                arranged.append({"role": role, "content": turn["content"]})
            for call in calls:
                arguments = json.dumps(call["arguments"], ensure_ascii=False)
                arranged.append(
                    {"role": "assistant", "metadata": call["name"], "content": arguments}
                )
        return arranged
