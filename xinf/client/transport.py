"""Carries calls to a server with requests."""

from collections.abc import Generator
from typing import TypeVar

import requests

from xinf.client.calls import CONNECT_TIMEOUT_S, Call, EventReader
from xinf.client.credential import Credential
from xinf.client.endpoint import Endpoint

T = TypeVar("T")


class Transport:
    def __init__(self, endpoint: Endpoint, credential: Credential) -> None:
        self._endpoint = endpoint
        self._credential = credential
        self._session = requests.Session()

    def send(self, call: Call[T]) -> T | Generator[T | None]:
        """A refused stream raises here, and not when its first chunk is read."""
        response = self._open(call)
        if call.is_streamed and response.status_code == 200:
            stream = self._stream(call, response)
            next(stream)
            return stream
        with response:
            try:
                return call.result(response.status_code, response.content)
            except requests.RequestException as error:
                raise self._endpoint.connection_lost() from error

    def close(self) -> None:
        self._session.close()

    def _open(self, call: Call[T]) -> requests.Response:
        endpoint = self._endpoint
        content, media_type = call.content()
        try:
            return self._session.request(
                call.method,
                endpoint.url + call.path,
                data=content,
                headers={"Content-Type": media_type, **self._credential.headers()},
                # With no `auth`, an entry in ~/.netrc would replace the key.
                auth=(lambda request: request) if self._credential.key else None,
                stream=True,
                timeout=(CONNECT_TIMEOUT_S, call.timeout_s),
                # A proxy's loopback is not ours, whatever HTTP_PROXY says.
                proxies={"no_proxy": endpoint.host} if endpoint.is_local else None,
            )
        except (OSError, ValueError) as error:  # the bases of requests' and urllib3's URL errors
            raise endpoint.unreachable(error) from error

    def _stream(self, call: Call[T], response: requests.Response) -> Generator[T | None]:
        events = EventReader()
        with response:
            yield None  # for `send`: closing a generator that has not begun would clean nothing up
            try:
                for received in response.iter_content(chunk_size=None):
                    yield from map(call.read, events.feed(received))
            except requests.RequestException as error:
                raise self._endpoint.connection_lost() from error
        if not events.done:
            raise self._endpoint.connection_lost()
