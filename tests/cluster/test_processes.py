"""Real processes: who imports what, who may call them, and how they end."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from tests.servers import SMOL, Server, free_port, is_gone, wait_until
from xinf.api.server import serve
from xinf.cluster.key import load_or_create_key
from xinf.errors import XinfError

ENDLESS = {"prompt": "Once", "max_tokens": 2000, "extra_body": {"ignore_eos": True}}

CALL_EACH_POOL = """
import asyncio, sys
import xoscar as xo

async def main():
    for address in sys.argv[1:]:
        try:
            await xo.get_pool_config(address)
            print("answered")
        except xo.ServerClosed:
            print("refused")

asyncio.run(main())
"""


def listening(process):
    sockets = process.net_connections()
    return [f"{s.laddr.ip}:{s.laddr.port}" for s in sockets if s.status == psutil.CONN_LISTEN]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's /proc")
def test_only_model_processes_import_torch(smol):
    def has_torch(pid):
        return "libtorch" in Path(f"/proc/{pid}/maps").read_text()

    with smol.openai() as client:
        client.completions.create(model="smol", prompt="Hi", max_tokens=1)
    assert not has_torch(smol.process.pid)
    assert any(has_torch(child.pid) for child in smol.children())


def test_every_actor_port_refuses_a_peer_without_the_key(smol):
    processes = [psutil.Process(smol.process.pid), *smol.children()]
    addresses = {address for process in processes for address in listening(process)}
    addresses.remove(f"127.0.0.1:{smol.port}")
    assert len(addresses) >= 2
    assert all(address.startswith("127.0.0.1:") for address in addresses)

    def answers(key):
        command = [sys.executable, "-c", CALL_EACH_POOL, *addresses]
        env = {**os.environ, "XOSCAR_AUTH_KEY": key}
        return set(subprocess.check_output(command, env=env, text=True, timeout=120).split())

    assert answers("") == answers("wrong") == {"refused"}
    assert answers((smol.home / "cluster.key").read_text()) == {"answered"}


def test_the_key_is_made_once_and_private(tmp_path):
    assert load_or_create_key(tmp_path) == load_or_create_key(tmp_path)
    [path] = tmp_path.iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_an_empty_key_file_does_not_turn_authentication_off(tmp_path):
    (tmp_path / "cluster.key").touch()
    with pytest.raises(XinfError, match="empty"):
        load_or_create_key(tmp_path)


def test_a_public_address_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("XINF_HOME", str(tmp_path))
    monkeypatch.delenv("XINF_API_KEY", raising=False)
    with pytest.raises(XinfError, match="without an admin key"):
        serve("0.0.0.0", free_port())


def test_a_port_in_use_is_explained(server):
    with pytest.raises(XinfError, match="already in use"):
        serve("127.0.0.1", server.port)


@pytest.mark.slow
def test_a_killed_model_fails_its_streams_and_comes_back(tmp_path):
    with Server(tmp_path) as server, server.openai() as client:
        server.launch(SMOL, model_uid="m", context_length=2048)
        with client.completions.create(model="m", stream=True, **ENDLESS) as stream:
            next(stream)
            [model] = server.children()
            model.kill()
            with pytest.raises(openai.APIError, match="crashed"):
                list(stream)

        wait_until(lambda: server.get("/v1/models/m/stats").ok, "the model is back")
        with client.completions.create(model="m", stream=True, **ENDLESS) as stream:
            next(stream)
            [model] = server.children()
            server.process.terminate()
            with pytest.raises(openai.APIError, match="stopped"):
                list(stream)
        assert server.process.wait(60) == 0
        assert is_gone(model)
        assert "Traceback" not in server.log


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_a_server_that_is_stopped_during_a_launch(tmp_path, sent):
    with Server(tmp_path) as server, ThreadPoolExecutor() as threads:
        launch = threads.submit(server.post, "/v1/models", {"model_name": SMOL})
        [model] = wait_until(server.children, "the model's process starts")
        server.process.send_signal(sent)
        server.process.wait(60)
        wait_until(lambda: is_gone(model), "the model's process is gone")
        if sent == signal.SIGINT:
            assert launch.result().status_code == 503
            assert server.process.returncode == 0
            assert "Traceback" not in server.log
