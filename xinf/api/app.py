"""Puts the routes together, and gives every error the same shape."""

from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from xinf.api import models, openai
from xinf.cluster.gateway import Gateway
from xinf.errors import OverloadedError, UnavailableError, XinfError, error_from_response
from xinf.protocol.body import explain

_status = APIRouter()


@_status.get("/health")
async def health() -> dict[str, str]:
    return {"status": "ok"}


@_status.get("/v1/cluster/auth")
async def needs_key() -> dict[str, bool]:
    return {"auth": False}


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(title="xinf", version=version("xinf"), redoc_url=None)
    app.state.gateway = gateway
    for router in (openai.router, models.router, _status):
        app.include_router(router)
    for kind in (XinfError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _reply_with_error)
    return app


async def _reply_with_error(request: Request, cause: Exception) -> JSONResponse:
    match cause:
        case XinfError():
            error = cause
        case RequestValidationError():
            finding = cause.errors()[0]
            error = explain(finding | {"loc": finding["loc"][1:]})  # without "body" or "query"
        case HTTPException():  # from the router: no such path, or no such method
            message = f"{cause.detail}: {request.method} {request.scope['path']:.200}"
            body = error_from_response(cause.status_code, message).to_body()
            return JSONResponse(body, cause.status_code, cause.headers)
        case _:
            error = XinfError("The server hit a bug. Its log has the details.")
    retry = isinstance(error, OverloadedError | UnavailableError)
    return JSONResponse(error.to_body(), error.status, {"Retry-After": "1"} if retry else None)
