"""Random programs on tiny models, beside other traffic and short of pages, equal stock's."""

import asyncio
import random
from array import array
from contextlib import asynccontextmanager
from itertools import count

import pytest
import torch

from tests.api.tiny import write_tokenizer
from tests.contexts.stock import Script, save_adapter, stock_model
from tests.engine.driving import GREEDY, TIGHT, load
from tests.engine.tiny_models import CONTEXT, FAMILIES, VOCAB_SIZE, save_tiny_model
from xinf.engine.request import Reading
from xinf.errors import InvalidRequestError
from xinf.model.llm.contexts.operations import Append, Embeddings, Fork, SetMask, Truncate
from xinf.model.llm.generation import GenerationRequest
from xinf.model.llm.model import LanguageModel
from xinf.model.llm.stock_vocabulary import StockVocabulary
from xinf.model.llm.tokenizer import Tokenizer
from xinf.model.spec import ModelSpec

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:fan_in_fan_out is set"),
]

EVERY_TOKEN = tuple(range(VOCAB_SIZE))


class Caller:
    """Stands where the replica does."""

    def __init__(self, model):
        self.model = model
        self.ids = map(str, count())
        self._endings = {}

    def write(self, request_id, deltas):
        pass

    def end(self, request_id, ending):
        self._endings[request_id].set_result(ending)

    def create(self, adapter=None):
        self.model.contexts.create(context_id := next(self.ids), adapter, 600)
        return context_id

    async def do(self, operation):
        ending = self._endings[operation.id] = asyncio.Future()
        self.model.contexts.start(operation, self)
        return self._result(await ending)

    async def generate(self, max_tokens, context_id=None, prompt=()):
        options = {"context_id": context_id, "ignore_eos": True}
        request = GenerationRequest(next(self.ids), (prompt,), GREEDY, max_tokens, **options)
        ending = self._endings[request.id] = asyncio.Future()
        await self.model.submit(request, self)
        return self._result(await ending) if context_id else await ending

    def _result(self, answer):
        if answer.failure:
            raise answer.failure
        return answer.result


@asynccontextmanager
async def serving(folder, **options):
    engine = load(write_tokenizer(folder), device="cpu", num_threads=1, **TIGHT | options)
    spec = ModelSpec("tiny", folder)
    try:
        yield Caller(LanguageModel(spec, Tokenizer(StockVocabulary(folder), spec), engine))
    finally:
        engine.close()


