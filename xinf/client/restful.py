"""The blocking client and its handles."""

from typing import Self

from xinf.client.handles import ChatOperations, GenerateOperations
from xinf.client.management import ServerOperations
from xinf.client.operation import Blocking
from xinf.client.transport import Transport


class RESTfulGenerateModelHandle(Blocking, GenerateOperations):
    """A model that continues text. Get one from `RESTfulClient.get_model`."""

    def close(self) -> None:
        """Does nothing, since the connections are its client's. Xinference's handles need it."""


class RESTfulChatModelHandle(RESTfulGenerateModelHandle, ChatOperations):
    """A model that also answers conversations."""


class RESTfulClient(Blocking, ServerOperations):
    """Launches, lists and ends the models of one server. Every failure is an `XinfError`.

    `base_url` defaults to `XINF_ENDPOINT`, then to the local server; `api_key` to `XINF_API_KEY`.
    """

    _transport_class = Transport
    _generate_handle = RESTfulGenerateModelHandle
    _chat_handle = RESTfulChatModelHandle

    def close(self) -> None:
        """Close the idle connections, which this client's handles share."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
