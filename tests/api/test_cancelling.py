"""Disconnects, aborts and a full queue, watched through the engine's own counters."""

import http.client
import json
from contextlib import closing

import pytest

from tests.servers import wait_until

ENDLESS = {"prompt": "Once", "ignore_eos": True}


def hold_open(server, **body):
    """Send a request and leave its reply unread. Leaving the `with` block disconnects."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    headers = {"Content-Type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps(ENDLESS | body), headers)
    return closing(connection)


def stats(server, uid):
    return server.get(f"/v1/models/{uid}/stats").json()


def wait_for(server, uid, **counts):
    wait_until(lambda: counts.items() <= stats(server, uid).items(), f"the engine has {counts}")


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_in_decode_stops_that_request_alone(smol, stream):
    before = stats(smol, "smol")["generated_tokens"]
    with hold_open(smol, model="smol", stream=True):
        with hold_open(smol, model="smol", stream=stream):
            wait_for(smol, "smol", running=2)
            wait_until(lambda: stats(smol, "smol")["generated_tokens"] > before + 8, "it decodes")
        wait_for(smol, "smol", running=1)
    wait_for(smol, "smol", running=0, used_pages=0)
    assert stats(smol, "smol")["generated_tokens"] - before < 2000  # neither ran to its end


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_in_prefill_frees_its_pages(smol, stream):
    before = stats(smol, "smol")["generated_tokens"]
    with hold_open(smol, model="smol", stream=stream, prompt=f"{stream}" + " long" * 2000):
        wait_for(smol, "smol", running=1)
    wait_for(smol, "smol", running=0, used_pages=0)
    assert stats(smol, "smol")["generated_tokens"] == before


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_until_a_queued_client_leaves(server, narrow, stream):
    with hold_open(server, model=narrow):
        wait_for(server, narrow, running=1)
        with hold_open(server, model=narrow, stream=stream):
            wait_for(server, narrow, running=1, waiting=1)
            reply = server.post("/v1/completions", ENDLESS | {"model": narrow, "stream": stream})
            assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")
        wait_for(server, narrow, running=1, waiting=0)
    wait_for(server, narrow, running=0, used_pages=0)


@pytest.mark.parametrize("by", ["request_id", "reply id"])
def test_an_abort_ends_the_stream_cleanly(server, narrow, by):
    extra = {"request_id": "job/1", "ignore_eos": True}
    with server.openai() as client:
        stream = client.completions.create(model=narrow, prompt="A", stream=True, extra_body=extra)
        first = next(stream)
        path = f"/v1/models/{narrow}/requests/{'job/1' if by == 'request_id' else first.id}/abort"
        assert server.post(path).json() == {"msg": "DONE"}
        assert list(stream)[-1].choices[0].finish_reason == "abort"
    assert server.post(path).json() == {"msg": "NOT_FOUND"}


def test_a_stop_string_frees_the_requests_pages(smol):
    before = stats(smol, "smol")["generated_tokens"]
    assert smol.post("/v1/completions", ENDLESS | {"model": "smol", "stop": " "}).ok
    wait_for(smol, "smol", running=0, used_pages=0)
    assert stats(smol, "smol")["generated_tokens"] - before < 2000
