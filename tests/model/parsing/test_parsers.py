import random
import re

import pytest

from tests.model.parsing.replies import (
    CALLS,
    STYLES,
    THINK,
    TOOLS,
    Reply,
    parts_of,
    read,
)
from xinf.errors import LaunchError
from xinf.model.llm.chat import Tool
from xinf.model.llm.deltas import CallArguments, CallStart, Delta, coalesce
from xinf.model.llm.generation import JsonSchema
from xinf.model.llm.parsing.format import Expected, all_formats, choose_format
from xinf.model.llm.parsing.parser import FormatParser

OFFERED = Expected(TOOLS)
FORCED = Expected(TOOLS, must_call=True)
every_style = pytest.mark.parametrize("style", STYLES)


def test_every_registered_format_has_a_sample_here():
    assert {type(style.format) for style in STYLES.values()} == set(all_formats())


@every_style
def test_parallel_calls_are_read_and_the_text_before_them_is_content(style):
    reply = read(style, f"Let me look.\n\n{STYLES[style].reply}\n", OFFERED)
    assert (reply.text, reply.decoded) == ("Let me look.", CALLS)


@every_style
def test_a_format_writes_calls_that_it_reads(style):
    reply = read(style, STYLES[style].format.write(CALLS), OFFERED)
    assert (reply.text, reply.decoded) == ("", CALLS)


@every_style
def test_arguments_stream_before_the_call_ends(style):
    text = STYLES[style].reply
    parser = FormatParser(STYLES[style].format, OFFERED)
    reply = Reply().add(parser.push(text[: text.index("rich")]))
    assert reply.calls == [["get_weather", '{"city": "Zü']]


@every_style
def test_without_parallel_calls_the_reply_is_done_after_the_first(style):
    parser = FormatParser(STYLES[style].format, Expected(TOOLS, parallel=False))
    text = STYLES[style].reply
    second = text.index("get_time")
    reply = Reply().add(parser.push(text[:second]))
    assert parser.is_done
    assert reply.add(parts_of(parser, [text[second:]])).decoded == CALLS[:1]


@every_style
def test_forced_calls_end_where_one_is_repeated(style):
    format = STYLES[style].format
    different = [*CALLS, ("get_weather", {"city": "Oslo"})]
    text = format.write([*different, CALLS[0], ("get_weather", {"city": "Lima"})])
    parser = FormatParser(format, FORCED)
    reply = Reply().add(parts_of(parser, text))
    assert (reply.text, reply.decoded, parser.is_done) == ("", different, True)
    assert len(read(style, text, OFFERED).calls) == 5


@every_style
def test_a_forced_reply_that_is_cut_off_after_a_call_has_only_whole_calls(style):
    calls = [CALLS[0], ("get_weather", {"city": "Oslo"})]
    text = STYLES[style].format.write(calls)
    for at in range(text.rindex("get_weather"), len(text) + 1):
        reply = read(style, text[:at], FORCED)
        assert reply.text == "", text[:at]
        assert reply.decoded in (calls[:1], calls), text[:at]


@every_style
def test_a_call_that_is_cut_off_keeps_its_arguments_and_is_not_closed(style):
    text = STYLES[style].reply
    reply = read(style, text[: text.index("rich") + 4], OFFERED)
    assert (reply.text, reply.calls) == ("", [["get_weather", '{"city": "Zürich']])


@every_style
def test_a_call_that_is_cut_off_in_its_name_is_text(style):
    text = STYLES[style].reply[: STYLES[style].reply.index("weather")]
    assert read(style, text, OFFERED) == Reply(text)


@every_style
def test_text_without_calls_is_unchanged(style):
    text = ' a < b [TOOL {"name": "Ann", "parameters": 1} get_time <tool_ \n'
    assert read(style, text, OFFERED) == Reply(text)


def _mangled(text, others, rng):
    for _ in range(rng.randrange(4)):
        start = rng.randrange(len(text) + 1)
        source = rng.choice([text, *others, '\\"{}[]<>\n ,:'])
        at = rng.randrange(len(source) + 1)
        inserted = source[at : at + rng.choice([0, 1, 12, 60])]
        text = text[:start] + inserted + text[start + rng.choice([0, 1, 12, 999]) :]
    return text


