import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, T5Config

from tests.engine.driving import GREEDY, generate, load, random_requests, stock_greedy, tokens_of
from tests.engine.tiny_models import FAMILIES, PACKED, PADDED, VOCAB_SIZE, save_tiny_model
from tests.servers import wait_until
from xinf.engine.request import Request
from xinf.errors import LaunchError
from xinf.model.llm.transformers import family, padded, parity
from xinf.model.llm.transformers.checkpoint import load_model
from xinf.model.llm.transformers.kernels.cpu import kernels, llama
from xinf.model.llm.transformers.kernels.paging import Scoring
from xinf.model.llm.transformers.kernels.reference import Kernels


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors")


def assert_serves_right(engine, folder):
    requests = random_requests(VOCAB_SIZE)
    assert tokens_of(generate(engine, requests)) == stock_greedy(folder, requests)


def test_a_wrong_fused_step_is_caught_and_stock_modules_serve(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(llama, "Scoring", lambda scale, window: Scoring(scale * 1.02, window))
    engine = load(save_tiny_model("llama", tmp_path), device="cpu")
    assert engine.info.summary == "packed runner, tuned CPU kernels"
    assert "Not using the fused step: its results differ" in caplog.text
    assert_serves_right(engine, tmp_path)


def test_wrong_kernels_are_caught_and_portable_ones_serve(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "_rows", lambda heads: heads.flip(0).flatten(1))
    engine = load(save_tiny_model("llama", tmp_path, torch.bfloat16), device="cpu")
    assert engine.info.summary == "packed runner, portable kernels"
    assert "Not using the tuned CPU kernels" in caplog.text
    assert_serves_right(engine, tmp_path)


def test_a_familys_wrong_merge_is_caught_and_it_runs_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(family, "_overrides", dict(family._overrides))

    @family.override_families("bloom")
    class Swapping(family.Family):
        def merge_caches(self, caches, length):
            return super().merge_caches(caches[::-1], length)

    engine = load(save_tiny_model("bloom", tmp_path))
    assert engine.info.summary.startswith("padded runner, batches of one")
    assert_serves_right(engine, tmp_path)


def test_loading_leaves_none_of_its_helper_threads(tmp_path):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    folder, usual = save_tiny_model("llama", tmp_path), torch.get_num_threads()
    load(folder, device="cpu")  # which may start other threads for good
    try:
        before, engine = threads(), load(folder, device="cpu", num_threads=5)
        wait_until(lambda: threads() <= before, "OpenMP's threads have ended", timeout=30)
        assert_serves_right(engine, folder)
    finally:
        torch.set_num_threads(usual)


def test_checks_run_again_only_when_the_weights_change(tmp_path, monkeypatch):
    checked, check = [], parity.check_runner
    monkeypatch.setattr(parity, "check_runner", lambda *args: checked.append(check(*args)))
    folder = save_tiny_model("llama", tmp_path)
    load(folder)
    load(folder)
    assert len(checked) == 2  # the packed runner and the fused step
    load(save_tiny_model("llama", tmp_path))
    assert len(checked) == 4


def test_longrope_is_packed_when_the_context_stays_short(tmp_path):
    engine = load(save_tiny_model("phi3/longrope", tmp_path), context_length=48)
    assert engine.info.summary.startswith("packed runner")


def test_matrices_keep_the_precision_they_were_stored_in(tmp_path):
    folder = save_tiny_model("qwen3_moe", tmp_path, torch.bfloat16)
    head = torch.randn(VOCAB_SIZE, 64)
    edit_weights(folder, lambda weights: weights.update({"lm_head.weight": head}))
    model = load_model(folder, torch.device("cpu"), "auto")
    assert torch.equal(model.lm_head.weight, head)
    assert model.model.layers[0].self_attn.q_proj.weight.dtype == torch.bfloat16
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16
    assert model.model.norm.weight.dtype == torch.float32


def test_kv_memory_is_touched_only_as_it_is_used(tiny_llama):
    load(tiny_llama, device="cpu")
    before = psutil.Process().memory_info()
    engine = load(tiny_llama, device="cpu", kv_cache_tokens=4_000_000)
    generate(engine, random_requests(VOCAB_SIZE))
    after = psutil.Process().memory_info()
    assert after.vms - before.vms > 2**30
    assert after.rss - before.rss < 2**27


def test_a_context_that_was_not_asked_for_shrinks_to_the_pool(tiny_llama):
    assert load(tiny_llama, kv_cache_tokens=64).info.context_length == 64


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"context_length": 129}, "more than this model's 128"),
        ({"context_length": 100, "kv_cache_tokens": 64}, "room for 64 tokens"),
        ({"device": "tpu"}, "no device 'tpu'"),
    ],
)
def test_options_that_cannot_be_met_are_refused(tiny_llama, options, complaint):
    with pytest.raises(LaunchError, match=complaint):
        load(tiny_llama, **options)


