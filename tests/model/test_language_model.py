"""From a request to its deltas, with SmolLM2's tokenizer and an engine whose outputs are given."""

import asyncio
import math
from dataclasses import replace

import pytest

from xinf.engine.engine import EngineInfo
from xinf.engine.request import Output, SamplingParams, TokenScore
from xinf.errors import InvalidRequestError, OverloadedError
from xinf.model.llm.chat import Chat, Message, Tool
from xinf.model.llm.deltas import (
    CallStart,
    Finish,
    Reasoning,
    ScoredToken,
    Scores,
    Text,
    coalesce,
)
from xinf.model.llm.generation import (
    MAX_CHOICES,
    MAX_SCORES,
    GenerationRequest,
    OutputFormat,
    Regex,
)
from xinf.model.llm.model import LanguageModel
from xinf.model.llm.stock_vocabulary import StockVocabulary
from xinf.model.llm.tokenizer import Tokenizer
from xinf.model.spec import ModelSpec

pytestmark = pytest.mark.anyio

CONTEXT = 4096
END = 2  # <|im_end|>
HELLO = Chat((Message("user", "Hello"),))


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def vocabulary(smol_folder):
    vocabulary = StockVocabulary(smol_folder)
    pieces = vocabulary.pieces()
    vocabulary.pieces = lambda: pieces  # read once, and not by every test's model
    return vocabulary


class Stage:
    """The engine below a model, and the sink above it."""

    info = EngineInfo(CONTEXT, 49152, "cpu", "scripted", adapters=("sql",))

    def __init__(self, vocabulary, **spec):
        self.vocabulary = vocabulary
        self.capacity = MAX_CHOICES
        self.live = {}
        self.deltas, self.ending = [], None
        spec = ModelSpec("smol", source=None, **spec)
        self.model = LanguageModel(spec, Tokenizer(vocabulary, spec), self)

    def start(self, emit):
        self.emit = emit

    def submit(self, request):
        if len(self.live) == self.capacity:
            raise OverloadedError("The queue is full.")
        self.live[request.id] = request

    def abort(self, request_id):
        if self.live.pop(request_id, None):
            self.emit([Output(request_id, finish_reason="abort")])

    def write(self, request_id, deltas):
        coalesce(self.deltas, deltas)

    def end(self, request_id, ending):
        assert self.ending is None
        self.ending = ending

    async def ask(self, *prompts, id="r", seed=None, **options):
        """The requests that reach the engine."""
        request = GenerationRequest(id, prompts, SamplingParams(seed=seed), **options)
        await self.model.submit(request, self)
        return [each for each in self.live.values() if each.id.startswith(id)]

    async def say(self, request, text, reason=None, **news):
        token_ids = (*self.vocabulary.encode(text, False), *[END] * (reason == "stop"))
        if reason:
            del self.live[request.id]
        self.emit([Output(request.id, token_ids, reason, **news)])
        await asyncio.sleep(0)

    def parts(self, choice=0):
        return [delta.part for delta in self.deltas if delta.choice == choice]


@pytest.fixture
async def stage(vocabulary):
    return Stage(vocabulary)


async def test_choices_end_apart_and_each_prompt_counts_once(stage):
    requests = await stage.ask("one two", (5, 6, 7), n=2, stop=("e f",), adapter="sql")
    assert [len(request.prompt) for request in requests] == [2, 2, 3, 3]
    assert {request.adapter for request in requests} == {"sql"}
    await stage.say(requests[3], " a", "length", num_cached_tokens=2)
    await stage.say(requests[0], " three four five", num_cached_tokens=1)
    await stage.say(requests[1], " three", "stop", num_cached_tokens=1)
    assert stage.ending is None
    await stage.say(requests[2], "", "stop")
    assert [stage.parts(choice) for choice in range(4)] == [
        [Text(" thre"), Finish("stop", "e f")],
        [Text(" three"), Finish("stop")],
        [Finish("stop")],
        [Text(" a"), Finish("length")],
    ]
    ending = stage.ending
    assert (ending.prompt_tokens, ending.cached_tokens, ending.completion_tokens) == (5, 1, 6)
    assert not stage.live


