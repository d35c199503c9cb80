"""Launching by hub id, on a server whose model cache starts empty."""

import pytest

from tests.hub import Hub, smol_files
from tests.servers import Server, wait_until


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    extra = tmp_path_factory.mktemp("hub") / "extra"
    extra.write_text("not needed")
    with Hub(smol_files() | {"pytorch_model.bin": extra, "README.md": extra}) as running:
        yield running


@pytest.fixture(scope="module")
def fresh(hub, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home / "hf"), "HF_HUB_CACHE": str(home / "hf")}
    with Server(home, env | {"HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}) as running:
        yield running


def start_launch(server):
    body = {"model_name": "acme/chat", "context_length": 2048}
    assert server.post("/v1/models?wait_ready=False", body).json() == {"model_uid": "acme/chat"}


def progress(server):
    return server.get("/v1/models/acme/chat/progress").json()


def test_a_download_reports_progress_can_be_cancelled_and_is_done_once(fresh, hub):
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
    assert list(fresh.home.rglob("*.incomplete")) == []

    hub.trickle = False
    start_launch(fresh)
    wait_until(lambda: progress(fresh)["stage"] in ("loading", "failed"), "the download ends")
    assert progress(fresh)["bytes_done"] == midway["bytes_total"]
    assert not any(path.endswith((".bin", ".md")) for path in hub.requests)
    assert fresh.delete("/v1/models/acme/chat").ok
    assert fresh.children() == []

    hub.requests.clear()
    fresh.launch("acme/chat", context_length=2048)
    assert hub.requests == []
    assert fresh.post("/v1/completions", {"model": "acme/chat", "prompt": "A", "max_tokens": 1}).ok


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [("acme/gated", 500, "is gated"), ("acme/missing", 404, "has no model")],
)
def test_a_refused_download_gives_its_cause(fresh, name, status, cause):
    reply = fresh.post("/v1/models", {"model_name": name})
    assert reply.status_code == status
    assert cause in reply.json()["detail"]
    assert cause in fresh.get(f"/v1/models/{name}/progress").json()["error"]
