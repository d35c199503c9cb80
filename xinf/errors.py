"""One exception tree for the server and its clients."""

from typing import ClassVar


class XinfError(Exception):
    """Anything that xinf can explain. `param` names the request field at fault."""

    status: ClassVar[int] = 500

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code


class InvalidRequestError(XinfError):
    """The request is wrong, and sending it again will not help."""

    status = 400


class OverloadedError(XinfError):
    """The model's queue is full. The same request may succeed later."""

    status = 429


class LaunchError(XinfError):
    """A model could not be loaded."""


class UnavailableError(XinfError):
    """The model cannot answer now: it is loading, stopping or lost."""

    status = 503
