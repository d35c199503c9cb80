"""The Python client. Its method names and model handles are those of Xinference's client."""

from xinf.client.restful import (
    RESTfulChatModelHandle,
    RESTfulClient,
    RESTfulGenerateModelHandle,
)

__all__ = ["RESTfulChatModelHandle", "RESTfulClient", "RESTfulGenerateModelHandle"]
