"""A command line written for `xinference launch` gives the body that Xinference would send."""

import shlex

import click
import pytest

from xinf import RESTfulClient
from xinf.cli import launch_flags
from xinf.cli.launching import for_server
from xinf.protocol.management import LaunchRequest


@click.command(cls=launch_flags.OpenEnded)
@click.argument("arguments", nargs=-1)
@launch_flags.model
@launch_flags.placement
def parse(arguments, **flags):
    return launch_flags.read(arguments, flags)


def body_of(line):
    fields, words = parse.main(shlex.split(line), standalone_mode=False)
    assert words == []
    return fields


def test_every_short_flag_reaches_its_field():
    body = body_of(
        "-n qwen3 -t LLM -en vllm -u mine -s 0_6 -f awq -q Int4 -r 2 --n-worker 2 --n-gpu 2 "
        "--gpu-idx 0,1 --worker-ip 127.0.0.1 -lm sql /a -lm poems /b --trust-remote-code False "
        "--enable-thinking --env A 1 -ev B '-x y' -mp /weights --max_model_len 4096"
    )
    assert body == {
        "model_name": "qwen3",
        "model_type": "LLM",
        "model_engine": "vllm",
        "model_uid": "mine",
        "model_size_in_billions": "0_6",
        "model_format": "awq",
        "quantization": "Int4",
        "replica": 2,
        "n_worker": 2,
        "n_gpu": "2",
        "gpu_idx": [0, 1],
        "worker_ip": "127.0.0.1",
        "peft_model_config": {
            "lora_list": [
                {"lora_name": "sql", "local_path": "/a"},
                {"lora_name": "poems", "local_path": "/b"},
            ]
        },
        "trust_remote_code": False,
        "enable_thinking": True,
        "envs": {"A": "1", "B": "-x y"},
        "model_path": "/weights",
        "max_model_len": 4096,
    }
    assert LaunchRequest.model_validate(body).engine_options["adapters"].keys() == {"sql", "poems"}


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("", {}),
        ("--n-gpu None", {"n_gpu": "0"}),
        ("--disable-thinking", {"enable_thinking": False}),
        ("--enable_thinking false --model_path /w", {"enable_thinking": False, "model_path": "/w"}),
        ("--max-num-seqs 8 --torch_dtype=float32", {"max_num_seqs": 8, "torch_dtype": "float32"}),
        ("--a False --b true --c None --d null", {"a": False, "b": True}),
        ("--a -1.5 --b .9 --c 1e-5 --d 007", {"a": -1.5, "b": 0.9, "c": 1e-5, "d": 7}),
        (
            "--a -1.5e-3 --b -stop -r2 --model-uid=x",
            {"a": -1.5e-3, "b": "-stop", "replica": 2, "model_uid": "x"},
        ),
        ("--a 0_5 --b 1.2.3 --c '[1'", {"a": "0_5", "b": "1.2.3", "c": "[1"}),
        ("""--a '{"b": [1]}'""", {"a": {"b": [1]}}),
        ("-qc load_in_4bit True", {"quantization_config": {"load_in_4bit": True}}),
        ("--disable-virtual-env", {"enable_virtual_env": False}),
        ("--replica-config '[{}, {}]'", {"replica_config": [{}, {}]}),
    ],
)
def test_values_take_xinferences_forms_and_an_unset_flag_sends_nothing(flags, fields):
    assert body_of(f"m {flags}") == {"model_name": "m", **fields}


def test_a_prompt_may_start_with_a_dash():
    assert parse.main(["m", "- a list item"], standalone_mode=False)[1] == ["- a list item"]


def test_a_field_that_is_given_two_values_is_refused():
    with pytest.raises(click.UsageError, match="model_path is given twice"):
        body_of("m --model-path /a --model_path /b")


def test_paths_are_made_absolute_only_for_a_server_on_this_machine(tmp_path, monkeypatch):
    (tmp_path / "blob").touch()
    (tmp_path / "model.gguf").symlink_to("blob")
    (tmp_path / "adapter").mkdir()
    monkeypatch.chdir(tmp_path)
    typed = body_of("model.gguf -lm mine adapter -lm theirs team/adapter")
    with RESTfulClient("http://127.0.0.1:1") as local, RESTfulClient("http://far.invalid") as far:
        assert for_server(far, typed) == typed  # which sends nothing
        assert for_server(local, typed) == body_of(
            f"{tmp_path}/model.gguf -lm mine {tmp_path}/adapter -lm theirs team/adapter"
        )
