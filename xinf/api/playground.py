"""Hands `/playground` to the Gradio app, which is built when it is first asked for."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from xinf.api.access import Access, allow
from xinf.api.routing import GuardedRoute
from xinf.errors import NotFoundError

router = APIRouter(route_class=GuardedRoute, include_in_schema=False, prefix="/playground")


@router.get("")
@allow(Access.OPEN)
async def add_slash(request: Request) -> Response:
    return RedirectResponse(f"/playground/?{request.url.query}".removesuffix("?"))


@router.api_route("/{path:path}", methods=["GET", "POST"])
@allow(Access.OPEN)
async def hand_over(path: str) -> Response:
    raise NotFoundError(f"The playground has no {path!r:.200}.")
