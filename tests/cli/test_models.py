import json
import subprocess

from huggingface_hub import try_to_load_from_cache

from tests.cli.commands import XINF, complaint, on_terminal, output, xinf
from tests.servers import GPT2, SMOL, free_port


def test_serve_and_launch_typed_back_to_back_serve_a_model_until_it_is_terminated(monkeypatch):
    port = free_port()
    monkeypatch.setenv("XINF_ENDPOINT", f"http://127.0.0.1:{port}")
    with subprocess.Popen([*XINF, "serve", "--port", str(port)]) as server:
        try:
            flags = ["-u", "base", "--context-length", 64, "--device", "cpu", "-en", "Transformers"]
            launched = xinf("launch", "--model-name", GPT2, *flags)
            assert launched.stdout == "base\n", launched.stderr
            (description,) = json.loads(output("list", "--json"))
            assert f"Engine: Transformers. {description['engine_reason']}\n" in launched.stderr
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


def test_a_dry_run_names_the_engine_and_why(served):
    plan = served.post("/v1/models?dry_run=true", {"model_name": "gpt-2"}).json()
    assert plan["engine_reason"]
    assert f"Engine: Transformers. {plan['engine_reason']}" in output(
        "launch", "gpt-2", "--dry-run"
    )


def test_engine_lists_the_variants_that_match(served):
    flags = ("-n", "smollm2-instruct", "-en", "transformers", "-f", "pytorch")
    _, *rows = map(str.split, output("engine", *flags, "-s", "0.135").splitlines())
    assert rows == [["Transformers", "pytorch", "0_135", each] for each in ("none", "int8")]
    assert "No variant" in complaint("engine", *flags, "-s", "7")
    assert "Transformers" in complaint("engine", "smollm2-instruct", "-en", "mlx")
