"""Puts the routes together, and gives every error its dialect's shape.

`python -m xinf.api.app` prints the OpenAPI file, with no server.
"""

import json
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from xinf import settings
from xinf.api import (
    audio,
    cache,
    catalog,
    console,
    contexts,
    joining,
    keys,
    models,
    operations,
    playground,
    registrations,
    retrieval,
    stack,
    workers,
    xinference,
)
from xinf.api.access import Access, allow, error_for
from xinf.api.batches import routes as batches
from xinf.api.context_directory import ContextDirectory
from xinf.api.dialects import anthropic, anthropic_reply, openai, responses
from xinf.api.drain import Drain
from xinf.api.guard import Guard
from xinf.api.keyring import Keyring
from xinf.api.ledger import Ledger
from xinf.api.readiness import Readiness
from xinf.api.replies import Json
from xinf.api.response_store import ResponseStore
from xinf.api.routing import GuardedRoute, ServerState, state_of
from xinf.cluster.gateway import Gateway
from xinf.errors import XinfError, error_from_response
from xinf.protocol.body import explain
from xinf.protocol.management import ErrorReply

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}

# Without this, FastAPI would describe a 422 that xinf never sends.
_REFUSAL: Json = {"description": "`error.message` says what to change."}

_reference = APIRouter(route_class=GuardedRoute, include_in_schema=False)


@_reference.get("/openapi.json")
@allow(Access.INFERENCE)
async def describe_api(request: Request) -> JSONResponse:
    return JSONResponse(request.app.openapi())


# In the order of matching: `models` ends with a route that takes any path under it for a uid.
ROUTERS = (
    openai.router,
    responses.router,
    anthropic.router,
    contexts.router,
    retrieval.router,
    audio.router,
    batches.router,
    operations.router,
    xinference.router,
    keys.router,
    joining.router,
    workers.router,
    stack.router,
    registrations.router,
    catalog.router,
    cache.router,
    models.router,
    _reference,
    console.router,
    playground.router,
)


def create_app(gateway: Gateway, keyring: Keyring, drain: Drain, local_name: str | None) -> FastAPI:
    """`local_name` is the loopback host that it will listen on, or `None` for any other."""
    app = _routed()
    guard = Guard(keyring, local_name)
    readiness = Readiness(gateway, drain, settings.stuck_seconds())
    directory = ContextDirectory(gateway, settings.max_contexts())
    app.state.server = ServerState(
        gateway, keyring, guard, Ledger(keyring), drain, readiness, ResponseStore(), directory
    )
    return app


def _routed() -> FastAPI:
    # FastAPI's own pages would be unguarded routes, and would run scripts from other sites.
    app = FastAPI(title="xinf", version=version("xinf"), openapi_url=None)
    for router in ROUTERS:
        if unguarded := [route for route in router.routes if not isinstance(route, GuardedRoute)]:
            raise TypeError(f"Every route must be a GuardedRoute, and these are not: {unguarded}")
        shape = {} if router is anthropic.router else {"model": ErrorReply}
        app.include_router(router, responses={"4XX": _REFUSAL | shape})
    for kind in (XinfError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _reply_with_error)
    return app


async def _reply_with_error(request: Request, cause: Exception) -> JSONResponse:
    match cause:
        case XinfError():
            error = error_for(request.scope.get("user"), cause)
        case RequestValidationError():
            finding = cause.errors()[0]
            error = explain(finding | {"loc": finding["loc"][1:]})  # without "body" or "query"
        case HTTPException():  # from the router: no such path, or no such method
            message = f"{cause.detail}: {request.method} {request.scope['path']:.200}"
            body = _worded_for(request, error_from_response(cause.status_code, message))
            return JSONResponse(body, cause.status_code, cause.headers)
        case _:
            error = XinfError("The server hit a bug. Its log has the details.")
    state_of(request.scope).ledger.errors[error.status] += 1
    return JSONResponse(_worded_for(request, error), error.status, _ERROR_HEADERS.get(error.status))


def _worded_for(request: Request, error: XinfError) -> Json:
    is_anthropic = request.scope["path"].startswith(anthropic.router.prefix)
    return anthropic_reply.error_body(error) if is_anthropic else error.to_body()


if __name__ == "__main__":
    print(json.dumps(_routed().openapi(), indent=2))
