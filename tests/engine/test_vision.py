"""Prompts with images get stock `generate`'s replies, whatever runs beside them."""

from dataclasses import replace
from threading import Event

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.engine.driving import GREEDY, generate, load, tokens_of
from tests.engine.tiny_models import FUSED, PACKED, PADDED
from tests.engine.tiny_vision import CONTEXT, FAMILIES, noise, save_tiny_vision_model
from xinf.engine.options import EngineOptions
from xinf.engine.request import Request
from xinf.errors import InvalidRequestError, LaunchError, OverloadedError
from xinf.model.llm.transformers.family import Family
from xinf.model.llm.transformers.footprint import footprint
from xinf.model.llm.transformers.kernels.reference import Kernels
from xinf.model.llm.transformers.vision import encoder, prompts, rows
from xinf.model.llm.transformers.vision.processor import load_without_video

TIGHT = {"kv_cache_tokens": CONTEXT, "max_num_batched_tokens": 13}
CAT, DOG, TOWER = noise(1), noise(2), noise(3, 84, 196)
QUESTION = "What is this? Say all that you can see in it."

# id: (the prompt, where @ is an image; its images; the length of the reply)
CHATS = {
    "text": ("Hello there", [], 60),
    "cat": (f"Look\n@{QUESTION}", [CAT], 50),
    "dog": (f"Look\n@{QUESTION}", [DOG], 50),
    "cat again": (f"Look\n@{QUESTION}", [CAT], 20),
    "two": (f"Look\n@{QUESTION} And @?", [CAT, TOWER], 30),
    "more text": (QUESTION, [], 25),
    "adjacent": ("@@Which?", [TOWER, DOG], 30),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def folder_of(name):
        if name not in folders:
            folders[name] = save_tiny_vision_model(name, tmp_path_factory.mktemp("model"))
        return folders[name]

    return folder_of


@pytest.fixture
def encoded(monkeypatch):
    """A list that grows by one with each run of an encoder."""
    runs, encode = [], encoder.Encoder.encode
    monkeypatch.setattr(encoder.Encoder, "encode", lambda *args: runs.append(1) or encode(*args))
    return runs


def ask(engine, name, id_, chat=None, detail="auto"):
    text, images, length = chat or CHATS[id_]
    text = text.replace("@", FAMILIES[name][2])
    prompt, spans = engine.info.vision.tokenize(text, [(image, detail) for image in images])
    return Request(id_, prompt, GREEDY, length, images=spans)


def stock_answers(folder, name, chats, **options):
    """The prompts' tokens and the replies, each alone, by the stock processor and `generate`."""
    processor = load_without_video(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    model.generation_config = transformers.GenerationConfig()
    prompts, replies = {}, {}
    for id_, (text, images, length) in chats.items():
        inputs = processor(
            text=[text.replace("@", FAMILIES[name][2])],
            images=[images] if images else None,
            add_special_tokens=False,
            return_tensors="pt",
            **options,
        )
        prompts[id_] = tuple(inputs["input_ids"][0].tolist())
        whole = model.generate(**inputs, max_new_tokens=length)
        replies[id_] = whole[0, len(prompts[id_]) :].tolist()
    return prompts, replies


@pytest.fixture(scope="module")
def stock(saved):
    answers = {}

    def answers_of(name):
        if name not in answers:
            answers[name] = stock_answers(saved(name), name, CHATS)
        return answers[name]

    return answers_of


@pytest.mark.parametrize(
    ("name", "options", "summary"),
    [
        ("gemma3", {}, f"{PACKED}, tuned CPU kernels"),
        ("gemma3", {"tuned_kernels": False}, f"{PACKED}, portable kernels"),
        ("gemma3", {"runner": "padded"}, f"{PADDED}, tuned CPU kernels"),
        ("qwen2_vl", {}, f"{PACKED}, tuned CPU kernels"),
        ("qwen3_vl", {}, f"{PACKED}, tuned CPU kernels"),
        ("qwen3_vl", {"runner": "padded"}, f"{PADDED}, tuned CPU kernels"),
        ("qwen3_5", {}, f"{PADDED}, tuned CPU kernels"),
        ("llava", {}, f"{FUSED}, tuned CPU kernels"),
    ],
)
def test_replies_are_stock_under_chunking_and_preemption(
    name, options, summary, saved, stock, encoded
):
    engine = load(saved(name), device="cpu", **TIGHT, **options)
    assert engine.info.summary == summary
    encoded.clear()
    requests = [replace(ask(engine, name, id_), shares_prompt=True) for id_ in CHATS]
    for request in requests:  # or the batch would depend on how fast the encoder is
        for span in request.images:
            span.image.encode()
    outputs = generate(engine, requests)

    prompts, replies = stock(name)
    assert {request.id: request.prompt for request in requests} == prompts
    assert tokens_of(outputs) == replies
    assert replies["cat"] != replies["dog"]
    assert engine.stats().preemptions
    assert len(encoded) == 3
    assert outputs["dog"][0].num_cached_tokens == 0
    assert bool(outputs["cat again"][0].num_cached_tokens) == summary.startswith(PACKED)


class Served:
    """An engine that is given requests one at a time."""

    def __init__(self, engine):
        self.engine = engine
        self.outputs, self._ended = {}, {}
        engine.start(self._collect)

    def submit(self, request):
        self.outputs[request.id], self._ended[request.id] = [], Event()
        self.engine.submit(request)

    def reply(self, id_):
        assert self._ended[id_].wait(100)
        return tokens_of(self.outputs)[id_]

    def answer(self, request):
        self.submit(request)
        return self.reply(request.id)

    def _collect(self, outputs):
        for output in outputs:
            self.outputs[output.request_id].append(output)
            if output.finish_reason:
                self._ended[output.request_id].set()


@pytest.fixture
def serve(saved):
    engines = []

    def start(name, **options):
        engines.append(load(saved(name), **options))
        return Served(engines[-1])

    yield start
    for engine in engines:
        engine.close()


def test_an_image_whose_kv_is_cached_is_not_encoded_but_still_moves_positions(
    serve, stock, encoded, monkeypatch
):
    monkeypatch.setattr("xinf.model.llm.transformers.vision.image._MAX_RECENT", 0)
    served, (_, replies) = serve("qwen2_vl"), stock("qwen2_vl")
    encoded.clear()
    for id_, num_runs in ("cat", 1), ("text", 1), ("cat again", 1), ("two", 2):
        request = ask(served.engine, "qwen2_vl", id_)
        assert not any(span.image.is_encoded for span in request.images)
        assert served.answer(request) == replies[id_]
        assert len(encoded) == num_runs
        del request
        served.answer(ask(served.engine, "qwen2_vl", "more text"))  # by which it is released


def test_a_prefix_hit_may_end_inside_a_block(serve, saved):
    chats = {"first": ("Look\n@A?", [CAT], 10), "second": ("Look\n@B?", [CAT], 10)}
    served, (_, replies) = serve("gemma3"), stock_answers(saved("gemma3"), "gemma3", chats)
    for id_, chat in chats.items():
        request = ask(served.engine, "gemma3", id_, chat)
        assert served.answer(request) == replies[id_]
    assert request.images[0].start < served.outputs["second"][0].num_cached_tokens
    assert request.images[0].end > served.outputs["second"][0].num_cached_tokens


def test_text_goes_on_during_an_encoding_whose_failure_ends_one_request(serve, stock, monkeypatch):
    served, (_, replies) = serve("gemma3"), stock("gemma3")
    may_fail, encode = Event(), encoder.Encoder.encode

    def fail_once(*_):
        monkeypatch.setattr(encoder.Encoder, "encode", encode)
        assert may_fail.wait(100)
        raise MemoryError("no room")

    monkeypatch.setattr(encoder.Encoder, "encode", fail_once)
    for id_ in ("cat", "dog", "text"):
        served.submit(ask(served.engine, "gemma3", id_))
    assert served.reply("text") == replies["text"]
    assert served.outputs["cat"] == served.outputs["dog"] == []
    may_fail.set()
    assert served.reply("dog") == replies["dog"]
    assert "no room" in served.outputs["cat"][-1].error
    assert served.answer(ask(served.engine, "gemma3", "cat again")) == replies["cat again"]


@pytest.mark.parametrize(
    ("name", "chat", "complaint"),
    [
        ("qwen2_vl", ("@ and @", [CAT], 1), "1 images, but their prompt has 2 of <image>"),
        ("qwen2_vl", ("none", [CAT], 1), "1 images, but their prompt has 0"),
        ("qwen2_vl", ("@@", [CAT, noise(0, 900, 2)], 1), "refused image 2, of 900 by 2 pixels"),
        ("qwen2_vl", ("@" * 20, [CAT] * 20, 1), "260 tokens or more.* holds 256"),
        ("gemma3", ("<image>@", [CAT], 1), "token that this model keeps for images"),
    ],
)
def test_bad_prompts_are_refused_before_admission(name, chat, complaint, saved):
    with pytest.raises(InvalidRequestError, match=complaint):
        ask(load(saved(name)), name, "bad", chat)


def test_the_memory_of_queued_images_is_bounded(saved, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_IMAGE_BYTES", 2**20)  # two of these, once processed
    engine = load(saved("qwen2_vl"))
    held = [ask(engine, "qwen2_vl", id_) for id_ in ("cat", "dog", "cat again")]
    other = "@", [TOWER], 1
    with pytest.raises(OverloadedError, match="images take up 1 MiB"):
        ask(engine, "qwen2_vl", "other", other)
    held.clear()
    assert ask(engine, "qwen2_vl", "other", other).images
    with pytest.raises(InvalidRequestError, match="take over 1 MiB"):
        ask(engine, "qwen2_vl", "all", ("@@@", [CAT, DOG, TOWER], 1))


def test_processor_options_apply_and_low_detail_turns_tiles_off(serve, saved):
    tiles = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 48}
    served = serve("gemma3", mm_processor_kwargs=tiles, image_detail="low")
    chats = {"tower": ("@?", [TOWER], 8)}
    lengths = []
    for detail, options in ("high", tiles), ("low", {}), ("auto", {}):
        expected = stock_answers(saved("gemma3"), "gemma3", chats, **options)
        request = ask(served.engine, "gemma3", "tower", chats["tower"], detail)
        assert ({"tower": request.prompt}, {"tower": served.answer(request)}) == expected
        lengths.append(len(request.prompt))
    assert lengths[0] > 3 * lengths[1]


def test_low_detail_shrinks_an_image_to_512_pixels(saved):
    size = {"shortest_edge": 56 * 56, "longest_edge": 10**6}
    engine = load(saved("qwen2_vl"), mm_processor_kwargs={"size": size})
    chat = "@", [noise(0, 1120, 112)], 1
    lengths = [len(ask(engine, "qwen2_vl", "", chat, detail).prompt) for detail in ("high", "low")]
    assert lengths == [2 + 40 * 4, 2 + 18 * 2]  # a token is 28 pixels square


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"tiles": 1}, "has no 'tiles'. Choose from .*do_resize"), ({"do_resize": "x"}, "do_resize")],
)
def test_wrong_processor_options_fail_the_launch(options, complaint, saved):
    with pytest.raises(LaunchError, match=f"(?s)^mm_processor_kwargs: .*{complaint}"):
        load(saved("gemma3"), mm_processor_kwargs=options)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_model_wholly_in_16_bits_as_on_a_gpu_takes_images(name, tmp_path, monkeypatch):
    def load_narrow(self, folder, device, options, shard):
        auto_class = transformers.AutoModelForImageTextToText
        return auto_class.from_pretrained(folder, dtype=torch.bfloat16)

    monkeypatch.setattr(Family, "load", load_narrow)
    monkeypatch.setattr(Kernels, "prepare_weights", lambda self, model: None)
    engine = load(save_tiny_vision_model(name, tmp_path, torch.bfloat16), tuned_kernels=False)
    assert (engine.info.summary, engine.info.why_no_vision) == (f"{PACKED}, portable kernels", None)
    outputs = generate(engine, [ask(engine, name, "two")])
    assert outputs["two"][-1].finish_reason == "length"


