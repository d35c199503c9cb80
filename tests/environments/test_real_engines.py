"""What the contract suite leaves out for vLLM and SGLang. `make test-engines` runs it."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.contract import stock
from tests.contract.engines import chosen_engines
from tests.contract.launched import COUNTING, Launched
from tests.environments.plans import BACKENDS, KEY, adapter_folder, command, gpus, node
from tests.servers import SMOL, Server, Worker

ENGINES = [engine.name for engine in chosen_engines() if engine.name in BACKENDS]
SMALL = {"model_uid": "small", "dtype": "float32", "context_length": 256, "max_num_seqs": 2}
pytestmark = [
    pytest.mark.skipif(not ENGINES, reason="`make test-engines` installs the engines"),
    pytest.mark.parametrize("engine", ENGINES or BACKENDS),
]


def test_the_engines_own_parser_reads_gpu_and_multi_node_command_lines(engine, tmp_path):
    lora = adapter_folder(tmp_path / "a=b, c", r=24)
    options = {"adapters": {"--x=y": lora}, "trust_remote_code": True, "max_num_batched_tokens": 99}
    commands = [
        command(engine, tmp_path, gpus(2), options, quantization="fp8"),
        command(engine, tmp_path, gpus(4, node(0)), {"enable_prefix_caching": False}, format="awq"),
        command(engine, tmp_path, gpus(4, node(1)), {"dtype": "float16"}),
    ]
    expected = _vllm_settings(lora) if engine == "vLLM" else _sglang_settings(lora)

    python, script = commands[0].argv[0], Path(__file__).with_name("parse_flags.py")
    after_module = commands[0].argv.index("-m") + 2
    asked = [(c.argv[after_module:], [*each]) for c, each in zip(commands, expected, strict=True)]
    results = tmp_path / "results.json"
    subprocess.run(
        [python, "-P", script, engine, results], input=json.dumps(asked).encode(), check=True
    )
    found = json.loads(results.read_text())
    if engine == "vLLM":
        found[0]["lora_modules"] = [
            (each["name"], each["path"]) for each in found[0]["lora_modules"]
        ]
    assert found == expected


def _vllm_settings(lora):
    spanning = {"nnodes": 2, "master_addr": "127.0.0.2", "master_port": 29555}
    spanning |= {"tensor_parallel_size": 4, "pipeline_parallel_size": 2, "quantization": None}
    return [
        {
            "model_tag": "/models/llama",
            "max_model_len": 4096,
            "gpu_memory_utilization": 0.625,
            "tensor_parallel_size": 2,
            "quantization": "fp8",
            "lora_modules": [("adapter-0", lora)],
            "max_lora_rank": 32,
            "trust_remote_code": True,
            "max_num_batched_tokens": 99,
        },
        {**spanning, "node_rank": 0, "headless": False, "enable_prefix_caching": False},
        {**spanning, "node_rank": 1, "headless": True, "dtype": "float16"},
    ]


def _sglang_settings(lora):
    spanning = {"nnodes": 2, "dist_init_addr": "127.0.0.2:29555", "tp_size": 8, "pp_size": 1}
    return [
        {
            "model_path": "/models/llama",
            "api_key": KEY,
            "device": "cuda",
            "max_total_tokens": 32768 + 256,
            "tp_size": 2,
            "quantization": "fp8",
            "lora_paths": [{"lora_name": "adapter-0", "lora_path": lora}],
            "trust_remote_code": True,
            "chunked_prefill_size": 99,
        },
        {**spanning, "node_rank": 0, "disable_radix_cache": True, "quantization": None},
        {**spanning, "node_rank": 1, "disable_radix_cache": False, "dtype": "float16"},
    ]


def test_an_adapter_equals_stock_transformers_with_its_weights_merged(engine, server, tmp_path):
    if engine == "SGLang" and "cuda" not in BACKENDS[engine].installation().device_kinds:
        pytest.skip("SGLang needs a GPU for adapters")
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    folder, weights = adapter_folder(tmp_path / "noise", **config), {}
    merged = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32").requires_grad_(False)
    noise = torch.Generator().manual_seed(0)
    for name, layer in merged.named_modules():
        if name.endswith(tuple(targets)):
            down = torch.randn(8, layer.in_features, generator=noise) / 8
            up = torch.randn(layer.out_features, 8, generator=noise) / 8
            weights[f"base_model.model.{name}.lora_A.weight"] = down
            weights[f"base_model.model.{name}.lora_B.weight"] = up
            layer.weight += up @ down
    save_file(weights, Path(folder, "adapter_model.safetensors"))
    prompt = stock.encode(COUNTING)
    expected = float(merged(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max())
    plain = float(stock.logprobs(prompt)[-1].max())
    assert abs(expected - plain) > 0.2

    lora = {"lora_list": [{"lora_name": "noise", "local_path": folder}]}
    uid = server.launch(SMOL, model_engine=engine, peft_model_config=lora, **SMALL)
    try:
        with server.openai() as client:
            model = Launched(server, client, uid)
            replies = [model.complete(logprobs=0, lora_name=name) for name in ("noise", None)]
    finally:
        server.delete(f"/v1/models/{uid}")
    found = [reply.choices[0].logprobs.token_logprobs[0] for reply in replies]
    assert found == pytest.approx([expected, plain], abs=0.02)


def test_a_replica_spans_two_workers_on_this_host(engine, tmp_path):
    env = {"XINF_CLUSTER_KEY": KEY}
    with (
        Server(tmp_path / "supervisor", env, role="supervisor") as supervisor,
        Worker(tmp_path / "first", supervisor.url, env=env),
        Worker(tmp_path / "second", supervisor.url, env=env),
        supervisor.openai() as client,
    ):
        uid = supervisor.launch(SMOL, model_engine=engine, n_worker=2, **SMALL)
        text = Launched(supervisor, client, uid).text(max_tokens=4)
    assert text == stock.decode(stock.greedy(stock.encode(COUNTING), 4))
