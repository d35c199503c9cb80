"""What a compiled grammar lets a model write, and which grammars are refused."""

import json
import random

import jsonschema
import pytest

from xinf.errors import InvalidRequestError, XinfError
from xinf.model.llm.generation import JsonSchema, OneOf, OutputFormat, Regex
from xinf.model.llm.grammar import MAX_GRAMMAR_CHARS, GrammarCompiler
from xinf.model.llm.spelling import Spelling
from xinf.model.llm.stock_vocabulary import StockVocabulary
from xinf.model.llm.tokenizer import Tokenizer
from xinf.model.spec import ModelSpec


class Writer:
    """Writes whatever a grammar allows, at random."""

    def __init__(self, vocabulary):
        self.vocabulary = vocabulary
        self.tokenizer = Tokenizer(vocabulary, ModelSpec("smol", source=None))
        spelling = Spelling(vocabulary, 49152 + 64)  # as in a model whose matrices are padded
        self.pieces = spelling.pieces()
        self.compiler = GrammarCompiler(vocabulary, spelling, vocabulary.stop_token_ids)

    def compile(self, shape):
        plan = self.tokenizer.prepare("Hi", 64, OutputFormat(shape, "response_format")).plan
        return self.compiler.compile(plan.grammar)

    def write(self, constraint, seed=0):
        draw, token_ids = random.Random(seed), []
        while True:
            mask = constraint.allowed()
            at = draw.choice([at for at, byte in enumerate(mask) if byte])
            token_id = 8 * at + draw.choice([bit for bit in range(8) if mask[at] >> bit & 1])
            if token_id in self.vocabulary.stop_token_ids:
                return self.vocabulary.decode(token_ids)
            assert self.pieces[token_id]
            constraint.accept(token_id)
            token_ids.append(token_id)


@pytest.fixture(scope="module")
def writer(smol_folder):
    return Writer(StockVocabulary(smol_folder))


def chain_of_references(length):
    links = {
        f"n{i}": {"type": "array", "items": {"$ref": f"#/$defs/n{i + 1}"}} for i in range(length)
    }
    return JsonSchema({"$defs": links | {f"n{length}": {"type": "null"}}, "$ref": "#/$defs/n0"})


def test_every_copy_of_a_schemas_constraint_writes_valid_json_of_its_own(writer):
    fields = {
        "név": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ['a"b', None]}, "maxItems": 3},
    }
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    constraint = writer.compile(JsonSchema(schema := schema | {"type": "object"}))
    texts = {writer.write(constraint.copy(), seed) for seed in range(8)}
    assert len(texts) == 8
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    "text", ["<|im_end|> and <|im_start|>", '"\nstart: /.*/ \\', " 世界🌍", ""]
)
def test_a_choice_is_written_as_the_text_that_it_is(writer, text):
    assert writer.write(writer.compile(OneOf((text,)))) == text


def test_a_tokenizer_that_adds_a_space_still_spells_forced_text(smol_folder):
    class Spacing(StockVocabulary):
        """As sentencepiece does."""

        def encode(self, text, add_special_tokens):
            return super().encode(f" {text}", add_special_tokens)

    writer = Writer(Spacing(smol_folder))
    assert writer.write(writer.compile(OneOf(("hello world",)))) == "hello world"


def test_any_spelling_of_allowed_text_is_accepted_and_nothing_else(writer):
    constraint = writer.compile(Regex("hello"))
    for letter in "hel":
        constraint.accept(*writer.vocabulary.encode(letter, False))
    with pytest.raises(XinfError):
        constraint.accept(*writer.vocabulary.encode("p", False))
    with pytest.raises(XinfError):
        constraint.allowed()


def test_a_large_schema_passes_its_trial(writer):
    assert json.loads(writer.write(writer.compile(chain_of_references(200)))) is not None


@pytest.mark.parametrize(
    ("shape", "complaint"),
    [
        (JsonSchema({"type": "strung"}), "strung"),
        (JsonSchema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (JsonSchema({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (JsonSchema({"$ref": "#"}), "no text can satisfy"),
        (JsonSchema({"$ref": "#/$defs/missing"}), "missing"),
        (chain_of_references(10_000), "nests too deeply"),  # which would crash the process
        (Regex("(a"), "unclosed group"),
        (Regex("a*b?" * 2000), "too complex"),
        (OneOf(("a" * MAX_GRAMMAR_CHARS,)), f"limit is {MAX_GRAMMAR_CHARS}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_grammar_that_cannot_be_enforced_is_refused_by_its_field(writer, shape, complaint):
    with pytest.raises(InvalidRequestError, match=complaint) as refusal:
        writer.compile(shape)
    assert refusal.value.param == "response_format"


def test_a_grammar_that_compiles_for_too_long_is_refused(writer, monkeypatch):
    monkeypatch.setattr("xinf.model.llm.grammar_trial.TRIAL_SECONDS", 0.001)
    with pytest.raises(InvalidRequestError, match="seconds to compile"):
        writer.compile(OneOf(tuple(map(str, range(50_000)))))
