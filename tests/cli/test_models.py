import json
import subprocess

import pytest
from huggingface_hub import try_to_load_from_cache

from tests.cli.commands import XINF, complaint, on_terminal, output
from tests.servers import GPT2, SMOL, free_port
from xinf.cli.launch_flags import split_engine_options


def test_serve_and_launch_typed_back_to_back_serve_a_model_until_it_is_terminated(monkeypatch):
    port = free_port()
    monkeypatch.setenv("XINF_ENDPOINT", f"http://127.0.0.1:{port}")
    with subprocess.Popen([*XINF, "serve", "--port", str(port)]) as server:
        try:
            flags = ["-u", "base", "--context-length", 64, "--device", "cpu", "-en", "Transformers"]
            assert output("launch", "--model-name", GPT2, *flags) == "base\n"
            (description,) = json.loads(output("list", "--json"))
            assert (description["context_length"], description["device"]) == (64, "cpu")
            assert "xinf generate" in complaint("chat", "base", "Hello")
            output("terminate", "--model-uid", "base")
            assert output("list") == ""
        finally:
            server.terminate()


def test_list_prints_a_row_for_each_model(served):
    header, *rows = (line.split() for line in output("list").splitlines())
    (smol,) = (dict(zip(header, row, strict=True)) for row in rows if row[0] == "smol")
    assert smol["CONTEXT"] == "2048"
    assert "chat" in smol["ABILITIES"].split(",")


def test_ctrl_c_cancels_a_launch_from_a_folder_relative_to_the_command(
    served, tmp_path, monkeypatch
):
    snapshot = try_to_load_from_cache(SMOL, "config.json").removesuffix("config.json")
    (tmp_path / "weights").symlink_to(snapshot)
    monkeypatch.chdir(tmp_path)
    with on_terminal("launch", "weights", "--model-uid", "unwanted") as terminal:
        terminal.read_until("Loading unwanted")
        terminal.type("\x03")
        terminal.read_until("Cancelled the launch of unwanted")
        assert terminal.process.wait() == 130
    assert served.delete("/v1/models/unwanted").status_code == 404


@pytest.mark.parametrize(
    ("arguments", "words", "options"),
    [
        (["--max-num-seqs", "8", "m"], ["m"], {"max_num_seqs": 8}),
        (["m", "--torch_dtype=float32"], ["m"], {"torch_dtype": "float32"}),
        (["--a", "False", "--b", "true", "--c", "-1.5"], [], {"a": False, "b": True, "c": -1.5}),
        (["m", "- a prompt with a dash"], ["m", "- a prompt with a dash"], {}),
    ],
)
def test_further_flags_become_typed_engine_options(arguments, words, options):
    assert split_engine_options(arguments) == (words, options)
