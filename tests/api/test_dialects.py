"""What the dialects share: keys, accounts, disconnects, and failures in the middle of a stream."""

import json
from contextlib import ExitStack

import pytest

from tests.api.tiny import write_model
from tests.servers import Server, wait_until

ASK = [{"role": "user", "content": "a b"}]
LIMITS = {
    "/v1/chat/completions": ("messages", "max_tokens"),
    "/v1/responses": ("input", "max_output_tokens"),
    "/v1/messages": ("messages", "max_tokens"),
}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    """With a model that never stops by itself. The last test here ends it."""
    with Server(tmp_path_factory.mktemp("home"), api_key="the admin's secret") as server:
        server.launch(write_model(tmp_path_factory.mktemp("model")), model_uid="m")
        yield server


def new_key(server, name):
    return {"Authorization": f"Bearer {server.post('/v1/keys', {'name': name}).json()['secret']}"}


def ask(server, route, tokens, key=None, stream=False):
    prompt, limit = LIMITS[route]
    body = {"model": "m", prompt: ASK, limit: tokens, "stream": stream}
    reply = server.post(route, body, headers=key, stream=stream)
    assert reply.ok, reply.text
    return reply


def running(server):
    return server.get("/v1/models/m/stats").json()["running"]


def test_every_dialect_is_charged_to_its_key(keyed):
    key = new_key(keyed, "counted")
    for route in LIMITS:
        ask(keyed, route, 3, key)
    [used] = [each for each in keyed.get("/v1/keys").json() if each["name"] == "counted"]
    assert (used["requests"], used["prompt_tokens"], used["completion_tokens"]) == (3, 6, 9)


def test_a_stored_response_is_private_to_its_key(keyed):
    owner = new_key(keyed, "ann")
    made = ask(keyed, "/v1/responses", 3, owner).json()
    path = f"/v1/responses/{made['id']}"
    for other in (new_key(keyed, "bob"), None):  # the admin too
        assert keyed.get(path, headers=other).status_code == 404
        more = keyed.post(
            "/v1/responses", {"model": "m", "previous_response_id": made["id"]}, headers=other
        )
        assert more.json()["error"]["code"] == "previous_response_not_found"
    assert keyed.delete(path).status_code == 404
    assert keyed.get(path, headers=owner).json() == made


@pytest.mark.parametrize("route", LIMITS)
def test_a_disconnect_stops_the_request(keyed, route):
    with ask(keyed, route, 10**6, stream=True):
        wait_until(lambda: running(keyed) == 1, "it runs")
    wait_until(lambda: running(keyed) == 0, "it has stopped", timeout=60)


def test_a_failure_in_a_stream_is_the_dialects_own_last_event(keyed):
    with ExitStack() as stack:
        streams = [stack.enter_context(ask(keyed, r, 10**6, stream=True)) for r in LIMITS]
        keyed.delete("/v1/models/m")
        chat, response, message = (json.loads(s.text.rpartition("data: ")[2]) for s in streams)
    assert chat["error"]["type"] == "unavailable_error"
    assert (response["type"], response["response"]["status"]) == ("response.failed", "failed")
    assert (message["type"], message["error"]["type"]) == ("error", "overloaded_error")
    assert response["response"]["error"]["message"] == message["error"]["message"] == chat["detail"]
