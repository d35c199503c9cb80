"""Adapters in one batch equal peft's models run alone, and what does not fit is refused."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import GenerationConfig

from tests.contexts.stock import save_adapter, stock_model
from tests.engine.driving import TIGHT, generate, load, random_requests, tokens_of
from tests.engine.tiny_models import FAMILIES, VOCAB_SIZE, save_tiny_model
from xinf.errors import InvalidRequestError, LaunchError

pytestmark = pytest.mark.filterwarnings(
    "ignore:`torch.jit:DeprecationWarning", "ignore::UserWarning:peft"
)


def alone(model, request):
    prompt, settings = torch.tensor([request.prompt]), {"max_new_tokens": request.max_tokens}
    model.generation_config = GenerationConfig()
    whole = model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)
    return whole[0, len(request.prompt) :].tolist()


UNEVEN = {
    "r": 5,
    "rank_pattern": {"v_proj": 19},
    "alpha_pattern": {"q_proj": 3},
    "use_rslora": True,
}
ENDS = {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}


@pytest.mark.parametrize(
    ("family", "second", "options"),
    [
        ("llama", UNEVEN, {}),
        ("qwen3", {"target_modules": ["up_proj", "o_proj"]}, {}),
        ("llama", ENDS, {}),
        ("llama", ENDS, {"tuned_kernels": False}),
        ("llama", ENDS, {"runner": "padded"}),
        ("gemma3_text", ENDS, {}),
        ("gpt2", {"target_modules": ["c_attn"]}, {}),
        ("lfm2", {"target_modules": ["q_proj", "in_proj"]}, {}),
    ],
    ids=str,
)
def test_a_mixed_batch_equals_peft_run_alone(family, second, options, tmp_path):
    folder = save_tiny_model(family, tmp_path / "model", torch.bfloat16)
    paths = {
        "first": save_adapter(folder, tmp_path / "first"),
        "second": save_adapter(folder, tmp_path / "second", seed=1, **second),
    }
    # Each prompt goes to all three, so a page that two of them shared would show.
    requests = [
        replace(
            request, id=f"{request.id} {name}", adapter=name, max_tokens=min(request.max_tokens, 20)
        )
        for request in random_requests(VOCAB_SIZE)[:4]
        for name in (None, *paths)
    ]
    adapters = {name: str(path) for name, path in paths.items()}
    engine = load(folder, device="cpu", num_threads=1, adapters=adapters, **TIGHT | options)
    assert ("tuned" in engine.info.summary) == options.get("tuned_kernels", True)
    assert options or engine.info.summary.startswith(f"{FAMILIES[family][0]}, tuned")
    replies = tokens_of(generate(engine, requests))

    models = {name: stock_model(folder, paths.get(name)) for name in (None, *paths)}
    assert replies == {request.id: alone(models[request.adapter], request) for request in requests}
    assert len({tuple(reply) for reply in replies.values()}) == len(requests)
    assert engine.stats().steps < sum(map(len, replies.values()))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def engine(base):
    return load(base, device="cpu", num_threads=1)


@pytest.mark.parametrize(
    ("trained_on", "config", "reason"),
    [
        ({"hidden_size": 32}, {}, r"maps \d+ values to \d+ in this model"),
        ({"num_hidden_layers": 3}, {}, "layers.2.*which this model's text decoder does not have"),
        ({"vocab_size": 300}, ENDS, "trained on a model with another"),
        ({}, {"use_dora": True}, "it sets use_dora"),
        ({}, {"modules_to_save": ["lm_head"]}, "it sets modules_to_save"),
        ({}, {"init_lora_weights": "pissa"}, "it sets init_lora_weights to 'pissa'"),
    ],
    ids=str,
)
def test_an_adapter_that_does_not_fit_is_refused_with_the_reason(
    engine, trained_on, config, reason, tmp_path
):
    other = save_tiny_model("llama", tmp_path / "other", **trained_on)
    folder = save_adapter(other, tmp_path / "lora", **config)
    with pytest.raises(InvalidRequestError, match=reason):
        engine.read_adapter("lora", str(folder))


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("adapter_config.json", None, "adapter_config.json cannot be read"),
        ("adapter_config.json", b"{", "not valid JSON"),
        ("adapter_config.json", b'{"peft_type": "IA3"}', "peft_type LORA"),
        ("adapter_config.json", b'{"peft_type": "LORA", "r": "four"}', "its r is 'four'"),
        ("adapter_model.safetensors", None, "it has no adapter_model.safetensors"),
        ("adapter_model.safetensors", b"version https://git-lfs", "cannot be read"),
    ],
)
def test_a_broken_folder_is_refused_with_the_reason(base, engine, name, content, reason, tmp_path):
    file = save_adapter(base, tmp_path) / name
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(InvalidRequestError, match=reason):
        engine.read_adapter("lora", str(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved_reads_the_same(base, engine, encoding, tmp_path):
    config = save_adapter(base, tmp_path) / "adapter_config.json"
    text = json.dumps(json.loads(config.read_text()), indent=2)
    config.write_text(text, encoding, newline="\r\n")
    assert len(engine.read_adapter("lora", str(tmp_path)).weights.layers) == 14


def test_a_launch_fails_with_the_reason_too(base, tmp_path):
    with pytest.raises(LaunchError, match=r"'sql' in .* cannot be used: its adapter_config"):
        load(base, device="cpu", adapters={"sql": str(tmp_path)})


def test_a_path_in_an_unknown_users_home_is_refused(engine):
    with pytest.raises(InvalidRequestError, match="a user who does not exist"):
        engine.read_adapter("lora", "~no-such-user/lora")
