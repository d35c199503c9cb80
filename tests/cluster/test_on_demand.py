"""Sleeping, evicting, scaling and restarting, with a real server and real model processes."""

import json

import psutil
import pytest

from tests.api.tiny import write_model
from tests.cli.commands import complaint, output
from tests.servers import Server, is_gone, wait_until
from xinf.client import RESTfulClient
from xinf.errors import ConflictError, InvalidRequestError, NotFoundError

KV_BYTES_PER_TOKEN = 2 * 2 * 64 * 4  # keys and values, two layers, 64 wide, float32
SMALL = {"context_length": 4096, "n_gpu": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), {"XINF_MIN_RESIDENCE_SECONDS": "1"}) as running:
        yield running


@pytest.fixture
def client(own_server, monkeypatch):
    monkeypatch.setenv("XINF_ENDPOINT", own_server.url)
    with RESTfulClient() as connected:
        yield connected
        for uid in connected.list_models():
            connected.terminate_model(uid)


def answer(client, uid):
    reply = client.get_model(uid).generate("a b c", {"max_tokens": 8, "temperature": 0})
    return reply["choices"][0]["text"]


def states(client):
    return {uid: model["state"] for uid, model in client.list_models().items()}


def processes(client, uid):
    return [psutil.Process(replica["pid"]) for replica in client.describe_model(uid)["replicas"]]


def family(folder, name="Homemade", **changes):
    spec = {"model_format": "pytorch", "model_size_in_billions": 1, "quantization": "none"}
    fields = {"version": 2, "model_name": name, "model_lang": ["en"], "model_ability": ["generate"]}
    specs = [spec | {"model_uri": f"file://{folder}"} | changes]
    return json.dumps(fields | {"model_specs": specs})


def test_launches_registrations_and_sleep_outlive_a_killed_server(own_server, client, folder):
    client.register_model("LLM", family(folder), persist=True)
    client.register_model("LLM", family(folder, "passing"), persist=False)
    client.launch_model("homemade", model_uid="pinned", **SMALL)
    expected = answer(client, "pinned")
    output("launch", folder, "-u", "sleeper", "--idle-timeout", 1, "--n-gpu", "none")
    wait_until(lambda: not client.describe_model("sleeper")["replicas"], "its process has ended")
    assert ["sleeper", folder.name, "LLM", "sleeping", "0/1"] in [
        row.split()[:5] for row in output("list").splitlines()
    ]

    own_server.kill()
    own_server.start()
    client.close()
    assert answer(client, "pinned") == expected
    assert states(client) == {"pinned": "ready", "sleeper": "sleeping"}
    assert answer(client, "sleeper") == expected
    registered = [r for r in client.list_model_registrations("LLM") if not r["is_builtin"]]
    assert registered == [{"model_name": "Homemade", "is_builtin": False}]
    client.unregister_model("LLM", "Homemade")
    with pytest.raises(NotFoundError):
        client.get_model_registration("LLM", "Homemade")


def test_an_eviction_lets_a_running_stream_finish_first(client, folder):
    # Each reserves most of the memory, and touches next to none of it.
    [worker] = client.get_workers_info()
    tokens = int(0.6 * worker["devices"][0]["available_bytes"] / KV_BYTES_PER_TOKEN)
    large = {"n_gpu": 0, "kv_cache_tokens": tokens}
    client.launch_model(str(folder), model_uid="old", idle_timeout=3600, **large)
    [process] = processes(client, "old")
    assert client.plan_launch(str(folder), model_uid="new", **large)["evicts"] == ["old"]

    config = {"max_tokens": 100_000, "stream": True, "request_id": "long"}
    stream = client.get_model("old").generate("a", config)
    next(stream)
    client.launch_model(str(folder), model_uid="new", wait_ready=False, **large)
    wait_until(lambda: states(client) == {"old": "sleeping"}, "it is evicted")
    for _ in range(40):
        next(stream)
    assert client.get_launch_model_progress("new")["replicas"] == []
    client.abort_request("old", "long")
    assert list(stream)[-1]["choices"][0]["finish_reason"] == "abort"

    wait_until(lambda: states(client) == {"old": "sleeping", "new": "ready"}, "the other is up")
    assert is_gone(process)
    with pytest.raises(InvalidRequestError, match=r"not enough memory.* GiB"):
        client.launch_model(str(folder), model_uid="third", **large)


@pytest.mark.slow
def test_a_model_scales_up_and_down_while_it_serves(client, folder):
    client.launch_model(str(folder), model_uid="m", **SMALL)
    expected = answer(client, "m")
    client.scale_model("m", 2, wait_ready=False)
    wait_until(lambda: answer(client, "m") == expected and states(client)["m"] == "ready", "two")
    assert output("workers").split()[-1] == "m,m"
    assert "not enough memory" in complaint("scale", "m", 10_000)

    client.scale_model("m", 1, wait_ready=False)
    while len(client.describe_model("m")["replicas"]) > 1:
        assert answer(client, "m") == expected
    assert answer(client, "m") == expected


def test_a_dry_run_shows_the_plan_and_starts_nothing(client, folder):
    [worker] = client.get_workers_info()
    plan = output("launch", folder, "--dry-run", "--replica", 2, "--n-gpu", 0)
    _, *rows, engine = plan.splitlines()
    assert "Transformers. It is the best usable engine for the pytorch format on a CPU." in engine
    assert [row.split()[:2] for row in rows] == [[worker["address"], "cpu"]] * 2
    assert client.get_workers_info()[0]["replicas"] == []
    assert "[999]" in complaint("launch", folder, "--dry-run", "--gpu-idx", 999)


def test_a_bad_registration_is_refused_by_field(client, folder):
    for document, param in [
        ("{", "model"),
        (family(folder, "../up"), "model.model_name"),
        (family(folder, model_uri="https://elsewhere"), "model.model_specs[0].model_uri"),
        (family(folder, model_uri=None, model_id="../.."), "model.model_specs[0].model_id"),
        (family(folder, model_uri=None), "model.model_specs[0].model_id"),
    ]:
        with pytest.raises(InvalidRequestError) as refusal:
            client.register_model("LLM", document)
        assert refusal.value.param == param
    with pytest.raises(ConflictError):
        client.register_model("LLM", family(folder, "GPT-2"))
    with pytest.raises(InvalidRequestError, match="built in"):
        client.unregister_model("LLM", "gpt-2")