async def test_seeds_differ_between_choices_and_repeat_between_requests(stage):
    async def seeds(id, seed):
        return [each.sampling.seed for each in await stage.ask("Hi", id=id, seed=seed, n=4)]

    first, again, next_ = await seeds("a", 7), await seeds("b", 7), await seeds("c", 8)
    assert first == again
    assert first[0] == 7
    assert len({*first, *next_}) == 8
    assert await seeds("d", None) == [None] * 4


async def test_choices_are_admitted_all_or_not_at_all(stage):
    stage.capacity = 3
    with pytest.raises(InvalidRequestError, match="queue holds 3"):
        await stage.ask("Hi", n=4)
    assert not stage.live
    running = await stage.ask("Hi", id="other")
    with pytest.raises(OverloadedError):
        await stage.ask("Hi", n=3)
    await asyncio.sleep(0)
    assert ([*stage.live.values()], stage.deltas, stage.ending) == (running, [], None)


async def test_one_failed_choice_ends_the_others(stage):
    first, second = await stage.ask("Hi", n=2, stream=False)
    await stage.say(first, " there")
    await stage.say(second, "", "error", error="No luck.")
    assert (stage.ending.error, stage.live, stage.deltas) == ("No luck.", {}, [])


async def test_an_abort_delivers_the_text_so_far(stage):
    first, _ = await stage.ask("Hi", n=2, stream=False, stop=("ere!",))
    await stage.say(first, " there")
    assert stage.deltas == []
    stage.model.abort("r")
    await asyncio.sleep(0)
    assert stage.parts(0) == [Text(" there"), Finish("abort")]
    assert (stage.parts(1), stage.ending.reason) == ([Finish("abort")], "abort")


@pytest.mark.parametrize("logprob", [-math.inf, math.nan])
async def test_a_score_that_json_cannot_hold_is_openais_floor(stage, logprob):
    [request] = await stage.ask(HELLO, logprobs=1)
    [hi] = stage.vocabulary.encode("Hi", False)
    await stage.say(request, "Hi", scores=(TokenScore(hi, logprob, ((hi, logprob),)),))
    assert stage.parts()[-1] == Scores((ScoredToken(b"Hi", -9999, ((b"Hi", -9999),)),))


@pytest.mark.parametrize("max_tokens", [0, 1])
async def test_echo_scores_the_prompt_and_every_token_that_was_asked_for(stage, max_tokens):
    prompt = tuple(stage.vocabulary.encode("<|im_start|>Hi", False))
    [request] = await stage.ask(prompt, echo=True, logprobs=1, max_tokens=max_tokens)
    assert (request.max_tokens, request.prompt_logprobs) == (1, 1)
    of_prompt = TokenScore(prompt[1], float("-inf"), ((END, -0.5),))
    await stage.say(request, "", "stop", prompt_scores=(of_prompt,), scores=(TokenScore(END, -1),))

    hi = ScoredToken(b"Hi", -9999, ((b"<|im_end|>", -0.5),))
    echo = [Text("<|im_start|>Hi"), Scores((ScoredToken(b"<|im_start|>", None), hi))]
    reply = [Scores((ScoredToken(b"<|im_end|>", -1),)), Finish("stop")]
    assert stage.parts() == echo + (reply if max_tokens else [Finish("length")])
    assert stage.ending.completion_tokens == max_tokens


async def test_the_pieces_of_scored_tokens_add_up_to_the_text(stage):
    [request] = await stage.ask(HELLO, logprobs=0)
    token_ids = [*stage.vocabulary.encode("A 🌍!", False), END]
    await stage.say(request, "A 🌍!", "stop", scores=tuple(TokenScore(t, -1) for t in token_ids))
    scored = [token for part in stage.parts() if isinstance(part, Scores) for token in part.tokens]
    assert b"".join(token.piece for token in scored) == "A 🌍!".encode()


