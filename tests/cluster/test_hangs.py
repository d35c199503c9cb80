"""Loads and downloads that never end, and what those who wait for them can see and do."""

import asyncio
import http.client
import json
import os
import re
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from tests.cluster.sites import Model, environment
from tests.hub import Hub, smol_files
from tests.servers import Server, free_port, wait_until
from xinf.errors import LOG_TAIL, LaunchError
from xinf.model.download import fetch
from xinf.model.spec import HubRepo

QUESTION = {"model": "m", "prompt": "Hi", "request_id": "mine"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its model has been loaded once and sleeps. Every later load hangs."""
    folder = tmp_path_factory.mktemp("hangs")
    env = environment(folder) | {"XINF_STUCK_SECONDS": "2", "XINF_FREEZE_SECONDS": "5"}
    with Server(folder / "home", env, api_key=secrets.token_hex()) as running:
        model = Model(running)
        assert model.launch(idle_timeout=1).ok
        wait_until(lambda: model.describe()["state"] == "sleeping", "it sleeps")
        (running.home / "hang-loads").touch()
        yield running


@pytest.fixture(scope="module")
def user(server):
    key = server.post("/v1/keys", {"name": "user"}).json()
    return {"Authorization": f"Bearer {key['secret']}"}


def test_a_client_that_leaves_while_its_model_wakes_is_noticed(server, user):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client:
        headers = user | {"Content-Type": "application/json"}
        client.request("POST", "/v1/completions", json.dumps(QUESTION), headers)
        wait_until(lambda: Model(server).describe()["state"] == "waking", "it wakes")
    wait_until(lambda: re.search(r'reason="abort"} 1', server.get("/metrics").text), "it ends")


def test_an_inference_key_aborts_its_request_while_the_model_wakes(server, user):
    def abort():
        return server.post("/v1/models/m/requests/mine/abort", headers=user).json()["msg"]

    with ThreadPoolExecutor() as threads:
        asking = threads.submit(server.post, "/v1/completions", QUESTION, headers=user)
        wait_until(lambda: abort() == "DONE" or asking.done(), "it is aborted")
        assert asking.result().json()["choices"][0]["finish_reason"] == "abort"


def test_a_hung_load_fails_and_only_an_admin_reads_its_log(server, user):
    def causes(headers):
        described = server.get("/v1/models/m", headers=headers).json()
        [listed] = server.get("/v1/models", headers=headers).json()["data"]
        return described["error"], listed["error"]

    def check(for_admin, for_user):
        assert "load was stuck" in for_user
        assert "\n" not in for_user
        assert for_admin.startswith(for_user + LOG_TAIL)
        assert "has started its child server" in for_admin

    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client:
        headers = user | {"Content-Type": "application/json"}
        client.request("POST", "/v1/completions", json.dumps(QUESTION), headers)
        wait_until(lambda: "stuck" in (causes({})[0] or ""), "the load fails")
        for pair in zip(causes({}), causes(user), strict=True):
            check(*pair)

    assert server.delete("/v1/models/m").ok
    assert not Model(server).launch().ok
    check(
        *(server.post("/v1/completions", QUESTION, headers=h).json()["detail"] for h in ({}, user))
    )


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(LaunchError, match="gone is missing on this worker"):
        asyncio.run(fetch(tmp_path / "gone", lambda *_: None))


def test_a_download_that_gets_no_bytes_fails(tmp_path, monkeypatch):
    with Hub(smol_files()) as hub:
        hub.trickle = True
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        env |= {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "XINF_STUCK_SECONDS": "2"}
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(LaunchError, match="download of acme/chat was stuck"):
            asyncio.run(fetch(HubRepo("acme/chat"), lambda *_: None))


def test_the_images_health_check_uses_no_proxy(server):
    dockerfile = (Path(__file__).parents[2] / "deploy/Dockerfile").read_text()
    _, *arguments = json.loads(re.search(r"HEALTHCHECK.*\n\s*CMD (.*)", dockerfile)[1])
    env = os.environ | {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": ""}
    arguments = [each.replace(":9997", f":{server.port}") for each in arguments]
    subprocess.run([sys.executable, *arguments], env=env, check=True)