def test_a_runner_that_would_be_wrong_cannot_be_forced(tmp_path):
    with pytest.raises(LaunchError, match="cannot be packed: it has conv layers"):
        load(save_tiny_model("lfm2", tmp_path), runner="packed")


def test_a_checkpoint_with_a_tensor_missing_is_refused(tmp_path):
    folder = save_tiny_model("llama", tmp_path)
    edit_weights(folder, lambda weights: weights.pop("model.norm.weight"))
    with pytest.raises(LaunchError, match=r"such as model\.norm\.weight"):
        load(folder)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt_oss", "qwen3_5_text", "jamba"])
def test_a_model_wholly_in_16_bits_as_on_a_gpu_keeps_its_runner(name, tmp_path, monkeypatch):
    def load_narrow(self, folder, device, options, shard):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    monkeypatch.setattr(family.Family, "load", load_narrow)
    monkeypatch.setattr(Kernels, "prepare_weights", lambda self, model: None)
    engine = load(save_tiny_model(name, tmp_path, torch.bfloat16), tuned_kernels=False)
    runner = PADDED if FAMILIES[name][0] == PADDED else PACKED
    assert engine.info.summary == f"{runner}, portable kernels"
    outputs = generate(engine, random_requests(VOCAB_SIZE))
    assert {own[-1].finish_reason for own in outputs.values()} == {"length"}


@pytest.mark.parametrize("runner", ["packed", "padded"])
def test_a_window_that_the_family_never_reads_is_ignored(runner, tiny_llama, tmp_path):
    engine = load(save_tiny_model("llama", tmp_path, sliding_window=40), runner=runner)
    assert_serves_right(engine, tiny_llama)


def test_one_long_request_does_not_pad_the_short_ones_to_its_length(tmp_path, monkeypatch):
    folder = save_tiny_model("lfm2", tmp_path, max_position_embeddings=1024)
    engine, slots, forward = load(folder), [], padded.PaddedRunner._forward

    def spy(runner, rows, *others):
        slots.append(len(rows.lengths) * max(rows.lengths.values()))
        return forward(runner, rows, *others)

    monkeypatch.setattr(padded.PaddedRunner, "_forward", spy)
    short = [Request(str(n), (n, n + 1), GREEDY, 20) for n in range(3, 12)]
    requests = [Request("long", tuple(range(3, 203)) * 4, GREEDY, 20), *short]
    assert tokens_of(generate(engine, requests)) == stock_greedy(folder, requests)
    assert 800 < max(slots) <= 2 * (820 + 9 * 32)


def test_yarn_extends_the_context(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    folder = save_tiny_model("qwen2", tmp_path, rope_parameters=rope | {"rope_theta": 1e4})
    assert load(folder).info.context_length == 512


def test_a_model_of_another_kind_is_refused_in_a_line(tmp_path):
    T5Config().save_pretrained(tmp_path)
    with pytest.raises(LaunchError, match=r"^transformers has no .* model for t5\.$"):
        load(tmp_path)
