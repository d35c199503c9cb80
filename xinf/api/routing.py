"""What every route has: a body that is read within limits, and the gateway."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from xinf.cluster.gateway import Gateway
from xinf.errors import InvalidRequestError, RequestTooLargeError

MAX_BODY_BYTES = 8 * 2**20


async def _gateway(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


Cluster = Annotated[Gateway, Depends(_gateway)]


class GuardedRoute(APIRoute):
    """Reads the JSON body before FastAPI does, which would accept any size and hide the cause."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if self.body_field is None:
            return handle

        async def guarded(request: Request) -> Response:
            return await handle(_ParsedRequest(request, await _read_body(request)))

        return guarded


class _ParsedRequest(Request):
    def __init__(self, request: Request, body: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self._body = body
        try:
            # Unlike the standard library's, this parser refuses lone surrogates and deep nesting.
            self._json = from_json(body)
        except ValueError as error:
            problem = str(error).replace("recursion limit exceeded", "nested over 200 levels deep")
            raise InvalidRequestError(f"body: not valid JSON: {problem}.", param="body") from None


async def _read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            _check_size(len(body))
    except ClientDisconnect:
        raise InvalidRequestError("body: the connection closed before it was complete.") from None
    # A web page can send other types to any server without asking the browser's permission.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise InvalidRequestError("Send the body with `Content-Type: application/json`.")
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestTooLargeError(
            f"The body has at least {size} bytes, and the limit is {MAX_BODY_BYTES}."
        )
