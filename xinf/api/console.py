"""The web console. Its pages are all at `/`, and told apart by the URL's fragment."""

from fastapi import APIRouter, Response

from xinf.api.access import Access, allow
from xinf.api.routing import GuardedRoute
from xinf.web import console

router = APIRouter(route_class=GuardedRoute, include_in_schema=False)


@router.get("/")
@allow(Access.OPEN)
async def open_console() -> Response:
    return console.page()


@router.get("/assets/{name}")
@allow(Access.OPEN)
async def get_asset(name: str) -> Response:
    return console.asset(name)
