"""How a worker finds its supervisor. Each proves over HTTP that it has the key, without sending it.

To an actor call a wrong key looks like a crash, and a wrong version like a bug. Here each gets a
clear answer. The worker proves first, so that a stranger gets nothing to guess the key against.
"""

import asyncio
import hmac
import json
import os
import secrets
import sys
import time
from importlib.metadata import version
from typing import TypeVar
from urllib.parse import urlsplit

import requests
from pydantic import BaseModel, ValidationError

from xinf import settings
from xinf.errors import (
    AuthenticationError,
    ConflictError,
    UnavailableError,
    XinfError,
    error_from_response,
)
from xinf.protocol.joining import JOIN_PATH, Challenge, JoinRequest, Welcome

_Reply = TypeVar("_Reply", bound=BaseModel)

_CHALLENGE_SECONDS = 60
_HTTP_SECONDS = 5


class Doorman:
    """The supervisor's side. A challenge is a signed time, so none has to be remembered."""

    def __init__(self, key: str, host: str | None, port: int) -> None:
        self._key = key
        self._place = host, port, settings.cluster_tls() is not None
        self._secret = secrets.token_hex()
        self._started = time.monotonic()

    def challenge(self) -> Challenge:
        now = str(int(time.monotonic() - self._started))
        return Challenge(challenge=f"{now}.{_sign(self._secret, now)}")

    def admit(self, request: JoinRequest) -> Welcome:
        issued, _, seal = request.challenge.partition(".")
        is_ours = hmac.compare_digest(seal, _sign(self._secret, issued))
        if not is_ours or time.monotonic() - self._started - int(issued) > _CHALLENGE_SECONDS:
            raise UnavailableError("That challenge is not current. Ask for another.")
        expected = _sign(self._key, "worker", request.challenge, request.nonce, request.version)
        if not hmac.compare_digest(request.proof, expected):
            raise AuthenticationError(
                "The cluster key is wrong. Set XINF_CLUSTER_KEY to the supervisor's: its own "
                "XINF_CLUSTER_KEY, or else the file cluster.key in its XINF_HOME."
            )
        if request.version != _version():
            raise ConflictError(
                f"The worker has {request.version} and the supervisor has {_version()}. "
                "Install the same on both."
            )
        host, port, tls = self._place
        proof = _sign(self._key, "supervisor", request.nonce, host, port, tls)
        return Welcome(host=host, port=port, tls=tls, proof=proof)


async def join(endpoint: str, key: str) -> str:
    """The supervisor's actor address. After an `UnavailableError`, trying again may help."""
    challenge = (await asyncio.to_thread(_ask, endpoint, None, Challenge)).challenge
    nonce = secrets.token_hex()
    proof = _sign(key, "worker", challenge, nonce, _version())
    request = JoinRequest(challenge=challenge, nonce=nonce, version=_version(), proof=proof)
    welcome = await asyncio.to_thread(_ask, endpoint, request, Welcome)
    expected = _sign(key, "supervisor", nonce, welcome.host, welcome.port, welcome.tls)
    if not hmac.compare_digest(welcome.proof, expected):
        raise AuthenticationError(f"{endpoint} could not prove that it has the cluster key.")
    if welcome.tls != (settings.cluster_tls() is not None):
        has, lacks = ("supervisor", "worker") if welcome.tls else ("worker", "supervisor")
        raise ConflictError(
            f"The {has} uses TLS and the {lacks} does not. Set XINF_CLUSTER_TLS_CERT, "
            "XINF_CLUSTER_TLS_KEY and XINF_CLUSTER_TLS_CA on every host, or on none."
        )
    return f"{welcome.host or urlsplit(endpoint).hostname}:{welcome.port}"


def _ask(endpoint: str, request: JoinRequest | None, reply_type: type[_Reply]) -> _Reply:
    with requests.Session() as session:
        session.trust_env = False  # actor traffic cannot go through HTTP_PROXY, so this must not
        try:
            reply = session.request(
                "GET" if request is None else "POST",
                endpoint + JOIN_PATH,
                json=request and request.model_dump(),
                timeout=_HTTP_SECONDS,
                allow_redirects=False,
                verify=os.environ.get("REQUESTS_CA_BUNDLE") or True,
            )
        except requests.exceptions.SSLError as error:
            raise XinfError(f"HTTPS to {endpoint} failed: {error}") from error
        except OSError as error:
            raise UnavailableError(f"No answer from {endpoint}.") from error
    if reply.status_code >= 500:
        raise UnavailableError(f"{endpoint} answered with status {reply.status_code}.")
    try:
        if reply.status_code in (400, 401, 403, 409):
            raise error_from_response(reply.status_code, reply.json())
        return reply_type.model_validate_json(reply.content)
    except (ValidationError, requests.JSONDecodeError):
        raise XinfError(
            f"{endpoint} is not an xinf supervisor: it answered {JOIN_PATH} with status "
            f"{reply.status_code}. Check --endpoint."
        ) from None


def _sign(key: str, *fields: object) -> str:
    return hmac.new(os.fsencode(key), json.dumps(["xinf", *fields]).encode(), "sha256").hexdigest()


def _version() -> str:
    """Hosts exchange pickles, so they have to agree on Python as well."""
    return f"xinf-{version('xinf')}/python-{sys.version_info.major}.{sys.version_info.minor}"
