"""Images on the outside engines, against stock transformers. `make test-engines` runs it."""

import json
import os
import shutil

import openai
import pytest

from benchmarks.weights import checkpoint, gguf_of
from tests.contract.engines import chosen_engines
from tests.contract.launched import Launched
from tests.pictures import SMOLVLM, asking, disc, saved
from tests.servers import wait_until

ENGINES = [engine.name for engine in chosen_engines() if engine.has_child]
pytestmark = pytest.mark.skipif(
    "XINF_TEST_ENGINES" not in os.environ, reason="`make test-engines` runs it"
)

QUESTION = "What colour is the circle?"
RED, BLUE = disc("red", (512, 512)), disc("blue", (512, 512))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """SmolVLM, set to read an image as one tile and not seventeen."""
    folder = tmp_path_factory.mktemp("vision") / "smolvlm-one-tile"
    shutil.copytree(checkpoint(SMOLVLM), folder)
    file = folder / "preprocessor_config.json"
    one_tile = {"size": {"longest_edge": 512}, "do_image_splitting": False}
    file.write_text(json.dumps(json.loads(file.read_text()) | one_tile))
    return folder


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def model(engine, server, folder):
    options = {"model_engine": engine, "context_length": 512, "max_num_seqs": 2}
    if engine == "llama.cpp":
        projector = str(gguf_of(folder, projector=True))
        options |= {"model_name": str(gguf_of(folder)), "multimodal_projector": projector}
    else:
        options |= {"model_name": str(folder), "dtype": "float32"}
    uid = server.post("/v1/models?wait_ready=false", options).json()["model_uid"]

    def is_ready():  # on a busy CPU, a start outlasts the timeout of one call
        progress = server.get(f"/v1/models/{uid}/progress").json()
        assert not progress["error"], progress["error"]
        return progress["stage"] == "ready"

    wait_until(is_ready, f"{engine} is ready", timeout=580)
    with server.openai() as client:
        yield Launched(server, client, uid)
    server.delete(f"/v1/models/{uid}")


@pytest.fixture(scope="module")
def stock(folder):
    """The length of the prompt, and the first token of the reply with its logprob."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[RED], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    best = model.requires_grad_(False)(**inputs).logits[0, -1].log_softmax(-1).max(-1)
    return inputs["input_ids"].shape[1], processor.decode([best.indices]), float(best.values)


def answer(model, *parts, **fields):
    return model.chat(asking(*parts), **fields).choices[0].message.content


def test_it_sees_each_image_and_still_answers_text(model):
    assert "vision" in model.describe()["model_ability"]
    assert "red" in answer(model, RED, QUESTION).lower()
    assert "blue" in answer(model, BLUE, QUESTION).lower()
    assert "Paris" in model.chat(max_tokens=12).choices[0].message.content


def test_usage_counts_the_images_tokens(model, engine, stock):
    messages = asking(RED, QUESTION)
    counted = model.server.post("/v1/tokenize", {"model": model.uid, "messages": messages}).json()
    _, again = (model.chat(messages).usage for _ in range(2))
    assert again.prompt_tokens == counted["count"]
    if engine == "llama.cpp":  # it tiles in its own way, and finds all but the last token cached
        assert again.prompt_tokens == again.prompt_tokens_details.cached_tokens + 1
    else:
        assert again.prompt_tokens == stock[0]


def test_logprobs_are_stock_transformers_or_refused(model, engine, stock):
    if engine == "llama.cpp":
        with pytest.raises(openai.BadRequestError, match="logprobs: llama"):
            model.chat(asking(RED, QUESTION), logprobs=True)
        return
    reply = model.chat(asking(RED, QUESTION), logprobs=True, top_logprobs=2)
    first = reply.choices[0].logprobs.content[0]
    assert (first.token, len(first.top_logprobs)) == (stock[1], 2)
    assert first.logprob == pytest.approx(stock[2], abs=0.02)


def test_stops_grammars_and_limits_hold_as_for_text(model):
    whole = answer(model, RED, QUESTION)
    assert answer(model, RED, QUESTION, stop="ed") == whole.partition("ed")[0]
    assert answer(model, BLUE, QUESTION, guided_choice=[" Red.", " Blue."]).strip() == "Blue."
    reply = model.chat(asking(RED, QUESTION), ignore_eos=True, max_tokens=12)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (12, "length")


def test_bad_images_get_a_400_and_odd_ones_an_answer(model):
    with pytest.raises(openai.BadRequestError, match="damaged"):
        answer(model, saved(RED)[:300], QUESTION)
    with pytest.raises(openai.BadRequestError) as refusal:
        answer(model, *[RED] * 8, QUESTION)
    assert refusal.value.code == "context_length_exceeded"
    assert answer(model, "<image>", disc("red", (1, 1)), disc("red", (200, 1)), QUESTION)
