"""Xinference's two clients and ours, each behind the same blocking face."""

import asyncio
import inspect
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import xinference_client

import xinf

OK = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"
OURS = {"ours": xinf.RESTfulClient, "ours-async": xinf.AsyncRESTfulClient}
THEIRS = {
    "theirs": xinference_client.RESTfulClient,
    "theirs-async": xinference_client.AsyncRESTfulClient,
}


@contextmanager
def connected(kind, url, api_key=None):
    """A client of that kind. It is closed afterwards, with its handles and streams."""

    async def build():  # Xinference's async client needs a running loop
        return (OURS | THEIRS)[kind](url, api_key)

    with asyncio.Runner() as runner, ExitStack() as cleanup:
        yield cleanup.enter_context(closing(_Blocking(runner.run(build()), runner, cleanup)))


@contextmanager
def answering(kind, *replies):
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
        with connected(kind, f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
            yield client, heard


class _Blocking:
    def __init__(self, inner, runner, cleanup):
        self._inner, self._runner, self._cleanup = inner, runner, cleanup

    def __getattr__(self, name):
        if not callable(method := getattr(self._inner, name)):
            return method

        def call(*args, **kwargs):
            value = self._wait(method(*args, **kwargs))
            if name == "get_model":
                value = _Blocking(value, self._runner, self._cleanup)
            elif inspect.isasyncgen(value):
                value = _BlockingStream(value, self._wait)
            elif not inspect.isgenerator(value):
                return value
            return self._cleanup.enter_context(closing(value))

        return call

    def _wait(self, value):
        async def wait():
            return await value

        return self._runner.run(wait()) if inspect.isawaitable(value) else value


class _BlockingStream:
    def __init__(self, stream, wait):
        self._stream, self._wait = stream, wait

    def __iter__(self):
        return self

    def __next__(self):
        if (chunk := self._wait(anext(self._stream, None))) is None:
            raise StopIteration
        return chunk

    def close(self):
        self._wait(self._stream.aclose())
