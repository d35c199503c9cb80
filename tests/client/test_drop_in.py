"""The same calls through Xinference's real clients and ours, on servers with and without keys."""

import json
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
from huggingface_hub.constants import HF_HUB_CACHE

from tests.cli.commands import complaint, output, xinf
from tests.client.clients import OURS, THEIRS, connected
from tests.servers import SMOL, Server, wait_until

SECRET = "the operator's own secret"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 8}
ENDLESS = {"stream": True, "max_tokens": 1900, "logit_bias": {"2": -100}}  # 2 ends SmolLM2's turn
FAMILY = {
    "version": 2,
    "model_name": "house-model",
    "model_lang": ["en"],
    "model_ability": ["generate", "chat"],
    "context_length": 2048,
    "model_specs": [
        {
            "model_format": "pytorch",
            "model_size_in_billions": "0_135",
            "quantization": "none",
            "model_id": SMOL,
        }
    ],
}


@dataclass
class Site:
    server: Server
    key: str | None


@pytest.fixture(scope="module")
def hub_cache(smol, tmp_path_factory):
    """A Hugging Face cache to delete from, with a link to the weights that `smol` downloaded."""
    folder, name = tmp_path_factory.mktemp("hub"), f"models--{SMOL.replace('/', '--')}"
    (folder / name).symlink_to(Path(HF_HUB_CACHE, name))
    return folder


@pytest.fixture(scope="module")
def locked(hub_cache, tmp_path_factory):
    """A server with keys, and "smol" launched on it as a user of Xinference would."""
    env = {"HF_HUB_CACHE": str(hub_cache)}
    with Server(tmp_path_factory.mktemp("home"), env, api_key=SECRET) as server:
        with connected("theirs", server.url, SECRET) as client:
            uid = client.launch_model(
                "smollm2-instruct",
                model_engine="transformers",
                model_uid="smol",
                model_size_in_billions=0.135,
                model_format="pytorch",
                quantization="none",
                n_gpu=None,
                request_limits=8,
                trust_remote_code=False,
                max_num_seqs=4,
                context_length=2048,
            )
        assert uid == "smol"
        yield server


@pytest.fixture(params=["no-keys", "keys"])
def site(request):
    if request.param == "keys":
        return Site(request.getfixturevalue("locked"), SECRET)
    return Site(request.getfixturevalue("smol"), None)


@pytest.fixture(params=[*THEIRS, *OURS])
def kind(request):
    return request.param


@pytest.fixture
def client(site, kind):
    with connected(kind, site.server.url, site.key) as client:
        yield client


def new_key(server, name):
    return server.post("/v1/keys", {"name": name}).json()["secret"]


def test_a_description_has_xinferences_fields(client):
    description = client.describe_model("smol")
    assert client.list_models()["smol"].keys() == description.keys()
    assert description.keys() >= set(
        """model_name model_family model_size_in_billions model_lang address accelerators
        created owned_by""".split()
    )
    expected = {
        "id": "smol",
        "object": "model",
        "model_type": "LLM",
        "model_engine": "Transformers",
        "model_format": "pytorch",
        "quantization": "none",
        "context_length": 2048,
        "replica": 1,
    }
    assert {name: description[name] for name in expected} == expected
    assert {"generate", "chat"} <= set(description["model_ability"])
    progress = client.get_launch_model_progress("smol")
    assert (progress["progress"], progress["stage"], len(progress["replicas"])) == (1, "ready", 1)
    (instance,) = client.get_instance_info(description["model_name"], "smol")
    assert (instance["model_uid"], instance["status"]) == ("smol", "READY")
    assert [replica["status"] for replica in instance["replica_statuses"]] == ["READY"]


def test_chat_and_generate_answer_whole_and_streamed(client):
    model = client.get_model("smol")
    config = GREEDY | {"top_p": 1.0, "repetition_penalty": 1.0, "stop": None, "lora_name": None}
    config["chat_template_kwargs"] = '{"unused": 1}'
    answer = model.chat(QUESTION, None, False, config)["choices"][0]["message"]["content"]
    assert "Paris" in answer
    chunks = model.chat(QUESTION, generate_config=GREEDY | {"stream": True})
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == answer
    counting = {"temperature": 0, "max_tokens": 3}
    assert model.generate("1, 2, 3, 4,", counting)["choices"][0]["text"] == " 5,"
    chunks = model.generate("1, 2, 3, 4,", counting | {"stream": True})
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " 5,"


def test_abort_ends_a_stream_early(client):
    chunks = client.get_model("smol").generate("Once", ENDLESS | {"request_id": "story"})
    next(chunks)
    assert client.abort_request("smol", "story") == {"msg": "DONE"}
    assert len(list(chunks)) < 1000
    assert client.abort_request("smol", "story", 0) == {"msg": "NOT_FOUND"}