def _coalesced(parser, pieces):
    deltas = []
    coalesce(deltas, [Delta(0, part) for part in parts_of(parser, pieces)])
    return [part for _, part in deltas]


def _samples(style, count):
    rng = random.Random(style)
    format = STYLES[style].format
    start, end = format.reasoning_tags or THINK
    others = [other.reply for other in STYLES.values()]
    for _ in range(count):
        before = rng.choice(["", " Well, \n", f"\n{start}\n Hm. \n{end}\n\n", f"Hm.{end} So"])
        expected = Expected(
            tools=rng.choice([TOOLS, TOOLS, TOOLS, ()]),
            must_call=rng.random() < 0.2,
            parallel=rng.random() < 0.8,
            shape=rng.choice([None, None, None, JsonSchema({})]),
            tags=(start, end),
            start=rng.choice(["turn", "turn", "reasoning", "answer"]),
        )
        text = before + STYLES[style].reply + rng.choice(["", "\n", " Done."])
        yield _mangled(text, others, rng), expected, rng


@every_style
def test_how_the_text_is_split_never_changes_the_result(style):
    format = STYLES[style].format
    for text, expected, rng in _samples(style, 150):
        whole = _coalesced(FormatParser(format, expected), [text])
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 30])))
        pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        for split in (list(text), pieces):
            assert _coalesced(FormatParser(format, expected), split) == whole, split
        for previous, part in zip([None, *whole], whole, strict=False):
            assert isinstance(previous, CallStart) or not isinstance(part, CallArguments), text


@every_style
def test_a_word_put_anywhere_in_a_reply_is_never_lost(style):
    text = STYLES[style].reply
    for at in range(len(text) + 1):
        reply = read(style, f"{text[:at]}WORD{text[at:]}", OFFERED)
        # All of a harmony header but its recipient is markup.
        in_header = style == "harmony" and not re.search(r"\|message\|>[^<]*$", text[:at])
        assert in_header or "WORD" in repr(reply), text[:at]


@every_style
def test_a_long_hostile_reply_is_read_without_recursion_or_a_growing_buffer(style):
    text = STYLES[style].reply
    opening = text[: text.index("Zü") - 1]
    for filler in ("[", " ", "\\", "<", text[:9]):
        parser = FormatParser(STYLES[style].format, OFFERED)
        parser.push(opening)
        for _ in range(200):
            parser.push(filler * 10)
            assert len(parser._scanner._text) < len(filler) * 10 + 40


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("hermes", '<tool_call>{"arguments": {"city": "A"}, "name": "get_weather"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "get_weather", "arguments": "{\\"city\\": \\"A\\"}"}'),
        ("hermes", '<tool_call>{"name":"get_weather","arguments":{"city":"A"}</tool_call>'),
        ("llama3", '{"name": "get_weather", "parameters": {"city": "A"}}'),
        ("llama3", '{"type": "function", "name": "get_weather", "parameters": {"city": "A"}}'),
        ("mistral", '[TOOL_CALLS][{"name": "get_weather", "arguments": {"city": "A"}, "id": "a"}]'),
        ("mistral", '[TOOL_CALLS]get_weather[CALL_ID]abcdefghi[ARGS]{"city": "A"}'),
        ("mistral", '[TOOL_CALLS]get_weather{"city": "A"}'),
        ("qwen-xml", "<function=get_weather><parameter=city>A</parameter></function>"),
        ("qwen-xml", "<tool_call>\n<function=get_weather>\n<parameter=city>\nA\n</function>"),
        ("glm4", 'get_weather \n{"city": "A"}'),
    ],
)
def test_the_slips_that_models_make_are_still_calls(style, text):
    reply = read(style, text, OFFERED)
    assert (reply.text, reply.decoded) == ("", [("get_weather", {"city": "A"})])


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("hermes", "Write <tool_call> and then </tool_call>."),
        ("hermes", '<tool_call>{"name": "get_weather", "city": "A"}</tool_call>'),
        ("hermes", "<tool_call>{'name': __import__('os').getcwd()}</tool_call>"),
        ("llama3", "<|python_tag|>print(1)"),
        ("llama3", '{"name": "get_weather"}'),
        ("mistral", "[TOOL_CALLS][1, 2]"),
        ("glm4.5", "Write <tool_call> and then </tool_call>."),
    ],
)
def test_what_is_not_a_call_comes_back_as_written(style, text):
    assert read(style, text, OFFERED) == Reply(text)


