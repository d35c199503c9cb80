"""The shared adapter, against an engine that misbehaves in ways that no real one can be made to."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from tests.contract.outside import generate, loaded
from tests.contract.scripted_engine import ScriptedBackend
from xinf.engine.request import Request
from xinf.errors import InvalidRequestError, LaunchError
from xinf.model.llm.outside.address import new_address
from xinf.model.llm.outside.options import as_flags


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with loaded(ScriptedBackend({}), tmp_path_factory.mktemp("model")) as running:
        yield running


def ask(engine, script, **fields):
    return generate(engine, Request("r", tuple(script.encode()), **fields))


def test_an_engine_that_overruns_is_cut_at_the_limit_or_the_stop_token(engine):
    assert ask(engine, "count", max_tokens=3).token_ids == (0, 1, 2)
    stopped = ask(engine, "count", stop_token_ids=frozenset({4}))
    assert (stopped.token_ids, stopped.finish_reason) == ((0, 1, 2, 3, 4), "stop")


@pytest.mark.parametrize(
    ("script", "tokens", "said"),
    [
        ("refuse", (), "Scripted failed: no thanks."),
        ("complain", (0,), "Scripted failed: out of luck."),
        ("hang up", (0,), "Scripted did not answer"),
        ("garble", (0,), "Could not read an answer of Scripted"),
    ],
)
def test_a_fault_ends_that_request_with_its_cause(engine, monkeypatch, script, tokens, said):
    monkeypatch.setattr("xinf.model.llm.outside.engine._DYING_SECONDS", 0)
    output = ask(engine, script)
    assert (output.token_ids, output.finish_reason) == (tokens, "error")
    assert output.error.startswith(said)
    assert ask(engine, "count", max_tokens=1).finish_reason == "length"


def test_silence_counts_as_one_long_step_until_the_request_is_aborted(engine):
    async def run():
        batches = asyncio.Queue()
        engine.start(batches.put_nowait)
        engine.submit(Request("r", tuple(b"stall")))
        await batches.get()
        earlier = engine.stats().step_seconds
        await asyncio.sleep(0.01)
        assert engine.stats().step_seconds > earlier
        engine.abort("r")
        assert [output.finish_reason for output in await batches.get()] == ["abort"]
        assert engine.stats().step_seconds == 0

    asyncio.run(run())


def test_the_key_and_the_servers_secrets_reach_no_log(tmp_path, monkeypatch):
    monkeypatch.setenv("XINF_API_KEY", "admin's")
    with pytest.raises(LaunchError) as failure, loaded(ScriptedBackend({"fail": True}), tmp_path):
        pass
    assert failure.value.message == "Scripted died with exit code 3.\nIts log ends:\n<key> None"


def test_a_later_node_waits_for_no_health_and_ends_with_its_child():
    code = """
import signal
from pathlib import Path
from tests.contract.scripted_engine import ScriptedBackend
from xinf.model.memory import Grant, Node

grant = Grant("cpu", 0, node=Node(1, 2, "127.0.0.1", "127.0.0.1", 1))
print(ScriptedBackend({"fail": True}).load(None, Path(), Path(), grant).info.summary, flush=True)
signal.pause()
"""
    root = Path(__file__).parents[2]
    node = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert (node.returncode, node.stdout) == (1, "Scripted, node 2 of 2\n")
    assert node.stderr.endswith("Scripted died with exit code 3.\n")


def test_a_private_folder_lasts_as_long_as_its_process():
    code = "from xinf.model.llm.outside.address import new_address; print(new_address().folder)"
    ours = new_address().folder
    orphan = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    new_address()
    assert ours.stat().st_mode & 0o777 == 0o700
    assert not Path(orphan).exists()


@pytest.mark.parametrize("name", ["api_key", "api-key", "api_k", "no_api_key", "api_key.x", "a=b"])
def test_no_spelling_of_a_reserved_option_passes(name):
    with pytest.raises(InvalidRequestError, match=r"cannot set|not an option's name"):
        ScriptedBackend({name: "x"})


def test_an_alias_must_agree_with_its_option():
    assert ScriptedBackend({"max_model_len": 9, "n_ctx": 9}).options.context_length == 9
    with pytest.raises(InvalidRequestError, match="context_length: set twice"):
        ScriptedBackend({"max_model_len": 9, "context_length": 8})


def test_values_stay_values_on_a_command_line():
    options = {"a_b": "--host 0.0.0.0", "c": True, "d": False, "e": {"f": 1}, "g": [1, -2]}
    expected = ["--a-b=--host 0.0.0.0", "--c", "--no-d", '--e={"f": 1}', "--g", "1", "-2"]
    assert as_flags(options) == expected
    with pytest.raises(InvalidRequestError, match="g: no value may start with a dash"):
        as_flags({"g": ["x", "--host"]})
