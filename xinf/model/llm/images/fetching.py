"""Fetches a URL that a client chose, without giving the client a way into the server's network."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx2

Address = IPv4Address | IPv6Address

MAX_REDIRECTS = 3
_MAX_ATTEMPTS = 4  # of a host's addresses
_CONNECT_SECONDS = 3
_HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "xinf"}

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# What `is_global` lets through, in some versions of Python: protocols' own, and Azure's host agent.
_NOT_PUBLIC = tuple(map(ip_network, ("192.0.0.0/24", "168.63.129.16/32", "2001::/23", "2002::/16")))


class FetchError(Exception):
    """Its message is for the client, so it tells nothing of the server's network."""


def is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address not in _GLOBAL_UNICAST:
            return False
    is_excepted = any(address in network for network in _NOT_PUBLIC)
    return address.is_global and not address.is_multicast and not is_excepted


async def look_up(host: str) -> Sequence[Address]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [ip_address(each[4][0]) for each in found]


@cache
def _trusted_authorities() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


@dataclass(frozen=True, slots=True)
class Fetcher:
    look_up: Callable[[str], Awaitable[Sequence[Address]]] = look_up
    allows: Callable[[Address], bool] = is_public
    authorities: Callable[[], ssl.SSLContext] = _trusted_authorities

    async def fetch(self, url: str, max_bytes: int) -> bytes:
        """Has no deadline of its own."""
        try:
            target = httpx2.URL(url)
            for _ in range(1 + MAX_REDIRECTS):
                async with self._get(target) as reply:
                    if not reply.has_redirect_location:
                        return await _read(reply, max_bytes)
                    target = target.join(reply.headers["location"])
        except (httpx2.InvalidURL, ValueError):
            raise FetchError("it is not a valid URL, or redirects to one that is not") from None
        except (httpx2.HTTPError, OSError) as error:
            raise FetchError(f"the connection failed ({type(error).__name__})") from None
        raise FetchError(f"it redirects more than {MAX_REDIRECTS} times")

    @asynccontextmanager
    async def _get(self, url: httpx2.URL) -> AsyncIterator[httpx2.Response]:
        """Connects to an address that was checked. Given the name, httpx would look it up again.

        A bare transport knows no proxy, keeps no cookie and follows no redirect.
        """
        if url.scheme not in ("http", "https") or not url.host:
            raise FetchError("it leads to something other than an http or https URL")
        if url.userinfo or not 0 < (url.port or 80) < 2**16:
            raise FetchError("it holds a user's name or an impossible port")
        host = url.raw_host.decode()
        addresses = await self._checked(host)
        headers = _HEADERS | {"Host": url.netloc.decode()}
        extensions = {"sni_hostname": host, "timeout": {"connect": _CONNECT_SECONDS}}
        authorities = await asyncio.to_thread(self.authorities)
        async with httpx2.AsyncHTTPTransport(verify=authorities) as transport:
            for address in addresses:
                pinned = url.copy_with(host=str(address))
                request = httpx2.Request("GET", pinned, headers=headers, extensions=extensions)
                try:
                    reply = await transport.handle_async_request(request)
                    break
                except (httpx2.ConnectError, httpx2.ConnectTimeout):
                    if address == addresses[-1]:
                        raise
            async with aclosing(reply):
                yield reply

    async def _checked(self, host: str) -> list[Address]:
        try:
            addresses = await self.look_up(host)
        except OSError:
            addresses = []
        # One message for both, or a client could find out which names exist inside.
        if not addresses or not all(map(self.allows, addresses)):
            raise FetchError(f"{host!r:.80} is not a host on the public internet")
        return list(dict.fromkeys(addresses))[:_MAX_ATTEMPTS]


async def _read(reply: httpx2.Response, max_bytes: int) -> bytes:
    """Nothing is decompressed, so the limit holds for what is kept."""
    if reply.status_code != 200:
        raise FetchError(f"its server answered with status {reply.status_code}")
    too_large = FetchError(f"the file has more than the {max_bytes} bytes that there is room for")
    if int(reply.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    data = bytearray()
    async for chunk in reply.aiter_raw():
        data += chunk
        if len(data) > max_bytes:
            raise too_large
    return bytes(data)