@pytest.mark.parametrize("ending", ["cancel_launch_model", "terminate_model"])
def test_a_launch_is_followed_and_ended_before_it_is_ready(client, ending):
    uid = client.launch_model(SMOL, model_uid="unwanted", context_length=64, wait_ready=False)
    assert client.get_launch_model_progress(uid)["progress"] < 1
    assert [each["status"] for each in client.get_instance_info(SMOL, uid)] == ["CREATING"]
    assert getattr(client, ending)(uid) is None
    assert client.get_instance_info(SMOL, uid) == []
    assert uid not in client.list_models()


def test_a_failed_launch_says_why_to_whoever_polls(client):
    uid = client.launch_model(SMOL, model_uid="misplaced", gpu_idx=[900], wait_ready=False)
    wait_until(lambda: client.get_instance_info(SMOL, uid)[0]["status"] == "ERROR", "it fails")
    (replica,) = client.get_instance_info(SMOL, uid)[0]["replica_statuses"]
    assert replica["error_message"] == client.get_launch_model_progress(uid)["error"]
    assert "GPU" in replica["error_message"].upper()


def test_a_family_is_registered_offered_and_unregistered(client):
    def listed():
        families = client.list_model_registrations("LLM")
        return {family["model_name"]: family["is_builtin"] for family in families}

    assert client.register_model("LLM", json.dumps(FAMILY), False) is None
    try:
        assert (listed()["house-model"], listed()["smollm2-instruct"]) == (False, True)
        (spec,) = client.get_model_registration("LLM", "house-model")["model_specs"]
        assert spec.items() >= FAMILY["model_specs"][0].items()
        offers = client.query_engine_by_model_name("house-model")
        assert offers == client.query_engine_by_model_name("house-model", None)
        assert offers["Transformers"] == [
            {
                "model_name": "house-model",
                "model_format": "pytorch",
                "model_size_in_billions": "0_135",
                "quantizations": ["none", "int8"],
            }
        ]
        assert isinstance(offers["llama.cpp"], str)  # why not: the family has no GGUF
    finally:
        assert client.unregister_model("LLM", "house-model") is None
    assert "house-model" not in listed()


def test_the_cache_lists_what_a_model_has_downloaded(smol, kind):
    with connected(kind, smol.url) as client:
        (cached,) = (each for each in client.list_cached_models() if each["model_version"] == SMOL)
        assert cached["size_bytes"] > 2 * 134_000_000  # bfloat16
        assert Path(cached["path"]).resolve().is_relative_to(Path(HF_HUB_CACHE).resolve())
        named = client.list_cached_models(cached["model_name"])
        assert {each["model_name"] for each in named} == {cached["model_name"]}
        with pytest.raises(RuntimeError, match="is used by"):
            client.list_deletable_models(SMOL)


def test_a_download_is_deleted(locked, hub_cache, kind):
    repo = hub_cache / "models--team--unused"
    snapshot = repo / "snapshots" / ("a" * 40)
    for folder in (snapshot, repo / "blobs", repo / "refs"):
        folder.mkdir(parents=True)
    (repo / "refs/main").write_text(snapshot.name)
    for name in ("config.json", "model.safetensors"):
        (repo / "blobs" / name).write_text("{}")
        (snapshot / name).symlink_to(repo / "blobs" / name)
    with connected(kind, locked.url, SECRET) as client:
        assert "team/unused" in [each["model_version"] for each in client.list_cached_models()]
        paths = client.list_deletable_models("team/unused")["paths"]
        assert paths
        assert all(Path(path).is_relative_to(repo) for path in paths)
        assert client.confirm_and_remove_model("team/unused") is True
        assert not repo.exists()
        with pytest.raises(RuntimeError, match="team/unused"):
            client.confirm_and_remove_model("team/unused")


def test_the_workers_and_the_supervisor_are_described(client, site):
    (worker,) = client.get_workers_info()
    assert worker["work-ip"].startswith("127.0.0.1:")
    assert worker["models"]["smol"]["model_type"] == "LLM"
    assert client.get_supervisor_info() == {"supervisor_ip": f"127.0.0.1:{site.server.port}"}


def test_a_refusal_is_a_runtime_error_with_the_servers_words(client):
    with pytest.raises(RuntimeError, match="Did you mean 'smol'"):
        client.get_model("smoll")
    with pytest.raises(RuntimeError, match="temperature"):
        client.get_model("smol").chat(QUESTION, generate_config={"temperature": -1})
    with pytest.raises(RuntimeError, match="serves the types LLM, embedding, rerank, audio"):
        client.launch_model("any", "video")


def test_an_embedder_gives_a_vector_for_each_text(encoders, kind):
    texts = ["A cat sleeps.", "A kitten naps.", "Taxes are due in April."]
    with connected(kind, encoders.url) as client:
        assert client.describe_model("mini")["dimensions"] == 384
        model = client.get_model("mini")
        cat, kitten, taxes = (
            np.array(e["embedding"]) for e in model.create_embedding(texts)["data"]
        )
        assert cat @ cat == pytest.approx(1, abs=1e-4)
        assert cat @ kitten > 0.5 > cat @ taxes
        (alone,) = model.create_embedding(texts[0], truncate=True)["data"]
        assert alone["embedding"] == pytest.approx(cat, abs=1e-4)
        with pytest.raises(RuntimeError, match="dimensions"):
            model.create_embedding(texts, dimensions=0)


