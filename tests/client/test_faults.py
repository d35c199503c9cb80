"""The client against a server that is absent, foreign or failing."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import xinf
from tests.servers import free_port

OK = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"
CHUNK = b'data: {"choices": [{"text": "Hi"}]}\n\n'


@contextmanager
def answering(*replies):
    """A client whose server sends these bytes, one reply to a connection. Also what it heard."""
    heard = []

    def serve(listener):
        for reply in replies:
            with listener.accept()[0] as connection:
                heard.append(connection.recv(65536))
                connection.sendall(reply)
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(65536):
                    pass

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(30)
        pool.submit(serve, listener)
        with xinf.RESTfulClient(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
            yield client, heard


@pytest.mark.parametrize(
    "url", ["", "localhost:9997", "ftp://localhost", "http://", "http://localhost:port", "http://["]
)
def test_a_malformed_endpoint_is_refused_with_an_example(url):
    with pytest.raises(xinf.InvalidRequestError, match=r"http://127\.0\.0\.1:9997"):
        xinf.RESTfulClient(url)


def test_an_absent_server_is_unavailable():
    with (
        xinf.RESTfulClient(f"http://127.0.0.1:{free_port()}") as client,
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
def test_a_foreign_server_gets_advice_to_check_the_endpoint(reply, error):
    with answering(reply) as (client, _), pytest.raises(error, match=r"[Cc]heck the endpoint"):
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
def test_a_stream_that_breaks_never_passes_for_a_whole_one(stream, error, message):
    with answering(OK + b'{"model_ability": ["generate"]}', stream) as (client, _):
        chunks = client.get_model("model").generate("Hello", {"stream": True})
        assert next(chunks) == {"choices": [{"text": "Hi"}]}
        with pytest.raises(error, match=message):
            next(chunks)


def test_the_key_from_the_environment_is_sent_as_a_bearer_token(monkeypatch):
    monkeypatch.setenv("XINF_API_KEY", "secret")
    with answering(OK + b'{"data": []}') as (client, heard):
        client.list_models()
    assert b"Authorization: Bearer secret\r\n" in heard[0]
