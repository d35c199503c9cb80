"""What a worker and a supervisor say over HTTP before any actor traffic."""

from typing import Annotated

from pydantic import BaseModel, Field

from xinf.protocol.body import Body

JOIN_PATH = "/v1/cluster/join"

_Word = Annotated[str, Field(max_length=200, pattern=r"^[!-~]+$")]


class Challenge(BaseModel):
    challenge: _Word


class JoinRequest(Body):
    challenge: _Word
    nonce: _Word  # the worker's own challenge
    version: _Word
    proof: _Word


class Welcome(BaseModel):
    """Where the supervisor's actor listens. With no `host`, at the host of its HTTP endpoint."""

    host: str | None
    port: int
    tls: bool
    proof: _Word
