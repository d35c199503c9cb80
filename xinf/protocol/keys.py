"""API keys: making one, describing one, and logging in with one."""

import re
from typing import Literal

from pydantic import BaseModel, field_validator

from xinf.protocol.body import Body

Role = Literal["admin", "inference"]

_NAME = re.compile(r"\w[\w.@-]{0,63}", re.ASCII)


class KeyRequest(Body):
    name: str
    role: Role = "inference"

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not _NAME.fullmatch(name):
            raise ValueError("a key's name is 1 to 64 letters, digits and _.@-")
        return name


class NewKey(BaseModel):
    """The only place where a secret is ever shown."""

    name: str
    role: Role
    secret: str


class KeyDescription(BaseModel):
    name: str
    role: Role
    created: int
    revoked: int | None  # when, in Unix time
    requests: int
    prompt_tokens: int
    completion_tokens: int


class CallerDescription(BaseModel):
    name: str | None  # of the key; none on a server with no keys
    role: Role


class Login(Body):
    """Xinference's login. The username is a key's name, and the password is its secret."""

    username: str
    password: str


class Token(BaseModel):
    access_token: str
    token_type: Literal["bearer"] = "bearer"
