"""What a browser may ask of the playground. Only the routes listed here ever reach Gradio."""

import asyncio
import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xinf.errors import InvalidRequestError, NotFoundError, RequestTooLargeError
from xinf.web.playground.uploads import MAX_FILE_BYTES, uploads

if TYPE_CHECKING:
    from xinf.web.playground.gradio_app import GradioApp

PREFIX = "/playground"
FILE_ROUTE = "gradio_api/file="
_UPLOAD_ROUTE = "gradio_api/upload"
_MAX_JSON_BYTES = 8 * 2**20
_MAX_FORM_BYTES = MAX_FILE_BYTES + 2**16

_PAGE = Path(__file__).parent / "page"
_PAGE_FILES = {"": "index.html"} | {file.name: file.name for file in _PAGE.iterdir()}

# A browser sends no key for what a tag loads. An upload's address cannot be guessed.
_OPEN = re.compile(rf"GET (theme\.css|assets/\w[\w.-]*|{FILE_ROUTE}.+)")
_KEYED = re.compile(
    r"GET (start|gradio_api/(app_id|queue/data|upload_progress))"
    r"|POST gradio_api/(queue/join|upload)"
)

# Gradio answers an Origin with CORS headers, and takes its own address from X-Forwarded-Host.
_PASSED_HEADERS = set(
    b"accept accept-encoding authorization content-length content-type host range x-api-key".split()
)
_POLICY = (
    "default-src 'self'",
    "script-src 'self' 'unsafe-eval'",  # Gradio compiles its components' templates
    "style-src 'self' 'unsafe-inline'",
    "img-src 'self' data: blob:",
    "font-src 'self' data:",
    "media-src 'self' data: blob:",
    "connect-src 'self' data: blob:",
    "object-src 'none'",
    "frame-src 'none'",
    "frame-ancestors 'none'",
    "base-uri 'none'",
    "form-action 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Site:
    def __init__(self) -> None:
        self._starting: asyncio.Task[GradioApp] | None = None

    async def answer(
        self, request: Request, path: str, check_key: Callable[[], object]
    ) -> Response:
        """`path` is what follows the prefix. `check_key` raises unless the caller is let in."""
        route = f"{request.method} {path}"
        if request.method == "GET" and path in _PAGE_FILES:
            headers = _HEADERS | {"Cache-Control": "no-cache"}
            return FileResponse(_PAGE / _PAGE_FILES[path], headers=headers)
        if _KEYED.fullmatch(route):
            check_key()
        elif not _OPEN.fullmatch(route):
            raise NotFoundError(f"The playground has no {route!r:.200}.")

        body, upload_bytes = None, 0
        if path.startswith(FILE_ROUTE):
            uploads.find(path.removeprefix(FILE_ROUTE))
        elif path == _UPLOAD_ROUTE:
            upload_bytes = _declared_size(request, _MAX_FORM_BYTES)
        elif request.method == "POST":
            body = await _read_event(request)
        gradio = await self._gradio()
        if path == "start":
            return JSONResponse(gradio.start, headers={"Cache-Control": "no-store"})
        return _Handover(gradio.app, path, body, upload_bytes)

    async def _gradio(self) -> "GradioApp":
        self._starting = self._starting or asyncio.create_task(_start_gradio())
        return await asyncio.shield(self._starting)


async def _start_gradio() -> "GradioApp":
    def build() -> "GradioApp":
        from xinf.web.playground.gradio_app import GradioApp

        return GradioApp()

    gradio = await asyncio.to_thread(build)  # seconds of imports, while replies are streaming
    gradio.run()
    return gradio


class _Handover(Response):
    """Lets Gradio answer, as if it were mounted at the prefix. `body` is one already read."""

    def __init__(self, app: ASGIApp, path: str, body: bytes | None, upload_bytes: int) -> None:
        super().__init__()
        self._app = app
        self._path = path
        self._unread = body
        self._upload_bytes = upload_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_again() -> Message:
            body, self._unread = self._unread, None
            return await receive() if body is None else {"type": "http.request", "body": body}

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if message["status"] == 200 and re.fullmatch(r"assets/[^/]+", self._path):
                    headers["Cache-Control"] = "max-age=31536000, immutable"  # named by content
            await send(message)

        inherited = "type asgi http_version method scheme path raw_path query_string server client"
        inner = {name: scope[name] for name in inherited.split()}
        inner["root_path"] = PREFIX
        inner["headers"] = [pair for pair in scope["headers"] if pair[0] in _PASSED_HEADERS]
        async with uploads.room_for(self._upload_bytes) if self._upload_bytes else nullcontext():
            with suppress(ClientDisconnect):
                await self._app(inner, receive_again, send_with_headers)


def _declared_size(request: Request, limit: int) -> int:
    """The HTTP parser holds a body to this."""
    if "content-length" not in request.headers or "transfer-encoding" in request.headers:
        raise InvalidRequestError("Send the body with a Content-Length.")
    if (size := int(request.headers["content-length"])) > limit:
        raise RequestTooLargeError(f"The body has {size} bytes, and the limit is {limit}.")
    return size


async def _read_event(request: Request) -> bytes:
    _declared_size(request, _MAX_JSON_BYTES)
    try:
        body = await request.body()
        _check_files(from_json(body))
    except (ValueError, ClientDisconnect):
        raise InvalidRequestError("body: not valid JSON.", param="body") from None
    return body


def _check_files(value: object) -> None:
    """Gradio takes an object with a `path` for a file, wherever it is, and downloads a URL."""
    if isinstance(value, dict):
        if "path" in value:
            uploads.find(value["path"])
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _check_files(item)
