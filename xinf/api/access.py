"""Who may call a route. One that does not say needs an admin key."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeVar

from xinf.api.keyring import Caller
from xinf.errors import LOG_TAIL, XinfError

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Any])


class Access(Enum):
    OPEN = auto()
    CLUSTER = auto()  # no API key: the route itself asks for proof of the cluster key
    INFERENCE = auto()  # any key
    ADMIN = auto()


_declared: dict[Callable[..., Any], Access] = {}


def allow(access: Access) -> Callable[[_Endpoint], _Endpoint]:
    """Declare a route's access: `@allow(Access.INFERENCE)`, under its `@router.get(...)`."""

    def declare(endpoint: _Endpoint) -> _Endpoint:
        _declared[endpoint] = access
        return endpoint

    return declare


def access_of(endpoint: Callable[..., Any]) -> Access:
    return _declared.get(endpoint, Access.ADMIN)


def readable_by(caller: Caller | None, message: str) -> str:
    """A model's log is for admins, and so is the end of it that an error quotes."""
    is_admin = caller is not None and caller.role == "admin"
    return message if is_admin else message.partition(LOG_TAIL)[0]


def error_for(caller: Caller | None, error: XinfError) -> XinfError:
    return type(error)(readable_by(caller, error.message), param=error.param, code=error.code)
