"""Who may call a route. One that does not say needs an admin key."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeVar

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
