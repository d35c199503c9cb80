"""A mistake gets one line that says what was wrong, and a non-zero exit."""

import os
import subprocess

import pytest

from tests.cli.commands import XINF, complaint
from tests.servers import SMOL
from xinf.cli import main


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["lunch"], "lunch"),
        (["list"], "xinf serve"),
        (["list", "--endpoint", "localhost"], "http://127.0.0.1:9997"),
        (["list", "--jsn"], "--json"),
        (["serve", "--port", "70000"], "65535"),
        (["serve", "-mp", "9998"], "/metrics"),
        (["worker", "--worker-port", "9998"], "free ports"),
        (["launch"], "MODEL"),
        (["launch", "one", "two"], "'two'"),
        (["launch", "model", "--max-num-seqs"], "needs a value"),
        (["launch", "model", "--env", "NAME"], "2 arguments"),
        (["launch", "model", "-x", "1"], "-x"),
        (["launch", "model", "--context-length", "long"], "--context-length"),
        (["terminate"], "UID"),
        (["chat", "smol", "two", "words"], "Quote"),
        (["run", "model"], "prompt is empty"),
    ],
)
def test_mistakes_with_no_server(arguments, hint):
    assert hint in complaint(*arguments)


def test_a_launch_gives_up_on_a_server_that_never_starts(monkeypatch, capfd):
    monkeypatch.setattr("xinf.cli.launching.SERVER_START_S", 0.2)
    monkeypatch.setattr("sys.argv", ["xinf", "launch", "model"])
    with pytest.raises(SystemExit, match="1"):
        main()
    printed = capfd.readouterr()
    (line,) = printed.err.splitlines()
    assert (printed.out, line[:7]) == ("", "Error: ")
    assert "xinf serve" in line


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["chat", "smoll", "Hello"], "smol"),
        (["chat", "smol", "Hello", "--temperature", "-1"], "temperature"),
        (["generate", "smol", "word " * 3000], "2048"),
        (["terminate", "[red]nothing"], "[red]nothing"),
        (["launch", "no-such-model"], "no-such-model"),
        (["launch", SMOL, "--model-uid", "smol"], "smol"),
        (["launch", SMOL, "--max-num-seq", "4"], "max_num_seq"),
    ],
)
def test_mistakes_that_the_server_finds(served, arguments, hint):
    assert hint in complaint(*arguments)


def test_a_name_cannot_send_escapes_to_the_terminal(served):
    assert "\x1b" not in complaint("terminate", "\x1b[2J")


@pytest.mark.parametrize("arguments", [["serve", "--port"], ["run", SMOL, "Hi", "--keep-serving"]])
def test_a_port_in_use_is_named(server, arguments):
    assert str(server.port) in complaint(*arguments, server.port)


def test_a_closed_pipe_is_reported_once(served):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*XINF, "chat", "smol", "Hello"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert result.returncode == 1
    assert result.stderr == "Error: Cannot write the output: Broken pipe.\n"
