"""Launching by hub id, on a server whose model cache starts empty."""

import asyncio
import shutil
from pathlib import Path

import pytest
from xinference_client import RESTfulClient

from tests.cli.commands import output, xinf
from tests.hub import Hub, smol_files
from tests.model.ggufs import write_gguf
from tests.servers import SMOL, Server, Worker, free_port, is_gone, wait_until
from xinf.errors import LaunchError
from xinf.model.download import fetch, survey
from xinf.model.spec import HubRepo


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    extra = tmp_path_factory.mktemp("hub") / "extra"
    extra.write_text("not needed")
    with Hub(smol_files() | {"pytorch_model.bin": extra, "README.md": extra}) as running:
        yield running


@pytest.fixture(scope="module")
def fresh(hub, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with Server(home, hub_settings(hub, home)) as running:
        yield running


def hub_settings(hub, home):
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home / "hf"), "HF_HUB_CACHE": str(home / "hf")}
    return env | {"HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}


def start_launch(server):
    body = {"model_name": "acme/chat", "context_length": 2048}
    assert server.post("/v1/models?wait_ready=False", body).json() == {"model_uid": "acme/chat"}


def progress(server):
    return server.get("/v1/models/acme/chat/progress").json()


def test_a_download_reports_progress_is_resumed_after_a_cancel_and_is_done_once(fresh, hub):
    hub.trickle = True
    start_launch(fresh)
    wait_until(lambda: progress(fresh)["bytes_done"] > 2**23, "the weights are arriving")
    midway = progress(fresh)
    assert midway["stage"] == "downloading"
    assert midway["bytes_total"] == sum(file.stat().st_size for file in smol_files().values())
    assert 0 < midway["progress"] < 1
    early = fresh.post("/v1/completions", {"model": "acme/chat", "prompt": "Hi"})
    assert (early.status_code, early.json()["error"]["code"]) == (503, "model_not_ready")

    assert fresh.post("/v1/models/acme/chat/cancel").ok
    assert fresh.children() == []
    wait_until(lambda: hub.open_transfers == 0, "the hub sees the connection close")
    assert "cancelled" in progress(fresh)["error"]
    [partial] = fresh.get("/v1/cache/models").json()["list"]
    assert not partial["is_complete"]

    hub.trickle = False
    start_launch(fresh)
    wait_until(lambda: progress(fresh)["stage"] in ("loading", "failed"), "the download ends")
    assert progress(fresh)["bytes_done"] == midway["bytes_total"]
    first, second = (start for name, start in hub.transfers if name == "model.safetensors")
    assert first == 0 < second < partial["size_bytes"]
    assert not any(path.endswith((".bin", ".md")) for path in hub.requests)
    assert fresh.delete("/v1/models/acme/chat").ok
    assert fresh.children() == []

    hub.requests.clear()
    fresh.launch("acme/chat", context_length=2048)
    assert hub.requests == []
    assert fresh.post("/v1/completions", {"model": "acme/chat", "prompt": "A", "max_tokens": 1}).ok


def test_a_cached_model_is_listed_and_is_deleted_only_when_nothing_uses_it(fresh):
    if not fresh.get("/v1/models/acme/chat").ok:
        fresh.launch("acme/chat", context_length=2048)
    client = RESTfulClient(fresh.url)
    with client.session:
        [cached] = client.list_cached_models()
        assert (cached["model_version"], cached["is_complete"]) == ("acme/chat", True)
        weight_bytes = sum(file.stat().st_size for file in smol_files().values())
        assert cached["size_bytes"] == pytest.approx(weight_bytes, abs=2**12)
        assert client.list_cached_models("acme/other") == []
        with pytest.raises(RuntimeError, match="no worker is at"):
            client.list_cached_models(worker_ip="nowhere")
        with pytest.raises(RuntimeError, match="is used by 'acme/chat'"):
            client.confirm_and_remove_model("acme/chat")
        client.terminate_model("acme/chat")
        [folder] = client.list_deletable_models("acme/chat")["paths"]

    assert "acme/chat" in output("cached", "-e", fresh.url)
    declined = xinf("remove-cache", "--model_version", "acme/chat", "-e", fresh.url, stdin="n\n")
    assert (declined.returncode, Path(folder).exists()) == (1, True)
    assert folder in declined.stderr
    output("remove-cache", "acme/chat", "-e", fresh.url, stdin="y\n")
    assert not Path(folder).exists()
    assert fresh.delete("/v1/cache/models?model_version=acme/chat").status_code == 404


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [("acme/gated", 500, "is gated"), ("acme/missing", 404, "has no model")],
)
def test_a_refused_download_gives_its_cause(fresh, name, status, cause):
    reply = fresh.post("/v1/models", {"model_name": name})
    assert reply.status_code == status
    assert cause in reply.json()["detail"]
    assert cause in fresh.get(f"/v1/models/{name}/progress").json()["error"]


