"""Decides from a request's headers alone whether it may use its route."""

import ipaddress
import re
from collections.abc import Mapping

from xinf.api.access import Access
from xinf.api.keyring import ANYONE, Caller, Keyring
from xinf.errors import AuthenticationError, PermissionDeniedError

_HOST = re.compile(r"(?:\[(?P<ipv6>[^]]+)\]|(?P<name>[^:]+))(?::\d+)?")


class Guard:
    """`local_name` is the loopback host that the server listens on, or `None` if it is exposed."""

    def __init__(self, keyring: Keyring, local_name: str | None) -> None:
        self._keyring = keyring
        self._local_name = local_name

    @property
    def needs_key(self) -> bool:
        return self._local_name is None or self._keyring.is_in_use

    def admit(self, headers: Mapping[str, str], access: Access) -> Caller | None:
        """Who is calling, if the route needs to know. Raises if they may not."""
        if not self.needs_key:
            self._refuse_web_pages(headers.get("host", ""), headers.get("origin"))
            return ANYONE
        if access in (Access.OPEN, Access.CLUSTER):
            return None
        return self._authorized(self._identify(headers), access)

    def readmit(self, name: str | None, access: Access) -> Caller:
        """For work that the key of this name left with the server. `None` is for no key."""
        caller = None if name is None else self._keyring.find(name)
        if caller is None and (name is not None or self.needs_key):
            problem = f"The key {name!r} is revoked." if name else "The server now needs a key."
            raise AuthenticationError(problem, code="invalid_api_key")
        return self._authorized(caller or ANYONE, access)

    def _authorized(self, caller: Caller, access: Access) -> Caller:
        if access is Access.ADMIN and caller.role != "admin":
            raise PermissionDeniedError(
                f"This needs an admin key, and {caller.name!r} is an {caller.role} key.",
                code="admin_key_required",
            )
        return caller

    def _identify(self, headers: Mapping[str, str]) -> Caller:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Anthropic's clients send the second, or both when they have been given both.
        offers = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        secrets = [offer.strip() for offer in offers if offer.strip()]
        if not secrets:
            raise AuthenticationError(
                "This server needs an API key. Set XINF_API_KEY, pass --api-key, or send "
                "`Authorization: Bearer KEY`.",
                code="missing_api_key",
            )
        for secret in secrets:
            if caller := self._keyring.identify(secret):
                return caller
        raise AuthenticationError(
            "The API key is unknown or revoked. An admin can make one with `xinf keys create`.",
            code="invalid_api_key",
        )

    def _refuse_web_pages(self, host: str, origin: str | None) -> None:
        """With no key to ask for, these two headers are what give a hostile page away.

        A page that calls 127.0.0.1 sends its own Origin. One that has pointed its own name at
        127.0.0.1 (DNS rebinding) sends that name as the Host.
        """
        if not self._is_local(host):
            raise PermissionDeniedError(
                f"A server with no API key answers only to localhost, not to the Host {host!r:.80}."
                " To use another name, make a key with `xinf keys create`.",
                code="host_not_allowed",
            )
        if origin is not None and origin.lower() != f"http://{host.lower()}":
            raise PermissionDeniedError(
                f"A server with no API key does not answer web pages from {origin!r:.80}.",
                code="origin_not_allowed",
            )

    def _is_local(self, host: str) -> bool:
        if not (parts := _HOST.fullmatch(host.lower())):
            return False
        name = parts["ipv6"] or parts["name"]
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return name in ("localhost", self._local_name)
        return address.is_loopback or address.is_unspecified