def test_a_reranker_puts_the_answer_first(encoders, kind):
    documents = ["Cats eat fish.", "Berlin has 3.5 million inhabitants.", "Berlin has museums."]
    query = "How many people live in Berlin?"
    with connected(kind, encoders.url) as client:
        model = client.get_model("marco")
        assert [each["index"] for each in model.rerank(documents, query)["results"]] == [1, 2, 0]
        (best,) = model.rerank(documents, query, 1, None, True, True, truncate=True)["results"]
        assert best["document"] == {"text": documents[1]}
        assert 0.9 < best["relevance_score"] <= 1
        with pytest.raises(RuntimeError, match="top_k"):
            model.rerank(documents, query, top_k=1)


def test_the_cluster_routes_describe_this_machine(site):
    def get(path):
        return site.server.get(path).json()

    (worker,) = get("/v1/workers")
    cpu, *gpus = worker["devices"]
    status = get("/status")
    assert status["uptime"] >= 0
    assert (
        status["workers"][worker["address"]]["status"]["cpu"]["memory_total"] == cpu["total_bytes"]
    )
    assert get("/v1/cluster/version") == {"version": version("xinf"), "full-revisionid": None}
    assert get("/v1/cluster/devices") == len(gpus)
    assert [(node["node_type"], node["ip_address"]) for node in get("/v1/cluster/info")] == [
        ("Supervisor", f"127.0.0.1:{site.server.port}"),
        ("Worker", worker["address"]),
    ]
    totals = [node["mem_total"] for node in get("/v1/cluster/info?detailed=true")]
    assert totals == [psutil.virtual_memory().total, cpu["total_bytes"]]
    assert "smol" in [instance["model_uid"] for instance in get("/v1/models/instances")]
    assert get("/v1/models/instances?model_name=other") == []


def test_a_login_gives_the_keys_role_until_it_is_revoked(locked, kind):
    secret = new_key(locked, kind)
    with connected(kind, locked.url) as client:
        with pytest.raises(RuntimeError, match="needs an API key"):
            client.list_models()
        client.login(kind, secret)
        model = client.get_model("smol")
        assert model.generate("Once", {"max_tokens": 1})["usage"]["completion_tokens"] == 1
        with pytest.raises(RuntimeError, match="needs an admin key"):
            client.terminate_model("smol")
        assert locked.delete(f"/v1/keys/{kind}").ok
        with pytest.raises(RuntimeError, match="unknown or revoked"):
            model.generate("Once")
        with pytest.raises(RuntimeError, match="Wrong username or password"):
            client.login(kind, secret)


def test_a_wrong_login_gets_no_hint_of_which_half_was_wrong(locked):
    secret = new_key(locked, "ada")
    tries = [("ada", "wröng"), ("adä", secret), ("ada", SECRET), ("nobody", "guess"), ("", "")]
    replies = [
        requests.post(f"{locked.url}/token", json={"username": name, "password": password})
        for name, password in tries
    ]
    assert {(reply.status_code, reply.text) for reply in replies} == {(401, replies[0].text)}


def test_a_login_is_harmless_on_a_server_with_no_keys(smol, kind):
    with connected(kind, smol.url) as client:
        client.login("admin", "left over")
        assert "smol" in client.list_models()


def test_the_login_command_keeps_a_private_key_for_one_server(locked, smol, tmp_path, monkeypatch):
    monkeypatch.setenv("XINF_HOME", str(tmp_path))
    monkeypatch.setenv("XINF_ENDPOINT", locked.url)
    secret = new_key(locked, "shell")
    assert "Wrong username" in complaint("login", "--username", "shell", "--password", "guess")
    unneeded = xinf("login", "-e", smol.url, "--username", "shell", "--password", secret)
    assert "needs no key" in unneeded.stderr
    assert list(tmp_path.iterdir()) == []

    output("login", "--username", "shell", stdin=secret + "\n")
    (kept,) = (tmp_path / "logins").iterdir()
    assert kept.stat().st_mode & 0o777 == 0o600
    assert "smol" in output("list", "-e", f"{locked.url}/v1/")
    assert "needs an API key" in complaint("list", "-e", f"http://localhost:{locked.port}")
    assert "unknown or revoked" in complaint("list", "-ak", "the flag wins")

    kept.write_text(json.dumps(json.loads(kept.read_text()) | {"version": 2}))
    assert "format 2" in complaint("list")
    kept.write_text("{")
    assert "xinf login" in complaint("list")
    output("logout")
    assert "needs an API key" in complaint("list")
