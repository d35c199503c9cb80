import os
import subprocess

import psutil
import pytest
import requests

from tests.cli.commands import XINF, on_terminal, output, xinf
from tests.servers import GPT2, SMOL, free_port, wait_until


@pytest.fixture(autouse=True)
def leftovers(tmp_path, monkeypatch):
    """The processes and homes that the test's commands have now. None may outlive the test."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))

    def find():
        processes = [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TMPDIR") == str(scratch)
            and process.pid != os.getpid()
        ]
        return [*processes, *scratch.glob("xinf-*")]

    yield find
    wait_until(lambda: not find(), "nothing is left behind", timeout=60)


def test_run_answers_a_piped_prompt_with_no_server_running():
    question = "What is the capital of France?"
    assert "Paris" in output("run", SMOL, "--temperature", 0, "--max-tokens", 16, stdin=question)


def test_run_continues_with_a_base_model_and_can_keep_serving_until_ctrl_c():
    port = free_port()
    flags = ("--temperature", 0, "--max-tokens", 4, "-u", "base", "--keep-serving", port)
    with on_terminal("run", GPT2, "1, 2, 3, 4,", *flags) as terminal:
        assert " 5, 6," in terminal.read_until(f'Serving "base" at http://127.0.0.1:{port}/v1')
        assert requests.get(f"http://127.0.0.1:{port}/v1/models/base", timeout=60).ok
        terminal.type("\x03")
        assert terminal.process.wait() == 0


def test_a_failed_launch_ends_run_with_its_cause(tmp_path):
    (tmp_path / "empty").mkdir()
    result = xinf("run", tmp_path / "empty", "Hello")
    assert result.returncode == 1
    assert "config.json" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_the_private_server_ends_even_when_run_is_killed(leftovers):
    command = [*XINF, "run", SMOL, "Hello"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        assert any(line.startswith("Loading") for line in run.stderr)
        assert len(leftovers()) > 2
        run.kill()
