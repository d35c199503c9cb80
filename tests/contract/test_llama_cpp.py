"""What is llama.cpp's alone: its vocabulary, its options, its adapters and its failures."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gguf
import numpy as np
import psutil
import pytest

from tests.contract import stock
from tests.contract.engines import smol_gguf
from tests.contract.launched import Launched
from tests.contract.outside import generate, loaded
from tests.servers import wait_until
from xinf.engine.request import Request, SamplingParams
from xinf.errors import InvalidRequestError
from xinf.model.llm.llama_cpp.backend import LlamaCppBackend
from xinf.model.llm.llama_cpp.unsent import Speller

GREEDY = SamplingParams(temperature=0)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """A LoRA adapter of noise, which is loud enough to change any text."""
    path = tmp_path_factory.mktemp("adapter") / "noise.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for part, shape in (("a", (4, 576)), ("b", (576, 4))):
        noise = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        writer.add_tensor(f"blk.0.attn_output.weight.lora_{part}", noise)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def engine(adapter):
    options = {
        "n_ctx": 300,
        "n_threads": 1,
        "n_parallel": 4,
        "kv_cache_tokens": 700,
        "cache_type_k": "q8_0",
        "flash_attn_type": "enabled",
        "tensor_split": "3,1",
        "adapters": {"noise": str(adapter.parent)},
    }
    path = smol_gguf()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            patch.setenv(name, "not a proxy://")
        with loaded(LlamaCppBackend(options), path) as running:
            patch.undo()
            yield running


def test_there_are_as_many_slots_as_whole_contexts_fit(engine):
    assert engine.info.summary.endswith("F16, 2 slots of 300 tokens")


def test_the_files_vocabulary_equals_the_checkpoints(engine):
    vocabulary, tokenizer = engine.dialect.vocabulary, stock.tokenizer()
    text = "<|im_start|>user\n  Grüße, 東京 😀\t12345 don't\r\n<|im_end|>"
    token_ids = list(stock.encode(text))
    assert vocabulary.encode(text, add_special_tokens=True) == token_ids
    assert b"".join(vocabulary.pieces()[token] for token in token_ids) == text.encode()
    everything = list(range(len(tokenizer)))
    assert vocabulary.decode(everything) == tokenizer.backend_tokenizer.decode(everything)
    assert vocabulary.chat_templates == {"default": tokenizer.chat_template}
    assert vocabulary.template_tokens["eos_token"] == tokenizer.eos_token
    assert tokenizer.eos_token_id in vocabulary.stop_token_ids


def test_an_adapter_changes_only_the_requests_that_name_it(engine):
    prompt = stock.encode("one, two, three, four,")
    texts = [
        stock.decode(generate(engine, Request("r", prompt, GREEDY, 2, adapter=name)).token_ids)
        for name in (None, "noise", None)
    ]
    assert texts[0] == texts[2] == " five," != texts[1]


@pytest.mark.parametrize(
    ("sampling", "second"),
    [
        (SamplingParams(seed=1), "b"),
        (SamplingParams(), "a/1"),
        (SamplingParams(temperature=0, seed=1), "a/1"),
    ],
    ids=["seeded", "unseeded", "greedy"],
)
def test_only_seeded_choices_take_turns_and_they_hold_up_no_other_call(engine, sampling, second):
    started = []

    async def run():
        batches = asyncio.Queue()
        engine.start(batches.put_nowait)
        for request_id in ("a/0", "a/1", "b"):
            engine.submit(Request(request_id, (100,), sampling, 2, call_id=request_id[0]))
        while engine.stats().running:
            await batches.get()

    async def spy(child, request, report, generate=engine.dialect.generate):
        started.append(request.id)
        await generate(child, request, report)

    with mock.patch.object(engine.dialect, "generate", spy):
        asyncio.run(run())
    assert started[:2] == ["a/0", second]
    assert set(started) == {"a/0", "a/1", "b"}


def test_an_abort_reaches_the_engine(engine):
    async def run():
        batches = asyncio.Queue()
        engine.start(batches.put_nowait)
        engine.submit(Request("r", stock.encode("1, 2, 3,"), GREEDY))
        await batches.get()
        engine.abort("r")
        while not (await batches.get())[0].finish_reason:
            pass

    assert "cancel task" not in engine.child.explain("runs")
    asyncio.run(run())
    wait_until(lambda: "cancel task" in engine.child.explain("runs"), "its log says so")


def test_a_frozen_engine_counts_as_stuck_though_no_request_gets_past_tokenizing(engine):
    child = psutil.Process(engine.child.pid)
    with ThreadPoolExecutor() as pool:
        child.suspend()
        try:
            wait_until(lambda: child.status() == psutil.STATUS_STOPPED, "it is frozen")
            encoding = pool.submit(engine.dialect.vocabulary.encode, "Hi", False)
            wait_until(lambda: engine.stats().step_seconds > 0, "it counts as busy")
        finally:
            child.resume()
    assert (tuple(encoding.result()), engine.stats().step_seconds) == (stock.encode("Hi"), 0)


def test_a_grammar_that_it_cannot_compile_is_an_error_and_not_free_text(engine):
    class Unreadable:
        lark, param = "start: (((", "response_format"

        def accept(self, token_id):
            raise ValueError(token_id)

    output = generate(engine, Request("r", (100,), GREEDY, 4, constraint=Unreadable()))
    assert (output.token_ids, output.finish_reason) == ((), "error")
    assert "did not keep to the grammar of response_format" in output.error


def test_bytes_that_never_make_a_character_still_end_the_reply(engine):
    lead = engine.dialect.vocabulary.pieces().index(b"\xe2")
    forced = SamplingParams(temperature=0, logit_bias=((lead, 100),))
    output = generate(engine, Request("r", (100,), forced, 3, logprobs=0))
    assert (output.token_ids, output.finish_reason) == ((lead,) * 3, "length")
    assert [score.logprob for score in output.scores] == pytest.approx(
        stock.scores((100,), (lead,) * 3), abs=1
    )


@pytest.mark.parametrize(
    ("text", "count", "expected"),
    [
        ("€", 2, [b"\xe2\x82", b"\xac"]),
        ("€", 3, [b"\xe2", b"\x82", b"\xac"]),
        ("\ufffd€", 3, [b"\xef\xbf\xbd", b"\xe2\x82", b"\xac"]),
        ("\ufffd", 2, [b"\xef\xbf\xbd"]),
    ],
)
def test_unsent_tokens_are_restored_from_their_text_and_count(text, count, expected):
    pieces = [b"\xac", b"\xe2", b"\x82", b"\xe2\x82", b"\xef\xbf\xbd", b""]
    assert [pieces[token] for token in Speller(pieces).restore(text, count, 0)] == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [("n_gpu_layer", 1), ("public_path", "/"), ("cache_type_k", "q9"), ("tensor_split", "a,b")],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(InvalidRequestError, match=name):
        LlamaCppBackend({name: value})


def test_a_gguf_file_needs_no_engine_named(server):
    uid = server.launch(smol_gguf(), model_uid="bare", context_length=256)
    try:
        with server.openai() as client:
            model = Launched(server, client, uid)
            assert model.describe()["model_engine"] == "llama.cpp"
            assert "Paris" in model.chat().choices[0].message.content
        lora = {"lora_name": "a", "local_path": "/a"}
        for route, body in (("contexts", {"model": uid}), (f"models/{uid}/adapters", lora)):
            refusal = server.post(f"/v1/{route}", body)
            assert refusal.status_code == 400
            assert refusal.json()["error"]["code"] == "unsupported_operation"
    finally:
        server.delete(f"/v1/models/{uid}")


def test_a_file_cut_short_fails_the_launch_with_the_end_of_the_log(server, tmp_path):
    short = tmp_path / "short.gguf"
    with smol_gguf().open("rb") as whole:
        short.write_bytes(whole.read(2**22))
    reply = server.post("/v1/models", {"model_name": str(short)})
    cause, _, log = reply.json()["detail"].partition("Its log ends:")
    assert "llama.cpp died with exit code 1" in cause
    assert "not within the file bounds" in log
