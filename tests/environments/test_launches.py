"""From a launch to vLLM's and SGLang's flags. test_real_engines.py has their parsers read them."""

import json
import sys
from pathlib import Path

import pytest

from tests.environments.plans import BACKENDS, KEY, LLAMA_8B, adapter_folder, command, gpus, node
from xinf.errors import InvalidRequestError, LaunchError
from xinf.model.memory import Grant
from xinf.model.spec import ModelSpec

CPU = Grant("cpu", kv_bytes=2**33)
both = pytest.mark.parametrize("engine", BACKENDS)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Stands in for an environment with the GPU builds. Only its list of packages is read."""
    folder = tmp_path_factory.mktemp("environment")
    for name in ("vllm", "sglang", "sglang_kernel"):
        (folder / f"{name}-1.dist-info").mkdir()
        (folder / f"{name}-1.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (folder / "python").write_text(
        f"#!/bin/sh\nPYTHONPATH='{folder}' exec '{sys.executable}' -S \"$@\""
    )
    (folder / "python").chmod(0o755)
    return folder / "python"


@pytest.fixture(autouse=True)
def _installed(python, monkeypatch):
    monkeypatch.setenv("XINF_VLLM_PYTHON", str(python))
    monkeypatch.setenv("XINF_SGLANG_PYTHON", str(python))
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)


def flags(*arguments, **keywords):
    argv = command(*arguments, **keywords).argv
    return dict(word[2:].partition("=")[::2] for word in argv if word.startswith("--"))


def test_vllm_gets_its_share_of_a_gpu_and_a_number_of_bytes_on_a_cpu(tmp_path):
    on_gpu, on_cpu = flags("vLLM", tmp_path, gpus(1)), flags("vLLM", tmp_path, CPU)
    assert (on_gpu["gpu-memory-utilization"], on_gpu["max-model-len"]) == ("0.625", "4096")
    assert not {"kv-cache-memory-bytes", "enforce-eager", "trust-remote-code"} & on_gpu.keys()
    assert (on_cpu["dtype"], "gpu-memory-utilization" in on_cpu) == ("float32", False)
    assert int(on_cpu["kv-cache-memory-bytes"]) == pytest.approx(32768 * 2**18, rel=0.01)


def test_sglang_passes_the_models_context_only_by_its_own_margin(tmp_path):
    switch = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
    assert flags("SGLang", tmp_path, gpus(1), context=8192)["context-length"] == "8197"
    assert switch in command("SGLang", tmp_path, gpus(1), context=8192).env
    assert switch not in command("SGLang", tmp_path, gpus(1), context=8193).env


@pytest.mark.parametrize(
    ("engine", "grant", "options", "sizes"),
    [
        ("vLLM", gpus(4), {}, ("4", "1")),
        ("vLLM", gpus(6), {}, ("2", "3")),  # 6 does not divide the 32 heads
        ("vLLM", gpus(4, node(0)), {}, ("4", "2")),
        ("vLLM", gpus(4, node(0)), {"tensor_parallel_size": 8}, ("8", "1")),
        ("SGLang", gpus(4, node(0)), {}, ("8", "1")),
        ("SGLang", gpus(4), {"pp_size": 2}, ("2", "2")),
    ],
)
def test_every_device_gets_a_part_of_the_model(tmp_path, engine, grant, options, sizes):
    found = flags(engine, tmp_path, grant, options)
    assert (found["tensor-parallel-size"], found["pipeline-parallel-size"]) == sizes


@both
def test_a_split_that_does_not_match_the_gpus_says_what_to_set(tmp_path, engine):
    with pytest.raises(LaunchError, match=r"takes 2 devices, but the replica has 1\. Set --n-gpu"):
        command(engine, tmp_path, gpus(1), {"tp_size": 2})


def test_the_nodes_of_a_replica_meet_at_the_first(tmp_path):
    first, second = (flags("vLLM", tmp_path, gpus(1, node(rank))) for rank in (0, 1))
    assert [second[name] for name in ("nnodes", "node-rank", "master-addr", "master-port")] == (
        ["2", "1", "127.0.0.2", "29555"]
    )
    assert ("headless" in first, "headless" in second) == (False, True)
    second = flags("SGLang", tmp_path, gpus(1, node(1)))
    assert (second["node-rank"], second["dist-init-addr"]) == ("1", "127.0.0.2:29555")


@both
def test_an_engine_is_private_and_reports_to_nobody(tmp_path, engine):
    made = command(engine, tmp_path, gpus(2))
    assert KEY not in " ".join(made.argv)
    assert KEY in [
        *made.env.values(),
        *(json.loads(f.read_text())["api-key"] for f in tmp_path.iterdir()),
    ]
    assert made.uses_socket or "--host=127.0.0.1" in made.argv
    assert made.env["GLOO_SOCKET_IFNAME"] in ("lo", "lo0")
    assert made.env["DO_NOT_TRACK"] == "1"


def test_extra_options_become_flags_and_win_over_defaults(tmp_path):
    options = {"gpu_memory_utilization": 0.5, "enforce_eager": False, "torch_dtype": "bfloat16"}
    found = flags("vLLM", tmp_path, CPU, options)
    assert (found["gpu-memory-utilization"], found["dtype"]) == ("0.5", "bfloat16")
    assert ("no-enforce-eager" in found, "enforce-eager" in found) == (True, False)
    options = {"enable_prefix_caching": False, "max_num_batched_tokens": 64}
    found = flags("SGLang", tmp_path, gpus(1), options)
    assert (found["disable-radix-cache"], found["chunked-prefill-size"]) == ("", "64")


@both
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("host", "0.0.0.0"),
        ("api", "an abbreviation of api_key"),
        ("trust_remote", True),
        ("config", "more-flags.yaml"),
        ("tool_call_parser", "hermes"),
        ("tuned_kernels", False),
        ("dtype", "int3"),
        ("tensor_parallel_size", 0),
        ("lora_target_modules", ["q_proj", "--host=0.0.0.0"]),
    ],
)
def test_an_option_that_cannot_be_passed_on_is_refused_by_name(engine, name, value):
    with pytest.raises(InvalidRequestError) as refusal:
        BACKENDS[engine]({name: value})
    assert refusal.value.param == name


def test_vllm_makes_room_for_the_largest_rank_of_any_adapter(tmp_path):
    small = adapter_folder(tmp_path / "small", r=4)
    mixed = adapter_folder(tmp_path / "mixed", r=8, rank_pattern={"q_proj": 48})
    found = flags("vLLM", tmp_path, gpus(1), {"adapters": {"a": small, "b": mixed}})
    assert (found["max-lora-rank"], found["max-loras"]) == ("64", "2")


def test_sglang_refuses_adapters_on_a_cpu_before_it_starts(tmp_path):
    adapters = {"poet": adapter_folder(tmp_path / "poet", r=8)}
    with pytest.raises(LaunchError, match="needs a GPU for LoRA adapters"):
        command("SGLang", tmp_path, CPU, {"adapters": adapters})


@both
def test_a_folder_that_is_no_adapter_is_named(tmp_path, engine):
    with pytest.raises(LaunchError, match=r"The adapter 'poet' should be a folder with a LoRA"):
        command(engine, tmp_path, gpus(1), {"adapters": {"poet": str(tmp_path)}})


@both
def test_only_plain_weights_are_quantized_while_loading(tmp_path, engine):
    assert flags(engine, tmp_path, gpus(1), quantization="FP8")["quantization"] == "fp8"
    assert "quantization" not in flags(
        engine, tmp_path, gpus(1), format="awq", quantization="4-bit"
    )


@both
@pytest.mark.parametrize(
    ("model", "device_kind", "reason"),
    [
        ({}, "cuda", None),
        ({"format": "gptq", "quantization": "Int4"}, "cuda", None),
        ({"format": "awq"}, "cuda", None),
        ({"format": "fp8"}, "cuda", None),
        ({}, "cpu", "is for cuda, not cpu"),
        ({"format": "ggufv2"}, "cuda", "does not read the ggufv2 format"),
        ({"quantization": "3-bit"}, "cuda", "not to 3-bit"),
        ({"format": "bnb"}, "cuda", "uv pip install --python"),
        ({"quantization": "4-bit"}, "cuda", "uv pip install --python"),
    ],
)
def test_an_engine_says_why_it_cannot_run_a_model(engine, model, device_kind, reason):
    backend, spec = BACKENDS[engine], ModelSpec("llama", Path("llama"), **model)
    found = backend.why_not(spec, device_kind, backend.installation())
    assert found is None if reason is None else reason in found


@both
def test_the_footprint_follows_the_dtype_on_each_device(engine):
    footprint = BACKENDS[engine]({}).footprint(LLAMA_8B, weight_bytes=16 * 10**9)
    assert footprint.cpu.fixed_bytes - footprint.accelerator.fixed_bytes == 16 * 10**9
    assert (footprint.cpu.kv_bytes_per_token, footprint.accelerator.kv_bytes_per_token) == (
        (2**18, 2**17)
    )