class Program:
    """Does random things to one context at a time, and checks all that it reads."""

    def __init__(self, caller, stock, adapter, seed):
        self.caller, self.stock, self.draw = caller, stock, random.Random(seed)
        self.id, self.script = caller.create(adapter), Script()
        self.others = []

    async def run(self, num_operations):
        operations = [self.append, self.embed, self.generate, self.mask, self.truncate, self.fork]
        for _ in range(num_operations):
            [operation] = self.draw.choices(operations, [4, 1, 2, 4, 2, 2])
            if len(self.script) > CONTEXT - 40:
                operation = self.truncate
            await (operation if len(self.script) else self.append)()
        for context_id, _ in [(self.id, None), *self.others]:
            self.caller.model.contexts.delete(context_id)

    async def append(self):
        tokens = tuple(self.draw.choices(range(3, 6), k=self.draw.choice([1, 3, 32, 39])))
        await self._forward(tokens, tokens)

    async def embed(self):
        width = self.stock.get_input_embeddings().embedding_dim
        rows = [array("f", (self.draw.gauss() for _ in range(width))) for _ in range(2)]
        await self._forward(Embeddings(tuple(map(bytes, rows))), [list(row) for row in rows])

    async def generate(self):
        start = len(self.script)
        outcome = await self.caller.generate(self.draw.randint(1, 8), self.id)
        self.script = self.script.appended(outcome.tokens)
        logprobs, _ = self.script.run(self.stock)
        assert list(outcome.tokens) == logprobs[start - 1 : -1].argmax(-1).tolist()

    async def mask(self):
        start, end = sorted(self.draw.choices(range(len(self.script) + 1), k=2))
        start = self.draw.choice([0, start])
        span, ranges = range(start, end), ((start, end),) if start < end else ()
        if self.draw.random() < 0.3 and self.script.dropped.isdisjoint(span):
            await self.caller.do(SetMask(self.id, (), ranges, False))
            self.script = self.script.masked(show=span)
        else:
            drop = self.draw.random() < 0.5
            await self.caller.do(SetMask(self.id, ranges, (), drop))
            self.script = self.script.masked(hide=span, drop=drop)

    async def truncate(self):
        length = self.draw.randint(0, len(self.script))
        await self.caller.do(Truncate(self.id, length))
        self.script = self.script.truncated(length)

    async def fork(self):
        """And carry on with any of the family."""
        await self.caller.do(Fork(self.id, new_id := next(self.caller.ids), 600))
        self.others += [(self.id, self.script), (new_id, self.script)]
        self.id, self.script = self.others.pop(self.draw.randrange(len(self.others)))

    async def _forward(self, content, inputs):
        self.script = self.script.appended(inputs)
        start = self.draw.choice([0, len(self.script) - len(inputs)])
        positions = self.draw.choices(range(start, len(self.script)), k=3)
        reading = Reading(tuple(positions), token_ids=EVERY_TOKEN, hidden_state=True)
        is_read = self.draw.random() < 0.7
        outcome = await self.caller.do(Append(self.id, content, reading if is_read else None))
        assert outcome.length == len(self.script)
        assert {at for span in outcome.hidden for at in range(*span)} == self.script.hidden
        if is_read:
            assert [position for position, _ in outcome.predictions] == positions
            read = [(each.logprobs, each.hidden_state) for _, each in outcome.predictions]
            for ours, stock in zip(
                zip(*read, strict=True), self.script.run(self.stock), strict=True
            ):
                torch.testing.assert_close(torch.tensor(ours), stock[positions], atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"tuned_kernels": False}),
        ("qwen2", {"enable_prefix_caching": False}),
        ("gpt2", {}),
        ("gemma2", {}),
        ("opt", {}),
        ("deepseek_v3", {}),
    ],
    ids=str,
)
async def test_any_program_equals_stock_with_the_same_4d_mask(family, options, tmp_path):
    folder = save_tiny_model(family, tmp_path / "model")
    targets = {"deepseek_v3": ["q_b_proj", "kv_b_proj", "o_proj"]}.get(family, "all-linear")
    lora = save_adapter(folder, tmp_path / "lora", target_modules=targets)
    stock = {None: stock_model(folder), "lora": stock_model(folder, lora)}
    async with serving(folder, adapters={"lora": str(lora)}, **options) as caller:
        is_tuned = options.get("tuned_kernels", True)
        path = f"{FAMILIES[family][0]}, tuned CPU" if is_tuned else "packed runner, portable"
        assert caller.model.info.summary == f"{path} kernels"

        async def chat():
            for number in range(6):
                ending = await caller.generate(20, prompt=(3 + number,) * 90)
                assert ending.completion_tokens == 20

        adapters = enumerate([None, None, "lora", "lora"])
        programs = [Program(caller, stock[name], name, seed).run(40) for seed, name in adapters]
        await asyncio.gather(chat(), *programs)
        assert caller.model.stats().used_pages == 0


async def test_an_idle_context_gives_its_pages_to_a_request_and_is_rebuilt(tmp_path):
    folder = save_tiny_model("llama", tmp_path)
    async with serving(folder, kv_cache_tokens=CONTEXT) as caller:
        idle = caller.create()
        await caller.do(Append(idle, (5,) * 70))
        await caller.do(SetMask(idle, ((3, 40),), (), False))
        before = await caller.do(Append(idle, (6,) * 30, Reading((-1,), 5)))
        assert (before.computed_tokens, caller.model.stats().used_pages) == (100, 4)

        assert (await caller.generate(20, prompt=(7,) * 100)).completion_tokens == 20
        assert caller.model.stats().used_pages == 0
        await caller.do(SetMask(idle, (), ((3, 40),), False))
        after = await caller.do(Append(idle, (), Reading((-1,), 5)))
        assert after.computed_tokens == 200
        [(_, first)], [(_, again)] = before.predictions, after.predictions
        assert dict(again.top) == pytest.approx(dict(first.top), abs=1e-4)


async def test_a_recurrent_model_refuses_contexts_and_says_why(tmp_path):
    async with serving(save_tiny_model("lfm2", tmp_path)) as caller:
        with pytest.raises(InvalidRequestError, match=r"cannot keep contexts.*it has conv layers"):
            caller.create()


async def test_a_model_that_reads_token_ids_in_each_layer_refuses_embeddings(tmp_path):
    async with serving(save_tiny_model("gemma4_text", tmp_path)) as caller:
        with pytest.raises(InvalidRequestError, match=r"embeddings: .* Send tokens"):
            await caller.do(Append(caller.create(), Embeddings((bytes(256),))))
