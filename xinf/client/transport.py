"""Carries calls to a server with requests."""

from collections.abc import Generator
from typing import TypeVar

import requests

from xinf.client.calls import Call, EventReader, Json
from xinf.client.endpoint import Endpoint
from xinf.errors import InvalidRequestError

T = TypeVar("T")

CONNECT_TIMEOUT_S = 10.0


class Transport:
    def __init__(self, endpoint: Endpoint, api_key: str | None) -> None:
        self._endpoint = endpoint
        self._session = requests.Session()
        self._session.headers["Content-Type"] = "application/json"
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):  # or requests would quote it
                raise InvalidRequestError("An API key is one line of ASCII.", param="api_key")
            self._session.headers["Authorization"] = f"Bearer {api_key}"
            self._session.auth = lambda request: request  # or a ~/.netrc entry would replace it

    def send(self, call: Call[T]) -> T:
        return self._read(call, self._open(call))

    def send_or_stream(self, call: Call[Json]) -> Json | Generator[Json]:
        """A refused stream raises here, and not when its first chunk is read."""
        response = self._open(call)
        if call.is_streamed and response.status_code == 200:
            return self._stream(response)
        return self._read(call, response)

    def close(self) -> None:
        self._session.close()

    def _open(self, call: Call[T]) -> requests.Response:
        endpoint = self._endpoint
        try:
            return self._session.request(
                call.method,
                endpoint.url + call.path,
                data=call.content(),
                stream=True,
                timeout=(CONNECT_TIMEOUT_S, call.timeout_s),
                # A proxy's loopback is not ours, whatever HTTP_PROXY says.
                proxies={"no_proxy": endpoint.host} if endpoint.is_local else None,
            )
        except (OSError, ValueError) as error:  # the bases of requests' and urllib3's URL errors
            raise endpoint.unreachable(error) from error

    def _read(self, call: Call[T], response: requests.Response) -> T:
        with response:
            try:
                return call.result(response.status_code, response.content)
            except requests.RequestException as error:
                raise self._endpoint.connection_lost() from error

    def _stream(self, response: requests.Response) -> Generator[Json]:
        events = EventReader()
        with response:
            try:
                for line in response.iter_lines(chunk_size=None):
                    if chunk := events.read(line):
                        yield chunk
            except requests.RequestException as error:
                raise self._endpoint.connection_lost() from error
        if not events.done:
            raise self._endpoint.connection_lost()
