"""Managing API keys."""

from fastapi import APIRouter

from xinf.api.access import Access, allow
from xinf.api.routing import Calling, GuardedRoute, Server
from xinf.protocol.keys import CallerDescription, KeyDescription, KeyRequest, NewKey

router = APIRouter(route_class=GuardedRoute)


@router.get("/v1/whoami")
@allow(Access.INFERENCE)
async def describe_caller(caller: Calling) -> CallerDescription:
    return CallerDescription(name=caller.name, role=caller.role)


@router.post("/v1/keys")
async def create_key(body: KeyRequest, server: Server) -> NewKey:
    return server.keyring.create(body)


@router.get("/v1/keys")
async def list_keys(server: Server) -> list[KeyDescription]:
    return server.keyring.describe_all()


@router.delete("/v1/keys/{name}")
async def revoke_key(name: str, server: Server) -> None:
    server.keyring.revoke(name)
