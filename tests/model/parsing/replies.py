"""The same two calls as each kind of model writes them, and a way to read them back."""

import json
from dataclasses import dataclass, field

from xinf.model.llm.chat import Tool
from xinf.model.llm.deltas import CallArguments, CallStart, Reasoning, Text
from xinf.model.llm.parsing.format import choose_format
from xinf.model.llm.parsing.parser import FormatParser

WEATHER = Tool(
    "get_weather",
    "The forecast.",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 9}},
        "required": ["city"],
    },
)
CLOCK = Tool("get_time")
TOOLS = (WEATHER, CLOCK)
THINK = ("<think>", "</think>")

ARGUMENTS = '{"city": "Zürich \\"}]\\\\", "days": 3}'
CITY = 'Zürich "}]\\'
CALLS = [("get_weather", {"city": CITY, "days": 3}), ("get_time", {})]


def deepseek(text):
    for words in ("calls begin", "calls end", "call begin", "call end", "sep"):
        text = text.replace(f"({words})", f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581"))
    return text


@dataclass(frozen=True)
class Style:
    tool_parser: str
    reply: str
    template: str = ""  # as much of one as tells two forms apart

    @property
    def format(self):
        return choose_format(self.template, self.tool_parser)


STYLES = {
    "hermes": Style(
        "hermes",
        f'<tool_call>\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>',
    ),
    "qwen-xml": Style(
        "qwen-xml",
        f"<tool_call>\n<function=get_weather>\n<parameter=city>\n{CITY}\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=get_time>\n</function>\n</tool_call>",
    ),
    "llama3": Style(
        "llama3",
        f'<|python_tag|>{{"name": "get_weather", "parameters": {ARGUMENTS}}}; '
        '{"name": "get_time", "parameters": {}}',
    ),
    "mistral-list": Style(
        "mistral",
        f'[TOOL_CALLS] [{{"name": "get_weather", "arguments": {ARGUMENTS}}}, '
        '{"name": "get_time", "arguments": {}}]',
        template="[TOOL_CALLS] [",
    ),
    "mistral": Style(
        "mistral",
        f"[TOOL_CALLS]get_weather[ARGS]{ARGUMENTS}[TOOL_CALLS]get_time[ARGS]{{}}",
        template="[TOOL_CALLS][ARGS]",
    ),
    "deepseek-v3": Style(
        "deepseek_v3",
        deepseek(
            f"(calls begin)(call begin)function(sep)get_weather\n```json\n{ARGUMENTS}\n```"
            "(call end)\n(call begin)function(sep)get_time\n```json\n{}\n```(call end)(calls end)"
        ),
    ),
    "deepseek-v3.1": Style(
        "deepseek-v3.1",
        deepseek(
            f"(calls begin)(call begin)get_weather(sep){ARGUMENTS}(call end)"
            "(call begin)get_time(sep){}(call end)(calls end)"
        ),
    ),
    "glm4": Style("glm4", f"get_weather\n{ARGUMENTS}<|assistant|>get_time\n{{}}"),
    "glm4.5": Style(
        "glm5",
        f"<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>\n"
        "<tool_call>get_time\n</tool_call>",
    ),
    "glm4.7": Style(
        "glm5",
        f"<tool_call>get_weather<arg_key>city</arg_key><arg_value>{CITY}</arg_value>"
        "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>"
        "<tool_call>get_time</tool_call>",
        template="</arg_key><arg_value>",
    ),
    "harmony": Style(
        "harmony",
        f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{ARGUMENTS}"
        "<|call|><|start|>assistant to=functions.get_time<|channel|>commentary json<|message|>{}",
    ),
}


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # of [name, arguments as written]

    def add(self, parts):
        for part in parts:
            match part:
                case Text(text):
                    self.text += text
                case Reasoning(text):
                    self.reasoning += text
                case CallStart(name):
                    self.calls.append([name, ""])
                case CallArguments(text):
                    self.calls[-1][1] += text
        return self

    @property
    def decoded(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def parts_of(parser, pieces):
    return [part for piece in pieces for part in parser.push(piece)] + parser.flush()


def read(style, text, expected):
    return Reply().add(parts_of(FormatParser(STYLES[style].format, expected), [text]))
