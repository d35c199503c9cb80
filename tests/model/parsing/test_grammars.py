"""What a grammar admits, in llguidance itself, is what the parser reads."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy
import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tests.model.parsing.replies import CALLS, STYLES, THINK, TOOLS, WEATHER, read
from xinf.errors import InvalidRequestError
from xinf.model.llm.chat import Tool
from xinf.model.llm.generation import JsonSchema, OneOf, Regex
from xinf.model.llm.parsing.format import Expected
from xinf.model.llm.parsing.lark import Lark, MarkerToken

END = 0
ORDER = Tool(
    "order",
    parameters={
        "type": "object",
        "properties": {
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "size": {"enum": ["S", "12"]},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "either": {"type": ["integer", "string"]},
            "items": {"type": "array", "items": {"$ref": "#/$defs/item"}, "maxItems": 2},
        },
        "required": ["size", "code", "items"],
        "$defs": {"item": {"type": "boolean"}},
    },
)
ANSWER = {"properties": {"n": {"type": "string"}}, "required": ["n"], "type": "object"}
ANSWER |= {"additionalProperties": False}

every_style = pytest.mark.parametrize("style", STYLES)


class Model:
    """A vocabulary of bytes and a few longer pieces, with markers of one of three kinds."""

    eos_token_id, bos_token_id = END, None

    def __init__(self, style, kind):
        self.style, self.format = style, STYLES[style].format
        self.tags = self.format.reasoning_tags or THINK
        self.markers = [*self.format.markers, *THINK]
        longer = ['"}', '",', "}}", ">\n", "\n</parameter>", "\n</function>", "get_time\n{"]
        longer += [marker[:-1] for marker in self.markers]
        self.pieces = [b"", *(bytes([byte]) for byte in range(255))]
        self.pieces += [text.encode() for text in longer]
        self.marker_tokens = {}
        for marker in self.markers if kind != "spelled" else ():
            self.marker_tokens[marker] = MarkerToken(len(self.pieces), kind == "special")
            self.pieces.append(marker.encode())
        specials = {END} | {t.id for t in self.marker_tokens.values() if t.is_special}
        self.tokens = [b"\xff" * (n in specials) + piece for n, piece in enumerate(self.pieces)]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text):
        if isinstance(text, bytes):
            raise TypeError  # how llguidance asks whether it may pass bytes
        return [byte + 1 for byte in text.encode()]

    def matcher(self, expected):
        lark = Lark(self.marker_tokens, "tools")
        grammar = lark.finish(self.format.grammar(lark, expected))
        matcher = LLMatcher(self.tokenizer, grammar.lark, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def admits(self, expected, text):
        matcher = self.matcher(expected)
        while text:
            marker = next((m for m in self.marker_tokens if text.startswith(m)), None)
            token_ids = [self.marker_tokens[marker].id] if marker else self(text[0])
            if not matcher.consume_tokens(token_ids):
                return False
            text = text[len(marker or text[0]) :]
        return matcher.is_accepting()

    def babble(self, expected, rng):
        """A random reply that the grammar allows. It leans to whatever closes something."""
        matcher, written = self.matcher(expected), b""
        weights = numpy.array([40.0 if len(piece) > 1 else 1.0 for piece in self.pieces])
        weights[[END, *self('"]}<\n')]] = 40
        weights[self(">")] = 1000
        for _ in range(3000):
            mask = numpy.frombuffer(matcher.compute_bitmask(), numpy.uint8)
            allowed = numpy.unpackbits(mask, bitorder="little")[: len(weights)]
            assert not matcher.is_error(), (written, matcher.get_error())
            [token_id] = rng.choices(range(len(weights)), (weights * allowed).tolist())
            if token_id == END:
                return written.decode()
            assert matcher.consume_token(token_id), (written, matcher.get_error())
            written += self.pieces[token_id]
        raise AssertionError(f"It never ended: {written}")


@pytest.fixture(params=["special", "added", "spelled"])
def model(request, style):
    return Model(style, request.param)


def check_calls(reply, tools):
    schemas = {tool.name: tool.parameters for tool in tools}
    for name, arguments in reply.decoded:
        jsonschema.validate(arguments, schemas[name])


@every_style
def test_a_forced_reply_is_valid_calls_and_nothing_else(model):
    rng = random.Random(model.style)
    for tools, parallel, start in [
        ((*TOOLS, ORDER), True, "turn"),
        ((ORDER,), False, "reasoning"),
    ] * 3:
        expected = Expected(tools, True, parallel, tags=model.tags, start=start)
        text = model.babble(expected, rng)
        reply = read(model.style, text, replace(expected, parallel=True, must_call=False))
        assert reply.text == "", text
        assert len(reply.calls) >= 1 if parallel else len(reply.calls) == 1, text
        check_calls(reply, tools)


@every_style
def test_a_shaped_answer_may_follow_reasoning_or_give_way_to_calls(model):
    rng = random.Random(model.style)
    expected = Expected(TOOLS, shape=JsonSchema(ANSWER), tags=model.tags)
    for _ in range(6):
        text = model.babble(expected, rng)
        reply = read(model.style, text, expected)
        if reply.calls:
            assert reply.text == "", text
            assert all(isinstance(arguments, dict) for _, arguments in reply.decoded)
        else:
            jsonschema.validate(json.loads(reply.text), ANSWER)


@every_style
def test_the_grammar_admits_calls_as_the_model_writes_them(model):
    text = STYLES[model.style].reply
    if model.style == "harmony":  # its turn ends with its first call
        text = text[: text.index("<|call|>")]
    forced = Expected(TOOLS, must_call=True)
    assert model.admits(forced, text)
    assert not model.admits(forced, text.replace("3", "13"))
    assert not model.admits(forced, text.replace("get_weather", "get_wealth"))
    assert not model.admits(forced, "No.")


@every_style
def test_a_strict_tool_is_held_to_its_schema_though_the_model_may_just_talk(model):
    expected = Expected((replace(WEATHER, strict=True),))
    talk, lead = "Sunny <b> {today}.", "Let me look. "
    if model.style == "harmony":
        talk = f"<|channel|>final<|message|>{talk}"
    if model.style in ("harmony", "glm4"):
        lead = ""
    call = lead + model.format.write(CALLS[:1])
    assert model.admits(expected, talk)
    assert model.admits(expected, call)
    assert not model.admits(expected, call.replace("3", "13"))


@pytest.mark.parametrize(
    ("shape", "good", "bad"),
    [
        (OneOf(("yes", 'a "/\\ \x7f🙂\n')), 'a "/\\ \x7f🙂\n', "ye"),
        (OneOf(("", "a")), "", "b"),
        (Regex(r"\d+/\d+ \| x"), "1/2 | x", "1/2"),
        (Regex("a\nb|c"), "a\nb", "a\nc"),
        (JsonSchema(ANSWER), '{"n": "a"}', '{"n": 1}'),
        (JsonSchema(ANSWER), '{"n": ""}', "{" + " " * 50 + '"n": "a"}'),
    ],
)
def test_a_shape_means_the_same_inside_a_grammar(shape, good, bad):
    model = Model("hermes", "special")
    expected = Expected(shape=shape, tags=THINK, start="reasoning")
    assert model.admits(expected, f"Hm.</think>\n\n{good}")
    assert not model.admits(expected, f"Hm.</think>\n\n{bad}")


A, B = ({"type": "object", "properties": {key: {"type": "integer"}}} for key in "ab")


@pytest.mark.parametrize(
    ("schema", "value", "is_admitted"),
    [
        (A, {"a": -(2**62)}, True),
        (A, {"a": 2**63}, False),
        (A, {"a": 1, "z": 1}, False),
        (A | {"additionalProperties": True}, {"a": 1, "z": 1}, True),
        (A | {"required": ["z"]}, {"z": 1}, True),
        ({"type": "object", "properties": {}}, {"z": 1}, True),
        ({"type": "integer", "minimum": 0}, 2**62, True),
        ({"type": "integer", "minimum": 0}, -1, False),
        ({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": A}}, [{"a": 1}, {"z": 1}], False),
        ({"allOf": [A, B]}, {"a": 1, "b": 1}, True),
        ({"const": A}, A, True),
    ],
)
def test_a_schema_leaves_no_room_for_unlisted_keys_or_endless_integers(schema, value, is_admitted):
    expected = Expected(shape=JsonSchema(schema))
    assert Model("hermes", "special").admits(expected, json.dumps(value)) is is_admitted


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"anyOf": [WEATHER.parameters]}, "anyOf cannot stand"),
        ({"properties": {"a": 3}}, "must be an object or boolean"),
        ({"properties": []}, "must be an object"),
        ({"required": [{}]}, "required"),
        ({"properties": {"a>b": {}}}, "Rename"),
    ],
)
def test_a_schema_that_tagged_arguments_cannot_follow_is_refused(parameters, cause):
    tool = Tool("f", parameters=parameters)
    with pytest.raises(InvalidRequestError, match=cause):
        Model("qwen-xml", "added").matcher(Expected((tool,), must_call=True))


def test_a_schema_that_would_multiply_into_a_huge_grammar_is_refused():
    properties = {f"p{n}": {"$ref": "#/$defs/item"} for n in range(100)}
    definitions = {"item": {"type": "integer", "description": "long " * 30_000}}
    tool = Tool("f", parameters={"properties": properties, "$defs": definitions})
    with pytest.raises(InvalidRequestError, match="Simplify"):
        Model("qwen-xml", "added").matcher(Expected((tool,), must_call=True))