async def test_a_reply_that_is_held_whole_ends_before_its_scores_pass_the_limit(stage):
    requests = await stage.ask("Hi", n=64, logprobs=15, stream=False)
    assert {request.max_tokens for request in requests} == {MAX_SCORES // (64 * 16)}


async def test_reasoning_is_counted_and_a_call_is_the_finish_reason(vocabulary):
    stage = Stage(vocabulary, reasoning_tags=("<think>", "</think>"))
    assert "reasoning" in stage.model.info.abilities
    [request] = await stage.ask(replace(HELLO, tools=(Tool("wave"),)))
    call = '<tool_call>\n{"name": "wave", "arguments": {}}\n</tool_call>'
    await stage.say(request, f"<think>one two three</think>{call}", "stop")
    assert stage.parts()[:2] == [Reasoning("one two three"), CallStart("wave")]
    assert stage.parts()[-1] == Finish("tool_calls")
    tags = len(vocabulary.encode("<think></think>", False))
    assert 3 <= stage.ending.reasoning_tokens <= 3 + tags


@pytest.fixture
async def thinker(vocabulary):
    return Stage(vocabulary, reasoning_tags=("<think>", "</think>"))


async def test_reasoning_over_its_budget_is_closed_and_a_new_request_answers(thinker):
    [first] = await thinker.ask(HELLO, reasoning_budget=4, max_tokens=50)
    await thinker.say(first, "<think>one", num_cached_tokens=3)
    thinker.capacity = 1  # a full queue only puts it off
    await thinker.say(first, " two three four")
    assert [*thinker.live.values()] == [first]
    thinker.capacity = 2
    await thinker.say(first, " five")

    [sequel] = thinker.live.values()
    reply = sequel.prompt[len(first.prompt) :]
    assert thinker.vocabulary.decode(list(reply)) == "<think>one two three four five\n</think>\n\n"
    assert sequel.max_tokens == 50 - len(reply)
    await thinker.say(sequel, "Six", "stop", num_cached_tokens=len(sequel.prompt) - 1)
    assert thinker.parts() == [Reasoning("one two three four five"), Text("Six"), Finish("stop")]
    assert (thinker.ending.prompt_tokens, thinker.ending.cached_tokens) == (len(first.prompt), 3)


@pytest.mark.parametrize("is_spent", [False, True])
async def test_an_abort_ends_a_reply_on_either_side_of_its_budget(thinker, is_spent):
    [first] = await thinker.ask(HELLO, reasoning_budget=1)
    thought = Output(first.id, tuple(thinker.vocabulary.encode("<think>one two", False)))
    thinker.emit([thought])
    if is_spent:
        await asyncio.sleep(0)
    thinker.model.abort("r")
    await asyncio.sleep(0)
    assert (thinker.live, thinker.ending.reason) == ({}, "abort")


async def test_a_budget_that_leaves_no_room_for_an_answer_changes_nothing(thinker):
    [first] = await thinker.ask(HELLO, reasoning_budget=1, max_tokens=6)
    await thinker.say(first, "<think>one two")
    assert [*thinker.live.values()] == [first]


@pytest.mark.parametrize(
    ("prompts", "options", "param"),
    [
        (["a", "b"], {"n": MAX_CHOICES}, "n"),
        ([], {}, "prompt"),
        (["a", (1, 49152)], {"echo": True}, "prompt"),
        ([Chat((Message("user", "a " * CONTEXT),))], {}, "messages"),
        (["a"], {"max_tokens": 0}, "max_tokens"),
        (["a"], {"adapter": "poetry"}, "lora_name"),
        (["a"], {"format": OutputFormat(Regex("a"), "regex"), "ignore_eos": True}, "ignore_eos"),
        ([(1,) * 4000], {"n": 16, "logprobs": 20, "echo": True}, "logprobs"),
        (["a"], {"n": 16, "logprobs": 20, "max_tokens": 4000, "stream": False}, "logprobs"),
    ],
)
async def test_a_bad_request_names_its_field_and_reaches_no_engine(stage, prompts, options, param):
    with pytest.raises(InvalidRequestError) as refusal:
        await stage.ask(*prompts, **options)
    assert (refusal.value.param, stage.live, stage.ending) == (param, {}, None)


async def test_tokens_come_back_as_their_text_even_past_the_context(stage):
    text = "<|im_start|>naïve 🌍" + " a" * CONTEXT
    token_ids = await stage.model.tokenize(text, True)
    assert len(token_ids) > CONTEXT
    assert await stage.model.detokenize(token_ids) == text
    with pytest.raises(InvalidRequestError, match="token id -1"):
        await stage.model.detokenize((-1,))
