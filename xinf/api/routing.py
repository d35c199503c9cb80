"""What every route has: a guard at its door, a body read within limits, and the server's state."""

from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from xinf.api.access import Access, access_of
from xinf.api.context_directory import ContextDirectory
from xinf.api.drain import Drain
from xinf.api.guard import Guard
from xinf.api.keyring import Caller, Keyring
from xinf.api.ledger import Ledger
from xinf.api.readiness import Readiness
from xinf.api.response_store import ResponseStore
from xinf.cluster.gateway import Gateway
from xinf.errors import InvalidRequestError, RequestTooLargeError

MAX_BODY_BYTES = 8 * 2**20  # unless a route has a `body_limit`
_MAX_VALUES = 2**19  # in JSON that is larger
ON_BEHALF_OF = "xinf.key"  # in the scope of a request that the server makes itself: a key's name

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Any])
_body_limits: dict[Callable[..., Any], int] = {}


@dataclass(frozen=True, slots=True)
class ServerState:
    gateway: Gateway
    keyring: Keyring
    guard: Guard
    ledger: Ledger
    drain: Drain
    readiness: Readiness
    responses: ResponseStore
    contexts: ContextDirectory


def state_of(scope: Scope) -> ServerState:
    state: ServerState = scope["app"].state.server
    return state


async def _server(request: Request) -> ServerState:
    return state_of(request.scope)


async def _gateway(request: Request) -> Gateway:
    return state_of(request.scope).gateway


async def _caller(request: Request) -> Caller:
    caller: Caller = request.scope["user"]
    return caller


Server = Annotated[ServerState, Depends(_server)]
Cluster = Annotated[Gateway, Depends(_gateway)]
Calling = Annotated[Caller, Depends(_caller)]  # on a route that needs a key


def body_limit(num_bytes: int) -> Callable[[_Endpoint], _Endpoint]:
    """Declare the largest body that a route takes, under its `@router.post(...)`."""

    def declare(endpoint: _Endpoint) -> _Endpoint:
        _body_limits[endpoint] = num_bytes
        return endpoint

    return declare


class GuardedRoute(APIRoute):
    """The class of every route. A refusal comes before the first byte of the body is read."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        server, access = state_of(scope), access_of(self.endpoint)
        if ON_BEHALF_OF in scope:
            scope["user"] = server.guard.readmit(scope[ON_BEHALF_OF], access)
        else:
            scope["user"] = server.guard.admit(Headers(scope=scope), access)
        # Work comes in a body. Without one, a request only reads or ends something.
        brings_work = self.body_field is not None or "requestBody" in (self.openapi_extra or {})
        if brings_work:
            server.drain.refuse_if_begun()
        is_inference = brings_work and access is Access.INFERENCE
        with server.drain.held_up() if is_inference else nullcontext():
            await super().handle(scope, receive, send)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Reads the JSON before FastAPI does, which would accept any size and hide the cause."""
        handle = super().get_route_handler()
        if self.body_field is None:
            return handle
        is_required = self.body_field.field_info.is_required()

        async def guarded(request: Request) -> Response:
            if not (is_required or _has_body(request.headers)):
                return await handle(request)
            return await handle(_ParsedRequest(request, await _read_body(request)))

        return guarded


class _ParsedRequest(Request):
    def __init__(self, request: Request, body: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self._body = body
        # A value takes a hundred times its text to parse. Base64 has none of these bytes.
        if len(body) > MAX_BODY_BYTES and sum(map(body.count, b",[{")) > _MAX_VALUES:
            raise RequestTooLargeError(
                f"Only images may take a body over {MAX_BODY_BYTES} bytes. This has {len(body)}."
            )
        try:
            # Unlike the standard library's, this parser refuses lone surrogates and deep nesting.
            self._json = from_json(body)
        except ValueError as error:
            problem = str(error).replace("recursion limit exceeded", "nested over 200 levels deep")
            raise InvalidRequestError(f"body: not valid JSON: {problem}.", param="body") from None


def _has_body(headers: Headers) -> bool:
    return "transfer-encoding" in headers or int(headers.get("content-length", 0)) > 0


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in body_chunks(request):
        body += chunk
    # A web page can send other types to any server without asking the browser's permission.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise InvalidRequestError("Send the body with `Content-Type: application/json`.")
    return bytes(body)


async def body_chunks(request: Request) -> AsyncGenerator[bytes, None]:
    """The body as it arrives. One that declares itself over its route's limit is never read."""
    limit = _body_limits.get(request.scope["endpoint"], MAX_BODY_BYTES)
    _check_size(int(request.headers.get("content-length", 0)), limit)
    size = 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            _check_size(size, limit)
            yield chunk
    except ClientDisconnect:
        raise InvalidRequestError("body: the connection closed before it was complete.") from None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestTooLargeError(f"The body has at least {size} bytes, and the limit is {limit}.")
