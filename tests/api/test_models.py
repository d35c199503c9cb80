import pytest

from tests.hub import smol_files
from tests.servers import SMOL


def test_the_sdk_lists_and_describes_a_model(client):
    [listed] = [model for model in client.models.list() if model.id == "smol"]
    assert listed == client.models.retrieve("smol")
    assert (listed.model_name, listed.context_length) == (SMOL, 2048)
    assert (listed.model_engine, listed.model_ability) == (
        "Transformers",
        ["generate", "chat", "tools"],
    )


def test_a_uid_with_a_slash_that_ends_in_dash_one_works_on_every_route(server, client, narrow):
    assert narrow == "team/gpt-1"
    described = client.models.retrieve(narrow)
    assert (described.model_family, described.model_ability) == ("gpt-2", ["generate"])
    assert client.completions.create(model=narrow, prompt="Hi", max_tokens=1).model == narrow
    progress = server.get(f"/v1/models/{narrow}/progress").json()
    assert (progress["stage"], progress["progress"]) == ("ready", 1)
    assert server.get(f"/v1/models/{narrow}/stats").json()["total_pages"] > 0
    assert server.post(f"/v1/models/{narrow}/cancel").status_code == 409
    assert server.get("/v1/models/team/gpt").status_code == 404


def test_a_uid_in_use_is_a_conflict(smol):
    assert smol.post("/v1/models", {"model_name": SMOL, "model_uid": "smol"}).status_code == 409


@pytest.mark.parametrize(
    "change",
    [
        {"model_uid": "a/progress"},
        {"model_uid": "../a"},
        {"model_uid": "a b"},
        {"model_name": "a\0b"},
        {"model_type": "video"},
        {"model_engine": "abacus"},
        {"model_size_in_billions": "big"},
        {"model_path": "/no/such/folder"},
        {"context_length": -1},
        {"replica": 0},
        {"n_gpu": "many"},
        {"n_gpu": 2},
        {"gpu_idx": [0, 1]},
        {"gpu_idx": [999]},
        {"worker_ip": "nowhere"},
        {"idle_timeout": 0},
        {"trust_remote_code": True},
        {"max_num_seqs": 0},
        {"max_num_seqs": "many"},
        {"kv_cache_tokens": 10**30},
        {"torch_dtype": "int3"},
        {"device": "abacus"},
        {"max_num_seq": 4},
    ],
    ids=str,
)
def test_a_bad_launch_field_is_named(server, change):
    reply = server.post("/v1/models", {"model_name": SMOL} | change)
    assert (reply.status_code, [reply.json()["error"]["param"]]) == (400, list(change))


def test_a_failed_launch_gives_its_cause_and_frees_its_uid(server, tmp_path):
    for name, file in smol_files().items():
        with file.open("rb") as source:
            (tmp_path / name).write_bytes(source.read(2**23))  # which cuts the weights short
    body = {"model_name": str(tmp_path), "model_uid": "broken", "n_gpu": "auto", "gpu_idx": None}
    error = server.post("/v1/models", body).json()["error"]
    assert error["type"] == "launch_error"
    assert "header" in error["message"]
    progress = server.get("/v1/models/broken/progress").json()
    assert (progress["stage"], progress["error"]) == ("failed", error["message"])

    assert server.post("/v1/models?wait_ready=False", body).ok
    assert server.delete("/v1/models/broken").ok


def test_the_openapi_file_describes_the_request_bodies(server):
    schemas = server.get("/openapi.json").json()["components"]["schemas"]
    assert {"ChatRequest", "CompletionRequest", "LaunchRequest"} <= schemas.keys()
