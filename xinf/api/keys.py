"""Managing API keys, and the two routes by which Xinference's client logs in."""

from fastapi import APIRouter

from xinf.api.access import Access, allow
from xinf.api.routing import GuardedRoute, Server
from xinf.errors import AuthenticationError
from xinf.protocol.keys import KeyDescription, KeyRequest, Login, NewKey, Token

router = APIRouter(route_class=GuardedRoute)


@router.get("/v1/cluster/auth")
@allow(Access.OPEN)
async def needs_key(server: Server) -> dict[str, bool]:
    return {"auth": server.guard.needs_key}


@router.post("/token")
@allow(Access.OPEN)
async def log_in(body: Login, server: Server) -> Token:
    """The token is the key itself, so it ends when the key is revoked."""
    caller = server.keyring.identify(body.password)
    if caller is None or caller.name != body.username:
        raise AuthenticationError(
            "Wrong username or password. They are an API key's name and its secret.",
            code="invalid_api_key",
        )
    return Token(access_token=body.password)


@router.post("/v1/keys")
async def create_key(body: KeyRequest, server: Server) -> NewKey:
    return server.keyring.create(body)


@router.get("/v1/keys")
async def list_keys(server: Server) -> list[KeyDescription]:
    return server.keyring.describe_all()


@router.delete("/v1/keys/{name}")
async def revoke_key(name: str, server: Server) -> None:
    server.keyring.revoke(name)