def test_placement_counts_the_encoder_and_the_queued_images():
    config = transformers.Gemma3Config(vision_config={"hidden_size": 1152}).to_dict()
    seeing, blind = (footprint(EngineOptions(), c, 0) for c in (config, config["text_config"]))
    activations = 4096 * 1152  # one copy of one of Gemma 3's images
    assert seeing.cpu.fixed_bytes - blind.cpu.fixed_bytes > 2**30 + 4 * activations
    assert seeing.accelerator.fixed_bytes - blind.accelerator.fixed_bytes > 2 * activations


def test_a_text_model_refuses_image_options(tiny_llama):
    with pytest.raises(LaunchError, match="takes no images"):
        load(tiny_llama, image_detail="low")


@pytest.mark.parametrize(
    ("name", "method", "wrong"),
    [("gemma3", "ahead", lambda _: None), ("qwen2_vl", "positions", lambda _, counted: counted)],
)
def test_a_model_whose_images_would_be_wrong_serves_only_text(
    name, method, wrong, tmp_path, stock, monkeypatch
):
    monkeypatch.setattr(rows.ImageRows, method, wrong)
    engine = load(save_tiny_vision_model(name, tmp_path))
    assert engine.info.vision is None
    assert "differ from stock" in engine.info.why_no_vision
    prompts, replies = stock(name)
    outputs = generate(engine, [Request("text", prompts["text"], GREEDY, 60)])
    assert tokens_of(outputs) == {"text": replies["text"]}


def test_a_checkpoint_without_its_encoder_serves_only_text(tmp_path):
    weights = save_tiny_vision_model("qwen3_5", tmp_path) / "model.safetensors"
    kept = {name: x.clone() for name, x in load_file(weights).items() if "visual" not in name}
    save_file(kept, weights)
    assert "lacks" in load(tmp_path).info.why_no_vision
