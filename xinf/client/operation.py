"""Turns one description of a call into a blocking method and an awaitable one."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from xinf.client.calls import Call

if TYPE_CHECKING:
    from xinf.client.async_transport import AsyncTransport
    from xinf.client.transport import Transport

P = ParamSpec("P")
T = TypeVar("T")


class Blocking:
    """Its operations return their values."""

    _transport: "Transport"


class Awaiting:
    """Its operations are coroutines."""

    _transport: "AsyncTransport"


class operation(Generic[P, T]):
    """Decorates a method that only builds a `Call`. The method that results also sends it.

    Which of the two it is depends on the class that inherits it, for type checkers too.
    """

    def __init__(self, build: Callable[Concatenate[Any, P], Call[T]]) -> None:
        @wraps(build)
        def blocking(self: Blocking, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return self._transport.send(build(self, *args, **kwargs))

        @wraps(build)
        async def awaitable(self: Awaiting, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return await self._transport.send(build(self, *args, **kwargs))

        self._blocking, self._awaitable = blocking, awaitable

    @overload
    def __get__(self, instance: Blocking, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, instance: Awaiting, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __get__(self, instance: None, owner: type) -> Callable[..., Any]: ...
    def __get__(self, instance: object, owner: type) -> Any:
        method: Any = self._awaitable if issubclass(owner, Awaiting) else self._blocking
        return method.__get__(instance, owner)