def test_markup_inside_a_json_string_is_an_argument():
    text = '<tool_call>{"name": "get_weather", "arguments": {"city": "</tool_call>"}}</tool_call>'
    assert read("hermes", text, OFFERED).decoded == [("get_weather", {"city": "</tool_call>"})]


def test_an_answer_of_a_set_shape_is_not_searched_for_calls():
    text = '{"how": "<tool_call>{\\"name\\"", "or": <tool_call>{"name": "get_time"}'
    assert read("hermes", text, Expected(TOOLS, shape=JsonSchema({}))) == Reply(text)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, ' "a"\n b ', ' "a"\n b '),
        ({"type": "string"}, "null", "null"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": "string", "pattern": "^a"}, "abc", "abc"),
        ({"type": "string", "pattern": "^a"}, '"abc"', "abc"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "1 + 1", "1 + 1"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"type": "array"}, "[" * 9999, "[" * 9999),
        ({"$ref": "#/$defs/zip"}, "12345", "12345"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "words", "words"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_tagged_value_is_typed_by_its_schema(schema, written, value):
    definitions = {"zip": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    tool = Tool("f", parameters={"properties": {"x": schema}, "$defs": definitions})
    text = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>"
    assert read("qwen-xml", text, Expected((tool,))).decoded == [("f", {"x": value})]


@pytest.mark.parametrize(
    ("start", "text", "reply"),
    [
        ("turn", "\n<think>\nHm.\n</think>\n\nYes", Reply("Yes", "Hm.")),
        ("reasoning", "Hm.\n</think>\n\nYes", Reply("Yes", "Hm.")),
        ("reasoning", "<think>Hm.</think>Yes", Reply("Yes", "Hm.")),
        ("reasoning", "Hm, <tool_call> </thi", Reply("", "Hm, <tool_call> </thi")),
        ("turn", "<think>\n\n</think>\n\nYes", Reply("Yes")),
        ("turn", "Write <think>a</think>", Reply("Write <think>a</think>")),
        ("turn", " <thi", Reply(" <thi")),
    ],
)
def test_reasoning_is_parted_from_the_answer(start, text, reply):
    assert read("hermes", text, Expected(TOOLS, tags=THINK, start=start)) == reply


def test_the_parser_says_while_the_model_is_reasoning():
    parser = FormatParser(STYLES["hermes"].format, Expected(tags=THINK))
    states = []
    for piece in ("<think>", "Hm", "</think>", "Yes"):
        parser.push(piece)
        states.append(parser.is_reasoning)
    assert states == [True, True, False, False]


@pytest.mark.parametrize(
    ("rest", "reply"),
    [
        ("<|channel|>final<|message|>Yes", Reply("Yes", "Hm.")),
        ("<|channel|>commentary<|message|>Wait.<|end|>", Reply("Wait.", "Hm.")),
        ("<|channel|>final", Reply("", "Hm.")),
        (
            "<|channel|>analysis to=functions.get_time<|message|>{}",
            Reply("", "Hm.", [["get_time", "{}"]]),
        ),
    ],
)
def test_harmony_sends_each_channel_to_its_place(rest, reply):
    text = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{rest}"
    assert read("harmony", text, OFFERED) == reply


@pytest.mark.parametrize(
    ("template", "tool_parser", "name"),
    [
        ('<tool_call>{"name": 1, "arguments": 2}', None, "hermes"),
        ('<tool_call><function=f><parameter=x> "name" "arguments"', None, "qwen-xml"),
        ("<tool_call><function=f><parameter=x>", "qwen", "qwen-xml"),
        ("<|start|><|channel|><|message|>", "qwen", "harmony"),
        ("", "Qwen", "hermes"),
        ("[TOOL_CALLS]", "llama3", "llama3"),
    ],
)
def test_a_format_is_chosen_by_name_and_then_by_the_template(template, tool_parser, name):
    assert choose_format(template, tool_parser).names[0] == name


def test_an_unknown_parser_is_refused_with_the_choices():
    with pytest.raises(LaunchError, match=r"'herms'.*hermes, llama3"):
        choose_format("", "herms")
