"""The client against a server that is absent, foreign or failing."""

import pytest

import xinf
from tests.client.clients import OK, OURS, answering, connected
from tests.servers import free_port
from xinf.client.calls import EventReader

CHUNK = b'data: {"choices": [{"text": "Hi"}]}\n\n'


@pytest.fixture(params=OURS)
def kind(request):
    return request.param


@pytest.mark.parametrize(
    "url", ["", "localhost:9997", "ftp://localhost", "http://", "http://localhost:port", "http://["]
)
def test_a_malformed_endpoint_is_refused_with_an_example(url):
    with pytest.raises(xinf.InvalidRequestError, match=r"http://127\.0\.0\.1:9997"):
        xinf.RESTfulClient(url)


def test_an_absent_server_is_unavailable(kind):
    with (
        connected(kind, f"http://127.0.0.1:{free_port()}") as client,
        pytest.raises(xinf.UnavailableError, match=r"\(Connection refused\).*xinf serve") as fault,
    ):
        client.list_models()
    assert fault.value.code == "server_unreachable"


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (OK + b"<html>Welcome</html>", xinf.XinfError),
        (OK + b'{"other": "service"}', xinf.XinfError),
        (b"HTTP/1.1 503 Busy\r\nConnection: close\r\n\r\n<html>", xinf.UnavailableError),
        (b"SSH-2.0-Server\r\n", xinf.UnavailableError),
    ],
)
def test_a_foreign_server_gets_advice_to_check_the_endpoint(kind, reply, error):
    with (
        answering(kind, reply) as (client, _),
        pytest.raises(error, match=r"[Cc]heck the endpoint"),
    ):
        client.list_models()


@pytest.mark.parametrize(
    ("stream", "error", "message"),
    [
        (OK + CHUNK, xinf.UnavailableError, "in the middle of a reply"),
        (
            OK + CHUNK + b'data: {"error": {"type": "overloaded_error", "message": "Full."}}\n\n',
            xinf.OverloadedError,
            "Full",
        ),
        (
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n"
            % (len(CHUNK), CHUNK),
            xinf.UnavailableError,
            "in the middle of a reply",
        ),
    ],
)
def test_a_stream_that_breaks_never_passes_for_a_whole_one(kind, stream, error, message):
    with answering(kind, OK + b'{"model_ability": ["generate"]}', stream) as (client, _):
        chunks = client.get_model("model").generate("Hello", {"stream": True})
        assert next(chunks) == {"choices": [{"text": "Hi"}]}
        with pytest.raises(error, match=message):
            next(chunks)


def test_the_key_from_the_environment_is_sent_as_a_bearer_token(kind, monkeypatch):
    monkeypatch.setenv("XINF_API_KEY", "secret")
    with answering(kind, OK + b'{"data": []}') as (client, heard):
        client.list_models()
    assert b"Authorization: Bearer secret\r\n" in heard[0]


def test_a_stream_is_read_the_same_wherever_it_is_split():
    stream = ': comment\r\ndata: {"text": "é\u2028\x85🙂"}\r\n\r\ndata: [DONE]\n\n'.encode()
    for cut in range(len(stream)):
        events = EventReader()
        chunks = [*events.feed(stream[:cut]), *events.feed(stream[cut:])]
        assert (chunks, events.done) == ([{"text": "é\u2028\x85🙂"}], True)


def test_names_stay_text_in_a_query(kind):
    with answering(kind, OK + b'{"list": []}') as (client, heard):
        client.list_cached_models("a&worker_ip=b/#c")
    assert heard[0].startswith(b"GET /v1/cache/models?model_name=a%26worker_ip%3Db%2F%23c HTTP")
