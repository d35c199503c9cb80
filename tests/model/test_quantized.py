"""Quantized checkpoints in the built-in engine, against stock transformers."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.engine.driving import generate, load, random_requests, stock_greedy, tokens_of
from tests.engine.tiny_models import FAMILIES, VOCAB_SIZE, save_tiny_model
from xinf.errors import LaunchError
from xinf.model.backends import Installation, objection
from xinf.model.catalog import builtin_families
from xinf.model.llm.transformers import packed, quantization
from xinf.model.llm.transformers.backend import TransformersBackend
from xinf.model.llm.transformers.kernels.paging import Scoring
from xinf.model.resolve import resolve
from xinf.model.spec import ModelSpec
from xinf.model.survey import Survey
from xinf.protocol.management import LaunchRequest

BLOCK = 16


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def claim(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
    return folder


def with_bitsandbytes(folder, **settings):
    model = AutoModelForCausalLM.from_pretrained(
        # Its kernel for CPUs with bfloat16 takes only rows of whole 64-weight blocks.
        save_tiny_model("llama", folder / "plain", intermediate_size=128),
        quantization_config=BitsAndBytesConfig(**settings),
        device_map="cpu",
    )
    model.save_pretrained(folder / "bnb")
    return folder / "bnb"


def with_fp8(folder):
    """A checkpoint with a scale for each block, and an ordinary one with the same numbers."""
    fp8, plain = (save_tiny_model("llama", folder / name) for name in ("fp8", "plain"))
    weights, rounded = load_file(fp8 / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        rows, columns = weights[name].shape
        blocks = weights[name].view(rows // BLOCK, BLOCK, columns // BLOCK, BLOCK)
        scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
        narrow = (blocks / scales).to(torch.float8_e4m3fn)
        weights[name] = narrow.view(rows, columns)
        weights[f"{name}_scale_inv"] = scales[:, 0, :, 0]
        rounded[name] = (narrow.float() * scales).view(rows, columns)
    save_file(weights, fp8 / "model.safetensors")
    save_file(load_file(plain / "model.safetensors") | rounded, plain / "model.safetensors")
    return claim(fp8, quant_method="fp8", weight_block_size=[BLOCK, BLOCK]), plain


def test_a_4_bit_checkpoint_keeps_its_layers_and_answers_as_stock_does(tmp_path):
    folder = with_bitsandbytes(tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    engine, requests = load(folder, device="cpu"), random_requests(VOCAB_SIZE)
    assert engine.info.summary == "packed runner, portable kernels"
    assert tokens_of(generate(engine, requests)) == stock_greedy(folder, requests)


def test_8_bit_rounding_passes_the_runner_check_and_a_fault_does_not(tmp_path, monkeypatch):
    folder = with_bitsandbytes(tmp_path / "sound", load_in_8bit=True)
    engine, alone = load(folder, device="cpu"), random_requests(VOCAB_SIZE)[1:2]
    assert engine.info.summary == "packed runner, portable kernels"
    assert tokens_of(generate(engine, alone)) == stock_greedy(folder, alone)

    monkeypatch.setattr(packed, "Scoring", lambda scale, *rest: Scoring(scale * 1.05, *rest))
    engine = load(with_bitsandbytes(tmp_path / "faulty", load_in_8bit=True), device="cpu")
    assert engine.info.summary.startswith("padded runner")


def test_fp8_is_expanded_with_its_scales_before_the_tuned_kernels_see_it(tmp_path):
    fp8, plain = with_fp8(tmp_path)
    engine, requests = load(fp8, device="cpu"), random_requests(VOCAB_SIZE)
    assert "tuned CPU kernels" in engine.info.summary
    assert tokens_of(generate(engine, requests)) == stock_greedy(plain, requests)

    files = Survey.of_path(fp8)
    small, large = (TransformersBackend({}).footprint(files.config, n).cpu for n in (0, 1000))
    assert (files.format, large.fixed_bytes - small.fixed_bytes) == ("fp8", 4000)


def test_mxfp4_experts_are_expanded_as_stock_does(tmp_path):
    folder = save_tiny_model("gpt_oss", tmp_path, intermediate_size=64)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj") and ".experts." in name]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = experts, outputs, inputs // 32
        weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(121, 124, blocks, dtype=torch.uint8)
    save_file(weights, folder / "model.safetensors")
    claim(folder, quant_method="mxfp4")
    engine, requests = load(folder, device="cpu"), random_requests(VOCAB_SIZE)
    assert tokens_of(generate(engine, requests)) == stock_greedy(folder, requests)


def test_an_unknown_method_is_not_loaded_as_plain_weights(tmp_path):
    with pytest.raises(LaunchError, match="cannot read abacus weights"):
        load(claim(save_tiny_model("llama", tmp_path), quant_method="abacus"))


def test_the_formats_follow_the_packages_and_a_refusal_names_them(monkeypatch):
    monkeypatch.setattr(quantization, "find_spec", {"accelerate", "gptqmodel"}.__contains__)
    here = TransformersBackend.installation()
    assert set(here.formats) == {"pytorch", "awq", "fp8", "mxfp4"}

    def why_not(format, quantization, here=here):
        spec = ModelSpec("m", None, format, quantization)
        return objection(TransformersBackend, spec, "cpu", here)

    assert why_not("awq", "Int4") is None
    assert "pip install accelerate gptqmodel optimum" in why_not("gptq", "Int4")
    assert "pip install accelerate bitsandbytes" in why_not("bnb", "4-bit", Installation())
    assert "does not quantize to 4-bit" in why_not("pytorch", "4-bit")
    assert why_not("pytorch", "int8") is None


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "qwen3_moe"])
def test_int8_scores_a_text_as_stock_does_with_the_same_rounded_weights(family, tmp_path):
    folder = save_tiny_model(family, tmp_path)
    engine = load(folder, device="cpu", quantization="int8")
    assert engine.info.summary == f"{FAMILIES[family][0]}, tuned CPU kernels, int8"
    request = replace(random_requests(VOCAB_SIZE)[0], prompt_logprobs=0, max_tokens=1)
    [output] = generate(engine, [request])[request.id]

    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith("mlp.gate.weight"):  # a router is no plain matrix
            inputs = 0 if ".c_" in name else -1  # GPT-2's projections are stored transposed
            step = weight.abs().amax(inputs, keepdim=True) / 127
            weight.copy_((weight / step).round() * step)
    tokens = torch.tensor(request.prompt)
    expected = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    assert [s.logprob for s in output.prompt_scores] == pytest.approx(expected.tolist(), abs=0.01)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model_name": "acme/chat"}, ("pytorch", "int8")),
        ({"model_name": "gpt-2"}, ("pytorch", "int8")),
        ({"model_name": "qwen2.5-instruct"}, ("gptq", "Int8")),
        ({"model_name": "qwen2.5-instruct", "model_format": "pytorch"}, ("pytorch", "int8")),
    ],
    ids=str,
)
def test_int8_is_made_at_launch_unless_the_catalog_has_such_a_checkpoint(fields, expected):
    spec = resolve(LaunchRequest(**fields, quantization="Int8"), builtin_families())
    assert (spec.format, spec.quantization) == expected
