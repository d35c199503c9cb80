"""Hands `/playground` to the Gradio app, which is built when it is first asked for."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from xinf.api.access import Access, allow
from xinf.api.routing import GuardedRoute, Server
from xinf.web.playground.site import PREFIX, Site

router = APIRouter(route_class=GuardedRoute, include_in_schema=False, prefix=PREFIX)
_site = Site()


@router.get("")
@allow(Access.OPEN)
async def add_slash(request: Request) -> Response:
    return RedirectResponse(f".{PREFIX}/?{request.url.query}".removesuffix("?"))


@router.api_route("/{path:path}", methods=["GET", "POST"])
@allow(Access.OPEN)
async def hand_over(request: Request, server: Server, path: str) -> Response:
    """The page and its files are open. The site asks for a key for all that the page then does."""
    return await _site.answer(
        request, path, check_key=lambda: server.guard.admit(request.headers, Access.INFERENCE)
    )