def test_a_dry_run_downloads_no_weights(fresh, hub):
    fresh.delete("/v1/models/acme/chat")
    shutil.rmtree(fresh.home / "hf", ignore_errors=True)
    hub.requests.clear()
    reply = fresh.post("/v1/models?dry_run=true", {"model_name": "acme/chat"})
    [replica] = reply.json()["replicas"]
    assert replica["reserved_bytes"] > smol_files()["model.safetensors"].stat().st_size
    assert not any(path.endswith(".safetensors") for path in hub.requests)


def test_without_a_network_a_cached_model_is_found_and_another_says_why_not(monkeypatch):
    folder = smol_files()["config.json"].parent
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    assert asyncio.run(survey(HubRepo(SMOL))).config["model_type"] == "llama"
    assert asyncio.run(fetch(HubRepo(SMOL), print)) == folder
    with monkeypatch.context() as patch:
        patch.setattr("xinf.model.download._SURVEY_SECONDS", 1)  # the hub's client retries for 23
        with pytest.raises(LaunchError, match=r"acme/elsewhere is not cached.* HF_ENDPOINT"):
            asyncio.run(survey(HubRepo("acme/elsewhere")))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(LaunchError, match=r"acme/elsewhere.* offline"):
        asyncio.run(survey(HubRepo("acme/elsewhere")))


def test_a_download_ends_with_a_server_that_is_killed(tmp_path):
    with Hub(smol_files()) as hub, Server(tmp_path, hub_settings(hub, tmp_path)) as server:
        hub.trickle = True
        start_launch(server)
        wait_until(lambda: progress(server)["bytes_done"] > 2**23, "the weights are arriving")
        [downloader] = server.kill()
        wait_until(lambda: is_gone(downloader), "the download's process is gone")


def test_each_workers_cache_is_listed_and_can_be_emptied_alone(tmp_path):
    version = "acme/chat/chat-Q8_0.gguf"
    stored = "models--acme--chat/snapshots/0/chat-Q8_0.gguf"
    files = {name: write_gguf(tmp_path / name / "hf" / stored) for name in "ab"}
    key = {"XINF_CLUSTER_KEY": "a key that only this cluster has"}
    env = {name: key | {"HF_HUB_CACHE": str(tmp_path / name / "hf")} for name in "ab"}
    with (
        Server(tmp_path / "a", env["a"]) as server,
        Worker(tmp_path / "b", server.url, env=env["b"]) as worker,
    ):
        listed = server.get("/v1/cache/models").json()["list"]
        assert {entry["path"] for entry in listed} == set(map(str, files.values()))
        route = f"/v1/cache/models?model_version={version}"
        assert server.delete(f"{route}&worker_ip={worker.address}").json() == {"result": True}
        assert (files["a"].exists(), files["b"].exists()) == (True, False)
        assert server.delete(route).ok
        assert not files["a"].exists()
