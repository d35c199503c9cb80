"""One exception tree for the server and its clients."""

from typing import Any, ClassVar

LOG_TAIL = "\nIts log ends:\n"  # in a message, what follows this is for admins only


class XinfError(RuntimeError):
    """Anything that xinf can explain. `param` names the request field at fault.

    It is a `RuntimeError` because that is what code written for Xinference's client catches.
    """

    status: ClassVar[int] = 500
    type: ClassVar[str] = "server_error"

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code

    def to_body(self) -> dict[str, Any]:
        """The JSON of an error reply. OpenAI's clients read `error`, and Xinference's `detail`."""
        error = {"message": self.message, "type": self.type, "param": self.param, "code": self.code}
        return {"error": error, "detail": self.message}


class InvalidRequestError(XinfError):
    """The request is wrong, and sending it again will not help."""

    status = 400
    type = "invalid_request_error"


class AuthenticationError(XinfError):
    """The key is missing, unknown or revoked."""

    status = 401
    type = "authentication_error"


class PermissionDeniedError(XinfError):
    """The caller may not do this."""

    status = 403
    type = "permission_error"


class NotFoundError(XinfError):
    """There is no such model or route."""

    status = 404
    type = "not_found_error"


class ConflictError(XinfError):
    """The name is taken."""

    status = 409
    type = "conflict_error"


class GoneError(XinfError):
    """The context has expired, or was lost. Only making another helps."""

    status = 410
    type = "gone_error"


class RequestTooLargeError(InvalidRequestError):
    """The request's body is over the server's limit."""

    status = 413
    type = "request_too_large"


class OverloadedError(XinfError):
    """The model's queue is full. The same request may succeed later."""

    status = 429
    type = "overloaded_error"


class LaunchError(XinfError):
    """A model could not be loaded."""

    type = "launch_error"


class UnavailableError(XinfError):
    """The model cannot answer now: it is loading, stopping or lost."""

    status = 503
    type = "unavailable_error"


_SENT_BY_SERVER = (
    XinfError,
    InvalidRequestError,
    AuthenticationError,
    PermissionDeniedError,
    NotFoundError,
    ConflictError,
    GoneError,
    RequestTooLargeError,
    OverloadedError,
    LaunchError,
    UnavailableError,
)


def error_from_response(status: int, body: object) -> XinfError:
    """The inverse of `XinfError.to_body`, for an error reply or an error event in a stream.

    `body` is the parsed JSON, or the text of a reply that is not JSON, such as a proxy's.
    """
    fields: dict[str, Any] = body if isinstance(body, dict) else {"detail": body}
    error = fields["error"] if isinstance(fields.get("error"), dict) else {}
    message = error.get("message") or fields.get("error") or fields.get("detail")
    kinds = [kind for kind in _SENT_BY_SERVER if kind.type == error.get("type")]
    kinds += [kind for kind in _SENT_BY_SERVER if kind.status == status]
    kinds += [InvalidRequestError if 400 <= status < 500 else XinfError]
    return kinds[0](
        str(message or f"The server answered with status {status}."),
        param=error.get("param"),
        code=error.get("code"),
    )
